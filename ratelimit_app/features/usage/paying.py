"""`api.charge` and `api.settle`, for a Django request."""

import logging
from typing import Any

from ratelimit_app.callers.drf import is_api_view
from ratelimit_app.features.usage import costs
from ratelimit_app.frameworks import drf, ninja
from ratelimit_app.frameworks.django import routing
from ratelimit_app.frameworks.django.joining import open_visit, ticket_to_pay
from ratelimit_app.frameworks.django.refusals import as_exception
from ratelimit_app.process.runtime import current
from ratelimit_app.request.decide import Terms
from ratelimit_app.request.decision import NO_LIMITS, Decision
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules import values
from ratelimit_app.rules.rule import MAX_QUEUE_SECONDS, REQUESTS
from ratelimit_app.stores.steps import Steps

logger = logging.getLogger("ratelimit_app")


def charge(request: Any, cost: int, unit: str = REQUESTS) -> Decision:
    """Make this request cost `cost` in all. If that does not fit, the view ends with a 429."""
    return current().engine.drive(_charge(request, cost, unit, max_wait=None))


async def acharge(request: Any, cost: int, unit: str = REQUESTS) -> Decision:
    return await current().engine.adrive(_charge(request, cost, unit, MAX_QUEUE_SECONDS))


def settle(request: Any, cost: int, unit: str = REQUESTS) -> Decision:
    """Make `cost` the request's true cost in all. Refund the rest, or spend past the limit."""
    return current().engine.drive(_settle(request, cost, unit))


async def asettle(request: Any, cost: int, unit: str = REQUESTS) -> Decision:
    return await current().engine.adrive(_settle(request, cost, unit))


def _charge(request: Any, cost: int, unit: str, max_wait: float | None) -> Steps[Decision]:
    unit = values.unit(unit)
    cost = values.valid_cost(cost, may_be_refused=unit == REQUESTS)
    if (ticket := (yield from _ticket(request, "charge", unit, max_wait))) is None:
        return NO_LIMITS
    decision = yield from costs.charge(ticket, cost, unit, max_wait)
    if not decision.allowed:
        ninja.let_refusals_through(drf.django_request(request))
        # In a streamed body, no exception handler of DRF's is left to catch it.
        visit = open_visit(request)
        match = visit and visit.request.resolver_match
        in_api_view = bool(visit and (visit.api_view or (match and is_api_view(match.func))))
        raise as_exception(decision, in_api_view)
    return decision


def _settle(request: Any, cost: int, unit: str) -> Steps[Decision]:
    unit = values.unit(unit)
    cost = values.valid_cost(cost)
    if (ticket := (yield from _ticket(request, "settle", unit, 0))) is None:
        return NO_LIMITS
    decision = yield from costs.settle(ticket, cost, unit)
    if ticket.is_recorded:  # The response has begun, so nothing else will save this.
        yield from current().save_if_need_be()
    return decision


def _ticket(request: Any, call: str, unit: str, max_wait: float | None) -> Steps[Ticket | None]:
    """The ticket that the call pays on. None, with a warning, if the call can do nothing."""
    request = drf.django_request(request)
    runtime = current()
    if visit := open_visit(request):
        yield from visit.apply_shadow_rules(Terms(max_wait))
    ticket, is_late = ticket_to_pay(request)
    if is_late and call == "charge":
        problem = "came after the response had closed, and was ignored"
    elif (
        unit == REQUESTS
        or not runtime.config.enabled
        or (ticket and (ticket.is_exempt or any(rule.unit == unit for rule in ticket.rules)))
    ):
        return ticket
    else:
        problem = f"did nothing, because no rule in the unit {unit!r} applies"
    route = routing.name_of_view(request.resolver_match)
    if runtime.warnings.take((call, route, problem)) is not None:
        logger.warning("api.%s in %s %s.", call, route or "a view", problem)
    return None
