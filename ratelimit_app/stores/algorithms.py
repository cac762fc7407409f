"""The algorithms of `decide.lua` for the memory store. The script explains each one's state."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

from ratelimit_app.core.meters import MICROSECONDS, Kind, Meter, Phase
from ratelimit_app.stores.base import Call, Op

Triple = tuple[int, int, int]
Entry = tuple[Any, int]  # A state to store, and when it expires.


class Spent(NamedTuple):
    """A counter that had too little left for another request, as Redis reported it."""

    meter: Meter
    remaining: int
    wanted: int
    seen_at: int
    wait: int  # Until `wanted` units are free.

    @property
    def free_at(self) -> int:
        return self.seen_at + self.wait

    @property
    def used(self) -> int:
        return self.meter.amount - self.remaining

    @property
    def period(self) -> int:
        return self.meter.period.seconds * MICROSECONDS


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class Counter(ABC):
    """One client's counter on one meter, for the length of one call."""

    delay = wait = 0
    delays_request = False

    def __init__(self, state: Any, meter: Meter, call: Call, now: int) -> None:
        self.meter = meter
        self.call = call
        self.now = now
        self.period = meter.period.seconds * MICROSECONDS
        self.spent_at = call.receipt.now if call.receipt else 0
        self.free = self.load(state)
        self.short: int = meter.phase is not Phase.SPEND and (
            self.free < meter.cost or meter.can_never_fit
        )
        if self.short:
            self.wait = self.period if meter.can_never_fit else self.wait_for(meter.cost)

    @abstractmethod
    def load(self, state: Any) -> int:
        """Take up the stored state, or None, and return the units free now."""

    @abstractmethod
    def wait_for(self, units: int) -> int:
        """The time until that many units are free."""

    @abstractmethod
    def spend(self) -> Entry | None: ...

    @abstractmethod
    def refund(self) -> Entry | None: ...

    @staticmethod
    def entry_for(spent: Spent) -> Entry | None:
        """A state that refuses for as long as Redis would have. None if there is none to keep."""
        return None


class Closed(Counter):
    """A limit of zero, which admits nothing."""

    def load(self, state: Any) -> int:
        return 0

    def wait_for(self, units: int) -> int:
        return self.period

    def spend(self) -> None:
        return None

    refund = spend


class TokenBucket(Counter):
    """A burst that refills at a steady rate."""

    def load(self, state: tuple[int, int, int, int] | None) -> int:
        level, at, opened, self.overdraft = state or (0, self.now, self.now, 0)
        self.full = full = self.meter.burst * self.period
        level = min(level, self.meter.ceiling * self.period + self.overdraft)
        self.level = max(0, level - max(0, self.now - at) * self.meter.amount)
        self.at = max(at, self.now)
        self.opened = opened if self.level else self.now
        return (full - self.level) // self.period

    def wait_for(self, units: int) -> int:
        excess = self.level - (self.meter.burst - units) * self.period
        return self.at - self.now + _ceil(excess, self.meter.amount)

    def spend(self) -> Entry:
        return self._add(self.meter.cost)

    def refund(self) -> Entry | None:
        return self._add(-self.meter.cost) if self.spent_at >= self.opened else None

    def _add(self, units: int) -> Entry:
        self.level = max(0, self.level + units * self.period)
        lifetime = max(self.period, _ceil(self.level, self.meter.amount))
        overdraft = min(self.overdraft + max(0, units) * self.period, self.level - self.full)
        return (self.level, self.at, self.opened, max(0, overdraft)), self.at + lifetime

    @staticmethod
    def entry_for(spent: Spent) -> Entry:
        level = (spent.meter.burst - spent.wanted) * spent.period + spent.wait * spent.meter.amount
        overdraft = max(0, level - spent.meter.burst * spent.period)
        state = (level, spent.seen_at, spent.seen_at, overdraft)
        return state, spent.seen_at + level // spent.meter.amount


