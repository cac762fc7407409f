"""Outcomes counted in this process, until a background thread saves them."""

import threading
from collections import Counter, deque

Names = tuple[str, ...]
# What became of one request: the minute as Unix time, the tier, the route, and the rules that
# allowed it, blocked it and would have blocked it. A plain tuple, since each request makes one.
Outcome = tuple[int, str, str, Names, Names, Names]

_MAX_UNCOUNTED = 64


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[Outcome] = Counter()
        self._uncounted: deque[Outcome] = deque()  # Appending needs no lock.
        self._lock = threading.Lock()

    def add(self, outcome: Outcome) -> None:
        self._uncounted.append(outcome)
        if len(self._uncounted) >= _MAX_UNCOUNTED:
            with self._lock:
                self._count()

    def retract(self, outcome: Outcome) -> None:
        """Take back one request, even one that has been saved."""
        with self._lock:
            self._counts[outcome] -= 1

    def take(self) -> dict[Outcome, int]:
        with self._lock:
            self._count()
            counts, self._counts = self._counts, Counter()
        return counts

    def put_back(self, counts: dict[Outcome, int]) -> None:
        with self._lock:
            self._counts.update(counts)

    def _count(self) -> None:
        self._counts.update([self._uncounted.popleft() for _ in range(len(self._uncounted))])
