"""The job that saves this process's usage to the ledger, and reads the ledger for its requests."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from ratelimit_app.features.usage import stored_ledger as stored
from ratelimit_app.features.usage.ledger import Ledger, UsageBatch
from ratelimit_app.features.usage.restore import Answer, Question, Restorer
from ratelimit_app.process.exchange import FAULTS, Exchange
from ratelimit_app.request.engine import Engine
from ratelimit_app.rules.meters import Meter
from ratelimit_app.stores.background import Job
from ratelimit_app.stores.base import Call, Key, Op
from ratelimit_app.stores.failover import PROBE
from ratelimit_app.stores.shared import SharedStore

logger = logging.getLogger("ratelimit_app")

PAUSE_SECONDS = 0.2
_SAVE_SECONDS = 0.7
_PATIENCE_SECONDS = 0.5  # How long a request waits for the ledger.
_RECENT_SECONDS = 3  # A flush is noticed well within this time.


@dataclass
class _Asked:
    """A request's question, and in time its answer."""

    question: Question
    answer: Answer | None = None
    is_done: threading.Event = field(default_factory=threading.Event)


class Bookkeeper:
    """One thread both saves and reads, so an answer includes all that this process has spent."""

    def __init__(
        self, engine: Engine, make_job: Callable[[Callable[[], None]], Job], in_tests: bool
    ) -> None:
        self.ledger = Ledger(engine.store, on_first_entry=self._start)
        self.restorer = Restorer(self.ledger, self._look_up, engine.clock.time)
        self.job = make_job(self._take_turn)
        self.has_milestones = False  # Some have been saved, and wait to be announced.
        self._store = store = engine.store
        self._exchange = Exchange(store.redis) if isinstance(store, SharedStore) else None
        self._in_tests = in_tests
        self._writer, self._number = secrets.token_hex(16), 0
        self._sending: UsageBatch | None = None  # It is retried unchanged, under the same number.
        self._asked: deque[_Asked] = deque()
        self._is_slow = self._must_save = False
        self._saved_at = float("-inf")
        self._generation: str | None = None
        self._recent: deque[tuple[float, UsageBatch]] = deque()

    @property
    def has_unsaved(self) -> bool:
        return bool(self._sending or self.ledger.unsaved)

    def save_now(self, timeout: float) -> bool:
        self._must_save = True
        if self._in_tests:
            self.job.run()
            return not self.has_unsaved
        return self.job.run_and_wait(timeout)

    def log_unsaved(self) -> None:
        """For a process that is ending: the log is then the only record of this usage."""
        for batch in filter(None, (self._sending, self.ledger.unsaved)):
            for (account, day), entry in list(batch.entries.items()):
                if entry.used:
                    words = (entry.customer.owner, entry.used, account.unit, account.rule, day)
                    logger.error("Not saved to the ledger: %r used %d %s of %s on %s.", *words)

    def forget(self) -> None:
        self.ledger.forget()
        self.restorer.forget()
        self._sending = None

    def _start(self) -> None:
        if not self._in_tests:
            self.job.start()

    def _look_up(self, question: Question) -> Answer | None:
        if self._is_slow and not self._in_tests:  # Until a turn succeeds, no request waits.
            return None
        self._asked.append(asked := _Asked(question))
        if self._in_tests:
            self.job.run()
        else:
            self.job.run_soon()
        if not asked.is_done.wait(_PATIENCE_SECONDS):
            self._is_slow = True
        return asked.answer

    def _take_turn(self) -> None:
        asked = [self._asked.popleft() for _ in range(len(self._asked))]
        must_save, self._must_save = self._must_save, False
        try:
            is_due = time.monotonic() - self._saved_at >= _SAVE_SECONDS
            if is_due or must_save or self._concerns_unsaved(asked):
                self._save()
            if asked:
                answer = stored.answer([each.question for each in asked])
                for each in asked:
                    each.answer = answer
            self._is_slow = False
        except BaseException:
            self._is_slow = True
            raise
        finally:
            for each in asked:
                each.is_done.set()

    def _concerns_unsaved(self, asked: Collection[_Asked]) -> bool:
        unsaved = self.ledger.unsaved
        if not asked or self._sending or unsaved.resets:
            return bool(asked)
        clients = {account.client for account, _ in list(unsaved.entries)}
        questions = [each.question for each in asked]
        return any(
            not clients.isdisjoint({*q.months_of, *(a.client for a in q.accounts)})
            for q in questions
        )

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        self._notice_flush()
        if self._sending:
            self._send(self._sending)
        if batch := self.ledger.take():
            self._number += 1
            self._send(batch)
        # Only after a save, so that whoever restores the counter finds the spends in the ledger.
        while not self._store.fault and (marked := stored.marks()):
            if not self._tell_redis(marked.values()):
                break
            stored.drop_marks(marked)

    def _send(self, batch: UsageBatch) -> None:
        self._sending, is_down = batch, bool(self._store.fault)
        stored.save(self._writer, self._number, batch, keeps_marks=is_down)
        self._sending = None
        self.has_milestones |= bool(batch.milestones)
        self._recent.append((time.monotonic(), batch))
        if not is_down and not self._tell_redis(batch.needs_restore):
            for client, counter in batch.needs_restore:
                self.ledger.mark_for_restore(client, frozenset([counter]))

    def _tell_redis(self, marked: Collection[Key]) -> bool:
        redis_generation = self.ledger.redis_generation
        self._store.run([Call(Op.MARK, [(_meter(counter), client)]) for client, counter in marked])
        return redis_generation is not None and redis_generation == self.ledger.redis_generation

    def _notice_flush(self) -> None:
        """After a flush, another worker may have restored a counter without our latest spends."""
        while self._recent and time.monotonic() - self._recent[0][0] > _RECENT_SECONDS:
            self._recent.popleft()
        if not self._exchange or self._store.fault or self._in_tests:
            return
        with suppress(*FAULTS):
            before, self._generation = self._generation, self._exchange.redis_generation()
            if before not in (None, self._generation):
                self.ledger.flushes += 1
                for batch in (self.ledger.unsaved, self._sending, *(b for _, b in self._recent)):
                    for (account, _), entry in list(batch.entries.items()) if batch else ():
                        self.ledger.mark_for_restore(account.client, entry.customer.counters)


@lru_cache(maxsize=4096)
def _meter(counter: str) -> Meter:
    """To mark a counter for a restore, only its name matters."""
    return PROBE.but(counter=counter)
