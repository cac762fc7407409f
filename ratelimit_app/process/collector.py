"""Turns what a process's requests have done into batches."""

import logging
import threading
import time
from typing import TYPE_CHECKING

from ratelimit_app.process import timing
from ratelimit_app.process.feature import Batch

if TYPE_CHECKING:
    from ratelimit_app.process.base import Process

logger = logging.getLogger("ratelimit_app")


class Collector:
    """Passes events to the features, and moves what they have counted to the outbox."""

    def __init__(self, process: "Process") -> None:
        self._process = process
        self._batched_at = float("-inf")
        self._reading = threading.Lock()
        self._taking = threading.Lock()

    @property
    def is_batch_due(self) -> bool:
        return time.monotonic() - self._batched_at >= timing.BATCH_SECONDS

    def read_events(self) -> None:
        """Pass the events that wait to the features."""
        with self._reading:
            waiting = self._process.engine.events
            if events := [waiting.popleft() for _ in range(len(waiting))]:
                for feature in self._process.features:
                    feature.read(events)

    def make_batches(self, is_last: bool = False) -> None:
        """Move what the features hold to the outbox. While that is full, they add it up."""
        features = self._process.features
        with self._taking:
            self._batched_at = time.monotonic()
            while is_last or self._process.outbox.has_room:
                batch: Batch = {}
                for feature in features:
                    batch |= {name: items for name, items in feature.take(is_last).items() if items}
                if batch:
                    self._process.outbox.add(batch)
                if not any(feature.has_more for feature in features):
                    return

    def log_lost(self) -> None:
        """At the process's end: log and drop what is not known to be in Redis or the database."""
        self.make_batches(is_last=True)
        self._log(self._process.outbox.drop_unsent())
        if not self._process.news and (sent := self._process.outbox.drop_sent()):
            if any(batch.get("usage") for batch in sent):
                logger.warning(
                    "Redis failed before it confirmed this process's last batches, so their usage "
                    "is logged next as not saved. It may have been saved just before, or may be "
                    "yet if Redis has kept its data. Compare with the ledger before you bill it."
                )
            self._log(sent)

    def _log(self, batches: list[Batch]) -> None:
        for batch in batches:
            for feature in self._process.features:
                feature.log_lost(batch)
