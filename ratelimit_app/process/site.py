"""What a process keeps between requests, and the jobs that keep it current."""

import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from django.db import Error, connections

from ratelimit_app import signals
from ratelimit_app.callers.kinds import Kinds
from ratelimit_app.callers.members import Members
from ratelimit_app.callers.verified import Verified
from ratelimit_app.conf import read_config
from ratelimit_app.features.history import records, totals
from ratelimit_app.features.history.journal import LineBudget
from ratelimit_app.features.history.setup_watch import SetupWatch
from ratelimit_app.features.learning import traffic
from ratelimit_app.features.shedding.queue_time import QueueTimer
from ratelimit_app.features.usage import milestones, stored_ledger
from ratelimit_app.features.usage.bookkeeper import PAUSE_SECONDS, Bookkeeper
from ratelimit_app.models import database
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import chores, exits
from ratelimit_app.process.backend import build_store
from ratelimit_app.process.isolation import TestIsolation
from ratelimit_app.process.proxy_watch import ProxyWatch
from ratelimit_app.process.publishing import Publisher
from ratelimit_app.process.refused import RefusedCallers
from ratelimit_app.process.snapshot import Snapshot
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.engine import Clock, Engine
from ratelimit_app.rules.calendar import day_of
from ratelimit_app.stores.background import Background, Job
from ratelimit_app.stores.steps import Steps

_POLL_SECONDS = 0.3
_SAVE_SECONDS = _RECHECK_SECONDS = 0.8
_CONNECTION_SECONDS = 60
_SILENT_SECONDS = 3  # A database that has not answered for this long is not asked by requests.
# After start-up, how long requests wait for the database, then for Redis, then for the database.
_FIRST_LOAD_SECONDS = (1, 2, 5)
_LAST_SAVE_SECONDS = 5


