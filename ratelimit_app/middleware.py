"""`RateLimitMiddleware` and `EarlyRefusals`. A request's way is in `frameworks/django/serve.py`.

A site's `asgi.py` imports this before Django is set up. So whatever needs models is imported later.
"""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest, HttpResponse

from ratelimit_app.request.decide import ASYNC, SYNC
from ratelimit_app.request.decision import RateLimited


class RateLimitMiddleware:
    """Applies the admin's rules to every request, under WSGI or ASGI."""

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        from ratelimit_app.frameworks.django import serve
        from ratelimit_app.process.backend import check_store
        from ratelimit_app.process.runtime import current

        self._current = current
        self._serve = serve.serve
        self._before_view = serve.before_view
        # No connection and no thread here: a preloading server's workers would inherit them.
        check_store()  # Production servers run no checks; fail at start-up, not at each request.
        self.get_response = get_response
        self.is_async = iscoroutinefunction(get_response)
        # Given the other variant, Django would adapt it, which costs a switch of threads.
        self.process_view = self._aprocess_view if self.is_async else self._process_view
        if self.is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        runtime = self._current()
        if self.is_async:
            return runtime.engine.adrive(self._serve(request, self.get_response, runtime, ASYNC))
        return runtime.engine.drive(self._serve(request, self.get_response, runtime, SYNC))

    def _process_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        work = self._before_view(request, SYNC)
        return self._current().engine.drive(work) if work else None

    async def _aprocess_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        work = self._before_view(request, ASYNC)
        return await self._current().engine.adrive(work) if work else None

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        """Answer for a view that `api.charge` or `Limiter.hold` has stopped."""
        if not isinstance(error, RateLimited):
            return None
        from ratelimit_app.frameworks.django.refusals import answer

        return self._current().engine.drive(answer(request, error))


class EarlyRefusals:
    """Wraps Django's ASGI application. Under overload, it answers the anonymous requests that it
    is sure the middleware would shed, and passes on the rest.

    `ignoring` has the dotted paths of the site's own middleware that neither recognises callers,
    nor changes or answers requests.
    """

    def __init__(
        self, application: Callable[..., Awaitable[None]], *, ignoring: Collection[str] = ()
    ) -> None:
        from ratelimit_app.features.shedding.early import EarlyShedder

        self._shedder = EarlyShedder(application, ignoring)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._shedder(scope, receive, send)
