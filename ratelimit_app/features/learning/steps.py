"""What clients have asked of each rule in this process, until a background job saves it."""

import threading
import time
from collections import defaultdict
from typing import Any, NamedTuple

from ratelimit_app.features.history.journal import name_of
from ratelimit_app.features.learning.peaks import KEPT, Peaks, hash_of
from ratelimit_app.request.caller import Caller
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook

_SAVE_SECONDS = 10


class Lesson(NamedTuple):
    """One process's summary of one rule and tier, as plain data."""

    series: str  # See `Naming.series`.
    tier: str  # Its first name.
    period: int
    at: int
    peaks: dict[str, Any]


class _Series:
    """A request only adds to `units`. Hashing and sampling wait until many have come."""

    def __init__(self, rule: Rule, tier: str) -> None:
        self.key = rule.key
        self.period = rule.learnt_period(tier).seconds
        self.units: defaultdict[tuple[str, int], int] = defaultdict(int)  # By client and half.
        self.callers: dict[str, Caller] = {}
        self.peaks = Peaks()
        self.at = 0.0

    def summarise(self) -> None:
        peaks, hashes = self.peaks, {client: hash_of(client) for client in self.callers}
        for (client, half), units in self.units.items():
            peaks.add(hashes[client], half, units)
        callers = {hashes[client]: caller for client, caller in self.callers.items()}
        peaks.names |= {c: name_of(callers[c], self.key) for c in peaks.busiest() if c in callers}
        # If saves fail, use that has waited this long is reduced to peaks, so memory stays level.
        peaks.merge(peaks.close(int(2 * (self.at - 3 * _SAVE_SECONDS)) // self.period))
        peaks.trim()
        self.units.clear()
        self.callers.clear()


class Learner:
    """Counts refused requests too: a rate must fit what clients want, not what they got."""

    def __init__(self, rulebook: Rulebook) -> None:
        self._rulebook = rulebook
        self._series: dict[tuple[Rule, str], _Series] = {}
        self._received: list[Lesson] = []
        self._taken_at = time.monotonic()
        self._lock = threading.Lock()

    def add(self, rule: Rule, caller: Caller, units: int, now: float) -> None:
        # Otherwise the tier is known only if another rule has asked, which would split clients.
        tier = caller.tier_under(rule.key) if rule.need is Need.USER else ""
        client = caller.client(rule.key)
        with self._lock:
            if (series := self._series.get((rule, tier))) is None:
                series = self._series[rule, tier] = _Series(rule, tier)
            series.units[client, int(2 * now) // series.period] += units
            series.callers[client], series.at = caller, now
            if len(series.units) >= KEPT:
                series.summarise()

    def receive(self, lessons: list[Lesson]) -> None:
        """Those that another service has left."""
        with self._lock:
            self._received += lessons

    def take(self, at_once: bool = False) -> list[Lesson]:
        """Unless `at_once`, it gives nothing for a few seconds, so that few rows are written."""
        if not at_once and time.monotonic() - self._taken_at < _SAVE_SECONDS:
            return []
        self._taken_at = time.monotonic()
        with self._lock:
            taken, lessons, self._series, self._received = self._series, self._received, {}, []
        naming = self._rulebook.policy.naming
        for (rule, tier), series in taken.items():
            series.summarise()
            subject = naming.series(rule), naming.tiers.get(tier, tier), series.period
            lessons.append(Lesson(*subject, int(series.at), series.peaks.as_data()))
        return lessons
