"""Outcomes counted in this process, until a background thread saves them."""

import threading
from collections import Counter
from typing import NamedTuple


class Outcome(NamedTuple):
    """What became of one request. The tuples hold rule names."""

    minute: int  # Unix time.
    tier: str
    route: str
    allowed: tuple[str, ...]
    blocked: tuple[str, ...] = ()
    would_block: tuple[str, ...] = ()


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[Outcome] = Counter()
        self._lock = threading.Lock()

    def replace(self, old: Outcome | None, new: Outcome | None) -> None:
        """Count a request, or correct its count: one that was saved already is offset."""
        with self._lock:
            if old:
                self._counts[old] -= 1
            if new:
                self._counts[new] += 1

    def take(self) -> Counter[Outcome]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts

    def put_back(self, counts: Counter[Outcome]) -> None:
        with self._lock:
            self._counts.update(counts)
