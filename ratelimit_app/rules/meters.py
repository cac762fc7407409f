"""A meter is one limit row of one rule, in the form that stores and headers use."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import date, tzinfo
from enum import IntEnum
from functools import lru_cache
from typing import Any

from ratelimit_app.rules.calendar import BillingCalendar, day_of, midnight
from ratelimit_app.rules.limits import Limit
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.rates import (
    MAX_AMOUNT,
    MAX_LOG_AMOUNT,
    MAX_SECONDS,
    MAX_WHOLE,
    Period,
    Rate,
)
from ratelimit_app.rules.rule import ANONYMOUS, FAILED_LOGINS, REQUESTS, Mode, Rule
from ratelimit_app.rules.words import gettext as _

MICROSECONDS = 1_000_000
# An overdraft is forgiven beyond what this time pays off. The number is shared with the Lua script.
LONGEST_OVERDRAFT = 10 * MAX_SECONDS * MICROSECONDS
LEASE = Period(45, "second")  # How long a concurrency slot outlives a worker that was killed.
_QUIET = Period(1, "day")  # How long after a lock its step is remembered.


class MeterKind(IntEnum):
    """How a store counts. The numbers, like `Phase`'s, are shared with the Lua script."""

    CLOSED = 0  # An amount of zero: there is nothing to count.
    TOKEN_BUCKET = 1
    FIXED_WINDOW = 2
    SLIDING_WINDOW = 3
    SLIDING_LOG = 4
    LEAKY_BUCKET = 5
    SLOTS = 6
    LOCK = 7  # A rule's lockout. In a call, it comes before the rule's other meters.


class Phase(IntEnum):
    """Which halves of a decision a meter takes part in: testing, spending, or both."""

    BOTH = 0
    TEST = 1  # Can refuse, and spends nothing.
    SPEND = 2  # Spends, and cannot refuse. For a slot, renews it.
    WATCH = 3  # For a lock: refuses while one lasts, and starts none.


