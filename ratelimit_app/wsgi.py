"""Puts any WSGI application, such as Flask's, under a Django site's rules. It needs no Django."""

from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from ratelimit_app.callers.addresses import meta_key
from ratelimit_app.frameworks.gateway import Gateway, ServiceRequest, refusal_headers, with_ours
from ratelimit_app.request.decide import SYNC
from ratelimit_app.request.ticket import Ticket


class _Request(ServiceRequest):
    """A request that is read from a WSGI environ."""

    def __init__(self, gateway: Gateway, environ: WSGIEnvironment) -> None:
        super().__init__(
            gateway,
            environ,
            method=environ["REQUEST_METHOD"],
            path=environ.get("PATH_INFO", "").encode("latin-1").decode(errors="replace"),
            query=environ.get("QUERY_STRING", ""),
            peer=environ.get("REMOTE_ADDR") or "",
        )

    def header(self, name: str) -> str:
        return self.raw.get(meta_key(name), "")  # type: ignore[no-any-return]


class RateLimitMiddleware(Gateway):
    """Wraps a WSGI application. `Gateway` describes the arguments."""

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if (watch := self.process.server_watch) is None:
            return self._serve(environ, start_response)
        watch.begin(environ)
        try:
            return self._serve(environ, start_response)
        finally:
            watch.end()

    def _serve(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = _Request(self, environ)
        ticket = Ticket(self.process.engine, request.unidentified())
        drive = ticket.engine.drive
        decision = drive(self.arrive(request, ticket, SYNC))
        if not decision.allowed:
            status = HTTPStatus(decision.status)
            start_response(f"{status.value} {status.phrase}", refusal_headers(decision))
            return [decision.as_refusal[0]]
        if not ticket.rules:
            return self.app(environ, start_response)  # type: ignore[no-any-return]

        def start(status: str, headers: list[tuple[str, str]], *exc_info: Any) -> Any:
            location = next((value for name, value in headers if name.lower() == "location"), "")
            drive(self.answer(request, ticket, int(status[:3]), location))
            return start_response(status, with_ours(headers, ticket.decision), *exc_info)

        try:
            body: Iterable[bytes] = self.app(environ, start)
        except BaseException:
            drive(self.answer(request, ticket, 500, ""))
            drive(ticket.close())
            raise
        return _Releasing(body, ticket) if ticket.slot_id else body


class _Releasing:
    """A body that releases the request's slots when the server closes it."""

    def __init__(self, body: Iterable[bytes], ticket: Ticket) -> None:
        self._body = body
        self._ticket = ticket

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._body)

    def close(self) -> None:
        self._ticket.engine.drive(self._ticket.close())
        if close := getattr(self._body, "close", None):
            close()
