"""Outcomes counted in this process, until a background job saves them."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple


class Outcome(NamedTuple):
    """What became of one request. The last three fields hold names of rules."""

    minute: int  # As Unix time.
    tier: str
    route: str
    allowed: tuple[str, ...]
    blocked: tuple[str, ...]
    would_block: tuple[str, ...]


class Tally:
    """How many requests had each outcome since the last save."""

    def __init__(self) -> None:
        self._counts: defaultdict[Outcome, int] = defaultdict(int)
        self._lock = threading.Lock()

    def add(self, outcome: Outcome) -> None:
        with self._lock:
            self._counts[outcome] += 1

    def take(self) -> dict[Outcome, int]:
        with self._lock:
            counts, self._counts = self._counts, defaultdict(int)
        return counts

    def merge(self, counts: Mapping[Outcome, int]) -> None:
        """Add counts that could not be saved, or that another service has left."""
        with self._lock:
            for outcome, requests in counts.items():
                self._counts[outcome] += requests
