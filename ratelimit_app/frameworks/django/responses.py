"""What is done with a response once its request has been decided."""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app import signals
from ratelimit_app.request.blocks import BLOCKED, LOCKED_OUT, block_of, refusals_in
from ratelimit_app.request.ticket import Ticket

_SIGNALS = {BLOCKED: signals.request_blocked, LOCKED_OUT: signals.client_locked_out}


class _Closer(partial[Any]):
    """A function to call when a response closes. A cached copy of the response does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (bool,)


def on_close(response: Any, function: Callable[[], object]) -> None:
    """Call the function when the response closes. Django has no public hook for that."""
    response._resource_closers.append(_Closer(function))


def in_place_of(old: Any, new: HttpResponse) -> HttpResponse:
    """The new response, which also closes any file that the old one had open."""
    for closer in old._resource_closers:
        on_close(new, closer)
    return new


def finish(response: Any, ticket: Ticket, close: Callable[..., None], *args: Any) -> None:
    """Call `close(*args)` when the response closes, and keep a refusal out of Django's log."""
    response._resource_closers.append(_Closer(close, *args))
    if not ticket.decision.allowed and response.status_code == ticket.decision.status:
        # Django would log every refusal, and mail the admins of each 503. The journal logs a few.
        response._has_been_logged = True
    if response.streaming and (ticket.states or ticket.slot_id):
        _when_dropped(response, ticket.close_soon)


def _when_dropped(response: HttpResponseBase, function: Callable[[], None]) -> None:
    """Call the function when the response is freed, or its task ends.

    A response is never closed if a middleware replaces it, or its ASGI client has gone.
    """
    weakref.finalize(response, function)
    with suppress(RuntimeError):  # No event loop runs in this thread.
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: function())


def has_receivers() -> bool:
    return bool(signals.request_blocked.receivers or signals.client_locked_out.receivers)


def send_signals(request: HttpRequest, ticket: Ticket, route: str) -> None:
    for event, reading, _ in refusals_in(ticket.decision, ticket.lockouts):
        if signal := _SIGNALS.get(event):
            block = block_of(event, reading, ticket.caller, request.method or "", route)
            signal.send_robust(None, request=request, block=block)
