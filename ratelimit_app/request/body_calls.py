"""Requests that count several times: a batch of calls, or a body that can be read in two ways."""

from collections import Counter
from functools import cache, partial
from typing import TYPE_CHECKING

from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Rejection
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.rules.meters import Meter, MeterKind
from ratelimit_app.rules.rule import REQUESTS, Rule
from ratelimit_app.stores.base import Charge
from ratelimit_app.stores.steps import Steps

if TYPE_CHECKING:
    from ratelimit_app.request.route import Route
    from ratelimit_app.request.ticket import Ticket


def spread(charges: list[Charge], caller: Caller) -> list[Charge]:
    """Charge each client that a call names, once for each such call."""
    calls_of = cache(partial(_calls_by_client, caller))
    return [
        (_times(meter, calls), client)
        for meter, _ in charges
        for client, calls in calls_of(meter.rule).items()
    ]


def note_cost(ticket: "Ticket", route: "Route", request: Incoming) -> None:
    """Tell the ledger, and a later `charge` or `settle`, what a batch has paid."""
    if not ticket.caller.calls:
        return
    for rule in route.rules:
        if rule.reads_body and _pays_by_call(rule):
            cost = rule.cost * min(_calls_by_client(ticket.caller, rule).values(), default=0)
            ticket.note_asked(rule, cost)
            if ticket.decision.allowed:
                ticket.note_paid(rule, cost, ticket.now)


def refuse_unreadable(ticket: "Ticket", route: "Route", request: Incoming) -> Steps[None] | None:
    """Refuse a body that is past the bounds on reading. It could hide any number of calls."""
    if not request.unreadable:
        return None
    rules = (rule for rule in route.enforced if rule.protects_account or not ticket.is_exempt)
    names = tuple(rule.name for rule in rules if rule.reads_body)
    return ticket.reject(Rejection(413, names, request.unreadable)) if names else None


def refuse_mixed_costs(ticket: "Ticket", route: "Route", request: Incoming) -> Steps[None] | None:
    """Refuse a batch whose calls spend one unit from different budgets.

    A view reports one cost for a request, so each budget would be billed for the whole batch.
    """
    if not ticket.caller.calls:
        return None
    priced = [rule for rule in route.enforced if rule.reads_body and rule.unit != REQUESTS]
    for unit in {rule.unit for rule in priced}:
        rules = [rule for rule in priced if rule.unit == unit]
        budgets = {
            tuple((r, call.client(r.key)) for r in rules if call.lacks.isdisjoint(r.conditions))
            for call in ticket.caller.each_call()
        }
        if len(budgets - {()}) > 1:
            detail = f"These calls spend {unit} from different budgets. Send them separately."
            return ticket.reject(Rejection(400, tuple(rule.name for rule in rules), detail))
    return None


def _calls_by_client(caller: Caller, rule: Rule) -> Counter[str]:
    counts: Counter[str] = Counter()
    for call in caller.each_call() if rule.reads_body else [caller]:
        if call is caller or call.lacks.isdisjoint(rule.conditions):
            counts.update({read.client(rule.key): 1 for read in call.as_read(rule.key)})
    return counts


def _times(meter: Meter, calls: int) -> Meter:
    is_once = (
        calls == 1
        or meter.kind in (MeterKind.SLOTS, MeterKind.LOCK)
        or not _pays_by_call(meter.rule)
    )
    return meter if is_once else meter.but(cost=meter.cost * calls)


def _pays_by_call(rule: Rule) -> bool:
    """Whether each call of a batch pays the rule's cost. Other rules spend after the view."""
    return rule.spends_on_admission and not rule.is_guard