class Runtime:
    """A process's rules, engine and background jobs.

    Each job has its own thread and connection, so none can hold up another, or a request. In a
    site's tests the same jobs run on the test's thread, the only one that sees the test's rows.
    """

    def __init__(self, clock: Clock, in_tests: bool) -> None:
        self.config = config = read_config()
        # A site's hook or signal receiver may open one of the site's connections on our thread.
        self.background = background = Background(after_turn=connections.close_all)
        store = build_store(config, clock, background)
        self.snapshot = Snapshot(config)
        self.engine = Engine(
            store, self.snapshot, clock, background, config.load_thresholds, config.load
        )
        self.engine.journal.near_share = config.alerts.quota_share
        self.kinds = Kinds(config)
        self.members = Members()
        self.verified = Verified()
        self.setup_watch = SetupWatch(config)
        self.proxy_watch = ProxyWatch(config)
        self.queue_timer = QueueTimer(config.proxies)
        # If the process may end without notice, counts are saved before each caller goes on.
        self.saves_at_once = not in_tests and not exits.gives_notice()
        self.refused_callers = RefusedCallers()
        # See `enforcement/shed_callers.py`. Each is remembered until its time.
        self.shed_callers: dict[Hashable, tuple[float, Caller]] = {}
        self.warnings = LineBudget()
        self._connections: list[database.OwnConnection] = []
        self._in_tests = in_tests
        ledger_job = partial(self._database_job, "ledger", pause=PAUSE_SECONDS)
        self.bookkeeper = Bookkeeper(self.engine, ledger_job, in_tests)
        self._tests = (
            TestIsolation(self.engine, self.snapshot, self.bookkeeper) if in_tests else None
        )
        self._publisher = Publisher(self.engine, config)
        self._has_waited = not config.enabled
        self._cannot_save = self._is_closing = False
        self._started_at = self._rechecked_at = time.monotonic()
        self._answered_at = float("-inf")
        self._memberships: object = None
        self._outage: str | None = None
        signals.outage_changed.connect(self._note_outage)
        self.rules_job = self._database_job("rules", self._follow_edits, _POLL_SECONDS)
        self.history_job = self._database_job("history", self._save_history, _SAVE_SECONDS)
        self.chores_job = self._database_job("chores", self._do_chores, 1, max_age=0)
        self.exchange_job = background.add("exchange", self._exchange, _SAVE_SECONDS)
        self.load_job = background.add("load", self._sample_load, 1)

    @property
    def ready(self) -> bool:
        return self._has_waited and not self.background.lacks_threads

    @property
    def database_answers(self) -> bool:
        return time.monotonic() - self._answered_at < _SILENT_SECONDS

    def start(self) -> None:
        if self.config.enabled:
            for job in (self.rules_job, self.history_job, self.chores_job):
                job.start()

    def get_ready(self) -> None:
        """Call it whenever `ready` is false. It may block."""
        if self._tests:
            self.members.forget()
            self.verified.forget()
            if self._tests.enter_current_test():
                self.rules_job.run()
            if self.config.load:  # Tests must not depend on the machine's real load.
                self.load_job.run()
            return
        if not self._has_waited:
            self._wait_for_first_rules()
        self.background.run_jobs_without_threads()

    def catch_up(self) -> None:
        """In tests, do now what the threads of a live site would have done by now."""
        if self._tests:
            self.get_ready()
            self.history_job.run()
            self._save_ledger_in_tests()
            with database.uncounted():
                self.proxy_watch.judge()
                self.setup_watch.judge()

    def refresh(self) -> None:
        """Take up any edits, on the calling thread."""
        snapshot = self.snapshot
        snapshot.refresh()
        memberships = (snapshot.policy.tiers, snapshot.markers.get(Marker.MEMBERS))
        if memberships != self._memberships:
            self._memberships = memberships
            self.members.forget()
        self._answered_at = time.monotonic()

    def save_if_need_be(self) -> Steps[None]:
        if self.saves_at_once:
            yield self.save_now
        elif self._tests and self.bookkeeper.has_unsaved:
            yield self._save_ledger_in_tests

    def save_now(self) -> None:
        """Wait for the counts to be saved. A database in trouble holds up only one caller."""
        if self.config.enabled and not self._tests and not self._cannot_save:
            keeper = self.bookkeeper
            has_saved = not keeper.has_unsaved or keeper.save_now(_LAST_SAVE_SECONDS)
            self._cannot_save = not (
                self.history_job.run_and_wait(_LAST_SAVE_SECONDS) and has_saved
            )

    def close(self) -> None:
        self._is_closing = True
        self._cannot_save = False  # It is worth one more try.
        self.save_now()
        if self._cannot_save:
            self.bookkeeper.log_unsaved()
        self.engine.close()
        for connection in self._connections:
            connection.close_if_idle()

    def _save_ledger_in_tests(self) -> None:
        if self._tests and self._tests.forbids_database:
            self.bookkeeper.forget()
        elif self.bookkeeper.has_unsaved and self.bookkeeper.save_now(0):
            with database.uncounted():
                self._announce_milestones()

    def _announce_milestones(self, are_anyones: bool = False) -> None:
        keeper = self.bookkeeper
        if keeper.has_milestones or are_anyones:
            keeper.has_milestones = False
            if milestones.announce(self.kinds):
                keeper.has_milestones = True

    def _database_job(
        self, name: str, work: Callable[[], None], pause: float, max_age: int = _CONNECTION_SECONDS
    ) -> Job:
        self._connections.append(connection := database.OwnConnection(name, max_age))
        surroundings = database.uncounted if self._in_tests else connection.in_use

        def turn() -> None:
            with surroundings():
                work()

        return self.background.add(name, turn, pause, expected=(Error,))

    def _wait_for_first_rules(self) -> None:
        jobs = (self.rules_job, self.exchange_job, self.rules_job)
        for job, seconds in zip(jobs, _FIRST_LOAD_SECONDS, strict=True):
            if not self.snapshot.is_loaded:
                job.run_and_wait(self._started_at + seconds - time.monotonic())
        self._has_waited = True

    def _follow_edits(self) -> None:
        reads = self.snapshot.reads
        try:
            self.refresh()
        finally:
            if not self._tests:
                self.exchange_job.start()
        if self.snapshot.reads != reads:
            self.exchange_job.wake()
        if self.snapshot.policy.adaptive and not self._tests:
            self.load_job.start()
        if time.monotonic() - self._rechecked_at >= _RECHECK_SECONDS:
            self._rechecked_at = time.monotonic()
            self.members.recheck(self.snapshot.policy.tiers)
            self.verified.recheck()

    def _exchange(self) -> None:
        if not self.snapshot.reads:
            self._publisher.restore(self.snapshot)
            return
        self._publisher.publish(self.snapshot)
        # Counts are safer in Redis than in a process that cannot save them.
        if self.database_answers and not (self.saves_at_once or self._cannot_save):
            self._publisher.collect_counts()

    def _save_history(self) -> None:
        counts, entries = self.engine.tally.take(), self.engine.journal.take()
        if counts or entries:
            try:
                with database.writing():
                    totals.save(counts)
                    records.save(entries)
            except BaseException:
                self.engine.tally.merge(counts)
                self.engine.journal.merge(entries)
                raise
        # If this save fails, the lessons are dropped: they are only statistics.
        at_once = self._in_tests or self.saves_at_once or self._is_closing
        if lessons := self.engine.learner.take(at_once):
            with database.writing():
                traffic.save(lessons)
        self._cannot_save = False

    def _sample_load(self) -> None:
        if self.snapshot.policy.adaptive:
            self.engine.load.sample()

    def _do_chores(self) -> None:
        if self.database_answers:
            fault, self._outage = self.engine.store.fault or self._outage, None
            self.proxy_watch.judge()
            self.setup_watch.judge()
            has_turn = chores.run(self.config, self.snapshot.markers, fault, self.engine.store)
            self._announce_milestones(are_anyones=has_turn)
            if has_turn:
                self.kinds.forget_deleted()
                today = day_of(time.time(), self.snapshot.policy.zone)
                stored_ledger.prune(self.config.usage_days, today)

    def _note_outage(self, reason: str | None, **kwargs: Any) -> None:
        self._outage = reason or self._outage  # An outage may end before the job's next turn.
