"""A job that repeats off the request path."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger("ratelimit_app")


class Ticker:
    """Runs `job` now and then every `seconds`, and `last_job` when stopped."""

    def __init__(
        self,
        name: str,
        seconds: float,
        job: Callable[[], None],
        last_job: Callable[[], None] = lambda: None,
    ) -> None:
        self._seconds = seconds
        self._job = job
        self._last_job = last_job
        self._stopping = threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._repeat, name=f"ratelimit-{name}", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def stop(self, timeout: float = 5) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _repeat(self) -> None:
        while not self._stopping.is_set():
            self._attempt(self._job)
            self._stopping.wait(self._seconds)
        self._attempt(self._last_job)

    def _attempt(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception:
            if not self._failing:
                logger.exception("%s failed, and will keep trying.", self._thread.name)
            self._failing = True
        else:
            self._failing = False
