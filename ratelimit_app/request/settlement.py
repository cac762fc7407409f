"""Charges that come after the decision, when a request's outcome is known."""

from collections import defaultdict
from collections.abc import Collection

from ratelimit_app.request.decision import Decision, Reading
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.meters import Kind, Meter, Phase
from ratelimit_app.rules.rates import MAX_AMOUNT
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import Call, Charge, Op
from ratelimit_app.stores.steps import Steps


def count_status(ticket: Ticket, statuses: Collection[int]) -> Steps[None]:
    """Spend from the rules that count these statuses. This is never refunded."""
    for rule in ticket.rules:
        if rule.statuses and any(map(rule.counts_status, statuses)):
            ticket.note_asked(rule, rule.cost)
    charges = [
        (meter.but(phase=Phase.SPEND), reading.client)
        for reading in ticket.readings
        if (meter := reading.meter).phase is Phase.TEST
        and meter.kind is not Kind.LOCK
        and any(map(meter.rule.counts_status, statuses))
        and meter.rule.name not in ticket.decision.shadowed_by
    ]
    if charges:
        yield from ticket.charge(charges)
    # The bill also has the rules that do not limit this caller.
    billed = ticket.bill.lines if ticket.bill else ()
    counting = {meter.rule for meter, _ in charges}
    counting.update(rule for rule in billed if any(map(rule.counts_status, statuses)))
    for rule in counting:
        ticket.note_paid(rule, rule.cost, ticket.now)
    ticket.keep(counting)


def count_again(ticket: Ticket, rules: Collection[Rule], times: int) -> Steps[None]:
    """Spend from these rules so many more times, even past their limits."""
    charges = [
        (
            meter.but(cost=meter.countable(min(meter.cost * times, MAX_AMOUNT)), phase=Phase.SPEND),
            reading.client,
        )
        for reading in ticket.readings
        if (meter := reading.meter).rule in rules and meter.spends and not reading.short
    ]
    if charges:
        yield from ticket.charge(charges)


def lock_if_run_out(ticket: Ticket, rules: Collection[Rule]) -> Steps[None]:
    """Start the lockouts of those rules that this request has used up."""
    by_client: defaultdict[tuple[Rule, str], list[Reading]] = defaultdict(list)
    for reading in ticket.readings:
        if (rule := reading.meter.rule) in rules and rule.lockout:
            by_client[rule, reading.client].append(reading)
    for (rule, client), own in by_client.items():
        if any(r.meter.spends and r.remaining < rule.cost for r in own):
            own.sort(key=lambda reading: reading.meter.kind is not Kind.LOCK)
            tests = [(r.meter.but(phase=Phase.TEST, cost=_one_use(r.meter)), client) for r in own]
            reply = yield Call(Op.SPEND, tests)
            ticket.lock_checks += (Decision(reply.readings, reply.now),)


def _one_use(meter: Meter) -> int:
    return 1 if meter.kind is Kind.LOCK else meter.rule.cost


def used_before(ticket: Ticket, rule: Rule) -> list[Charge]:
    """The rule's counters that held something before this request."""
    return [
        (meter, reading.client)
        for reading in ticket.readings
        if (meter := reading.meter).rule is rule and reading.remaining + meter.cost < meter.capacity
    ]
