"""Puts any ASGI application, such as FastAPI's, under a Django site's rules. It needs no Django."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any

from ratelimit_app.frameworks.gateway import (
    Gateway,
    ServiceRequest,
    encoded,
    one_of_repeated,
    send_refusal,
    with_ours,
)
from ratelimit_app.frameworks.sockets import Handshake, OnLimit, Socket
from ratelimit_app.request.decide import ASYNC
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.request_data import Unclear


class _Request(ServiceRequest):
    """An HTTP request, or a WebSocket's handshake."""

    def __init__(self, gateway: Gateway, scope: Any) -> None:
        super().__init__(
            gateway,
            scope,
            method=scope.get("method", "GET"),
            path=_below(scope.get("root_path", ""), scope["path"]),
            query=scope.get("query_string", b"").decode("latin-1"),
            peer=(scope.get("client") or ("",))[0],
        )

    def header(self, name: str) -> str:
        return _header(self.raw["headers"], name)

    def header_value(self, name: str) -> str | Unclear:
        if name.lower() == "cookie":  # HTTP/2 may send it in pieces.
            return self.header(name)
        return one_of_repeated([each.strip() for each in _values(self.raw["headers"], name)])


class _Handshake(Handshake, _Request):
    """A socket's handshake, which is read as any other request is."""

    route_in = _Request.route_in
    unidentified = _Request.unidentified
    find = _Request.find

    def route(self) -> str:
        return self.gateway.route


class RateLimitMiddleware(Gateway):
    """Wraps an ASGI application. `Gateway` describes the other arguments.

    `on_limit(scope, send, decision)` answers a refused WebSocket message, in place of closing.
    """

    def __init__(
        self, app: Any, redis_url: str, *, on_limit: OnLimit | None = None, **options: Any
    ) -> None:
        super().__init__(app, redis_url, **options)
        self._on_limit = on_limit

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            await self._serve(scope, receive, send)
        elif scope["type"] == "websocket":
            socket = Socket(self.process, _Handshake(self, scope), self._on_limit)
            await socket.serve(self.app, scope, receive, send)
        elif scope["type"] == "lifespan":
            await self.app(scope, partial(self._until_shutdown, receive), send)
        else:
            await self.app(scope, receive, send)

    async def _serve(self, scope: Any, receive: Any, send: Any) -> None:
        request = _Request(self, scope)
        ticket = Ticket(self.process.engine, request.unidentified())
        drive = ticket.engine.adrive

        async def send_with_limits(message: Any) -> None:
            if message["type"] == "http.response.start":
                headers = list(message.get("headers", ()))
                location = _header(headers, "location")
                await drive(self.answer(request, ticket, message["status"], location))
                decoded = [
                    (name.decode("latin-1"), value.decode("latin-1")) for name, value in headers
                ]
                message = {**message, "headers": encoded(with_ours(decoded, ticket.decision))}
            elif ticket.slot_id and not message.get("more_body"):
                await drive(ticket.close())  # Before the client can send its next request.
            await send(message)

        try:
            decision = await drive(self.arrive(request, ticket, ASYNC))
            if decision.allowed:
                await self.app(scope, receive, send_with_limits if ticket.rules else send)
            else:
                await send_refusal(send, decision)
        except Exception:
            await drive(self.answer(request, ticket, 500, ""))
            raise
        finally:
            ticket.record(request.method, self.route)  # If the client left before any response.
            if ticket.slot_id or ticket.states:
                await drive(ticket.close())

    async def _until_shutdown(self, receive: Any) -> Any:
        message = await receive()
        if message["type"] == "lifespan.shutdown":  # Uvicorn skips `atexit`.
            await asyncio.to_thread(self.process.leave)
        return message


def _below(root: str, path: str) -> str:
    """The path without the mount point. It may lack that already: `/api-keys` is not in `/api`."""
    rest = path.removeprefix(root.rstrip("/"))
    return rest if rest[:1] in ("", "/") else path


def _values(headers: Iterable[tuple[bytes, bytes]], name: str) -> list[str]:
    wanted = name.lower().encode()
    return [value.decode("latin-1") for key, value in headers if key.lower() == wanted]


def _header(headers: Iterable[tuple[bytes, bytes]], name: str) -> str:
    return ("; " if name.lower() == "cookie" else ",").join(_values(headers, name))
