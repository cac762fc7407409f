"""What one process's requests share: the store, the compiled routes, and the drivers."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from asgiref.sync import iscoroutinefunction, sync_to_async

from ratelimit_app.request.decision import NO_LIMITS, Decision
from ratelimit_app.request.events import Credentials, Event
from ratelimit_app.request.held_slots import HeldSlots
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.refusal_cache import RefusalCache
from ratelimit_app.request.route import Routes
from ratelimit_app.rules.meters import MICROSECONDS
from ratelimit_app.rules.rule import MAX_SYNC_WAIT_SECONDS, MAX_SYNC_WAITERS, Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores import steps
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Charge, Op, Reply, Store, Turn
from ratelimit_app.stores.prefetch import Prefetcher
from ratelimit_app.stores.steps import Steps, Wait

if TYPE_CHECKING:
    from ratelimit_app.request.ticket import Ticket

T = TypeVar("T")
Ask = Callable[[Call], Steps[Reply]]
FindRepeats = Callable[["Ticket", Incoming, Sequence[Rule]], Steps[set[Rule]]]
Split = Callable[[Sequence[Charge]], tuple[Sequence[Charge], Sequence[Charge]]]
# If more events waited, they would make Python's garbage collector run and pause the site.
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
    """What a process needs to decide requests.

    `drive` runs a generator of steps, and `adrive` does so on an event loop.
    """

    def __init__(
        self, store: Store, clock: Clock | None = None, background: Background | None = None
    ) -> None:
        self.store = store
        self.clock = clock = clock or Clock()
        self.now: Callable[[], float] = time.time if clock.is_real else clock.time
        self.background = background or Background()
        self.routes = Routes(Rulebook())  # An edit replaces them.
        self.on_request: Callable[[Ticket], None] | None = None  # Gets a ticket that is final.
        self.refusal_cache = RefusalCache(clock.monotonic)
        self.prefetcher = Prefetcher(store, self.ask, self.background, clock.monotonic)
        self.held_slots = HeldSlots(store, self.background)
        # For threads that wait their turn in a leaky bucket's queue.
        self.waiting_threads = threading.Semaphore(MAX_SYNC_WAITERS)
        self.waiters: set[str] = set()  # The calls of a `Limiter` that wait in a line.
        # Asks the store in place of `ask`, for quotas that the ledger can restore.
        self.ask_with_ledger: Ask | None = None
        # For rules that test only suspects: divides charges into the tested and the untested.
        self.split_by_suspicion: Split = lambda charges: (charges, ())
        # Asks the store for those rules, and learns from the reply who has failed.
        self.ask_of_suspects: Ask = self.ask_of_stocks
        # Of the rules that are about to count an outcome, gives those that have counted it before.
        self.find_repeats: FindRepeats | None = None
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

    def way_to_ask(self, charges: Sequence[Charge]) -> Ask | None:
        """The outermost layer that these charges need. None if they go straight to the store.

        Each layer calls the next: suspects, then stocks, then the ledger.
        """
        ask: Ask | None = None
        for meter, _ in charges:
            if meter.suspects:
                return self.ask_of_suspects
            if meter.stock_terms:
                ask = self.prefetcher.ask
            elif meter.needs_ledger:
                ask = ask or self.ask_with_ledger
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

    def record(
        self,
        ticket: "Ticket",
        method: str,
        route: str,
        status: int,
        credentials: Credentials,
        covering: tuple[Rule, ...],
    ) -> None:
        """Queue a request's event for the features, which read it in the background."""
        if self.on_request and method:
            self.on_request(ticket)
        decision = ticket.decision
        is_notable = decision.shadowed or not decision.allowed
        for reading in decision.readings:
            capacity = reading.meter.capacity
            if capacity - reading.remaining + 1 > capacity * self.near_share:
                is_notable = True
        event = Event(
            self.now(),
            ticket.rules,
            ticket.caller,
            decision if is_notable else NO_LIMITS,
            ticket.asked,
            ticket.lockouts,
            method,
            route,
            status,
            credentials,
            covering,
        )
        self.events.append(event)
        if len(self.events) >= self.events_at_once:
            self.on_many_events()

    def record_correction(self, ticket: "Ticket", more: Mapping[Rule, int]) -> None:
        about = (self.clock.time(), tuple(more), ticket.caller, ticket.decision, more)
        self.events.append(Event(*about, is_request=False))
        if len(self.events) >= self.events_at_once:
            self.on_many_events()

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
