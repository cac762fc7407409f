"""A WebSocket under the rules, for Channels and for the ASGI wrapper. It needs no Django."""

import asyncio
import inspect
import json
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from typing import Any

from ratelimit_app.frameworks.code.check import adjusted
from ratelimit_app.frameworks.gateway import encoded, record, send_refusal
from ratelimit_app.process.base import Process
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decide import ASYNC, decide, decide_all
from ratelimit_app.request.decision import Decision, Denial
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route, Routes
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.rule import MESSAGES
from ratelimit_app.stores.steps import Steps

OnLimit = Callable[[Any, Any, Decision], Any]

POLICY_VIOLATION = 1008
_OWN_POLICY_VIOLATION = 4008  # The same, in the range of codes that applications may use.
_IDENTIFIED_SECONDS = 30  # Then the caller is identified again, for a tier that code gives.
_SPEND_NOW = ASYNC._replace(adjust=partial(adjusted, cost=None, with_slots=False, may_lock=True))


class Handshake(Incoming):
    """A socket's opening request. It stands for each of the socket's messages too."""

    _asked: Container[str] | None = None  # The parts for which the caller has been identified.
    _known: Caller | None = None

    def route_in(self, routes: Routes) -> Route:
        raise NotImplementedError

    def unidentified(self) -> Caller:
        raise NotImplementedError

    def find(self, parts: Container[str], caller: Caller) -> Steps[None]:
        """Fill in the caller from the handshake's credentials."""
        raise NotImplementedError

    def has_credentials(self) -> bool:
        return True  # Browsers can set no header on a socket, so they may be anywhere.

    def identify(self, parts: Container[str], caller: Caller) -> Steps[None] | None:
        if caller is self._known and parts is self._asked:
            return None
        return self._identify(parts, caller)

    def _identify(self, parts: Container[str], caller: Caller) -> Steps[None]:
        yield from self.find(parts, caller)
        known = self._known
        if known and known.user and not caller.user:  # A token has expired, but the socket is open.
            caller.user = known.user
            caller.username = known.username
            caller.tier = known.tier
            caller.clients = known.clients
            caller.values = caller.values | known.values
            caller.lacks = known.lacks
        self._known = caller
        self._asked = parts


