"""The routes of Channels' routers, as Django's own kind of URLconf. Channels is not imported."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from django.conf import settings
from django.urls import URLPattern, URLResolver
from django.utils.module_loading import import_string

Urls = tuple[URLPattern | URLResolver, ...]
_MAX_LAYERS = 50


class SocketUrls(NamedTuple):
    """WebSocket routes: those that are behind our middleware, and the others."""

    limited: Urls = ()
    unlimited: Urls = ()


def urls_of(app: Any) -> Urls:
    """The routes of the first router in this stack of middleware."""
    routes = next((each.routes for each in _layers(app) if _is_router(each)), ())
    return tuple(
        URLResolver(route.pattern, urls_of(route.callback), route.default_args)
        if _is_router(route.callback)
        else route
        for route in routes
    )


def of_site() -> SocketUrls:
    """The WebSocket routes of `ASGI_APPLICATION`."""
    with suppress(Exception):  # The setting is optional, and so is Channels.
        layers = _layers(import_string(settings.ASGI_APPLICATION))  # type: ignore[misc]
        app = next(filter(None, (getattr(each, "application_mapping", None) for each in layers)))
        urls = urls_of(app := app["websocket"])
        if _is_limited(app):
            return SocketUrls(limited=urls)
        own = tuple(url for url in urls if _is_limited(url.callback))
        return SocketUrls(own, tuple(url for url in urls if url not in own))
    return SocketUrls()


def _layers(app: Any) -> Iterator[Any]:
    for _ in range(_MAX_LAYERS):
        yield app
        inner = (getattr(app, name, None) for name in ("inner", "application", "app"))
        if (app := next(filter(callable, inner), None)) is None:
            return


def _is_router(app: Any) -> bool:
    return any(cls.__name__ == "URLRouter" for cls in type(app).__mro__)


def _is_limited(app: Any) -> bool:
    return any(getattr(each, "limits_sockets", False) for each in _layers(app))
