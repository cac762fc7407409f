"""Rules that count statuses. They are tested before the view, and spend after it."""

from typing import TYPE_CHECKING

from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.state import RequestState
from ratelimit_app.rules.meters import MeterKind, Phase
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import Reading
from ratelimit_app.stores.steps import Steps

if TYPE_CHECKING:
    from ratelimit_app.request.ticket import Ticket

_BAD_CREDENTIALS = (401, 403)


class StatusCount(RequestState):
    """Spends from the rules that count the response's status. That is never refunded."""

    def __init__(self) -> None:
        self._counted: set[Rule] = set()

    def count(self, ticket: "Ticket", request: Incoming, status: int | None) -> Steps[None] | None:
        if status is None or not ticket.decision.allowed:
            return None
        rules = [
            rule
            for rule in ticket.rules
            if rule.statuses and (status >= 400 or not rule.counts_only_failures)
            if rule not in self._counted
        ]
        return self._spend(ticket, request, status, rules) if rules else None

    def _spend(
        self, ticket: "Ticket", request: Incoming, status: int, rules: list[Rule]
    ) -> Steps[None]:
        statuses = yield from request.statuses(status, rules)
        rules = [rule for rule in rules if any(map(rule.counts_status, statuses))]
        self._counted.update(rules)
        _take_up_untested(ticket)
        if ticket.engine.find_repeats:
            repeats = yield from ticket.engine.find_repeats(ticket, request, rules)
            rules = [rule for rule in rules if rule not in repeats]
        for rule in rules:
            ticket.note_asked(rule, rule.cost)
        rules = [rule for rule in rules if rule.name not in ticket.decision.shadowed_by]
        charges = [
            (meter.but(phase=Phase.SPEND), reading.client)
            for reading in ticket.readings
            if (meter := reading.meter).rule in rules and meter.kind is not MeterKind.LOCK
        ]
        if charges:
            yield from ticket.charge(charges)
        for rule in rules:
            ticket.note_paid(rule, rule.cost, ticket.now)
        ticket.keep(rules)
        # Such a rule will refuse the address before anyone is known, so support needs the name now.
        is_by_address = any(rule.is_by_address and rule.counts_only_failures for rule in rules)
        if charges and is_by_address and status not in _BAD_CREDENTIALS:
            yield from request.name(ticket.caller) or ()


def _take_up_untested(ticket: "Ticket") -> None:
    """Give the limits that were not tested the readings of a client that has used nothing."""
    if ticket.untested:
        unused = [Reading(meter, client, 0, meter.capacity, 0) for meter, client in ticket.untested]
        ticket.take_up(unused, ticket.decision.now)
        ticket.untested = ()
