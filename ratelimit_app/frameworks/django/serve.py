"""A request's way through the middleware."""

from asyncio import CancelledError
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app.frameworks.django import csrf, responses, routing, stages
from ratelimit_app.frameworks.django.ending import end
from ratelimit_app.frameworks.django.refusals import refuse
from ratelimit_app.frameworks.django.target import target_of
from ratelimit_app.frameworks.django.visit import VISIT, Visit
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.decide import Terms, run_steps
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.engine import Respond
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import Need
from ratelimit_app.stores.steps import Steps

_MAY_REDIRECT = (301, 302, 404)
_READS = ("GET", "HEAD", "OPTIONS")


def serve(
    request: HttpRequest, get_response: Callable[[HttpRequest], Any], runtime: Runtime, terms: Terms
) -> Steps[HttpResponseBase]:
    """Take a request through its visit: arrive, reach the view, leave and end."""
    outer = getattr(request, VISIT, None)
    if isinstance(outer, Visit) and outer.stage is not stages.ANSWERED:  # We are listed twice.
        return (yield Respond(get_response, request))  # type: ignore[no-any-return]
    if not runtime.ready:
        yield runtime.get_ready
    target = target_of(request, runtime.engine.routes)
    visit = Visit(request, runtime, target)
    setattr(request, VISIT, visit)
    answer: HttpResponseBase | None = None
    try:
        # 1. Apply the rules that need only the address.
        if visit.stage is stages.WAITING and target.acts_on_arrival:
            yield from visit.arrive(target, target.route, terms)
            if not visit.ticket.decision.allowed:
                answer = yield from refuse(request, visit.ticket.decision)
                return answer

        # 2. Django calls `before_view`, and then the view. Its throttles and decorators join in.
        try:
            response: HttpResponseBase = yield Respond(get_response, request)
        except CancelledError:  # The client has gone, but a sync view runs on in its thread.
            if visit.stage is not stages.IDLE and visit.ticket.slot_id:
                yield _wait_for_thread
            raise

        # 3. If other middleware has answered in place of the view, its rules apply all the same.
        is_unresolved = visit.stage is stages.IDLE and visit.destination is None
        if is_unresolved and target.routes.rulebook.covers_views:
            visit.resolve(routing.resolved(request))
        is_settled = visit.stage is stages.DECIDED and response.status_code not in _MAY_REDIRECT
        if not is_settled and visit.stage is not stages.IDLE:
            response = yield from leave(visit, response, terms)
        answer = response
        return answer
    finally:
        # 4. Count the outcome, and add the headers.
        if visit.stage is stages.IDLE:
            delattr(request, VISIT)
        elif visit.stage is not stages.ANSWERED:
            yield from end(visit, answer)


def before_view(request: HttpRequest, terms: Terms) -> Steps[HttpResponse | None] | None:
    """What is still to be done when the URL has been resolved, if anything."""
    visit = getattr(request, VISIT, None)
    if not isinstance(visit, Visit) or not visit.in_middleware:
        return None
    destination = visit.resolve(request.resolver_match)
    if visit.stage is not stages.WAITING or destination.leaves_all_to_throttle:
        return None
    return visit.reach_view(destination.route, terms)


def leave(visit: Visit, response: HttpResponseBase, terms: Terms) -> Steps[HttpResponseBase]:
    """As the response leaves the middleware: decide, if nothing has. It may be replaced."""
    request = visit.request
    ticket = visit.ticket
    if visit.stage is stages.PATH_DECIDED and visit.whole_route() is not visit.applied:
        visit.stage = stages.WAITING  # The view was not reached, but it has rules.
    must_replace = False
    if ticket.decision.allowed:
        if routing.redirects_to_same_view(request, response):
            yield from _let_redirect_pass(visit, terms)
        elif visit.stage is stages.WAITING:
            yield from _decide_late(visit, response, terms)
        must_replace = not ticket.decision.allowed
    must_hide_caller = visit.stage is stages.ADDRESS_REFUSED
    if must_replace and request.method not in _READS and not 400 <= response.status_code < 500:
        _mark_served(ticket)  # The client must hear that its write was carried out.
    elif must_replace or must_hide_caller:
        if must_hide_caller and visit.before_authentication:
            visit.before_authentication.restore()
        return responses.in_place_of(response, (yield from refuse(request, ticket.decision)))
    return response


def _let_redirect_pass(visit: Visit, terms: Terms) -> Steps[None]:
    """Refund a redirect to the same view. The client pays when it follows the redirect."""
    route = visit.whole_route()
    visit.is_answered = True
    if _has_only_postponed_rules(route, visit.ticket):
        yield from visit.decide_with_caller(route, terms)
    if visit.ticket.decision.allowed:
        yield from visit.ticket.cancel()


def _decide_late(visit: Visit, response: HttpResponseBase, terms: Terms) -> Steps[None]:
    """Apply the rules that still wait, to a request that the site has answered already."""
    ticket = visit.ticket
    route = visit.whole_route()
    visit.is_answered = True
    visit.response = response
    if csrf.has_failed(visit.request, response):
        yield from csrf.refund_values(ticket)
        terms = terms._replace(adjust=partial(csrf.without_values, ticket))
    if ticket.rules and not _has_only_postponed_rules(route, ticket):
        # Guards count the outcome before a refusal here could refund it. They count nothing of a
        # caller who turns out to be on the allow list.
        if not route.stage(ticket, Need.VIEW).due.enforced:
            yield from run_steps(ticket, route, visit, Need.USER)
        yield from ticket.count(visit, response.status_code)
    if (yield from visit.decide_without_caller(route, terms)):
        yield from visit.decide_with_caller(route, terms)


def _has_only_postponed_rules(route: Route, ticket: Ticket) -> bool:
    """Whether the enforced rules that still wait would usually have been applied on arrival."""
    waiting = route.stage(ticket, Need.USER).due.enforced
    return bool(waiting) and all(rule.need is Need.ADDRESS for rule in waiting)


def _mark_served(ticket: Ticket) -> None:
    """Turn a refusal into an admission, because the request has been served all the same."""
    # Copies, because other requests may share a cached refusal's readings.
    ticket.readings = [r if r.meter.shadow else replace(r, short=0) for r in ticket.readings]
    ticket.decision = Decision(ticket.readings, ticket.decision.now)
    ticket.is_rejected = False


def _wait_for_thread() -> None:
    """Does nothing. All of a request's sync work shares a thread, so this runs after the view."""
