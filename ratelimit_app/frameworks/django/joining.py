"""How decorators, throttles and a view's own code find the request's visit."""

import sys
from asyncio import CancelledError
from typing import Any

from django.http import HttpRequest

from ratelimit_app.frameworks import drf
from ratelimit_app.frameworks.django import stages
from ratelimit_app.frameworks.django.ending import ClosedVisit, end
from ratelimit_app.frameworks.django.visit import VISIT, Visit
from ratelimit_app.process.runtime import current
from ratelimit_app.request.ticket import Ticket


def join_or_begin(request: Any, api_view: Any) -> tuple[Visit, bool]:
    """The visit for a decorator or a throttle, and whether that must `end` it."""
    request = drf.django_request(request)
    if visit := _join(request):
        return visit, False
    visit = Visit(request, current())
    setattr(request, VISIT, visit)
    if not drf.is_dispatching(api_view):
        return visit, True
    # Without the middleware, only the DRF view sees the response. Signals wait until that closes,
    # because under ATOMIC_REQUESTS a refusal's transaction is rolled back.
    drive = visit.runtime.engine.drive
    drf.after_view(api_view, lambda response: drive(end(visit, response, signals_on_close=True)))
    return visit, False


def visit_of(request: Any) -> Visit:
    """The visit of a Django or DRF request. Outside any entry point, an empty one."""
    request = drf.django_request(request)
    return _join(request) or Visit(request, current())


def open_visit(request: Any) -> Visit | None:
    """The request's visit, if it has a ticket and has not been answered."""
    visit = getattr(request, VISIT, None)
    if isinstance(visit, Visit) and visit.stage not in (stages.IDLE, stages.ANSWERED):
        return visit
    return None


def ticket_to_pay(request: HttpRequest) -> tuple[Ticket | None, bool]:
    """The ticket on which a view can charge and settle, and whether it is too late to charge."""
    visit = vars(request).get(VISIT)
    if isinstance(visit, ClosedVisit):
        # A view may outlive a client that has gone. Python may close a stream after its response.
        is_ending = isinstance(sys.exception(), GeneratorExit | CancelledError)
        return visit.ticket, visit.had_response and not is_ending
    if visit is None or visit.stage is stages.IDLE:
        return None, False
    return visit.ticket, False


def _join(request: HttpRequest) -> Visit | None:
    """The visit that is under way, if there is one. An idle one gets its ticket."""
    visit = getattr(request, VISIT, None)
    if not isinstance(visit, Visit) or visit.stage is stages.ANSWERED:
        return None
    if visit.stage is stages.IDLE:
        visit.begin()
    return visit
