"""Notices that the process is a web server's, and saves its last counts when that stops."""

import asyncio
import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.core.signals import request_started

from ratelimit_app.process import exits, runtime
from ratelimit_app.process.site import Runtime


def watch() -> None:
    _wait_for_first_request()
    if hasattr(os, "register_at_fork"):  # A server may warm up with a request before it forks.
        os.register_at_fork(before=_wait_for_first_request)


def _wait_for_first_request() -> None:
    request_started.connect(_listen_for_sigterm, sender=ASGIHandler)
    request_started.connect(_note_serving)


def _note_serving(**kwargs: Any) -> None:
    exits.note_serving()
    request_started.disconnect(_note_serving)
    if (active := runtime.running()) and not active.gives_notice:
        runtime.reset()  # A start-up hook has made it, when the process looked like any child.


class _OnSigterm:
    """Calls the server's handler once the counts have left. The event loop runs meanwhile."""

    def __init__(self, servers_handler: Any) -> None:
        self._servers_handler = servers_handler
        self._loop = asyncio.get_running_loop()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if (active := runtime.running()) and not active.in_tests and self._loop.is_running():
            with suppress(RuntimeError):  # No thread can be started.
                threading.Thread(target=self._leave, args=[active], name="ratelimit-exit").start()
                return
        self._servers_handler(number, frame)

    def _leave(self, active: Runtime) -> None:
        try:
            active.leave()
        finally:
            with suppress(RuntimeError):  # The loop has closed, so the server has stopped.
                self._loop.call_soon_threadsafe(self._servers_handler, signal.SIGTERM, None)


async def _listen_for_sigterm(**kwargs: Any) -> None:
    """Wrap the server's SIGTERM handler, because Uvicorn ends without running `atexit`."""
    # It is async so as to run on the main thread. By the first request, the handler is set.
    request_started.disconnect(_listen_for_sigterm, sender=ASGIHandler)
    handler = signal.getsignal(signal.SIGTERM)
    is_servers = callable(handler) and not isinstance(handler, _OnSigterm)
    if is_servers and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _OnSigterm(handler))
