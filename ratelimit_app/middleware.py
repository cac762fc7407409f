"""`RateLimitMiddleware`. What happens to a request is in `services/visit.py`."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app.conf import read_config
from ratelimit_app.engine.steps import adrive, drive
from ratelimit_app.services import runtime
from ratelimit_app.services.visit import Visit


class RateLimitMiddleware:
    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        read_config()  # Production servers run no checks; fail at start-up, not at each request.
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
        store = visit.runtime.store
        refusal = drive(visit.arrive(), store)
        return drive(visit.leave(refusal or self.get_response(request)), store)

    async def _acall(self, request: HttpRequest) -> HttpResponseBase:
        visit = Visit(request, runtime.current(), in_middleware=True)
        store = visit.runtime.store
        refusal = await adrive(visit.arrive(), store)
        return await adrive(visit.leave(refusal or await self.get_response(request)), store)

    def _process_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        visit = Visit.of(request)
        return drive(visit.reach_view(), visit.runtime.store)

    async def _aprocess_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        visit = Visit.of(request)
        return await adrive(visit.reach_view(), visit.runtime.store)
