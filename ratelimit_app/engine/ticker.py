"""A job that repeats off the request path."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger("ratelimit_app")


class Ticker:
    """Runs `job` now and then every `seconds`, and `last_job` when stopped."""

    def __init__(
        self, name: str, seconds: float, job: Callable[[], None], last_job: Callable[[], None]
    ) -> None:
        self.seconds = seconds
        self._job = job
        self._last_job = last_job
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._repeat, name=f"ratelimit-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def hurry(self, seconds: float) -> None:
        self.seconds = seconds
        self._wake.set()

    def stop(self, timeout: float = 5) -> None:
        self._stopping = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _repeat(self) -> None:
        while not self._stopping:
            self._attempt(self._job)
            self._wake.wait(self.seconds)
            self._wake.clear()
        self._attempt(self._last_job)

    def _attempt(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception:
            logger.exception("%s failed, and will try again.", self._thread.name)