@dataclass(eq=False)
class Meter:
    """One limit, ready for a store to count. It is never changed; `but` makes a variant."""

    rule: Rule
    name: str  # The limit's name in headers.
    counter: str  # The last part of the counter's key.
    kind: MeterKind
    amount: int
    burst: int
    period: Period
    zone: tzinfo
    cost: int = 1
    phase: Phase = Phase.BOTH
    spans_tiers: bool = False  # Rows of other tiers use the same counter.
    ledger: str = ""  # For a calendar quota that can be restored: the rule's name in the ledger.
    calendar: BillingCalendar | None = None  # For a quota of months, if clients have anchors.
    overage: bool = False
    suspects: str = ""  # If the rule tests only clients that have failed: its name among those.
    takes_grants: bool = False  # It is the quota that a client's own amount and grants apply to.
    # For such a quota, as a store has answered: the plan's amount, if the client has another, and
    # how much of that comes from grants, which no renewal brings back.
    plan: int | None = None
    extra: int = 0

    def __post_init__(self) -> None:
        is_leaky = self.kind is MeterKind.LEAKY_BUCKET
        self.shadow = self.rule.mode is Mode.SHADOW
        self.is_hidden = self.shadow or self.kind is MeterKind.LOCK  # Headers leave it out.
        self.spends = self.phase in (Phase.BOTH, Phase.SPEND)
        self.queues = is_leaky and self.burst > 0 and not self.shadow
        # A number for the rule, whose meters spend together or not at all.
        self.group = zlib.crc32(self.rule.name.encode())
        self.largest_cost = self.burst if self.kind is MeterKind.TOKEN_BUCKET else self.amount
        self.admits_overage = self.overage and bool(self.ledger)  # Only what can be billed.
        self.can_never_fit = self.cost > self.largest_cost and not self.admits_overage
        # The most that one client can send at once.
        self.capacity = self.burst + self.cost if is_leaky else self.largest_cost
        # The most use of a token bucket that counts. What a larger row has admitted must be paid
        # off before this row writes over it, but that may take one period at most.
        self.ceiling = self.burst + (max(0, self.amount - self.cost) if self.spans_tiers else 0)
        self.follows_calendar = self.kind is MeterKind.FIXED_WINDOW and self.period.follows_calendar
        self.plan_amount = self.amount if self.plan is None else self.plan
        self.renewed_amount = self.amount - self.extra
        self.needs_ledger = bool(self.ledger or self.calendar)
        # For a meter that prefetches: what must stay the same for a stock to serve it.
        self.stock_terms = (
            (self.rule, self.counter, self.amount, self.burst) if self._prefetches() else None
        )
        # Meters with equal terms get the same answers. Each route has meters of its own.
        sizes = (self.amount, self.burst, self.cost, self.calendar)
        self.terms = (self.rule, self.name, self.counter, self.phase, self.overage, *sizes)
        self.policy = self._policy()
        self.is_in_headers = self.rule.shows_quota and not self.is_hidden
        self.counts_requests = self.rule.unit == REQUESTS

    def _prefetches(self) -> bool:
        if not self.rule.prefetch or self.rule.is_guard or self.shadow or self.can_never_fit:
            return False
        can_prefetch = self.kind in (MeterKind.TOKEN_BUCKET, MeterKind.FIXED_WINDOW)
        return can_prefetch and self.phase is Phase.BOTH

    def _policy(self) -> str:
        """This meter's item in `RateLimit-Policy`."""
        item = f'"{self.name}";q={self.amount}'
        if self.kind is MeterKind.SLOTS:
            return f'{item};qu="concurrent-requests"'
        item += f";w={self.period.seconds}"
        if self.rule.unit != REQUESTS:
            item += f';rl-unit="{self.rule.unit}"'
        return item if self.capacity == self.amount else f"{item};rl-burst={self.capacity}"

    @property
    def rate(self) -> str:
        if self.kind is MeterKind.SLOTS:
            return _("%d at once") % self.amount
        unit = "" if self.rule.unit == REQUESTS else f" {self.rule.unit}"
        return f"{self.amount}{unit}/{self.period}"

    @property
    def steps(self) -> tuple[int, ...]:
        """For a lock: the length of each step, in microseconds."""
        lockout = self.rule.lockout if self.kind is MeterKind.LOCK else ()
        return tuple(step.seconds * MICROSECONDS for step in lockout)

    def edges(self, moment: float) -> tuple[int, ...]:
        """For a calendar window: its start, its end and the next one's end, in microseconds.

        A store picks the first edge after its own time, so the clocks may differ by a day.
        """
        if not self.follows_calendar:
            return ()
        if self.calendar is None:
            return tuple(self.period.edge(moment, self.zone, n) * MICROSECONDS for n in range(3))
        month = self.calendar.month_of(day_of(moment, self.zone))
        days = (*month, self.calendar.after(month).end)
        return tuple(midnight(day, self.zone) * MICROSECONDS for day in days)

    def days(self, moment: float) -> tuple[int, int]:
        """For a calendar window: its first day and the next one's, as ordinals."""
        start, end, _ = (day_of(edge / MICROSECONDS, self.zone) for edge in self.edges(moment))
        return start.toordinal(), end.toordinal()

    def nearest_edge(self, moment: int) -> int:
        """Round to a calendar edge. Stores count a long overdraft in windows of average length."""
        return min(self.edges(moment / MICROSECONDS), key=lambda edge: abs(edge - moment))

    def countable(self, units: int) -> int:
        """Cap the units for a log, which stores each one. More would change no wait."""
        is_log = self.kind is MeterKind.SLIDING_LOG
        return min(units, max(self.amount, MAX_LOG_AMOUNT)) if is_log else units

    def for_client(self, ledger: str, anchor: date | None, takes_grants: bool = False) -> "Meter":
        """This meter for an identified client, whose calendar quotas the ledger can restore."""
        if not self.follows_calendar:
            return self
        is_monthly = self.period.unit == "month"
        months = self.period.count
        calendar = BillingCalendar(anchor, None, months) if anchor and is_monthly else None
        return self.but(ledger=ledger, calendar=calendar, takes_grants=takes_grants)

    def allowing(self, quota: int, limit: int) -> "Meter":
        """This quota for a client that has an amount of its own, or granted units."""
        return self.but(amount=limit, burst=limit, plan=self.plan_amount, extra=limit - quota)

    def scaled(self, factor: float) -> "Meter":
        """This meter with its amounts multiplied. One request always still fits."""
        if factor == 1 or not self.amount or self.kind is MeterKind.LOCK:
            return self

        def scale(size: int, least: int) -> int:
            most = MAX_AMOUNT if self.kind is MeterKind.FIXED_WINDOW else MAX_WHOLE
            return max(min(size, least), min(int(size * factor + 1e-6), most))

        least_burst = 0 if self.kind is MeterKind.LEAKY_BUCKET else self.cost
        return self.but(amount=scale(self.amount, self.cost), burst=scale(self.burst, least_burst))

    def but(self, **changes: Any) -> "Meter":
        """A copy with some fields changed, which reads the same counter."""
        return _variant(self, **changes)


