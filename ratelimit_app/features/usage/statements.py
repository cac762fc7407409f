"""How a client stands with one limit, with what only the ledger knows of it."""

from dataclasses import dataclass
from datetime import date
from functools import cached_property

from django.db.models import QuerySet, Sum

from ratelimit_app.features.usage.ledger import Account
from ratelimit_app.features.usage.models import DailyUsage, Grant, OwnQuota
from ratelimit_app.models.database import primary
from ratelimit_app.rules.calendar import day_of
from ratelimit_app.rules.meters import MICROSECONDS
from ratelimit_app.stores.base import Reading


@dataclass
class Statement:
    """A store's reading of one limit. The ledger's figures are read when they are first needed."""

    reading: Reading
    now: int  # Microseconds.

    @property
    def rate(self) -> str:
        """What each renewal brings, which leaves out granted units."""
        meter = self.reading.meter
        return meter.but(amount=meter.renewed_amount, extra=0).rate

    @property
    def used(self) -> int:
        meter = self.reading.meter
        remaining = self.reading.remaining
        used = max(0, meter.capacity - remaining)
        # A store does not say how far past the limit a client is.
        return max(used, self.billed["counted"]) if meter.ledger and not remaining else used

    @property
    def needs_grant(self) -> bool:
        """Whether it refuses, and will go on refusing after a renewal or a reset."""
        meter = self.reading.meter
        return bool(self.reading.short) and meter.takes_grants and meter.cost > meter.renewed_amount

    @cached_property
    def billed(self) -> dict[str, int]:
        """The sums of the days in a calendar quota's window."""
        first, _ = self.reading.meter.days(self.now / MICROSECONDS)
        days = DailyUsage.objects.using(primary()).filter(day__gte=date.fromordinal(first))
        sums = days.filter(**self._account._asdict()).aggregate(
            counted=Sum("counted"), overage=Sum("overage"), granted=Sum("granted")
        )
        return {name: int(total or 0) for name, total in sums.items()}

    @cached_property
    def balance(self) -> int | None:
        """The granted units that are left. None unless this is the quota that takes grants."""
        meter = self.reading.meter
        today = day_of(self.now / MICROSECONDS, meter.zone)
        return balance_of(self._account, today) if meter.takes_grants else None

    @cached_property
    def own_quota(self) -> int | None:
        rows = OwnQuota.objects.using(primary()).filter(**self._account._asdict())
        return rows.values_list("units", flat=True).first()

    @property
    def _account(self) -> Account:
        return Account(self.reading.client, self.reading.meter.ledger, self.reading.meter.rule.unit)


def running_grants(account: Account, today: date) -> QuerySet[Grant]:
    rows = Grant.objects.using(primary()).filter(**account._asdict(), units__gt=0)
    return rows.exclude(ends__lte=today).order_by("pk")


def balance_of(account: Account, today: date) -> int:
    return sum(each.unused for each in running_grants(account, today))
