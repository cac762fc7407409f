"""Puts any ASGI application, such as FastAPI's, under a Django site's rules. It needs no Django."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any

from ratelimit_app.frameworks.gateway import Gateway, ServiceRequest, refusal_headers, with_ours
from ratelimit_app.request.decide import ASYNC


class RateLimitMiddleware(Gateway):
    """Wraps an ASGI application. `Gateway` describes the arguments."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            await self._serve(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self.app(scope, partial(self._until_shutdown, receive), send)
        else:
            await self.app(scope, receive, send)

    async def _serve(self, scope: Any, receive: Any, send: Any) -> None:
        request = ServiceRequest(
            self,
            scope,
            method=scope["method"],
            path=scope["path"].removeprefix(scope.get("root_path", "")),
            query=scope.get("query_string", b"").decode("latin-1"),
            peer=(scope.get("client") or ("",))[0],
            header=lambda name: _header(scope["headers"], name),
        )
        ticket = self.ticket_for(request)
        drive = ticket.engine.adrive

        async def send_with_limits(message: Any) -> None:
            if message["type"] == "http.response.start":
                headers = list(message.get("headers", ()))
                location = _header(headers, "location")
                await drive(self.answer(request, ticket, message["status"], location))
                decoded = [
                    (name.decode("latin-1"), value.decode("latin-1")) for name, value in headers
                ]
                message = {**message, "headers": _encoded(with_ours(decoded, ticket.decision))}
            elif ticket.slot_id and not message.get("more_body"):
                await drive(ticket.close())  # Before the client can send its next request.
            await send(message)

        try:
            decision = await drive(self.arrive(request, ticket, ASYNC))
            if decision.allowed:
                await self.app(scope, receive, send_with_limits if ticket.rules else send)
                return
            headers = _encoded(refusal_headers(decision))
            await send(
                {"type": "http.response.start", "status": decision.status, "headers": headers}
            )
            await send({"type": "http.response.body", "body": decision.as_refusal[0]})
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


def _header(headers: Iterable[tuple[bytes, bytes]], name: str) -> str:
    wanted = name.lower().encode()
    separator = b"; " if wanted == b"cookie" else b","
    return separator.join(v for key, v in headers if key.lower() == wanted).decode("latin-1")


def _encoded(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]
