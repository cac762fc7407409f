"""What one request adds to the ledger."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, tzinfo
from functools import lru_cache
from typing import Any, NamedTuple

from ratelimit_app.features.usage.ledger import (
    Account,
    Customer,
    Ledger,
    LedgerEntry,
    PassedShare,
    Window,
)
from ratelimit_app.features.usage.receipts import Receipt
from ratelimit_app.process.publication import QUOTA_WARNINGS
from ratelimit_app.request.route import Route
from ratelimit_app.request.state import RequestState
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.calendar import THE_FIRST, day_of, midnight
from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind
from ratelimit_app.rules.rates import DAY, MONTH
from ratelimit_app.rules.rule import AUTHENTICATED, Rule
from ratelimit_app.stores.base import Op, Reading

_QUARTER_HOUR = 900  # In every time zone, a day starts on one.


@dataclass(slots=True)
class _Payment:
    """What the request has paid to one rule."""

    account: Account
    customer: Customer
    key: str
    uncounted: frozenset[str]  # The rule's counters that this caller's limits do not spend from.
    meters: tuple[Meter, ...]
    plans: Mapping[str, tuple[Meter, ...]]  # If the tier is unknown: what each tier would give.
    by_day: dict[date, int] = field(default_factory=dict)

    @property
    def total(self) -> int:
        return sum(self.by_day.values())


class InLedger(NamedTuple):
    """How the ledger keeps one rule's usage."""

    name: str
    counters: frozenset[str]  # Those of the rule's calendar quotas, in any tier.


