"""The algorithms of `decide.lua` for the memory store, which see for how each keeps its state."""

from abc import ABC, abstractmethod
from typing import Any

from ratelimit_app.core.meters import MICROSECONDS, Kind, Meter
from ratelimit_app.stores.base import Call


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class Counter(ABC):
    """One client's counter on one meter, for the length of one call."""

    def __init__(self, state: Any, meter: Meter, call: Call, now: int) -> None:
        self.meter = meter
        self.now = now
        self.period = meter.period.seconds * MICROSECONDS
        self.spent_at = call.receipt.now if call.receipt else 0
        self.free = self.load(state)

    @abstractmethod
    def load(self, state: Any) -> int:
        """Take up the stored state, or None, and return the units free now."""

    @abstractmethod
    def wait_for(self, units: int) -> int:
        """The time until that many units are free."""

    @abstractmethod
    def add(self, units: int) -> tuple[Any, int] | None:
        """Spend, or give back if negative. Return any state to store, and when it expires."""


class Closed(Counter):
    def load(self, state: Any) -> int:
        return 0

    def wait_for(self, units: int) -> int:
        return self.period

    def add(self, units: int) -> None:
        return None


class TokenBucket(Counter):
    def load(self, state: tuple[int, int, int] | None) -> int:
        level, at, opened = state or (0, self.now, self.now)
        full = self.meter.burst * self.period
        self.level = max(0, min(level, full) - max(0, self.now - at) * self.meter.amount)
        self.at = max(at, self.now)
        self.opened = opened if self.level else self.now
        return (full - self.level) // self.period

    def wait_for(self, units: int) -> int:
        excess = self.level - (self.meter.burst - units) * self.period
        return self.at - self.now + _ceil(excess, self.meter.amount)

    def add(self, units: int) -> tuple[Any, int] | None:
        if units < 0 and self.spent_at < self.opened:
            return None
        self.level = max(0, self.level + units * self.period)
        lifetime = max(self.period, _ceil(self.level, self.meter.amount))
        return (self.level, self.at, self.opened), self.at + lifetime


class FixedWindow(Counter):
    def load(self, state: tuple[int, int, int] | None) -> int:
        if state is None:
            edges = self.meter.edges(self.now / MICROSECONDS)
            state = 0, edges[1] if edges else (self.now // self.period + 1) * self.period, self.now
        self.used, self.ends, self.opened = state
        return self.meter.amount - self.used

    def wait_for(self, units: int) -> int:
        return self.ends - self.now

    def add(self, units: int) -> tuple[Any, int] | None:
        if units < 0 and self.spent_at < self.opened:
            return None
        return (max(0, self.used + units), self.ends, self.opened), self.ends


COUNTERS: dict[Kind, type[Counter]] = {
    Kind.CLOSED: Closed,
    Kind.TOKEN_BUCKET: TokenBucket,
    Kind.FIXED_WINDOW: FixedWindow,
}
