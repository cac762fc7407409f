"""`RateLimitMiddleware`. What happens to a request is in `enforcement/visit.py`."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest, HttpResponse

from ratelimit_app.frameworks.django.refusals import answer
from ratelimit_app.frameworks.django.visit import (
    ASYNC,
    SYNC,
    Visit,
    is_being_visited,
    leave_middleware,
    open_visit,
)
from ratelimit_app.process.backend import check_store
from ratelimit_app.request.decision import RateLimited


class RateLimitMiddleware:
    """Applies the admin's rules to every request, under WSGI or ASGI."""

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        # No connection and no thread here: a preloading server's workers would inherit them.
        check_store()  # Production servers run no checks; fail at start-up, not at each request.
        self.get_response = get_response
        self.is_async = iscoroutinefunction(get_response)
        # Given the other variant, Django would adapt it, which costs a switch of threads.
        self.process_view = self._aprocess_view if self.is_async else self._process_view
        if self.is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        if is_being_visited(request):  # This middleware is listed twice.
            return self.get_response(request)
        if self.is_async:
            return self._acall(request)
        visit = Visit.begin_in_middleware(request)
        try:
            refusal = visit.runtime.engine.drive(visit.arrive(SYNC)) if visit else None
            response = refusal or self.get_response(request)
            if visit := open_visit(request):  # The view may have begun one.
                return visit.runtime.engine.drive(visit.leave(response, SYNC))
            return response
        finally:
            if visit := leave_middleware(request):
                visit.runtime.engine.drive(visit.answer(None))

    async def _acall(self, request: HttpRequest) -> Any:
        visit = Visit.begin_in_middleware(request)
        try:
            refusal = await visit.runtime.engine.adrive(visit.arrive(ASYNC)) if visit else None
            response = refusal or await self.get_response(request)
            if visit := open_visit(request):
                return await visit.runtime.engine.adrive(visit.leave(response, ASYNC))
            return response
        finally:
            if visit := leave_middleware(request):  # Usually because the client has gone.
                await visit.runtime.engine.adrive(visit.answer(None))

    def _process_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        if visit := Visit.waiting_for_view(request):
            return visit.runtime.engine.drive(visit.reach_view(SYNC))
        return None

    async def _aprocess_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        if visit := Visit.waiting_for_view(request):
            return await visit.runtime.engine.adrive(visit.reach_view(ASYNC))
        return None

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        """Answer for a view that `api.charge` or `Limiter.hold` has stopped."""
        if not isinstance(error, RateLimited):
            return None
        return Visit.of(request).runtime.engine.drive(answer(request, error))
