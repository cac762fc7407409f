"""How busy clients get in their busiest period, in a summary of bounded size.

Use is counted in halves of the period, and a client's peak is its highest sum of two halves in a
row. Summaries from any workers can be merged. When there are many clients, a summary keeps the
busiest and a sample of all. The sample is chosen by hash, so every worker chooses the same clients.
"""

from dataclasses import dataclass, field
from hashlib import blake2b
from heapq import nlargest, nsmallest
from typing import Any

KEPT = 2000  # A summary keeps this many of the busiest clients, and as many in its sample.
_NAMED = 30
_HASH_BYTES = 6
_EVERYONE = 1 << 8 * _HASH_BYTES
Name = dict[str, str]  # What a page needs to name a client, and to link to it.


def hash_of(client: str) -> int:
    return int.from_bytes(blake2b(client.encode(), digest_size=_HASH_BYTES).digest())


@dataclass
class Peaks:
    """A summary of the use of one rule and tier. It knows each client by a hash."""

    closed: dict[int, int] = field(default_factory=dict)  # Each client's highest past peak.
    halves: dict[int, dict[int, int]] = field(default_factory=dict)  # Use that may still change.
    names: dict[int, Name] = field(default_factory=dict)  # Only the very busiest have one.
    sampled_below: int = _EVERYONE  # No client with a lower hash has been dropped.

    def add(self, client: int, half: int, units: int) -> None:
        own = self.halves.setdefault(client, {})
        own[half] = own.get(half, 0) + units
        self.closed.setdefault(client, 0)

    def peak_of(self, client: int) -> int:
        own = self.halves.get(client, {})
        pairs = (units + own.get(half + 1, 0) for half, units in own.items())
        return max(self.closed[client], max(pairs, default=0))

    def merge(self, other: "Peaks") -> None:
        for client, peak in other.closed.items():
            self.closed[client] = max(self.closed.get(client, 0), peak)
        for client, halves in other.halves.items():
            for half, units in halves.items():
                self.add(client, half, units)
        self.names |= other.names
        self.sampled_below = min(self.sampled_below, other.sampled_below)
        if len(self.closed) > 10 * KEPT:
            self.trim()

    def busiest(self, count: int = _NAMED) -> list[int]:
        return nlargest(count, self.closed, key=self.peak_of)

    def trim(self) -> None:
        if len(self.closed) > 2 * KEPT:
            self.sampled_below = min(self.sampled_below, nsmallest(KEPT + 1, self.closed)[-1])
            kept = {*self.busiest(KEPT), *(c for c in self.closed if c < self.sampled_below)}
            self.closed = {c: peak for c, peak in self.closed.items() if c in kept}
            self.halves = {c: halves for c, halves in self.halves.items() if c in kept}
        if len(self.names) > _NAMED:
            self.names = {c: self.names[c] for c in self.busiest() if c in self.names}

    def close(self, first_open: int) -> "Peaks":
        """Reduce the halves before `first_open` to peaks. Returns a summary of the rest."""
        rest = Peaks()
        for client, own in self.halves.items():
            for half, units in own.items():
                if half + 1 < first_open:
                    self.closed[client] = max(self.closed[client], units + own.get(half + 1, 0))
                else:
                    rest.add(client, half, units)
        rest.names = {c: name for c, name in self.names.items() if c in rest.closed}
        self.halves = {}
        return rest

    def weighted(self) -> list[tuple[int, float]]:
        """Peaks, from the highest down, each with the number of clients that it stands for."""
        ranked = self.busiest(len(self.closed))
        if self.sampled_below == _EVERYONE:
            return [(self.peak_of(client), 1) for client in ranked]
        sample = [client for client in ranked if client < self.sampled_below]
        clients = max(len(ranked), len(sample) * _EVERYONE / self.sampled_below)
        others = [client for client in ranked[KEPT:] if client < self.sampled_below]
        each = (clients - KEPT) / max(1, len(others))
        busiest = [(self.peak_of(client), 1.0) for client in ranked[:KEPT]]
        return busiest + [(self.peak_of(client), each) for client in others]

    def sample(self) -> list[int]:
        """The peaks of the sample alone, from the highest down."""
        sampled = (client for client in self.closed if client < self.sampled_below)
        return sorted(map(self.peak_of, sampled), reverse=True)

    def as_data(self) -> dict[str, Any]:
        return {
            "closed": list(self.closed.items()),
            "halves": [(c, *item) for c, own in self.halves.items() for item in own.items()],
            "names": list(self.names.items()),
            "sampled_below": self.sampled_below,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Peaks":
        peaks = cls(dict(data["closed"]), {}, dict(data["names"]), data["sampled_below"])
        for client, half, units in data["halves"]:
            peaks.add(client, half, units)
        return peaks
