"""The ledger. It holds clients' ids and no names, so a deleted client leaves only amounts."""

from typing import Any

from django.db import models
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from ratelimit_app.models.names import renamed
from ratelimit_app.models.requirements import NEEDS_JSON
from ratelimit_app.models.rules import Tier
from ratelimit_app.request.clients import MAX_CLIENT_ID
from ratelimit_app.rules.values import MAX_NAME, MAX_UNIT


class AccountRow(models.Model):
    """The base of rows about one client's use of one rule: a `ledger.Account`."""

    client = models.CharField(max_length=32)
    rule = models.CharField(max_length=MAX_NAME + 16)
    unit = models.CharField(max_length=MAX_UNIT)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self.client} {self.rule}"


class DailyUsage(AccountRow):
    """What was used on one day."""

    day = models.DateField(db_index=True)
    owner = models.CharField(max_length=MAX_CLIENT_ID)
    used = models.BigIntegerField(default=0)
    # What a counter is restored to: without what a reset has forgiven.
    counted = models.BigIntegerField(default=0)
    overage = models.BigIntegerField(default=0, db_default=0)  # Of `used`.

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["client", "day", "rule", "unit"], name="ratelimit_day")
        ]


class Usage(AccountRow):
    """The sum of the days in one of the client's billing months.

    These rows are also the record of where each client's months begin and end. A row with no rule
    is only that.
    """

    start = models.DateField()
    end = models.DateField(db_index=True)  # The first day of the next month.
    next_end = models.DateField()  # Until that day, this is the client's previous month.
    owner = models.CharField(max_length=MAX_CLIENT_ID)
    used = models.BigIntegerField(default=0)
    tier = models.CharField(max_length=MAX_NAME)  # This and the quota are as of the latest use.
    quota = models.BigIntegerField(null=True)
    overage = models.BigIntegerField(default=0, db_default=0)
    # The billing day could not be looked up. The month is made again once it can be.
    is_assumed = models.BooleanField(default=False, db_default=False)

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(
                fields=["client", "start", "rule", "unit"], name="ratelimit_month"
            )
        ]
        verbose_name = _("usage")
        verbose_name_plural = _("usage")


class UsageReset(AccountRow):
    """When a client's quota was reset. Other workers may still hold spends from before that."""

    at = models.FloatField(db_index=True)

    class Meta:
        default_permissions = ()


class Doubt(models.Model):
    """A counter that disagrees with the ledger. The keeper tells Redis, once that answers."""

    client = models.CharField(max_length=32)
    counter = models.CharField(max_length=16)

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["client", "counter"], name="ratelimit_doubt")
        ]

    def __str__(self) -> str:
        return self.client


class Once(models.Model):
    """A grant or a settlement with an id has been made."""

    key = models.CharField(max_length=32, primary_key=True)
    at = models.FloatField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.key


class Milestone(models.Model):
    """A client has passed a share of a quota. By its key, the workers announce it once."""

    key = models.CharField(max_length=80, primary_key=True)
    details = models.JSONField()
    is_announced = models.BooleanField(default=False, db_index=True)
    expires_at = models.FloatField(db_index=True)

    class Meta:
        default_permissions = ()
        required_db_features = NEEDS_JSON

    def __str__(self) -> str:
        return self.key


@receiver(renamed, sender=Tier)
def _follow_tier(row: Tier, using: str, **kwargs: Any) -> None:
    Usage.objects.using(using).filter(tier=row.last_name).update(tier=row.name)
