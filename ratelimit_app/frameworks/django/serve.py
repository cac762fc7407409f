"""A request's way through the middleware, and how the other entry points find its visit."""

import sys
from asyncio import CancelledError
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app.frameworks import drf
from ratelimit_app.frameworks.django import routing
from ratelimit_app.frameworks.django.refusals import refuse
from ratelimit_app.frameworks.django.target import target_of
from ratelimit_app.frameworks.django.visit import ENDED, VISIT, Visit
from ratelimit_app.process.runtime import current
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.decide import Terms
from ratelimit_app.request.engine import Respond
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.stores.steps import Steps

_TARGET = "ratelimit_target"  # The request's attribute for its target, while in the middleware.
_REACHED = "ratelimit_reached"  # Its attribute, once it has reached a view that has no rules.
_MAY_REDIRECT = (301, 302, 404)


def serve(
    request: HttpRequest, get_response: Callable[[HttpRequest], Any], runtime: Runtime, terms: Terms
) -> Steps[HttpResponseBase]:
    state = vars(request)
    if _TARGET in state or (VISIT in state and open_visit(request)):  # We are listed twice.
        return (yield Respond(get_response, request))  # type: ignore[no-any-return]
    if not runtime.ready:
        yield runtime.get_ready
    state[_TARGET] = target = target_of(request, runtime.engine.routes)
    state[VISIT] = visit = None if target.route.is_idle else Visit(request, runtime, target)
    answer: HttpResponseBase | None = None
    try:
        if visit and target.acts_on_arrival:
            yield from visit.arrive(target, target.route, terms)
        if visit and not visit.ticket.decision.allowed:
            answer = yield from refuse(request, visit.ticket.decision)
            return answer
        try:
            response: HttpResponseBase = yield Respond(get_response, request)
        except CancelledError:  # The client has gone, but a sync view runs on in its thread.
            if (visit := state.get(VISIT)) and visit.ticket.slot_id:
                yield _wait_for_thread
            raise
        if not visit and _REACHED not in state and target.routes.rulebook.covers_views:
            # Other middleware has answered in place of the view, whose rules apply all the same.
            before_view(request, routing.resolved(request), terms)
        visit = state.get(VISIT)  # The view's rules, or its decorators, may have begun one.
        if visit and (
            not visit.decided or visit.must_hide_caller or response.status_code in _MAY_REDIRECT
        ):
            response = yield from visit.leave(response, terms)
        answer = response
        return answer
    finally:
        del state[_TARGET]
        if (visit := state.get(VISIT)) and visit.is_open:
            yield from visit.answer(answer)


def _wait_for_thread() -> None:
    """A request's sync work is done on one thread, so this runs when all before it has ended."""


def before_view(
    request: HttpRequest, match: Any, terms: Terms
) -> Steps[HttpResponse | None] | None:
    """What is still to be done when the URL has been resolved, if anything."""
    state = vars(request)
    if (target := state.get(_TARGET)) is None:
        return None
    if request.method != target.method or request.path_info != target.path:
        state[_TARGET] = target = target_of(request, target.routes)  # A middleware has changed it.
    destination = target.destination_of(match)
    if (visit := state[VISIT]) is None:
        if destination.route.is_idle:
            state[_REACHED] = True
            return None
        state[VISIT] = visit = Visit(request, current(), target)
    visit.target, visit.destination = target, destination
    if destination.route is visit.decided:
        return None
    visit.decided = None
    return (
        None if destination.leaves_all_to_throttle else visit.reach_view(destination.route, terms)
    )


def join_or_begin(request: Any) -> tuple[Visit, bool]:
    """For a decorator or a throttle: the visit, and whether it begins here."""
    state = vars(request := drf.django_request(request))
    if (visit := state.get(VISIT)) and visit.is_open:
        return visit, False
    state[VISIT] = visit = Visit(request, current(), state.get(_TARGET))
    return visit, not visit.in_middleware


def visit_of(request: Any) -> Visit:
    """The visit of a Django or DRF request. Outside any entry point, an empty one."""
    request = drf.django_request(request)
    if _TARGET in vars(request):
        return join_or_begin(request)[0]
    return open_visit(request) or Visit(request, current())


def open_visit(request: Any) -> Visit | None:
    """The request's visit, if it has one that has not been answered."""
    visit: Visit | None = getattr(request, VISIT, None)
    return visit if visit and visit.is_open else None


def ticket_to_pay(request: HttpRequest) -> tuple[Ticket | None, bool]:
    """The ticket on which a view can charge and settle, and whether it is too late to charge."""
    state = vars(request)
    if visit := state.get(VISIT):
        return visit.ticket, False
    if _TARGET in state:
        return None, False
    ticket, was_answered = state.get(ENDED, (None, False))
    # A view may outlive a client that has gone, and Python may close a stream after its response.
    is_ending = isinstance(sys.exception(), GeneratorExit | CancelledError)
    return ticket, was_answered and not is_ending
