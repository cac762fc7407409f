"""Saves a web server's last counts when it stops."""

import signal
import threading
from types import FrameType
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.core.signals import request_started

from ratelimit_app.process import exits, runtime


def watch() -> None:
    request_started.connect(_listen_for_sigterm, sender=ASGIHandler)
    request_started.connect(_note_serving)


def _note_serving(**kwargs: Any) -> None:
    exits.note_serving()
    request_started.disconnect(_note_serving)
    if active := runtime.running():  # A start-up hook has used the limiter already.
        active.saves_at_once = False


async def _listen_for_sigterm(**kwargs: Any) -> None:
    """Uvicorn finishes its requests and then raises SIGTERM again, which skips `atexit`."""
    # Async, to run on the main thread; at the first request, when the server's handler is set.
    request_started.disconnect(_listen_for_sigterm, sender=ASGIHandler)
    servers_handler = signal.getsignal(signal.SIGTERM)
    if not callable(servers_handler) or threading.current_thread() is not threading.main_thread():
        return

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        if active := runtime.running():
            active.saves_at_once = True
            active.save_now()
        servers_handler(number, frame)

    signal.signal(signal.SIGTERM, on_sigterm)
