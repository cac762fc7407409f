"""What one process's requests share: the store, the compiled routes, and the drivers."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from asgiref.sync import iscoroutinefunction, sync_to_async

from ratelimit_app.request.decision import NO_LIMITS, Decision
from ratelimit_app.request.events import Event
from ratelimit_app.request.held_slots import HeldSlots
from ratelimit_app.request.refusal_cache import RefusalCache
from ratelimit_app.request.route import Routes
from ratelimit_app.rules.meters import MICROSECONDS
from ratelimit_app.rules.rule import MAX_SYNC_WAIT_SECONDS, MAX_SYNC_WAITERS
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores import steps
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Charge, Op, Reply, Store, Turn
from ratelimit_app.stores.prefetch import Prefetcher
from ratelimit_app.stores.steps import Steps, Wait

T = TypeVar("T")
Split = Callable[[Sequence[Charge]], tuple[Sequence[Charge], Sequence[Charge]]]
# More would make Python's garbage collector run, and pause the site, on our account.
EVENTS_AT_ONCE = 150
_MAX_EVENTS = 50_000  # If their reader hangs, in a log handler say, the oldest are dropped.


class Clock:
    """Real time. Tests and replays bring their own."""

    is_real = True

    def time(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def asleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Respond(partial[Any]):
    """A call of the application. Async code awaits it, and does not give it to a thread."""


class Driver(Protocol):
    """Runs a generator to its end, and returns its result."""

    def __call__(self, work: Steps[T], /) -> T: ...


class Engine:
    """One for each process. `drive` runs a generator, and `adrive` does so on an event loop."""

    def __init__(
        self, store: Store, clock: Clock | None = None, background: Background | None = None
    ) -> None:
        self.store = store
        self.clock = clock = clock or Clock()
        self.now: Callable[[], float] = time.time if clock.is_real else clock.time
        self.background = background or Background()
        self.routes = Routes(Rulebook())  # An edit replaces them.
        self.on_request: Callable[[Any], None] | None = None  # Gets a ticket that is final.
        self.refusal_cache = RefusalCache(clock.monotonic)
        self.prefetcher = Prefetcher(store, self.ask, self.background, clock.monotonic)
        self.held_slots = HeldSlots(store, self.background)
        # For threads that wait their turn in a leaky bucket's queue.
        self.waiting_threads = threading.Semaphore(MAX_SYNC_WAITERS)
        self.waiters: set[str] = set()  # The calls of a `Limiter` that wait in a line.
        # Asks the store in place of `ask`, for quotas that the ledger can restore.
        self.ask_with_ledger: Callable[[Call], Steps[Reply]] | None = None
        # For rules that test only suspects: which charges are tested and which not, and what asks
        # the store in place of `ask_of_stocks`.
        self.split_by_suspicion: Split = lambda charges: (charges, ())
        self.ask_of_suspects: Callable[[Call], Steps[Reply]] = self.ask_of_stocks
        self.events: deque[Event] = deque(maxlen=_MAX_EVENTS)
        self.near_share = 0.9  # A client that has used this share of a limit is near it.
        self.events_at_once = EVENTS_AT_ONCE
        self.on_many_events: Callable[[], None] = self.events.clear
        self.drive: Driver = partial(steps.drive, self._wait_for)

    async def adrive(self, work: Steps[T]) -> T:
        return await steps.adrive(self._await, work)

    def ask(self, call: Call) -> Steps[Reply]:
        """Have the store answer a call, with its calendar quotas restored if need be."""
        if self.ask_with_ledger and any(meter.needs_ledger for meter, _ in call.charges):
            return (yield from self.ask_with_ledger(call))
        reply: Reply = yield call
        return reply

    def ask_of_stocks(self, call: Call) -> Steps[Reply]:
        """`ask`, with what this process has prefetched."""
        has_stocks = any(meter.stock_terms for meter, _ in call.charges)
        return self.prefetcher.ask(call) if has_stocks else self.ask(call)

    def way_to_ask(self, charges: Sequence[Charge]) -> Callable[[Call], Steps[Reply]] | None:
        """What stands between these charges and the store, if anything does."""
        ask = None
        for meter, _ in charges:
            if meter.suspects:
                return self.ask_of_suspects
            if meter.stock_terms or meter.needs_ledger:
                ask = self.ask_of_stocks
        return ask

    def look(
        self,
        charges: Sequence[Charge],
        op: Op = Op.LOOK,
        max_wait: float | None = None,
        turn: Turn | None = None,
    ) -> Steps[Decision]:
        """What a request would be told, without spending. With `Op.RESET`, after clearing."""
        if not charges:
            return NO_LIMITS
        if op is Op.RESET or (turn and (turn.pause or turn.waiter)):
            self.refusal_cache.bypass_for(charges)
            if refunds := self.prefetcher.end_for(charges):
                yield refunds
        max_wait = MAX_SYNC_WAIT_SECONDS if max_wait is None else max_wait
        reply = yield from self.ask(Call(op, charges, max_wait=max_wait * MICROSECONDS, turn=turn))
        return Decision(reply.readings, reply.now)

    def close(self) -> None:
        self.background.stop()
        self.store.close()

    def _wait_for(self, wait: Wait) -> Any:
        if type(wait) is Call:
            return self.store.ask(wait)
        if callable(wait):
            return wait()
        return self.store.run(wait) if isinstance(wait, list) else self.clock.sleep(wait)  # type: ignore[arg-type]

    async def _await(self, wait: Wait) -> Any:
        if isinstance(wait, Call):
            return (await self.store.arun([wait]))[0]
        if isinstance(wait, list):
            return await self.store.arun(wait)
        if callable(wait):
            is_async = isinstance(wait, Respond) or iscoroutinefunction(wait)
            return await (wait() if is_async else sync_to_async(wait)())
        return await self.clock.asleep(wait)
