"""The history in a Django process: saving it, raising alerts, and merging old rows."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from django.db.models import Q

from ratelimit_app import signals
from ratelimit_app.features.history import alerts, erasing, records, totals
from ratelimit_app.features.history.alerts import Observation
from ratelimit_app.features.history.counting import History
from ratelimit_app.features.history.models import Alert, follow_rename
from ratelimit_app.features.history.setup_watch import SetupWatch
from ratelimit_app.models.database import delete_old, primary, writing
from ratelimit_app.models.rules import Rule, Tier
from ratelimit_app.process.feature import Batch, SiteFeature
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.events import Event
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.words import Sentence

_RENAME_SECONDS = 120
_MAX_FINDINGS = 1000


class SavedHistory(SiteFeature, History):
    """Saves the history. Each process reports its findings, and the keeper alerts on them."""

    def __init__(self, process: Runtime) -> None:
        super().__init__(process)
        self.setup_watch = SetupWatch(process.config, process.missing_rules)
        self._eraser = erasing.Eraser()
        self._outage: str | None = None
        self._findings: deque[list[Any]] = deque(maxlen=_MAX_FINDINGS)
        signals.outage_changed.connect(self._note_outage)

    def read(self, events: Sequence[Event]) -> None:
        super().read(events)
        self.setup_watch.read(events)

    def take(self, is_last: bool) -> Batch:
        findings = list(self.setup_watch.take())
        past_fault, self._outage = self._outage, None
        if fault := self.process.engine.store.fault or past_fault:
            findings.append(alerts.outage(fault))
        return super().take(is_last) | {"findings": findings}

    def savers(self) -> Mapping[str, Callable[[list[Any]], None]]:
        return {
            "counts": totals.save,
            "blocks": records.save,
            "findings": self._findings.extend,  # An alert is not sent from inside a transaction.
            erasing.NOTES: erasing.keep_recent,
        }

    def after_saving(self) -> None:
        if self.process.is_last_chance and not self.process.in_tests:  # No chores will follow.
            self.watch()

    def watch(self) -> None:
        latest = {}
        for _ in range(len(self._findings)):
            kind, incident, text, lasts = self._findings.popleft()
            latest[incident] = Observation(kind, incident, Sentence(*text), lasts)
        for finding in latest.values():
            alerts.act_on(finding, self.process.config.alerts)

    def check(self) -> None:
        config = self.process.config
        store = self.process.engine.store
        follow_renames()
        self._eraser.run()
        alerts.check(config.alerts, lambda: store.latency() is not None or config.store == "memory")

    def tidy(self) -> None:
        days = self.process.config.history_days
        totals.roll_up(days, time.time())
        delete_old(Alert.objects.filter(at__lt=time.time() - days * DAY))
        erasing.note_missing_clients(self.process.kinds)
        self._eraser.run()

    def forget(self) -> None:
        self.take(is_last=True)

    def _note_outage(self, reason: str | None, **kwargs: Any) -> None:
        self._outage = reason or self._outage  # An outage may end before the next batch.


def follow_renames() -> None:
    """Move the history that workers have saved under an old name just after a rename."""
    recent = Q(start__gte=time.time() - _RENAME_SECONDS, span__in=(0, totals.MINUTE))
    for model in (Rule, Tier):
        if renamed := list(model.objects.using(primary()).exclude(last_name="")):
            with writing():
                for row in renamed:
                    follow_rename(row, primary(), within=recent)
