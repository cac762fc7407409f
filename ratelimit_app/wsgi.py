"""Puts any WSGI application, such as Flask's, under a Django site's rules. It needs no Django."""

from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from ratelimit_app.callers.addresses import meta_key
from ratelimit_app.frameworks.gateway import Gateway, Incoming, refusal_headers, with_ours
from ratelimit_app.request.ticket import Ticket


class RateLimitMiddleware(Gateway):
    """Wraps a WSGI application. `Gateway` describes the arguments."""

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = Incoming(
            self,
            environ,
            method=environ["REQUEST_METHOD"],
            path=environ.get("PATH_INFO", "").encode("latin-1").decode(errors="replace"),
            query=environ.get("QUERY_STRING", ""),
            peer=environ.get("REMOTE_ADDR") or "",
            header=lambda name: environ.get(meta_key(name), ""),
            waited=self.queue_timer.begin(environ) if self.follower.rulebook.policy.sheds else 0,
        )
        ticket = self.ticket_for(request)
        drive = ticket.engine.drive
        decision = drive(self.arrive(request, ticket, max_wait=None))
        if not decision.allowed:
            status = HTTPStatus(decision.status)
            start_response(f"{status.value} {status.phrase}", refusal_headers(decision))
            return [decision.body()]
        if not ticket.rules:
            untouched: Iterable[bytes] = self.app(environ, start_response)
            self.queue_timer.end()
            return untouched

        def start(status: str, headers: list[tuple[str, str]], *exc_info: Any) -> Any:
            location = next((value for name, value in headers if name.lower() == "location"), "")
            drive(self.answer(request, ticket, int(status[:3]), location))
            return start_response(status, with_ours(headers, ticket.decision), *exc_info)

        try:
            body: Iterable[bytes] = self.app(environ, start)
        except BaseException:
            drive(self.answer(request, ticket, 500, ""))
            drive(ticket.release())
            raise
        return _Releasing(body, ticket) if ticket.may_hold_slots else body


class _Releasing:
    """A body that releases the request's slots when the server closes it."""

    def __init__(self, body: Iterable[bytes], ticket: Ticket) -> None:
        self._body = body
        self._ticket = ticket

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._body)

    def close(self) -> None:
        self._ticket.engine.drive(self._ticket.release())
        if close := getattr(self._body, "close", None):
            close()
