"""Detects the start of an overload: a queue that is long, and is not draining.

That queue may be the server's, in front of the process, or inside the process, as for a database
connection. Requests are summed up in short windows.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

LATE_SECONDS = 0.1
_DRAINING = 0.4  # A backlog's wait falls by at least so many seconds in a second.
_MOST_EXPLAINED_SECONDS = 5
_SETTLING_SECONDS = 3
_USUAL_AFTER_SECONDS = 60
_DEVIATIONS = 4


class Symptom(StrEnum):
    """How overload has shown itself."""

    QUEUE = "queue"  # Requests wait for a worker.
    SLOWDOWN = "slowdown"  # Requests take longer, the more of them are in flight.


@dataclass(slots=True)
class LoadWindow:
    """What arrived, and what was served, in a short stretch of time."""

    start: float
    cpu_at_start: float
    seconds: float = 0
    is_busy: bool = False  # Whether the process was computing for most of it.
    demand: dict[int, int] = field(default_factory=lambda: defaultdict(int))  # Requests, by level.
    shed: int = 0
    arrived: int = 0
    arrived_late: int = 0
    waited: float = 0  # In the server's queue, by all that arrived late.
    served: int = 0
    served_late: int = 0
    took: float = 0
    work: float = 0  # The usual times of the requests that were served.
    # By their rules: requests that are late, served or not, less those that were served on time.
    lateness: dict[Hashable, int] = field(default_factory=lambda: defaultdict(int))
    # At its end:
    in_flight: int = 0
    median_age: float = 0

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def wait(self) -> float:
        """The late requests' mean wait for a worker, if most were late. Otherwise 0."""
        is_late = self.arrived_late and 2 * self.arrived_late >= self.arrived
        return self.waited / self.arrived_late if is_late else 0


class _Surplus:
    """The running excess of requests over a baseline. It never falls below zero."""

    _surplus = 0.0
    _requests = 0.0  # Since the surplus was last zero.

    def add(self, surplus: float, requests: int) -> None:
        self._surplus = max(0.0, self._surplus + surplus)
        self._requests = self._requests + requests if self._surplus else 0

    @property
    def is_beyond_chance(self) -> bool:
        """Whether the surplus is more than noise. A count varies by about its square root."""
        return self._surplus > _DEVIATIONS * math.sqrt(self._requests)


class _Queue:
    """A run of windows in which requests were late. A few on time do not end it."""

    def __init__(self, windows: Sequence[LoadWindow], patience: float) -> None:
        self.last = windows[-1]
        self._patience = patience
        # How much longer the wait is than if the queue had been draining. A pause leaves a long
        # queue too, but its first wait is its longest.
        self._excess = 0.0
        earlier = windows[: (len(windows) + 1) // 2]  # Lateness shows some time after its cause.
        answered = sum(each.served + each.shed for each in earlier)
        self._rate_before = answered / sum(each.seconds for each in earlier)

    def _extend(self, window: LoadWindow, rise: float) -> None:
        self._excess = max(0.0, self._excess + rise + _DRAINING * (window.end - self.last.end))
        self.last = window


class _WorkerQueue(_Queue):
    """A queue in front of the process, in which requests wait for a worker."""

    _fewer_served = 0.0  # Than at the rate before the queue began.
    _held_up = 0.0  # The highest median age of the requests in flight while fewer were served.

    def add(self, window: LoadWindow) -> None:
        # No wait grows faster than time passes, so a larger step is one request's bad luck.
        self._extend(window, min(window.wait - self.last.wait, window.end - self.last.end))
        self._fewer_served += self._rate_before * window.seconds - window.served
        if self._fewer_served > 0:
            self._held_up = max(self._held_up, window.median_age)

    @property
    def is_overload(self) -> bool:
        # A few slow requests can fill a worker for a while, which explains a wait that long.
        explained = min(self._held_up + self._patience, _MOST_EXPLAINED_SECONDS)
        is_explained = self._held_up > self._patience and self.last.wait < explained
        return self._excess > self._patience and not is_explained


class _Pile(_Queue):
    """Late requests inside the process.

    They may not be a queue at all: an outside service that has become slower also piles them up.
    But then no more of them arrive than before, and their number settles.
    """

    def __init__(self, windows: Sequence[LoadWindow], patience: float) -> None:
        super().__init__(windows, patience)
        self._surge = _Surplus()  # Arrivals beyond twice the rate before.
        self._growth = _Surplus()  # Of the number in flight, after it should have settled.
        self._settles_at = math.inf
        self._in_flight = 0
        for window in windows[len(windows) // 2 : -1]:
            self._count_arrivals(window)

    def add(self, window: LoadWindow, seconds_each: float) -> None:
        self._extend(window, (window.in_flight - self.last.in_flight) * seconds_each)

    def follow(self, window: LoadWindow) -> None:
        """Count the arrivals and the growth. Call it for every window, late or not."""
        self._count_arrivals(window)
        if 2 * window.served_late > window.served:
            self._settles_at = min(self._settles_at, window.end + _SETTLING_SECONDS)
        if window.start > self._settles_at:
            self._growth.add(window.in_flight - self._in_flight, window.arrived)
        self._in_flight = window.in_flight

    @property
    def is_overload(self) -> bool:
        is_queue = (
            self.last.is_busy or self._surge.is_beyond_chance or self._growth.is_beyond_chance
        )
        return self._excess > self._patience and is_queue

    def _count_arrivals(self, window: LoadWindow) -> None:
        expected = self._rate_before * window.seconds
        self._surge.add(window.arrived - 2 * expected, window.arrived)
        self._rate_before += (window.served - expected) / max(window.seconds, _USUAL_AFTER_SECONDS)


class OverloadDetector:
    """Looks at each window for the start of an overload."""

    def __init__(self) -> None:
        self._queue: _WorkerQueue | None = None
        self._pile: _Pile | None = None

    def sees(
        self, windows: Sequence[LoadWindow], seconds_each: float, long_wait: float
    ) -> Symptom | None:
        """Look at the last window. Each request in flight adds `seconds_each` to a wait."""
        window = windows[-1]
        patience = long_wait / 2
        if self._queue and window.end - self._queue.last.end > patience:
            self._queue = None
        if self._pile and window.start - self._pile.last.end > patience:
            self._pile = None
        if window.wait:
            self._queue = self._queue or _WorkerQueue(windows, patience)
            self._queue.add(window)
        # A pause makes requests late before its backlog has come in, which would look like growth.
        if sum(window.lateness.values()) > 0 and (self._pile or window.seconds < long_wait):
            self._pile = self._pile or _Pile(windows, patience)
            self._pile.add(window, seconds_each)
        if self._pile:
            self._pile.follow(window)

        inside = window.in_flight * seconds_each if self._pile else 0
        if self._queue and window.wait + inside > long_wait and self._queue.is_overload:
            return Symptom.QUEUE
        if self._pile and inside > long_wait and self._pile.is_overload:
            return Symptom.SLOWDOWN
        return None
