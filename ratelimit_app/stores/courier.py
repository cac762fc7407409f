"""Carries the calls of async requests to Redis."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from ratelimit_app.stores.base import Call, Reply

_MAX_BATCH = 256
Future = asyncio.Future[list[Reply]]
Errand = tuple[Sequence[Call], Future]


class Courier:
    """One thread sends whatever is waiting as one pipeline, and wakes each loop once.

    So any number of requests and event loops share one connection, a cancelled task cannot
    leave a reply for the next, and a busy loop is not mistaken for a slow Redis.
    """

    def __init__(self, run: Callable[[Sequence[Call]], list[Reply]]) -> None:
        self._run = run
        self._errands: SimpleQueue[Errand | None] = SimpleQueue()
        self._unstarted = threading.Lock()

    def carry(self, calls: Sequence[Call]) -> Future:
        future = asyncio.get_running_loop().create_future()
        self._errands.put((calls, future))
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._work, name="ratelimit-courier", daemon=True).start()
        return future

    def close(self) -> None:
        self._errands.put(None)

    def _work(self) -> None:
        while True:
            waiting = [self._errands.get()]
            while len(waiting) < _MAX_BATCH and not self._errands.empty():
                waiting.append(self._errands.get())
            self._deliver([errand for errand in waiting if errand])
            if None in waiting:
                return

    def _deliver(self, errands: list[Errand]) -> None:
        replies = iter(self._run([call for calls, _ in errands for call in calls]))
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Future, list[Reply]]]] = {}
        for calls, future in errands:
            own = [next(replies) for _ in calls]
            by_loop.setdefault(future.get_loop(), []).append((future, own))
        for loop, results in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed; nobody is waiting.
                loop.call_soon_threadsafe(_resolve, results)


def _resolve(results: list[tuple[Future, list[Reply]]]) -> None:
    for future, replies in results:
        if not future.cancelled():
            future.set_result(replies)
