"""Counts the outcomes of this process's requests, and hands them over in batches."""

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ratelimit_app.features.history.journal import Journal, near, tier_of_request
from ratelimit_app.process.base import Process
from ratelimit_app.process.feature import Batch, Feature
from ratelimit_app.request.blocks import NEAR
from ratelimit_app.request.events import Event
from ratelimit_app.rules.rule import CHALLENGED, VERIFIED_BROWSER

MAX_OUTCOMES = 20_000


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

    def take(self) -> dict[Outcome, int]:
        with self._lock:
            counts, self._counts = self._counts, defaultdict(int)
        return counts

    def add(self, outcome: Outcome, requests: int) -> None:
        with self._lock:
            self._counts[outcome] += requests

    def trim(self) -> None:
        """If there are too many outcomes, keep their totals and drop the routes and minutes."""
        with self._lock:
            if len(self._counts) > MAX_OUTCOMES:
                counts, self._counts = self._counts, defaultdict(int)
                minute = max(outcome.minute for outcome in counts)
                for outcome, requests in counts.items():
                    self._counts[outcome._replace(minute=minute, route="")] += requests


class History(Feature):
    """Reads events into totals, and into records of who was blocked. It adds no step to a route."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.tally = Tally()
        self.journal = Journal()

    def read(self, events: Sequence[Event]) -> None:
        # A flood's requests are alike, so each kind is counted first, and then described once.
        outcomes: Counter[Any] = Counter()
        refusals: dict[Hashable, list[Event]] = {}
        near_share = self.process.engine.near_share
        for event in events:
            decision = event.decision
            if not event.is_request or not (event.rules or decision.blocked_by):
                continue
            tier = _counted_tier(event)
            names = (event.rules, decision.blocked_by, decision.shadowed_by)
            outcomes[int(event.at) // 60 * 60, tier, event.route, names] += 1
            if decision.shadowed or event.lockouts or not decision.allowed:
                caller = event.caller
                who = (caller.origin, caller.user, caller.tier, *caller.values.values())
                alike = (decision, event.lockouts, who, event.method, event.route)
                refusals.setdefault(alike, []).append(event)
            if decision.allowed and decision.readings:
                for reading in near(decision.readings, near_share):
                    self.journal.note(NEAR, reading, decision, event)
        for (minute, tier, route, (rules, blocked, would_block)), requests in outcomes.items():
            allowed = () if blocked else tuple(r.name for r in rules if r.name not in would_block)
            self.tally.add(Outcome(minute, tier, route, allowed, blocked, would_block), requests)
        for same in refusals.values():  # Last, because this runs the site's log filters.
            self.journal.note_refusals(same[0], len(same))

    def take(self, is_last: bool) -> Batch:
        blocks = [entry.as_data() for entry in self.journal.take()]
        return {"counts": list(self.tally.take().items()), "blocks": blocks}

    def trim(self) -> None:
        self.tally.trim()


def _counted_tier(event: Event) -> str:
    caller = event.caller
    if caller.pass_id and any(map(caller.uses_pass, event.rules)):
        return VERIFIED_BROWSER
    return CHALLENGED if caller.is_challenged else tier_of_request(caller)
