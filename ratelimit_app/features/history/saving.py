"""The history in a Django process: saving it, raising alerts, and merging old rows."""

import time
from collections.abc import Sequence
from typing import Any

from django.db.models import Q

from ratelimit_app import signals
from ratelimit_app.features.history import alerts, records, totals
from ratelimit_app.features.history.counting import History
from ratelimit_app.features.history.models import Alert, follow_rename
from ratelimit_app.features.history.setup_watch import SetupWatch
from ratelimit_app.models.database import delete_old, primary, writing
from ratelimit_app.models.rules import Rule, Tier
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.events import Event
from ratelimit_app.rules.rates import DAY

_RENAME_SECONDS = 120


class SavedHistory(SiteFeature, History):
    """Each process inserts its own rows. One at a time raises alerts and merges them."""

    def __init__(self, process: Runtime) -> None:
        super().__init__(process)
        self.setup_watch = SetupWatch(process.config)
        self._outage: str | None = None
        signals.outage_changed.connect(self._note_outage)

    def read(self, events: Sequence[Event]) -> None:
        super().read(events)
        self.setup_watch.read(events)

    def save(self, at_once: bool) -> None:
        counts, entries = self.tally.take(), self.journal.take()
        if counts or entries:
            try:
                with writing():
                    totals.save(counts)
                    records.save(entries)
            except BaseException:
                self.tally.merge(counts)
                self.journal.merge(entries)
                raise
        if self.process.in_tests and self.process.database_answers:
            self.setup_watch.judge()

    def watch(self) -> None:
        fault, self._outage = self.process.engine.store.fault or self._outage, None
        if fault:
            alerts.report_outage(fault, self.process.config.alerts)
        self.setup_watch.judge()

    def check(self) -> None:
        config, store = self.process.config, self.process.engine.store
        follow_renames()
        alerts.check(config.alerts, lambda: store.latency() is not None or config.store == "memory")

    def tidy(self) -> None:
        days = self.process.config.history_days
        totals.roll_up(days, time.time())
        delete_old(Alert.objects.filter(at__lt=time.time() - days * DAY))

    def forget(self) -> None:
        self.take(at_once=True)

    def _note_outage(self, reason: str | None, **kwargs: Any) -> None:
        self._outage = reason or self._outage  # An outage may end before the job's next turn.


def follow_renames() -> None:
    """Workers save a second or so of history under the last name of a renamed rule or tier."""
    recent = Q(start__gte=time.time() - _RENAME_SECONDS, span__in=(0, totals.MINUTE))
    for model in (Rule, Tier):
        if renamed := list(model.objects.using(primary()).exclude(last_name="")):
            with writing():
                for row in renamed:
                    follow_rename(row, primary(), within=recent)
