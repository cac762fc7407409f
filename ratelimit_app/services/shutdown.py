"""Saves the last counts under uvicorn, which raises SIGTERM again and so skips `atexit`."""

import signal
import threading
from types import FrameType
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.core.signals import request_started

from ratelimit_app.services import runtime
from ratelimit_app.services.process import LiveRuntime


def watch() -> None:
    request_started.connect(_listen_for_sigterm, sender=ASGIHandler)


async def _listen_for_sigterm(**kwargs: Any) -> None:
    # Async, to run on the main thread; at the first request, when the server's handler is set.
    request_started.disconnect(_listen_for_sigterm, sender=ASGIHandler)
    servers_handler = signal.getsignal(signal.SIGTERM)
    if not callable(servers_handler) or threading.current_thread() is not threading.main_thread():
        return

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        if isinstance(active := runtime.running(), LiveRuntime):
            active.expect_exit()
        servers_handler(number, frame)

    signal.signal(signal.SIGTERM, on_sigterm)
