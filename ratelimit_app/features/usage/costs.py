"""A request's own cost: what the view charges before its work, and settles after it."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from ratelimit_app.features.usage.record import UsageRecorder
from ratelimit_app.features.usage.steps import spare_quotas
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.meters import MICROSECONDS, MeterKind, Phase
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.values import valid_cost
from ratelimit_app.stores.base import Call, Charge, Op, Reading, Reply
from ratelimit_app.stores.steps import Steps


def charge(ticket: Ticket, cost: int, unit: str, max_wait: float | None) -> Steps[Decision]:
    """Spend what is missing for the request to have paid `cost` to each rate, if that fits."""
    for rule in _rules_in(ticket, unit):
        ticket.note_asked(rule, max(cost, ticket.asked.get(rule, rule.cost_on_admission)))
    rules = _admitting(ticket, unit)
    whole = [(r.meter.but(cost=cost, phase=Phase.BOTH), r.client) for r in _rates(ticket, rules)]
    rest = spare_quotas(ticket.caller, _still_to_pay(ticket, whole))
    if rest:
        before = ticket.decision
        yield from ticket.charge_in_turn(rest, max_wait)
        if not ticket.decision.allowed:
            return (yield from _refusal(ticket, whole, before))
    for rule in rules:
        if ticket.decision.allowed and cost > ticket.paid(rule):
            ticket.note_paid(rule, valid_cost(cost), ticket.now)
    decision = _in_unit(ticket.decision, unit)
    paid = max(map(ticket.paid, rules), default=0)
    return copy(decision).with_receipt(paid, ticket.now) if decision.allowed else decision


def settle(ticket: Ticket, cost: int, unit: str) -> Steps[Decision]:
    """Make `cost` what the request has paid to each rate, even past the limit.

    It is a single step, so a request that is cancelled meanwhile has still settled.
    """
    for rule in _rules_in(ticket, unit):
        ticket.note_asked(rule, cost)
    rules = _admitting(ticket, unit)
    changes = [change(r, cost, ticket.paid(r.meter.rule)) for r in _rates(ticket, rules)]
    ticket.keep(rules)
    for rule in rules:
        ticket.note_paid(rule, cost, ticket.engine.clock.time())
    if not any(units for _, units in changes):
        return _in_unit(Decision(as_served(ticket.readings), ticket.decision.now), unit)

    less = {(client, meter.counter): -units for (meter, client), units in changes if units < 0}
    return (yield from pay_difference(ticket, changes, ticket.refund_calls(less)))


def change(reading: Reading, cost: int, paid: int) -> tuple[Charge, int]:
    """The reading's counter, with the units that it must gain to go from `paid` to `cost`."""
    meter = reading.meter
    return (meter, reading.client), meter.countable(cost) - meter.countable(paid)


def pay_difference(
    ticket: Ticket, changes: Sequence[tuple[Charge, int]], refunds: list[Call]
) -> Steps[Decision]:
    """Make the refunds, spend the changes that are above zero, and read what is then left."""
    more = [(m.but(cost=units, phase=Phase.SPEND), c) for (m, c), units in changes if units > 0]
    usual = [(m.but(cost=m.rule.cost, phase=Phase.TEST), c) for (m, c), _ in changes]
    calls = [*refunds, *([Call(Op.SPEND, more)] if more else []), Call(Op.LOOK, usual)]
    replies: list[Reply] = yield calls
    if more:
        ticket.receipts += (replies[-2],)
    left = as_served(replies[-1].readings)
    now = replies[-1].now
    if ticket.decision.allowed:
        ticket.take_up(left, now)
    if record := ticket.states.get(UsageRecorder):
        record.note(ticket.readings if ticket.decision.allowed else left, now / MICROSECONDS)
    return Decision(left, now)


def _rules_in(ticket: Ticket, unit: str) -> list[Rule]:
    return [rule for rule in ticket.rules if rule.unit == unit and not rule.is_guard]


def _admitting(ticket: Ticket, unit: str) -> list[Rule]:
    """The rules of this unit that have admitted the request."""
    return [r for r in _rules_in(ticket, unit) if r.name not in ticket.decision.shadowed_by]


def _rates(ticket: Ticket, rules: Sequence[Rule]) -> list[Reading]:
    """The readings of these rules' rates, except those of a throttle with its own clock."""
    timed = {r.meter.rule for each in ticket.receipts if each.has_own_clock for r in each.readings}
    return [
        reading
        for reading in ticket.readings
        if (meter := reading.meter).rule in rules
        and meter.rule not in timed
        and meter.kind not in (MeterKind.SLOTS, MeterKind.LOCK)
    ]


def _still_to_pay(ticket: Ticket, whole: Sequence[Charge]) -> list[Charge]:
    rest = []
    for meter, client in whole:
        paid = ticket.paid(meter.rule)
        if meter.can_never_fit:
            rest.append((meter, client))
        elif meter.cost > paid:
            # In a leaky bucket, a request that has paid has its turn; the rest delays those behind.
            phase = Phase.SPEND if meter.kind is MeterKind.LEAKY_BUCKET and paid else Phase.BOTH
            rest.append((meter.but(cost=meter.cost - paid, phase=phase), client))
    if not rest or any(meter.can_never_fit for meter, _ in rest):  # Such a cost starts no lockout.
        return rest
    rules = {meter.rule for meter, _ in rest}
    locks = (r for r in ticket.readings if r.meter.kind is MeterKind.LOCK and r.meter.rule in rules)
    return [(lock.meter, lock.client) for lock in locks] + rest


def _refusal(ticket: Ticket, whole: Sequence[Charge], before: Decision) -> Steps[Decision]:
    refusal = ticket.decision
    if not refusal.locks:  # A retry will need the whole cost, not only what was missing.
        afresh = yield from ticket.engine.look(whole)
        refusal = refusal if afresh.allowed else afresh
    if ticket.is_recorded:  # The response has begun, so the request stays admitted.
        ticket.decision = before
        ticket.readings = before.everything
    else:
        ticket.decision = refusal
    return refusal


def as_served(readings: Sequence[Reading]) -> list[Reading]:
    return [replace(reading, short=0) for reading in readings]


def _in_unit(decision: Decision, unit: str) -> Decision:
    own = [reading for reading in decision.everything if reading.meter.rule.unit == unit]
    is_whole = not decision.allowed or len(own) == len(decision.everything)
    return decision if is_whole else Decision(own, decision.now)
