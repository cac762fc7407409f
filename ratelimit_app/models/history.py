"""What the limits did."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from ratelimit_app.core.values import MAX_NAME

MAX_ROUTE = 200


class Count(models.Model):
    """Requests in a stretch of time. Rows add up: several may describe the same stretch.

    A row with a rule counts for that rule. A row with none counts each request once, by route.
    """

    start = models.BigIntegerField()  # Unix time.
    span = models.IntegerField(default=0)  # Seconds; 0 for a worker's part of a minute.
    rule = models.CharField(max_length=MAX_NAME)
    tier = models.CharField(max_length=MAX_NAME)
    route = models.CharField(max_length=MAX_ROUTE)
    allowed = models.BigIntegerField(default=0)
    blocked = models.BigIntegerField(default=0)
    would_block = models.BigIntegerField(default=0)

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["span", "start"]), models.Index(fields=["rule", "start"])]

    def __str__(self) -> str:
        return f"{self.rule} at {self.start}"


class Dashboard(Count):
    """Gives the dashboard its place in the admin's index, and its permission."""

    class Meta:
        proxy = True
        default_permissions = ("view",)
        verbose_name = _("dashboard")
        verbose_name_plural = _("dashboard")
