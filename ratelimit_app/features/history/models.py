"""The history's tables. Times are Unix times, so they mean the same whatever `USE_TZ` is."""

from typing import Any

from django.db import models
from django.db.models import Q
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from ratelimit_app.models.names import Renamable, renamed
from ratelimit_app.models.requirements import NEEDS_JSON
from ratelimit_app.models.rules import Rule
from ratelimit_app.request.blocks import BLOCKED, LOCKED_OUT, NEAR, WOULD_BLOCK
from ratelimit_app.request.clients import MAX_CLIENT_ID
from ratelimit_app.rules.text import MAX_SHOWN
from ratelimit_app.rules.values import MAX_NAME
from ratelimit_app.rules.words import Sentence

MAX_ROUTE = 200


class HistoryRow(models.Model):
    """The base of history rows, which each describe a stretch of time.

    Several rows may describe the same stretch. Add them up to get its totals.
    """

    start = models.BigIntegerField()
    span = models.IntegerField(default=0)  # Seconds; 0 for one worker's part of a minute.
    rule = models.CharField(_("rule"), max_length=MAX_NAME)
    tier = models.CharField(_("tier"), max_length=MAX_NAME)
    route = models.CharField(_("route"), max_length=MAX_ROUTE)

    class Meta:
        abstract = True


class Count(HistoryRow):
    """The numbers of requests allowed and blocked in a stretch of time.

    A row with a rule holds that rule's counts. Rows with an empty rule hold the site's totals by
    route, in which each request counts once.
    """

    allowed = models.BigIntegerField(default=0)
    blocked = models.BigIntegerField(default=0)
    would_block = models.BigIntegerField(default=0)

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["span", "start"]), models.Index(fields=["rule", "start"])]

    def __str__(self) -> str:
        return f"{self.rule} at {self.start}"


class Record(HistoryRow):
    """One client's repeated event, such as a block: the latest `Block`, and a count."""

    event = models.CharField(
        _("event"),
        max_length=16,
        choices=[
            (BLOCKED, _("Blocked")),
            (WOULD_BLOCK, _("Would be blocked")),
            (LOCKED_OUT, _("Locked out")),
            (NEAR, _("Near a limit")),
        ],
    )
    client = models.CharField(max_length=32, db_index=True)
    counted_as = models.CharField(max_length=32, default="")  # See `RepeatedBlock`.
    owner = models.CharField(max_length=MAX_CLIENT_ID, default="", db_index=True)
    who = models.CharField(_("client"), max_length=MAX_SHOWN)
    user = models.CharField(max_length=MAX_SHOWN, db_index=True)
    username = models.CharField(_("username"), max_length=MAX_SHOWN)
    address = models.CharField(_("address"), max_length=45)
    network = models.CharField(max_length=45, db_index=True)  # As it is counted: IPv6 by /64.
    method = models.CharField(_("method"), max_length=16)
    overload = models.CharField(max_length=16, default="")  # See `Block`.
    # The tier of the client that the rule counts. `tier` is the request's, as in `Count`.
    rule_tier = models.CharField(max_length=MAX_NAME, default="", db_default="")
    asked = models.BigIntegerField(default=0, db_default=0)  # The cost, if the view has named one.
    count = models.BigIntegerField(_("times"))
    repeats = models.BigIntegerField(default=0)  # See `RepeatedBlock`.
    at = models.FloatField()
    until = models.FloatField()
    meters = models.JSONField()  # So that the counters of a rule written in code can be found.

    class Meta:
        ordering = ["-at"]
        default_permissions = ()
        required_db_features = NEEDS_JSON
        verbose_name = _("block")
        verbose_name_plural = _("blocks")
        indexes = [models.Index(fields=["span", "start"]), models.Index(fields=["event", "at"])]

    def __str__(self) -> str:
        return self.who


class Alert(models.Model):
    """An alert that was raised. `incident` is set for as long as its cause lasts."""

    kind = models.CharField(
        _("kind"),
        max_length=16,
        choices=[
            ("anonymous", _("Credentials count as anonymous")),
            ("blocks", _("High block rate")),
            ("field", _("A rule’s field never appears")),
            ("login", _("A login has no rule")),
            ("missing", _("Code names a missing rule")),
            ("overload", _("The site is overloaded")),
            ("proxy", _("Clients share a proxy’s address")),
            ("quota", _("Quota nearly used")),
            ("redis_down", _("Redis failed")),
            ("redis_up", _("Redis is back")),
        ],
    )
    text = models.CharField(_("text"), max_length=500)
    sentence = models.JSONField(null=True, editable=False)  # The text, in a form to translate.
    at = models.FloatField(db_index=True)
    # The unique constraint ensures that all workers together raise one alert for an incident.
    incident = models.CharField(max_length=150, null=True, unique=True)  # noqa: DJ001
    until = models.FloatField()

    class Meta:
        ordering = ["-at"]
        default_permissions = ()
        required_db_features = NEEDS_JSON
        verbose_name = _("alert")
        verbose_name_plural = _("alerts")

    def __str__(self) -> str:
        return self.text

    @property
    def translated(self) -> str:
        return Sentence(*self.sentence).translated if self.sentence else self.text


class Dashboard(Count):
    """A proxy model that gives the console its entry in the admin's index, and its permissions."""

    class Meta:
        proxy = True
        default_permissions = ("view",)
        permissions = [("reset_client", "Can reset a client’s counters and lockouts")]
        verbose_name = _("dashboard")
        verbose_name_plural = _("dashboard")


@receiver(renamed)
def follow_rename(row: Renamable, using: str, within: Q | None = None, **kwargs: Any) -> None:
    """Move the history that is saved under the row's last name to its present one."""
    columns = [(Count, "rule"), (Record, "rule")]
    if not isinstance(row, Rule):
        columns = [(Count, "tier"), (Record, "tier"), (Record, "rule_tier")]
    for model, column in columns:
        rows = model._default_manager.using(using).filter(within or Q(), **{column: row.last_name})
        rows.update(**{column: row.name})
