"""`RateLimitMiddleware`. What happens to a request is in `services/visit.py`."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app.core.decision import RateLimited
from ratelimit_app.services import runtime
from ratelimit_app.services.backend import check_store
from ratelimit_app.services.refusals import refuse
from ratelimit_app.services.visit import Visit


class RateLimitMiddleware:
    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        check_store()  # Production servers run no checks; fail at start-up, not at each request.
        self.get_response = get_response
        self.is_async = iscoroutinefunction(get_response)
        # Django would adapt the wrong variant, at the price of a thread hop.
        self.process_view = self._aprocess_view if self.is_async else self._process_view
        if self.is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        if self.is_async:
            return self._acall(request)
        visit = Visit(request, runtime.current(), in_middleware=True)
        drive = visit.runtime.engine.drive
        try:
            refusal = drive(visit.arrive(False))
            return drive(visit.leave(refusal or self.get_response(request), False))
        except BaseException:
            drive(visit.ticket.release())
            raise

    async def _acall(self, request: HttpRequest) -> HttpResponseBase:
        visit = Visit(request, runtime.current(), in_middleware=True)
        drive = visit.runtime.engine.adrive
        try:
            refusal = await drive(visit.arrive(True))
            return await drive(visit.leave(refusal or await self.get_response(request), True))
        except BaseException:  # Mostly a client that has gone.
            await drive(visit.ticket.release())
            raise

    def _process_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        visit = Visit.of(request)
        return visit.runtime.engine.drive(visit.reach_view(False))

    async def _aprocess_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        visit = Visit.of(request)
        return await visit.runtime.engine.adrive(visit.reach_view(True))

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        """Answer for a view that `api.charge` or `Limiter.hold` has stopped."""
        if not isinstance(error, RateLimited):
            return None
        return Visit.of(request).runtime.engine.drive(refuse(request, error.decision))
