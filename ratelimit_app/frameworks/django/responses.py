"""What is done with a response once its request has been decided."""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app import signals
from ratelimit_app.features.history.journal import BLOCKED, LOCKED_OUT, block_of, events_of
from ratelimit_app.request.ticket import Ticket

_SIGNALS = {BLOCKED: signals.request_blocked, LOCKED_OUT: signals.client_locked_out}


class _Closer:
    """A function to call when a response closes. A cached copy of the response does nothing."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def __call__(self) -> None:
        self._function()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (bool,)


def on_close(response: HttpResponseBase, function: Callable[[], object]) -> None:
    _closers(response).append(_Closer(function))


def in_place_of(old: HttpResponseBase, new: HttpResponse) -> HttpResponse:
    """The new response, which also closes any file that the old one had open."""
    for closer in _closers(old):
        on_close(new, closer)
    return new


def _closers(response: Any) -> list[Callable[[], object]]:
    """Django has no public hook for the close of one response."""
    return response._resource_closers  # type: ignore[no-any-return]


def finish(response: Any, ticket: Ticket, close: Callable[[], None]) -> None:
    """Have `close` called when the response closes, and keep a refusal out of Django's log."""
    on_close(response, close)
    if not ticket.decision.allowed and response.status_code == ticket.decision.status:
        # Django would log every refusal, and mail the admins of each 503. The journal logs a few.
        response._has_been_logged = True
    if response.streaming and ticket.may_hold_slots:
        _when_dropped(response, partial(ticket.engine.leases.release_soon, ticket.holder))
    if response.streaming and ticket.bill:
        _when_dropped(response, ticket.bill.close)


def _when_dropped(response: HttpResponseBase, function: Callable[[], None]) -> None:
    """A response is never closed if a middleware replaces it, or its ASGI client has gone."""
    weakref.finalize(response, function)
    with suppress(RuntimeError):  # No event loop runs in this thread.
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: function())


def has_signals(ticket: Ticket) -> bool:
    """Whether `send_signals` would send anything to anyone."""
    if ticket.decision.allowed and not ticket.lock_checks:
        return False
    return any(signal.has_listeners() for signal in _SIGNALS.values())


def send_signals(request: HttpRequest, ticket: Ticket, route: str) -> None:
    for event, reading, _ in events_of(ticket.decision, ticket.lock_checks):
        if signal := _SIGNALS.get(event):
            block = block_of(event, reading, ticket.caller, request.method or "", route)
            signal.send_robust(None, request=request, block=block)
