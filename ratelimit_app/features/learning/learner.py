"""Adds up what clients ask of each rule in this process, and hands that over in batches."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence

from ratelimit_app.features.learning.peaks import KEPT, Peaks, hash_of
from ratelimit_app.process.base import Process
from ratelimit_app.process.feature import Batch, Feature
from ratelimit_app.request.blocks import name_of
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.events import Event
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.rule import Rule

_SAVE_SECONDS = 10


class _Series:
    """The use of one rule by one tier. It gathers in `units`, and is summarised into `peaks`."""

    def __init__(self, rule: Rule, tier: str) -> None:
        self.key = rule.key
        self.period = rule.learnt_period(tier).seconds
        self.units: defaultdict[tuple[str, int], int] = defaultdict(int)  # By client and half.
        self.callers: dict[str, Caller] = {}
        self.peaks = Peaks()
        self.at = 0.0

    def summarise(self) -> None:
        peaks = self.peaks
        hashes = {client: hash_of(client) for client in self.callers}
        for (client, half), units in self.units.items():
            peaks.add(hashes[client], half, units)
        callers = {hashes[client]: caller for client, caller in self.callers.items()}
        peaks.names |= {c: name_of(callers[c], self.key) for c in peaks.busiest() if c in callers}
        # If saves fail, use that has waited this long is reduced to peaks, so memory stays level.
        peaks.merge(peaks.close(int(2 * (self.at - 3 * _SAVE_SECONDS)) // self.period))
        peaks.trim()
        self.units.clear()
        self.callers.clear()


class Learning(Feature):
    """Adds up what clients have asked for, including what was refused."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._series: dict[tuple[Rule, str], _Series] = {}
        self._taken_at = time.monotonic()
        self._lock = threading.Lock()

    def read(self, events: Sequence[Event]) -> None:
        with self._lock:
            for event in events:
                caller = event.caller
                for rule in event.rules:
                    if not rule.learns_rates:
                        continue
                    # Other rules know the tier only sometimes, which would split a client's use.
                    knows_tier = rule.need is Need.USER or rule.has_tiers
                    tier = caller.rows_under(rule) if knows_tier else ""
                    if (series := self._series.get((rule, tier))) is None:
                        series = self._series[rule, tier] = _Series(rule, tier)
                    client = caller.client(rule.key)
                    cost = rule.cost_on_admission
                    half = int(2 * event.at) // series.period
                    units = event.asked.get(rule, cost) if event.asked else cost
                    series.units[client, half] += units
                    series.callers[client] = caller
                    series.at = event.at
                    if len(series.units) >= KEPT:
                        series.summarise()

    def take(self, is_last: bool) -> Batch:
        """One sample for each rule and tier, every few seconds so that few rows are written."""
        if not is_last and time.monotonic() - self._taken_at < _SAVE_SECONDS:
            return {}
        self._taken_at = time.monotonic()
        with self._lock:
            taken, self._series = self._series, {}
        naming = self.process.rulebook.naming
        samples = []
        for (rule, tier), series in taken.items():
            series.summarise()
            subject = (naming.series(rule), naming.tiers.get(tier, tier), series.period)
            samples.append((*subject, int(series.at), series.peaks.as_data()))
        return {"samples": samples}
