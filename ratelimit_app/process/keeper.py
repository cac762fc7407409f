"""All background work on the database. One process at a time does it for the whole site."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from django.db import Error

from ratelimit_app.models.database import uncounted
from ratelimit_app.models.own_connection import OwnConnection
from ratelimit_app.process import chores, saving, timing
from ratelimit_app.process.database_watch import DatabaseWatch
from ratelimit_app.process.exchange import FAULTS, Exchange, News, Parcel, in_portions
from ratelimit_app.process.lease import Lease
from ratelimit_app.process.publication import digests_of
from ratelimit_app.process.site_ids import SiteIds
from ratelimit_app.process.trips import TripSchedule
from ratelimit_app.stores.background import Job

if TYPE_CHECKING:
    from ratelimit_app.process.site import Runtime


@dataclass
class _Errand:
    """A thread's request that this process's batches be saved, perhaps with a question."""

    question: Any = None
    answer: Any = None
    is_done: threading.Event = field(default_factory=threading.Event)


class Keeper:
    """The jobs for saving and for chores. Each has a connection, so slow chores hold up no batch.

    They run while this process holds the lease. Otherwise one of them makes a trip to the database
    when that is needed: it takes a single turn, and closes its connection again.
    """

    def __init__(self, process: "Runtime") -> None:
        self.site_ids = SiteIds()
        self.database = DatabaseWatch()
        self.trips = TripSchedule()
        self.lease = Lease(process, self.database)
        self._process = process
        self._errands: deque[_Errand] = deque()
        self._slow_until = 0.0
        self._must_do_all = False
        self._must_publish = False
        self._is_publishing = False
        self._for_saving = OwnConnection("keeper")
        self._for_chores = OwnConnection("chores")
        self.saving_job = self._add_job(self._for_saving, self._take_saving_turn)
        self.chores_job = self._add_job(self._for_chores, self._take_chores_turn)

    # For other threads.

    @property
    def site(self) -> str:
        """The site's id in Redis, once the database has told us."""
        return self.site_ids.site

    @property
    def is_reachable(self) -> bool:
        """Whether this process can reach its site's keeper through Redis."""
        return bool(self._process.news and self.site)

    def note_news(self, news: News | None) -> None:
        """Start the work that a check-in calls for. `news` is None if it has failed."""
        process = self._process
        self.lease.note_news(news)
        is_doubted = bool(news and news.doubts_database)
        should_try = self.database.note_check_in(self.lease.now, is_doubted)
        self._cut_silent_connections()
        if self.lease.is_on_duty:
            self.saving_job.wake()  # After a fault of Redis, questions may be waiting.
            self.saving_job.start()
            self.chores_job.start()
        elif should_try and not (process.in_tests or process.is_ending or self.chores_job.is_busy):
            self.publish()
        is_cut_off = not self.is_reachable or bool(process.engine.store.fault)
        if process.exchange and process.is_awake and self.trips.is_due(is_cut_off):
            self.do_all()

    def stand_in(self) -> None:
        """Where there are no threads, do the keeper's work now, unless another process does."""
        if not self.is_reachable:
            if not self._process.exchange or self.trips.is_due(is_cut_off=True):
                self.do_all(timing.PATIENCE_SECONDS)
        elif not self.saving_job.is_busy:
            with self.lease.borrowed() as is_held:
                if self.trips.is_due(is_cut_off=False) or is_held:
                    self.do_all(timing.PATIENCE_SECONDS)

    def publish(self, timeout: float = 0) -> None:
        """Have the rules read from the database, and published."""
        self._must_publish = True
        self._have_turn(self.chores_job, timeout)

    def do_all(self, timeout: float = 0) -> None:
        """Have all of a keeper's work done in one trip."""
        self._must_do_all = True
        self._have_turn(self.saving_job, 0 if self.saving_job.is_busy else timeout)

    def make_trip(self, timeout: float, question: Any = None) -> Any:
        """Have this process save what waits, and answer the question. None if that fails."""
        if time.monotonic() < self._slow_until and not self._process.in_tests:
            return None
        errand = self._start_errand(question)
        errand.is_done.wait(timeout)
        if errand.answer is None:  # The next callers do not wait, unless a turn succeeds.
            self._slow_until = time.monotonic() + timing.SLOW_TRIP_SECONDS
        return errand.answer

    def make_last_trip(self) -> None:
        """Have what waits saved. It waits for a slow database, but not for a frozen one."""
        errand = self._start_errand(None)
        deadline = time.monotonic() + timing.LAST_SAVE_SECONDS
        while not errand.is_done.wait(timing.EXIT_POLL_SECONDS) and time.monotonic() < deadline:
            if self._for_saving.is_silent_for(timing.SILENT_AT_EXIT_SECONDS):
                return

    def prepare_to_end(self) -> None:
        self._slow_until = 0  # It is worth one more try.

    def finish_publishing(self, timeout: float) -> None:
        if self._must_publish or self._is_publishing:
            self.chores_job.run_and_wait(timeout)

    def close(self) -> None:
        self._for_saving.close_if_idle()
        self._for_chores.close_if_idle()

    def abandon_silent_jobs(self) -> None:
        """Stop the jobs that wait for the database, so that an ending process does not wait too."""
        if self.database.is_down or self._for_saving.is_silent_for(timing.STUCK_AT_EXIT_SECONDS):
            self.saving_job.abandon()
        if self.database.is_down or self._for_chores.is_silent_for(timing.STUCK_AT_EXIT_SECONDS):
            self.chores_job.abandon()

    def learn_site(self) -> None:
        """Read the site's id. That also shows whether the database answers."""
        with self.database.trying():
            self.site_ids.read()
        if self._process.exchange and self.site:
            self._process.exchange.site = self.site

    # The jobs.

    def _start_errand(self, question: Any) -> _Errand:
        errand = _Errand(question)
        self._errands.append(errand)
        self._have_turn(self.saving_job, 0)
        return errand

    def _cut_silent_connections(self) -> None:
        is_down = self.database.is_down
        chore_seconds = timing.SILENT_SECONDS if is_down else timing.SILENT_CHORE_SECONDS
        if self._for_saving.is_silent_for(timing.SILENT_SECONDS):
            self._for_saving.cut()
            self._for_chores.cut()
        elif self._for_chores.is_silent_for(chore_seconds):
            self._for_chores.cut()

    def _add_job(self, connection: OwnConnection, work: Callable[[], bool]) -> Job:
        surroundings = uncounted if self._process.in_tests else connection.in_use

        def turn() -> bool:
            with surroundings():
                has_worked = work()
            if not self.lease.is_on_duty:
                connection.close_if_idle()
            return has_worked

        return self._process.engine.background.add(
            connection.name,
            turn,
            timing.KEEPER_PAUSE_SECONDS,
            (Error,),
            lambda: self.lease.is_on_duty,
        )

    def _have_turn(self, job: Job, timeout: float) -> None:
        if self._process.in_tests:  # Only the test's own thread sees the test's rows.
            job.run()
        else:
            job.run_and_wait(timeout)

    def _take_chores_turn(self) -> bool:
        """Publish any edit, and do the chores that are due. False if it has no reason to run."""
        self._is_publishing, self._must_publish = self._must_publish, False
        if not (self._is_publishing or self.lease.is_on_duty):
            return False
        try:
            self._publish()
            if not self._is_publishing:  # Otherwise someone waits for this turn.
                self._do_chores()
        finally:
            self._is_publishing = False
        return True

    def _take_saving_turn(self) -> bool:
        """Save the batches, and answer the questions. False if it has no reason to run."""
        lease = self.lease
        errands = [self._errands.popleft() for _ in range(len(self._errands))]
        does_all, self._must_do_all = self._must_do_all, False
        if not (errands or does_all or lease.is_on_duty):
            return False
        try:
            if does_all or (lease.is_on_duty and not self.database.is_fresh):
                self._publish()
            # Questions are taken first, so that each answer includes what its asker has sent.
            asked = self._take_questions(waits=lease.is_on_duty and not errands)
            try:
                self._save(own=bool(errands or does_all or not self._process.exchange))
            except Error:  # A database that is read-only can still answer.
                self._answer(errands, asked, is_all_saved=False)
                raise
            self._answer(errands, asked, is_all_saved=True)
        finally:
            for errand in errands:
                errand.is_done.set()
        self._slow_until = 0
        lease.note_saved()
        if does_all:
            self._do_chores()
        if lease.is_on_duty and self.is_reachable:
            self.saving_job.wake()  # It pauses in Redis, where a question can end the pause.
        return True

    def _publish(self) -> None:
        exchange = self._process.exchange
        self.learn_site()
        if exchange and self.site and not self._process.engine.store.fault:
            with suppress(*FAULTS):
                if any(self._try_to_publish(exchange) for _ in range(3)):
                    return
        self._process.read_database()

    def _try_to_publish(self, exchange: Exchange) -> bool:
        """Read the rules, and publish any change. False if another process has been quicker."""
        # Redis is asked first, so that an older reading cannot replace a newer one.
        before = exchange.published()
        publication = self._process.read_database(before)
        is_new = digests_of(publication) != before
        if is_new and not exchange.publish(publication, before):
            return False
        self.site_ids.announce(exchange, has_published=is_new)
        return True

    def _take_questions(self, waits: bool) -> dict[str, Any]:
        if self._process.exchange and self.is_reachable and self.lease.is_held:
            try:
                return self._process.exchange.take_questions(
                    timing.KEEPER_PAUSE_SECONDS if waits else 0
                )
            except FAULTS:
                self._process.news = None
        return {}

    def _save(self, own: bool) -> None:
        """Save the batches that wait in Redis. With `own`, first save those in the outbox."""
        process = self._process
        if own:
            process.collector.make_batches(process.is_last_chance)
            for parcels in in_portions(process.outbox.unsaved()):
                saving.save(parcels, process.features)
                process.outbox.confirm(parcels[-1].number)
        if process.exchange and self.is_reachable:
            with suppress(*FAULTS):
                self.site_ids.save_abandoned(process.exchange, self._save_portion)
                for parcels in process.exchange.waiting():
                    self._save_portion(self.site_ids.not_saved_elsewhere(parcels))
                    process.exchange.confirm(parcels)
        for feature in process.features:
            feature.after_saving()

    def _save_portion(self, parcels: Sequence[Parcel]) -> None:
        if parcels:
            saving.save(parcels, self._process.features)
        self.lease.note_saved()

    def _answer(self, errands: list[_Errand], asked: dict[str, Any], is_all_saved: bool) -> None:
        """Answer errands and other processes. A question of None asks whether all is saved."""
        process = self._process
        questions = [*(errand.question for errand in errands), *asked.values()]
        real = [question for question in questions if question is not None]
        found = iter(process.answer_questions(real, is_all_saved) if real else ())
        answers = iter(
            [is_all_saved if question is None else next(found) for question in questions]
        )
        for errand in errands:
            errand.answer = next(answers) or None
        if process.exchange and asked:
            with suppress(*FAULTS):
                process.exchange.answer(dict(zip(asked, answers, strict=True)))

    def _do_chores(self) -> None:
        chores.run(self._process.features, self._process.kinds, self._process.snapshot.markers)
