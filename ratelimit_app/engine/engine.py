"""What one process shares between its requests."""

import asyncio
import threading
import time
from typing import Any, TypeVar

from asgiref.sync import sync_to_async

from ratelimit_app.core.rules import MAX_SYNC_WAITERS
from ratelimit_app.engine.leases import Leases
from ratelimit_app.engine.steps import Steps
from ratelimit_app.engine.tally import Tally
from ratelimit_app.stores.base import Store

T = TypeVar("T")


class Clock:
    """Real time. Tests and replays bring their own."""

    def time(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def asleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Engine:
    def __init__(self, store: Store, clock: Clock | None = None) -> None:
        self.store = store
        self.clock = clock or Clock()
        self.tally = Tally()
        self.leases = Leases(store)
        self.seats = threading.Semaphore(MAX_SYNC_WAITERS)  # For threads that wait their turn.

    def drive(self, steps: Steps[T]) -> T:
        answer: Any = None
        while True:
            try:
                step = steps.send(answer)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            if isinstance(step, list):
                answer = self.store.run(step)
            elif callable(step):
                answer = step()
            else:
                self.clock.sleep(step)

    async def adrive(self, steps: Steps[T]) -> T:
        answer: Any = None
        while True:
            try:
                step = steps.send(answer)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            if isinstance(step, list):
                answer = await self.store.arun(step)
            elif callable(step):
                answer = await sync_to_async(step)()
            else:
                await self.clock.asleep(step)

    def close(self) -> None:
        self.leases.close()
        self.store.close()