# Cached, because the stores' own caches go by a meter's identity.
_variant: Callable[..., Meter] = lru_cache(maxsize=4096)(replace)


def meters_of(rule: Rule, tier: str, zone: tzinfo, naming: Naming) -> Iterator[Meter]:
    """The meters that hold a caller of this tier: the rule's lock, if any, and then its rows."""
    limits = rule.limits_for(tier)
    # A rule that admits nothing must test everyone, even clients that have never failed.
    is_open = all(row.rate.amount >= rule.cost for row in limits if row.rate)
    suspects = naming.lock(rule) if rule.tests_only_suspects and is_open else ""
    if rule.lockout and not all(limit.unlimited for limit in limits):
        counter = naming.lock(rule)
        # Attempts in flight can fill a login rule, so only a failure starts its lock.
        phase = Phase.WATCH if rule.count == FAILED_LOGINS else Phase.TEST
        sizes = (1, 1, _QUIET, zone)
        yield Meter(
            rule, rule.name, counter, MeterKind.LOCK, *sizes, phase=phase, suspects=suspects
        )
    is_billed = tier != ANONYMOUS and naming.in_ledger(rule) is not None
    for limit in limits:
        if limit.unlimited:
            continue
        rate = limit.rate or Rate(limit.concurrent or 0, LEASE)
        kind = MeterKind[limit.algorithm.name] if limit.algorithm else MeterKind.SLOTS
        usual_burst = 0 if kind is MeterKind.LEAKY_BUCKET else rate.amount
        # A quota of zero counts all the same if the client can be granted units.
        is_counted = rate.amount or (
            is_billed and kind is MeterKind.FIXED_WINDOW and rate.period.follows_calendar
        )
        yield Meter(
            rule=rule,
            name=_policy_name(rule, limit, limits),
            counter=naming.counter(rule, limit),
            kind=kind if is_counted else MeterKind.CLOSED,
            amount=rate.amount,
            burst=usual_burst if limit.burst is None else limit.burst,
            period=rate.period,
            zone=zone,
            cost=1 if kind is MeterKind.SLOTS else rule.cost,
            phase=Phase.BOTH if rule.spends_on_admission else Phase.TEST,
            spans_tiers=len(naming.sharing_rows(rule, limit)) > 1,
            overage=limit.overage,
            suspects=suspects,
        )


def _policy_name(rule: Rule, limit: Limit, limits: tuple[Limit, ...]) -> str:
    """The shortest of `api`, `api.1m` and `api.1m.token_bucket` that is unique for the caller."""
    if len(limits) == 1:
        return rule.name
    periods = [row.counter.partition(".")[0] for row in limits]
    period = limit.counter.partition(".")[0]
    return f"{rule.name}.{period if periods.count(period) == 1 else limit.counter}"
