"""A request's way through the middleware."""

from asyncio import CancelledError
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app.frameworks.django import routing, stages
from ratelimit_app.frameworks.django.ending import end
from ratelimit_app.frameworks.django.refusals import refuse
from ratelimit_app.frameworks.django.target import target_of
from ratelimit_app.frameworks.django.visit import VISIT, Visit
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.decide import Terms
from ratelimit_app.request.engine import Respond
from ratelimit_app.stores.steps import Steps

_MAY_REDIRECT = (301, 302, 404)


def serve(
    request: HttpRequest, get_response: Callable[[HttpRequest], Any], runtime: Runtime, terms: Terms
) -> Steps[HttpResponseBase]:
    """Take a request through its visit: arrive, reach the view, leave and end."""
    state = vars(request)
    outer = state.get(VISIT)
    if isinstance(outer, Visit) and outer.stage is not stages.ANSWERED:  # We are listed twice.
        return (yield Respond(get_response, request))  # type: ignore[no-any-return]
    if not runtime.ready:
        yield runtime.get_ready
    target = target_of(request, runtime.engine.routes)
    state[VISIT] = visit = Visit(request, runtime, target)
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
            response = yield from visit.leave(response, terms)
        answer = response
        return answer
    finally:
        # 4. Count the outcome, and add the headers.
        if visit.stage is stages.IDLE:
            del state[VISIT]
        elif visit.stage is not stages.ANSWERED:
            yield from end(visit, answer)


def before_view(
    request: HttpRequest, match: Any, terms: Terms
) -> Steps[HttpResponse | None] | None:
    """What is still to be done when the URL has been resolved, if anything."""
    visit = vars(request).get(VISIT)
    if not isinstance(visit, Visit) or not visit.in_middleware:
        return None
    destination = visit.resolve(match)
    if visit.stage is not stages.WAITING or destination.leaves_all_to_throttle:
        return None
    return visit.reach_view(destination.route, terms)


def _wait_for_thread() -> None:
    """A request's sync work is done on one thread, so this runs when all before it has ended."""
