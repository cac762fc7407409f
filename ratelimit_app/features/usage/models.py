"""The ledger's tables. They hold ids and no names, so a deleted client leaves only amounts."""

from collections.abc import Collection, Iterator
from datetime import date
from typing import Any, TypeVar

from django.db import models
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from ratelimit_app.features.usage.ledger import Account
from ratelimit_app.models.names import renamed
from ratelimit_app.models.requirements import NEEDS_JSON
from ratelimit_app.models.rules import Tier
from ratelimit_app.request.clients import MAX_CLIENT_ID
from ratelimit_app.rules.values import MAX_NAME, MAX_UNIT

T = TypeVar("T")
Row = TypeVar("Row", bound="AccountRow")
BATCH = 500  # Rows or parameters in one query.
BILLED = ("used", "overage", "granted")  # The columns that a month sums up from its days.


class AccountRow(models.Model):
    """The base of rows about one client's use of one rule."""

    client = models.CharField(max_length=32)
    rule = models.CharField(max_length=MAX_NAME + 16)
    unit = models.CharField(max_length=MAX_UNIT)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self.client} {self.rule}"

    @property
    def account(self) -> Account:
        return Account(self.client, self.rule, self.unit)


class DailyUsage(AccountRow):
    """What was used on one day."""

    day = models.DateField(db_index=True)
    owner = models.CharField(max_length=MAX_CLIENT_ID)
    used = models.BigIntegerField(default=0)
    # What a counter is restored to. It leaves out what a reset has forgiven.
    counted = models.BigIntegerField(default=0)
    overage = models.BigIntegerField(default=0, db_default=0)  # Of `used`.
    granted = models.BigIntegerField(default=0, db_default=0)  # Of `used`: what grants have paid.

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["client", "day", "rule", "unit"], name="ratelimit_day")
        ]


class Usage(AccountRow):
    """The sum of the days in one of the client's billing months.

    These rows also record where each client's months begin and end. A row with no rule records
    nothing else.
    """

    start = models.DateField()
    end = models.DateField(db_index=True)  # The first day of the next month.
    next_end = models.DateField()  # Until that day, this is the client's previous month.
    owner = models.CharField(max_length=MAX_CLIENT_ID)
    used = models.BigIntegerField(default=0)
    tier = models.CharField(max_length=MAX_NAME)  # This and the quota are as of the latest use.
    quota = models.BigIntegerField(null=True)
    overage = models.BigIntegerField(default=0, db_default=0)
    granted = models.BigIntegerField(default=0, db_default=0)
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


class Grant(AccountRow):
    """Units that a client may use past its quota. A row with negative `units` took some back.

    What is left is `units`, less `used` and `taken_back`. Once the grant ends, that has expired.
    """

    owner = models.CharField(max_length=MAX_CLIENT_ID)
    units = models.BigIntegerField()
    used = models.BigIntegerField(default=0)
    taken_back = models.BigIntegerField(default=0)
    at = models.FloatField()
    granted_on = models.DateField()
    ends = models.DateField(null=True)  # The first day without it. None if it rolls over.
    note = models.CharField(max_length=200, blank=True)
    once = models.CharField(max_length=32, null=True, unique=True)  # noqa: DJ001

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["client", "rule"], name="ratelimit_grant")]

    @property
    def unused(self) -> int:
        return max(0, self.units - self.used - self.taken_back)

    def left_on(self, day: date) -> int:
        return self.unused if self.ends is None or day < self.ends else 0


class Draw(AccountRow):
    """Where some of a client's units came from. A refund undoes the latest draws.

    Only clients with grants have draws. A draw with no grant is from the quota, or is overage.
    """

    day = models.DateField(db_index=True)
    grant = models.ForeignKey(Grant, models.CASCADE, null=True, related_name="+")
    units = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["client", "day"], name="ratelimit_draw")]


class OwnQuota(AccountRow):
    """The amount of one client's calendar quota, in place of its tier's."""

    units = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["client", "rule", "unit"], name="ratelimit_own_quota")
        ]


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
    """The id of a settlement that has been saved, or of a grant that release 0.3 has made."""

    key = models.CharField(max_length=32, primary_key=True)
    at = models.FloatField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.key


class Milestone(models.Model):
    """A share of a quota that a client has used. Its key lets only one worker announce it."""

    key = models.CharField(max_length=80, primary_key=True)
    details = models.JSONField()
    is_announced = models.BooleanField(default=False, db_index=True)
    expires_at = models.FloatField(db_index=True)

    class Meta:
        default_permissions = ()
        required_db_features = NEEDS_JSON

    def __str__(self) -> str:
        return self.key


def of_clients(
    rows: models.QuerySet[Row], clients: Collection[str]
) -> Iterator[models.QuerySet[Row]]:
    """These clients' rows, in as many queries as it takes."""
    return (rows.filter(client__in=some) for some in in_batches(sorted(clients)))


def in_batches(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))


@receiver(renamed, sender=Tier)
def _follow_tier(row: Tier, using: str, **kwargs: Any) -> None:
    Usage.objects.using(using).filter(tier=row.last_name).update(tier=row.name)
