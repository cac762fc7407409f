"""What clients have asked of each rule in this process, until it goes into a batch."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ratelimit_app.features.learning.peaks import KEPT, Peaks, hash_of
from ratelimit_app.process.base import Process
from ratelimit_app.process.feature import Batch, Feature
from ratelimit_app.request.blocks import name_of
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.events import Event
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.rule import Rule

_SAVE_SECONDS = 10


class Sample(NamedTuple):
    """One process's summary of one rule and tier, as plain data."""

    series: str  # See `Naming.series`.
    tier: str  # Its first name.
    period: int
    at: int
    peaks: dict[str, Any]


class _Series:
    """One rule and tier. Use is added up in `units`, and summarised when there is much of it."""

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
    """Adds up what clients have asked for, including what was refused."""

    def __init__(self) -> None:
        self._series: dict[tuple[Rule, str], _Series] = {}
        self._taken_at = time.monotonic()
        self._lock = threading.Lock()

    def add(self, events: Iterable[Event]) -> None:
        with self._lock:
            for event in events:
                caller = event.caller
                for rule in event.rules:
                    if not rule.learns_rates:
                        continue
                    # Under another rule the tier is known only sometimes, and would split clients.
                    knows_tier = rule.need is Need.USER or rule.has_tiers
                    tier = caller.rows_under(rule) if knows_tier else ""
                    if (series := self._series.get((rule, tier))) is None:
                        series = self._series[rule, tier] = _Series(rule, tier)
                    client, units = caller.client(rule.key), rule.cost_on_admission
                    half = int(2 * event.at) // series.period
                    series.units[client, half] += (
                        event.asked.get(rule, units) if event.asked else units
                    )
                    series.callers[client], series.at = caller, event.at
                    if len(series.units) >= KEPT:
                        series.summarise()

    def take(self, naming: Naming, at_once: bool = False) -> list[Sample]:
        """Unless `at_once`, it gives nothing for a few seconds, so that few rows are written."""
        if not at_once and time.monotonic() - self._taken_at < _SAVE_SECONDS:
            return []
        self._taken_at = time.monotonic()
        with self._lock:
            taken, self._series = self._series, {}
        samples = []
        for (rule, tier), series in taken.items():
            series.summarise()
            subject = naming.series(rule), naming.tiers.get(tier, tier), series.period
            samples.append(Sample(*subject, int(series.at), series.peaks.as_data()))
        return samples


class Learning(Feature):
    """Reads events into the learner. It adds no step to a route."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.learner = Learner()

    def read(self, events: Sequence[Event]) -> None:
        self.learner.add(events)

    def take(self, is_last: bool) -> Batch:
        return {"samples": self.learner.take(self.process.rulebook.naming, is_last)}