class UsageRecorder(RequestState):
    """Passes each of a request's payments to the ledger."""

    def __init__(self, ledger: Ledger, zone: tzinfo) -> None:
        self.payments: dict[Rule, _Payment] = {}
        self._ledger = ledger
        self._zone = zone
        self._shares: Sequence[float] = ()  # Of a quota: those that the site is told of.
        self._readings: Sequence[Reading] = ()
        self._now = 0.0
        self._is_closed = False

    def open(
        self, rules_with_ledger: Mapping[Rule, InLedger], ticket: Ticket, route: Route
    ) -> None:
        """Start a payment for each of these rules, which have just admitted the request."""
        caller = ticket.caller
        self._shares = route.rulebook.lists.get(QUOTA_WARNINGS, ())
        is_unsure = caller.is_tier_unknown and not caller.chosen_tier
        by_tier = _meters_by_tier(route, ticket) if is_unsure else {}
        for rule, kept in rules_with_ledger.items():
            if (owner := caller.billed_as(rule.key)) is None:
                continue
            own = (r.meter for r in ticket.readings if r.meter.rule is rule)
            meters = tuple(meter for meter in own if meter.kind is not MeterKind.LOCK)
            client = caller.clients.get(rule.key[0])
            anchor = (client and client.anchor) or THE_FIRST
            self.payments[rule] = _Payment(
                Account(caller.client(rule.key), kept.name, rule.unit),
                Customer(str(owner), caller.tier_under(rule.key), anchor.toordinal()),
                rule.key[0],
                kept.counters - {meter.counter for meter in meters},
                meters,
                {tier: tuple(m for m in each if m.rule is rule) for tier, each in by_tier.items()},
            )
            if rule.spends_on_admission and ticket.op is Op.SPEND:
                self.paid(rule, rule.cost, ticket.now)

    def paid(self, rule: Rule, total: int, now: float) -> None:
        """Make this the request's whole cost. A refund comes off the days that were billed."""
        if (payment := self.payments.get(rule)) is None:
            return
        more = total - payment.total
        if more > 0:
            self._add(payment, _day(int(now) // _QUARTER_HOUR, self._zone), more)
        elif more < 0:
            for day in sorted(payment.by_day, reverse=True):
                refund = min(-more, payment.by_day[day])
                self._add(payment, day, -refund)
                more += refund

    def correct(
        self, units: int, before: Sequence[Reading], now: float, receipt: Receipt, once: str
    ) -> None:
        """Bill only this difference to what an earlier call has paid. It may be negative.

        A refund comes off the day of that call, and off its overage, if the receipt has those.
        """
        paid_at = receipt.at / MICROSECONDS
        is_dated = units < 0 and paid_at
        day = _day(int(paid_at if is_dated else now) // _QUARTER_HOUR, self._zone)
        for rule, payment in self.payments.items():
            payment.by_day[day] = units
            customer = _customer_on(day, payment)
            then = receipt.overage
            if then and then[1] <= day.toordinal() < then[2] and (is_dated or not customer.overage):
                customer = customer._replace(overage=then)
            entry = LedgerEntry(payment.account, day, customer, units, units, once=once)
            own = [r for r in before if r.meter.rule is rule and r.meter.ledger]
            if is_dated:
                entry.counted_since = paid_at
            elif own and all(r.remaining and not r.outage for r in own):
                # A counter never goes below zero, so its ledger total must not either.
                entry.counted = max(units, min(r.remaining - r.meter.capacity for r in own))
            self._ledger.add_apart(entry)

    def note(self, readings: Sequence[Reading], now: float) -> None:
        """Remember how the client's quotas stand after the latest payment."""
        self._readings = readings
        self._now = now
        if self._is_closed:
            self._conclude()

    def recorded(self, ticket: Ticket) -> None:
        self.note(ticket.readings, ticket.now)

    def cancelled(self) -> None:
        self.closed()
        self.payments = {}
        self._readings = ()
        self._is_closed = False

    def settled(self) -> None:
        self.closed()

    def closed(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._conclude()

    def _add(self, payment: _Payment, day: date, units: int) -> None:
        payment.by_day[day] = payment.by_day.get(day, 0) + units
        self._ledger.add(payment.account, day, _customer_on(day, payment), units)

    def _conclude(self) -> None:
        """Mark the counters that lack this usage, and note any milestones."""
        for payment in self.payments.values():
            if payment.by_day:
                for counter in payment.uncounted:
                    self._ledger.mark_for_restore((payment.account.client, counter))
        if not self._shares:
            return
        for reading in self._readings:
            meter = reading.meter
            is_used_up = reading.remaining < meter.rule.cost or not meter.capacity
            used = 1 if is_used_up else (meter.capacity - reading.remaining) / meter.capacity
            is_near = used >= self._shares[0]
            if is_near and meter.rule in self.payments and is_quota(meter) and not reading.short:
                self._note_milestones(reading, [share for share in self._shares if share <= used])

    def _note_milestones(self, reading: Reading, shares: Iterable[float]) -> None:
        meter = reading.meter
        rule = meter.rule
        payment = self.payments[rule]
        if payment.total <= 0 or reading.outage or (rule.has_tiers and payment.plans):
            return
        ends = window_end(meter, self._now)
        renews_at = ends if meter.kind is MeterKind.FIXED_WINDOW else None
        size = "" if rule.adaptive else meter.capacity  # A larger plan has milestones of its own.
        for share in shares:
            key = f"{reading.client} {meter.counter} {size} {round(share, 3)} {ends:.0f}"
            if not self._ledger.has_passed(key):
                words = (payment.customer.owner, rule.name, rule.unit, share, meter.capacity)
                self._ledger.note(PassedShare(key, *words, renews_at, ends))


def is_quota(meter: Meter) -> bool:
    return meter.period.seconds >= DAY and meter.kind not in (
        MeterKind.LOCK,
        MeterKind.LEAKY_BUCKET,
    )


def quota_of(meters: Iterable[Meter]) -> Meter | None:
    """Of one rule's meters, the one that takes grants: its longest calendar quota."""
    quotas = (meter for meter in meters if meter.follows_calendar)
    return max(quotas, key=lambda meter: meter.period.seconds, default=None)


def window_end(meter: Meter, now: float) -> float:
    """The Unix time at which the meter's present period ends."""
    if edges := meter.edges(now):
        return edges[1] / MICROSECONDS
    return (now // meter.period.seconds + 1) * meter.period.seconds


@lru_cache(maxsize=4096)
def _terms(meters: tuple[Meter, ...], day: date) -> tuple[Any, Any, Any]:
    """The `quota`, `overage` and `window` that these meters give a `Customer` on this day."""
    longest = max(filter(is_quota, meters), key=lambda meter: meter.period.seconds, default=None)
    if longest is None:
        return None, None, None
    days = 0 if longest.period == MONTH else longest.period.seconds // DAY
    overage = next((meter for meter in meters if meter.admits_overage), None)
    return (longest.plan_amount, days), _window(overage, day), _window(quota_of(meters), day)


def _window(meter: Meter | None, day: date) -> Window | None:
    return (meter.plan_amount, *meter.days(midnight(day, meter.zone))) if meter else None


def _customer_on(day: date, payment: _Payment) -> Customer:
    """The payment's customer, with the terms that its limits give it on this day."""
    owner, tier, anchor, *_ = payment.customer
    if not payment.plans:
        return Customer(owner, tier, anchor, *_terms(payment.meters, day))
    plans = tuple((tier, *_terms(meters, day)) for tier, meters in payment.plans.items())
    return Customer(owner, "", anchor, plans=plans, key=payment.key)


def _meters_by_tier(route: Route, ticket: Ticket) -> dict[str, list[Meter]]:
    """The limits that this caller would have in each tier that the route's rules have rows for."""
    if ticket.is_exempt:
        return {AUTHENTICATED: []}
    caller = ticket.caller
    tiers = {AUTHENTICATED, *(row.tier for rule in route.rules for row in rule.limits if row.tier)}
    return {
        tier: [
            meter
            for meter, _ in route.charges(replace(caller, chosen_tier=tier, is_tier_unknown=False))
            if meter.kind is not MeterKind.LOCK
        ]
        for tier in sorted(tiers)
    }


@lru_cache(maxsize=16)
def _day(quarter_hour: int, zone: tzinfo) -> date:
    return day_of(quarter_hour * _QUARTER_HOUR, zone)
