"""What is done with a response once its request has been decided."""

import asyncio
import weakref
from contextlib import suppress
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app import signals
from ratelimit_app.engine.journal import BLOCKED, LOCKED_OUT, Block, block_of, events_of, new_locks
from ratelimit_app.engine.ticket import Ticket

_SIGNALS = {BLOCKED: signals.request_blocked, LOCKED_OUT: signals.client_locked_out}


def stamp(response: HttpResponseBase, ticket: Ticket) -> None:
    decision = ticket.decision
    for name, value in decision.headers().items():
        response.headers[name] = value
    if not decision.allowed and response.status_code == decision.status:
        # Django would log every refusal, and mail the admins of a 503. The journal logs a few.
        response._has_been_logged = True  # type: ignore[attr-defined]


def report(request: HttpRequest, ticket: Ticket) -> list[Block]:
    """Note the request's blocks, and return those that a signal's receivers are waiting for."""
    if ticket.reported:
        return []
    ticket.reported = True
    circumstances = (ticket.caller, request.method or "", ticket.route)
    ticket.engine.journal.note(ticket.decision, *circumstances)
    if ticket.decision.allowed and not ticket.aftermath:
        return []
    events = list(events_of(ticket.decision))
    for decision in ticket.aftermath:
        for event, reading in new_locks(decision):
            ticket.engine.journal.note_event(event, reading, decision, *circumstances)
            events.append((event, reading))
    return [
        block_of(event, reading, *circumstances)
        for event, reading in events
        if event in _SIGNALS and _SIGNALS[event].has_listeners()
    ]


def announce(request: HttpRequest, blocks: list[Block]) -> None:
    for block in blocks:
        _SIGNALS[block.event].send_robust(None, request=request, block=block)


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