class FixedWindow(Counter):
    """A count that starts again when its window ends."""

    def load(self, state: Triple | None) -> int:
        if state is None:
            edges = self.meter.edges(self.now / MICROSECONDS)
            state = 0, edges[1] if edges else (self.now // self.period + 1) * self.period, self.now
        self.used, self.ends, self.opened = state
        return self.meter.amount - self.used

    def wait_for(self, units: int) -> int:
        return self.ends - self.now

    def spend(self) -> Entry:
        return (self.used + self.meter.cost, self.ends, self.opened), self.ends

    def refund(self) -> Entry | None:
        if self.spent_at < self.opened:
            return None
        return (max(0, self.used - self.meter.cost), self.ends, self.opened), self.ends

    @staticmethod
    def entry_for(spent: Spent) -> Entry:
        return (spent.used, spent.free_at, spent.seen_at), spent.free_at


class SlidingWindow(Counter):
    """This window's count, plus a shrinking share of the previous window's."""

    def load(self, state: Triple | None) -> int:
        start = self.now - self.now % self.period
        self.current, self.previous, self.start = state or (0, 0, start)
        if self.start < start:  # Anything older than the last window has expired.
            self.current, self.previous, self.start = 0, self.current, start
        overlap = min(self.period, self.start + self.period - self.now)
        return self.meter.amount - self.current - _ceil(self.previous * overlap, self.period)

    def wait_for(self, units: int) -> int:
        room, ends = self.meter.amount - units, self.start + self.period - self.now
        if self.current > room:
            return ends + self.period - room * self.period // self.current
        return ends - (room - self.current) * self.period // self.previous

    def spend(self) -> Entry:
        self.current += self.meter.cost
        return self._entry()

    def refund(self) -> Entry:
        if self.spent_at >= self.start:
            self.current = max(0, self.current - self.meter.cost)
        elif self.spent_at >= self.start - self.period:
            self.previous = max(0, self.previous - self.meter.cost)
        return self._entry()

    def _entry(self) -> Entry:
        return (self.current, self.previous, self.start), self.start + 2 * self.period

    @staticmethod
    def entry_for(spent: Spent) -> Entry:
        # Redis does not say how the use is split between two windows; this errs on the safe side.
        start = spent.seen_at - spent.seen_at % spent.period
        return (spent.used, 0, start), start + 2 * spent.period


class SlidingLog(Counter):
    """The time of every unit that was spent in the last period."""

    def load(self, state: list[int] | None) -> int:
        self.times = state or []  # Oldest first.
        self.expired = bisect_right(self.times, self.now - self.period)
        return self.meter.amount - (len(self.times) - self.expired)

    def wait_for(self, units: int) -> int:
        return self.times[units - self.meter.amount - 1] + self.period - self.now

    def spend(self) -> Entry:
        del self.times[: self.expired]
        at = max([self.now, *self.times[-1:]])
        self.times += [at] * self.meter.cost
        return self.times, at + self.period

    def refund(self) -> None:
        first = bisect_left(self.times, self.spent_at)
        del self.times[
            first : min(first + self.meter.cost, bisect_right(self.times, self.spent_at))
        ]

    @staticmethod
    def entry_for(spent: Spent) -> Entry:
        return [spent.free_at - spent.period] * spent.used, spent.free_at


class LeakyBucket(Counter):
    """Evenly spaced turns, with a queue."""

    def load(self, state: Triple | None) -> int:
        meter = self.meter
        last, self.start, self.booked = state or (0, self.now, -1)
        self.interval = _ceil(self.period, meter.amount)
        self.delay = max(0, self.start + min(last, meter.amount) * self.interval - self.now)
        self.delays_request = not meter.shadow and meter.phase is Phase.BOTH
        self.longest = min(meter.burst * self.interval, int(self.call.max_wait))
        if self.delay > self.longest or meter.can_never_fit:
            return 0
        return meter.cost + (self.longest - self.delay) // self.interval

    def wait_for(self, units: int) -> int:
        behind = max(0, units - self.meter.cost) * self.interval
        return min(self.delay, self.delay - self.longest + behind)

    def spend(self) -> Entry:
        start = self.now + self.delay
        self.delay += self.meter.cost * self.interval
        return (self.meter.cost, start, self.now), start + self.period

    def refund(self) -> Entry | None:
        if self.booked != self.spent_at:
            return None
        return (0, self.start, 0), self.start + self.period

    @staticmethod
    def entry_for(spent: Spent) -> Entry:
        return (0, spent.free_at, -1), spent.free_at


class Slots(Counter):
    """The requests in flight, each with a lease that expires."""

    def load(self, state: dict[str, int] | None) -> int:
        self.leases = {holder: end for holder, end in (state or {}).items() if end > self.now}
        return self.meter.amount - len(self.leases)

    def wait_for(self, units: int) -> int:
        return MICROSECONDS

    def spend(self) -> Entry:
        if self.meter.phase is not Phase.SPEND or self.call.holder in self.leases:
            self.leases[self.call.holder] = self.now + self.period
        return self.leases, self.now + self.period

    def refund(self) -> Entry:
        self.leases.pop(self.call.holder, None)
        return self.leases, self.now + self.period


class Lock(Closed):
    """A rule's lockout, whose length grows with each step."""

    def load(self, state: Triple | None) -> int:
        self.step, since, self.refused_until = state or (0, 0, 0)
        self.ends = since + self._length() if state else 0
        return int(self.now >= self.ends)

    def wait_for(self, units: int) -> int:
        return self.ends - self.now

    def start(self, refused_for: int) -> Entry | None:
        """Start a lock, given how long the limits refuse. One run of refusals starts only one."""
        may_start = self.call.op is Op.SPEND and self.meter.phase is Phase.TEST
        if not may_start or self.now < max(self.ends, self.refused_until):
            return None
        self.step += 1
        self.short, self.free, self.wait = 2, 0, self._length()
        expires = self.now + max(self.wait, refused_for) + self.period
        return (self.step, self.now, self.now + refused_for), expires

    def _length(self) -> int:
        return self.meter.steps[: self.step][-1]

    @staticmethod
    def entry_for(spent: Spent) -> Entry:
        since = spent.free_at - spent.meter.steps[0]
        return (1, since, spent.free_at), spent.free_at + spent.period


COUNTERS: dict[Kind, type[Counter]] = {
    Kind.CLOSED: Closed,
    Kind.TOKEN_BUCKET: TokenBucket,
    Kind.FIXED_WINDOW: FixedWindow,
    Kind.SLIDING_WINDOW: SlidingWindow,
    Kind.SLIDING_LOG: SlidingLog,
    Kind.LEAKY_BUCKET: LeakyBucket,
    Kind.SLOTS: Slots,
    Kind.LOCK: Lock,
}
