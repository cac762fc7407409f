"""Rules by address that have waited for the user.

Their refusal must be the same for right and wrong credentials, or a refused client could go on
guessing passwords.
"""

from ratelimit_app.request.decision import Decision
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import Need
from ratelimit_app.stores.base import Op
from ratelimit_app.stores.steps import Steps


def hide_caller(ticket: Ticket) -> None:
    """Leave the rules that need the user out of the answer, if a rule by address has refused."""
    if _refuses_address(ticket.decision):
        ticket.decision = ticket.decision.before_authentication()
        ticket.is_rejected = True


def expects_refusal(ticket: Ticket, route: Route, later: Route, known: Need) -> bool:
    """Whether a rule by address that waits for the user has just refused this address."""
    cache = ticket.engine.refusal_cache
    if not cache.readings or ticket.is_exempt or not ticket.decision.allowed:
        return False
    early = later.without_user
    is_known = max(ticket.earliest, *(rule.need for rule in early.rules)) <= known
    if not is_known or ticket.op is not Op.SPEND or route.postpones(ticket):
        return False
    return cache.expects_refusal(early.charges(ticket.caller))


def forget_if_admitted(ticket: Ticket, later: Route) -> None:
    """Forget a cached refusal that has ended early, so that the rules share one call again."""
    if ticket.decision.allowed:
        ticket.engine.refusal_cache.forget(later.without_user.charges(ticket.caller))


def reject_caller(
    ticket: Ticket, route: Route, request: Incoming, rejection: Decision
) -> Steps[None]:
    """Refuse a caller for who it is, unless a rule by address that has waited refuses as well."""
    waiting = route.stage(ticket, Need.USER).due.without_user
    has_waited = any(rule.is_by_address for rule in waiting.rules) and not ticket.is_exempt
    if has_waited and request.has_credentials():
        charges = waiting.charges(ticket.caller)
        if _refuses_address((yield from ticket.engine.look(charges, Op.LOOK))):
            yield from ticket.spend(waiting, charges, 0, None)  # This may start a lockout.
            hide_caller(ticket)
    if not ticket.is_rejected:
        yield from ticket.reject(rejection)


def _refuses_address(decision: Decision) -> bool:
    return any(reading.meter.rule.is_by_address for reading in decision.refusing)
