"""The one way in which rules are applied. Every entry point calls `decide`."""

from collections.abc import Callable
from typing import NamedTuple

from ratelimit_app.request import by_address
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.rule import MAX_QUEUE_SECONDS
from ratelimit_app.stores.base import Charge
from ratelimit_app.stores.steps import Steps


class Terms(NamedTuple):
    """How an entry point wants its charges made."""

    max_wait: float | None = None  # In a leaky bucket's queue; see `Ticket.charge_in_turn`.
    adjust: Callable[[list[Charge]], list[Charge]] | None = None  # Changes costs, or drops meters.
    now: int | None = None  # In place of the store's clock.


SYNC = Terms()
ASYNC = Terms(max_wait=MAX_QUEUE_SECONDS)


def decide(
    ticket: Ticket, route: Route, request: Incoming, terms: Terms, known: Need = Need.USER
) -> Steps[Route | None]:
    """Apply the rules that are due when this much is known. Returns those that still wait."""
    if route.steps[known]:
        yield from run_steps(ticket, route, request, known)
    due, later, _ = route.stage(ticket, known)
    yield from _apply(ticket, due, request, terms)
    if later.mixes_address_and_user and by_address.expects_refusal(ticket, route, later, known):
        # It would not depend on the caller, so it need not cost an authentication.
        yield from _apply(ticket, later.without_user, request, terms)
        by_address.forget_if_admitted(ticket, later)
        later = route.stage(ticket, known).later
    if ticket.is_rejected:
        return None
    if not ticket.decision.allowed and due.mixes_address_and_user:
        by_address.hide_caller(ticket)
    if not ticket.decision.allowed and later.enforced and route.postpones(ticket):
        yield from ticket.start_again_without_postponing()
        return (yield from decide(ticket, route, request, terms, known))
    return later


def _apply(ticket: Ticket, due: Route, request: Incoming, terms: Terms) -> Steps[None]:
    for step in due.before_spending:
        if not ticket.is_rejected:
            yield from step(ticket, due, request) or ()
    if due.rules and not ticket.is_rejected:
        charges = due.charges(ticket.caller)
        if ticket.is_exempt:
            charges = [charge for charge in charges if charge[0].rule.protects_account]
        if terms.adjust:
            charges = terms.adjust(charges)
        yield from ticket.spend(due, charges, terms.max_wait, terms.now)  # From all, or from none.
        for step in due.after_spending:
            yield from step(ticket, due, request) or ()


def decide_all(ticket: Ticket, route: Route, request: Incoming, terms: Terms) -> Steps[None]:
    """For an entry point with one chance. The caller is identified only if that is still needed."""
    later = yield from decide(ticket, route, request, terms, Need.VIEW)
    if later and ticket.decision.allowed and (later.rules or route.caller_checks):
        yield from decide(ticket, route, request, terms)


def run_steps(ticket: Ticket, route: Route, request: Incoming, known: Need) -> Steps[None]:
    """Read the key's values and identify the caller. A step may exempt or reject the request."""
    for step in route.steps[known]:
        if not ticket.is_rejected:
            yield from step(ticket, route, request) or ()
