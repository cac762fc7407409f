"""How overload shows: as a queue that is long, and still growing.

That queue may be the server's, in front of the process, or inside the process, as for a database
connection. Requests are summed up in short windows, and a watch looks for a run of late ones.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import median_high

LATE_SECONDS = 0.1
_MOST = 0.75  # The share of a window's requests that must be late for the window to be.
_WINDOWS_OF_QUEUE = 10
# Fewer, because a request that is in flight can no longer be shed, and so holds up all later ones.
WINDOWS_OF_SLOWDOWN = 3
_SETTLING_SECONDS = 3
_MOST_EXPLAINED_SECONDS = 5


class Symptom(StrEnum):
    """How overload has shown itself."""

    QUEUE = "queue"  # Requests wait for a worker.
    SLOWDOWN = "slowdown"  # Requests take longer, the more of them are in flight.


@dataclass(slots=True)
class Window:
    """What arrived, and what was served, in a short stretch of time."""

    start: float
    cpu_at_start: float
    seconds: float = 0
    is_busy: bool = False  # Whether the process was computing for most of it.
    in_flight: int = 0  # At its end.
    demand: Counter[int] = field(default_factory=Counter)  # Requests, by level.
    shed: int = 0
    arrived: int = 0
    arrived_late: int = 0
    waited: float = 0  # In the server's queue, in all.
    served: int = 0
    took: float = 0
    work: float = 0  # The usual times of the requests that were served.
    late_work: float = 0

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def has_waited(self) -> bool:
        return self.arrived_late > _MOST * self.arrived

    @property
    def wait(self) -> float:
        return self.waited / self.arrived if self.arrived else 0


class QueueWatch:
    """Looks for a growing queue in front of the process."""

    def __init__(self) -> None:
        self.windows = 0  # Late ones, in a row.
        self._longest = self._explained = 0.0

    def sees(self, window: Window, long_wait: float, starts: Iterable[float]) -> bool:
        """`starts` are the times at which the requests in flight began."""
        if not window.has_waited:
            self.windows, self._longest, self._explained = 0, 0, 0
            return False
        # After a pause the queue is long too, but its first wait is its longest.
        is_growing = window.wait > self._longest
        self.windows, self._longest = self.windows + 1, max(self._longest, window.wait)
        # A few slow requests can fill one worker for a while, which explains a wait that long.
        held_up = median_high([window.end - start for start in starts] or [0.0])
        if held_up > long_wait / 2:
            self._explained = max(self._explained + window.seconds, held_up + long_wait / 2)
        is_long = window.wait > max(long_wait, min(self._explained, _MOST_EXPLAINED_SECONDS))
        return is_growing and is_long and self.windows >= _WINDOWS_OF_QUEUE


@dataclass(slots=True)
class _Growth:
    """What has happened since the end of one window."""

    since: Window
    arrived: int = 0
    served: int = 0

    def is_beyond_chance(self, last: Window, deviations: int) -> bool:
        return last.in_flight - self.since.in_flight > deviations * math.sqrt(self.arrived)


class SlowdownWatch:
    """Looks for a growing queue inside the process."""

    def __init__(self) -> None:
        self._calm_rate = self._longest = 0.0
        self._windows = self._busy_windows = 0
        self._runs: list[_Growth] = []  # Since requests became late; and since a while after that.

    def sees(self, window: Window, rate: float, wait_inside: float, long_wait: float) -> bool:
        """`rate` is the requests served a second, of late. A new one would wait `wait_inside`."""
        wait = window.wait + wait_inside
        is_longest, self._longest = wait > self._longest, max(wait, self._longest)
        if window.late_work < _MOST * window.work or not (window.served or window.is_busy):
            self._calm_rate, self._runs = rate, []
            self._longest = self._longest if window.has_waited else 0
            self._windows = self._busy_windows = 0
            return False
        for run in self._runs:
            run.arrived, run.served = run.arrived + window.arrived, run.served + window.served
        lasted = window.end - self._runs[0].since.end if self._runs else 0
        if len(self._runs) < (2 if lasted > _SETTLING_SECONDS else 1):
            self._runs.append(_Growth(window))
        self._windows += 1
        self._busy_windows = self._busy_windows + 1 if window.is_busy else 0
        if wait <= long_wait or self._windows < WINDOWS_OF_SLOWDOWN:
            return False
        if self._busy_windows >= WINDOWS_OF_SLOWDOWN:  # Then we see only a few of the arrivals.
            return is_longest

        # An outside service that becomes slower also fills the process with late requests. But no
        # more of them arrive than before, and their number soon settles.
        first, *settled = self._runs
        is_flood = first.arrived > max(2 * self._calm_rate * lasted, 1.5 * first.served)
        if is_flood and first.is_beyond_chance(window, 3):
            return True
        return any(run.is_beyond_chance(window, 4) for run in settled)