class Socket:
    """Stands between the server and the application, for one connection."""

    def __init__(self, process: Process, handshake: Handshake, on_limit: OnLimit | None) -> None:
        self._process = process
        self._handshake = handshake
        self._on_limit = on_limit
        self._ticket = Ticket(process.engine, handshake.unidentified())
        # The rules from which the route and the caller were found.
        self._publication: object = None
        self._route = process.engine.routes.of(())
        self._caller = self._ticket.caller
        self._caller_ends = 0.0
        self._deciding: asyncio.Task[Any] | None = None
        self._closed_with: int | None = None  # The code, once a limit has closed the socket.

    async def serve(self, app: Any, scope: Any, receive: Any, send: Any) -> None:
        self._scope = scope
        self._from_client = receive
        self._to_client = send
        ticket = self._ticket
        drive = self._process.engine.adrive
        try:
            await drive(self._open())
            if ticket.decision.allowed:
                await app(scope, self._receive, self._send)
            else:
                await drive(self._record(ticket))
                await self._deny(ticket.decision)
        finally:
            ticket.record("GET", self._handshake.route())  # If it has ended with no answer.
            ticket.close_soon()

    # The handshake.

    def _open(self) -> Steps[None]:
        process = self._process
        ticket = self._ticket
        if not process.ready:
            yield process.get_ready
        route = self._handshake.route_in(process.engine.routes)
        yield from decide_all(ticket, route, self._handshake, ASYNC)
        if ticket.decision.allowed and not ticket.caller.tier:
            # A ban may come later, when the credentials no longer say who this is.
            yield from self._handshake.identify(route.key_parts, ticket.caller) or ()

    def _answer(self, status: int) -> Steps[None]:
        yield from self._ticket.count(self._handshake, status)
        yield from self._record(self._ticket)

    async def _deny(self, decision: Decision) -> None:
        if (await self._from_client())["type"] != "websocket.connect":
            return
        if "websocket.http.response" in (self._scope.get("extensions") or ()):
            await send_refusal(self._to_client, decision, "websocket.http.response")
        else:
            await self._to_client({"type": "websocket.close"})  # The server answers 403.

    async def _send(self, message: Any) -> None:
        if self._closed_with:  # The application may not have heard yet.
            return
        if not self._ticket.is_recorded:  # This is the answer to the handshake.
            is_accepted = message["type"] == "websocket.accept"
            status = 101 if is_accepted else message.get("status", 403)
            await self._process.engine.adrive(self._answer(status))
            if is_accepted and (ours := encoded(self._ticket.decision.headers().items())):
                message = {**message, "headers": [*(message.get("headers") or ()), *ours]}
        await self._to_client(message)

    # Messages.

    async def _receive(self) -> Any:
        while not self._closed_with:
            if self._deciding is None:
                message = await self._from_client()
                if message["type"] == "websocket.disconnect":
                    self._ticket.close_soon()
                if message["type"] != "websocket.receive" or self._is_unlimited():
                    return message
                self._deciding = asyncio.create_task(self._admit(message))
            # An application that stops waiting, as with a timeout, gets the message next time.
            message = await asyncio.shield(self._deciding)
            self._deciding = None
            if message:
                return message
        return {"type": "websocket.disconnect", "code": self._closed_with}

    def _is_unlimited(self) -> bool:
        process = self._process
        return process.ready and process.publication is self._publication and self._route.is_idle

    async def _admit(self, message: Any) -> Any:
        """The message, or None if it is refused."""
        decision = await self._process.engine.adrive(self._decide())
        if decision.allowed:
            return message
        if self._on_limit and not isinstance(decision, Denial):
            if inspect.isawaitable(answer := self._on_limit(self._scope, self._reply, decision)):
                await answer
        else:
            wait = decision.true_wait or None
            reason = json.dumps({"status": decision.status, "retry_after": wait})
            await self._reply(
                {"type": "websocket.close", "code": POLICY_VIOLATION, "reason": reason}
            )
        return None

    def _decide(self) -> Steps[Decision]:
        process = self._process
        if not process.ready:
            yield process.get_ready
        engine = process.engine
        now = engine.clock.monotonic()
        if process.publication is not self._publication or now >= self._caller_ends:
            self._publication = process.publication
            routes = engine.routes
            covering = self._handshake.route_in(routes).rules
            self._route = routes.of(tuple(rule for rule in covering if rule.unit == MESSAGES))
            self._caller = self._handshake.unidentified()
            self._caller_ends = now + _IDENTIFIED_SECONDS
        ticket = Ticket(engine, self._caller)
        yield from decide(ticket, self._route, self._handshake, _SPEND_NOW)
        for rule in ticket.rules:
            ticket.note_asked(rule, 1)
            if ticket.decision.allowed:
                ticket.note_paid(rule, 1, ticket.now)
        yield from self._record(ticket)
        return ticket.decision

    async def _reply(self, message: Any) -> None:
        """Answer a refused message. It is no error if the client has gone."""
        if message["type"] != "websocket.close":
            with suppress(OSError):
                await self._send(message)
            return
        self._closed_with = message.get("code") or 1000
        await self._process.engine.adrive(self._ticket.close())
        try:
            await self._to_client(message)
        except Exception:
            # Daphne sends only 1000 and the applications' own codes, and raises a bare Exception.
            with suppress(Exception):
                await self._to_client({**message, "code": _OWN_POLICY_VIOLATION})

    def _record(self, ticket: Ticket) -> Steps[None]:
        return record(self._process, ticket, "GET", self._handshake.route())
