"""`RateLimitMiddleware`. What happens to a request is in `frameworks/django/serve.py`."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest, HttpResponse

from ratelimit_app.frameworks.django.refusals import answer
from ratelimit_app.frameworks.django.serve import before_view, serve
from ratelimit_app.process.backend import check_store
from ratelimit_app.process.runtime import current
from ratelimit_app.request.decide import ASYNC, SYNC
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
        runtime = current()
        if self.is_async:
            return runtime.engine.adrive(serve(request, self.get_response, runtime, ASYNC))
        return runtime.engine.drive(serve(request, self.get_response, runtime, SYNC))

    def _process_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        work = before_view(request, request.resolver_match, SYNC)
        return current().engine.drive(work) if work else None

    async def _aprocess_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        work = before_view(request, request.resolver_match, ASYNC)
        return await current().engine.adrive(work) if work else None

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        """Answer for a view that `api.charge` or `Limiter.hold` has stopped."""
        if not isinstance(error, RateLimited):
            return None
        return current().engine.drive(answer(request, error))
