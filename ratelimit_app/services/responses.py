"""What is done with a response once its request has been decided."""

import asyncio
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app import signals
from ratelimit_app.engine.journal import BLOCKED, LOCKED_OUT, block_of, events_of
from ratelimit_app.engine.ticket import Ticket

_SIGNALS = {BLOCKED: signals.request_blocked, LOCKED_OUT: signals.client_locked_out}


def finish(request: HttpRequest, response: Any, ticket: Ticket) -> Any:
    """Tell the client where it stands, and the journal what happened."""
    decision = ticket.decision
    # Past Django's checks, which cost more than the rest of this: our values are slugs and digits.
    response.headers._store.update(decision.fields())
    if not decision.allowed and response.status_code == decision.status:
        # Django would log every refusal, and mail the admins of a 503. The journal logs a few.
        response._has_been_logged = True
    ticket.engine.journal.note(
        decision, ticket.caller, request.method or "", ticket.route, ticket.aftermath
    )
    return response


def finish_alone(request: HttpRequest, response: Any, ticket: Ticket) -> Any:
    """Where no middleware ends the visit. Its cycle would leave all to the garbage collector."""
    response._resource_closers.append(partial(vars(request).pop, "ratelimit_visit", None))
    return finish(request, response, ticket)


def finish_with(api_view: Any, request: HttpRequest, ticket: Ticket) -> None:
    """Finish whatever response the DRF view makes."""
    finalize = api_view.finalize_response

    def finalize_response(*args: Any, **kwargs: Any) -> Any:
        del api_view.finalize_response
        response = finish_alone(request, finalize(*args, **kwargs), ticket)
        if not ticket.decision.allowed:
            # On closing, because under ATOMIC_REQUESTS this transaction is to be rolled back.
            response._resource_closers.append(lambda: announce(request, ticket))
        return response

    api_view.finalize_response = finalize_response


def is_listened_for() -> bool:
    return bool(signals.request_blocked.receivers or signals.client_locked_out.receivers)


def announce(request: HttpRequest, ticket: Ticket) -> None:
    for event, reading, _ in events_of(ticket.decision, ticket.aftermath):
        if signal := _SIGNALS.get(event):
            block = block_of(event, reading, ticket.caller, request.method or "", ticket.route)
            signal.send_robust(None, request=request, block=block)


def in_place_of(old: HttpResponseBase, new: HttpResponse) -> HttpResponse:
    new._resource_closers += old._resource_closers  # type: ignore[attr-defined]
    return new


def release_after(response: Any, ticket: Ticket) -> None:
    """Hold the slots until a streamed body has ended, in whatever way."""
    leases, holder = ticket.engine.leases, ticket.holder
    response._resource_closers.append(lambda: ticket.engine.drive(ticket.release()))
    # Under ASGI, Django does not close a response whose client has gone.
    weakref.finalize(response, leases.abandon, holder)
    with suppress(RuntimeError):  # No loop runs in this thread.
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: leases.abandon(holder))
