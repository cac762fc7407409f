"""How long a Django request has waited for a worker.

It is measured as the request starts, so that the time in other middleware does not count.
"""

import time
from functools import cache
from typing import Any

from django.core.signals import request_finished, request_started
from django.http import HttpRequest

from ratelimit_app.features.shedding import queue_time
from ratelimit_app.process import runtime

_WAITED, _BEGAN = "ratelimit_app.waited", "ratelimit_app.began"


def waited(request: HttpRequest) -> float:
    """Call it as the request reaches us."""
    _listen()
    if isinstance(scope := getattr(request, "scope", None), dict) and (began := scope.get(_BEGAN)):
        return runtime.current().queue_timer.since(began)
    return float(request.META.get(_WAITED, 0))


def is_visible(request: HttpRequest) -> bool:
    """Whether overload shows on the server that this request has come through."""
    environ = request.META
    # ASGI servers and `runserver` start each request at once, so any queue is inside the process.
    if "wsgi.version" not in environ or "WSGIServer" in environ.get("SERVER_SOFTWARE", ""):
        return True
    return queue_time.can_be_known(environ, runtime.current().config.proxies)


@cache
def _listen() -> None:
    """Not before a rule sheds load, since receivers cost every request a little."""
    request_started.connect(_begin)
    request_finished.connect(_end)


def _begin(environ: Any = None, scope: Any = None, **kwargs: Any) -> None:
    if scope is not None:
        scope[_BEGAN] = time.monotonic()
    elif environ is not None and (active := runtime.running()):
        environ[_WAITED] = active.queue_timer.begin(environ)


def _end(**kwargs: Any) -> None:
    if active := runtime.running():
        active.queue_timer.end()
