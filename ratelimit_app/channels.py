"""Puts Django Channels' WebSockets under the admin's rules."""

from collections.abc import Container
from functools import partial
from io import BytesIO
from typing import Any

from channels.db import database_sync_to_async
from django.core.handlers.asgi import ASGIRequest

from ratelimit_app.callers import identity
from ratelimit_app.frameworks.django import routing
from ratelimit_app.frameworks.django.incoming import RequestValues
from ratelimit_app.frameworks.django.socket_urls import Urls, urls_of
from ratelimit_app.frameworks.django.target import target_of
from ratelimit_app.frameworks.sockets import Handshake, OnLimit, Socket
from ratelimit_app.process.backend import check_store
from ratelimit_app.process.runtime import current
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.engine import Respond
from ratelimit_app.request.route import Route, Routes
from ratelimit_app.stores.steps import Steps


class RateLimitMiddleware:
    """Limits a router's sockets. Put it inside `AuthMiddlewareStack`, around the `URLRouter`.

    `on_limit(scope, send, decision)` answers a refused message, in place of closing the socket.
    """

    limits_sockets = True

    def __init__(self, app: Any, on_limit: OnLimit | None = None) -> None:
        check_store()
        self.app = app
        self._on_limit = on_limit
        self._urls = urls_of(app)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "websocket":
            runtime = current()
            socket = Socket(runtime, _Handshake(scope, self._urls, runtime), self._on_limit)
            await socket.serve(self.app, scope, receive, send)
        else:
            await self.app(scope, receive, send)


class _Handshake(Handshake, RequestValues):
    """The handshake as a Django request, so that rules and the site's hooks read it as usual."""

    def __init__(self, scope: Any, urls: Urls, runtime: Runtime) -> None:
        request = ASGIRequest({**scope, "method": "GET"}, BytesIO())
        vars(request).update({name: scope[name] for name in ("user", "session") if name in scope})
        vars(request)["urlconf"] = urls
        request.resolver_match = routing.resolved(request)
        super().__init__(request)
        self._runtime = runtime
        self._name = super().route() or "(websocket)"

    def route_in(self, routes: Routes) -> Route:
        return target_of(self.request, routes).destination_of(self.request.resolver_match).route

    def unidentified(self) -> Caller:
        return identity.unidentified(self.request, self._runtime)

    def find(self, parts: Container[str], caller: Caller) -> Steps[None]:
        # No request ends here to close the database connection, so Channels must.
        identify = partial(identity.identify, self.request, self._runtime, parts, caller)
        yield Respond(database_sync_to_async(identify))

    def route(self) -> str:
        return self._name

    def kwarg(self, name: str) -> object:
        # Inside a router, the scope has the URL's arguments.
        return self.raw.get("url_route", {}).get("kwargs", {}).get(name, super().kwarg(name))
