"""A Django process: where its rulebook comes from, and the jobs that work on the database."""

import time
from collections.abc import Callable

from django.db import Error, connections

from ratelimit_app.callers.directory import Directory
from ratelimit_app.conf import read_config
from ratelimit_app.models import database
from ratelimit_app.models.markers import Marker
from ratelimit_app.models.rules import Member
from ratelimit_app.process import chores, exits
from ratelimit_app.process.backend import build_store
from ratelimit_app.process.base import Process
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.process.isolation import TestIsolation
from ratelimit_app.process.publishing import Publisher
from ratelimit_app.process.snapshot import Snapshot
from ratelimit_app.request.engine import Clock, Engine
from ratelimit_app.request.log import LineBudget
from ratelimit_app.stores.background import Background, Job
from ratelimit_app.stores.steps import Steps

_POLL_SECONDS = 0.3
_SAVE_SECONDS = _RECHECK_SECONDS = 0.8
_CONNECTION_SECONDS = 60
# After start-up, how long requests wait for the database, then for Redis, then for the database.
_FIRST_LOAD_SECONDS = (1, 2, 5)
_LAST_SAVE_SECONDS = 5


class Runtime(Process, Directory):
    """A Django process's engine, features, callers and background jobs.

    Each job has its own thread and connection, so none can hold up another, or a request. In a
    site's tests the same jobs run on the test's thread, the only one that sees the test's rows.
    """

    features: list[SiteFeature]

    def __init__(self, clock: Clock, in_tests: bool) -> None:
        config = read_config()
        Directory.__init__(self, config)
        # A site's hook or signal receiver may open one of the site's connections on our thread.
        self.background = background = Background(after_turn=connections.close_all)
        self.in_tests = in_tests
        # If the process may end without notice, counts are saved before each caller goes on.
        self.saves_at_once = not in_tests and not exits.gives_notice()
        self.warnings = LineBudget()
        self._connections: list[database.OwnConnection] = []
        engine = Engine(build_store(config, clock, background), clock, background)
        Process.__init__(self, engine, config.proxies, has_django=True, is_enabled=config.enabled)
        engine.near_share = config.alerts.quota_share
        if in_tests:
            engine.events_at_once, engine.on_many_events = 1, self.read_events

        self.snapshot = Snapshot(config, self.follow)
        self.tests = TestIsolation(engine, self.snapshot, self.features) if in_tests else None
        self._publisher = Publisher(engine.store, config)
        self._has_waited = not config.enabled
        self._cannot_save = self._is_closing = False
        self._started_at = self._rechecked_at = time.monotonic()
        self._memberships: object = None
        self.rules_job = self.database_job("rules", self._follow_edits, _POLL_SECONDS)
        self.history_job = self.database_job("history", self._save, _SAVE_SECONDS)
        self.chores_job = self.database_job("chores", self._do_chores, 1, max_age=0)
        self.exchange_job = background.add("exchange", self._exchange, _SAVE_SECONDS)

    @property
    def ready(self) -> bool:
        return self._has_waited and not self.background.lacks_threads

    def start(self) -> None:
        if self.config.enabled:
            for job in (self.rules_job, self.events_job, self.history_job, self.chores_job):
                job.start()

    def get_ready(self) -> None:
        """Call it whenever `ready` is false. It may block."""
        if self.tests:
            self.members.forget()
            self.verified.forget()
            self.engine.routes.by_path.clear()  # A test may have patched a view.
            if self.tests.enter_current_test():
                self.rules_job.run()
            for feature in self.features:
                feature.prepare_test()
            return
        if not self._has_waited:
            self._wait_for_first_rules()
        self.background.run_jobs_without_threads()

    def catch_up(self) -> None:
        """In tests, do now what the threads of a live site would have done by now."""
        if self.tests:
            self.get_ready()
            self.history_job.run()
            self.save_now()

    def refresh(self) -> None:
        """Take up any edits, on the calling thread."""
        self.snapshot.refresh()
        memberships = (self.rulebook.tiers, self.snapshot.markers.get(Marker.MEMBERS))
        if memberships != self._memberships:
            self._memberships = memberships
            self.members.forget()
        self.database_answered_at = time.monotonic()

    def save_if_need_be(self) -> Steps[None]:
        if self.saves_at_once or (self.tests and any(f.has_unsaved for f in self.features)):
            yield self.save_now

    def save_now(self) -> None:
        """Wait for the counts to be saved. A database in trouble holds up only one caller."""
        if self.config.enabled and not self._cannot_save:
            saved = [f.flush(_LAST_SAVE_SECONDS) for f in self.features]
            if not self.tests:
                saved.append(self.history_job.run_and_wait(_LAST_SAVE_SECONDS))
                self._cannot_save = not all(saved)

    def close(self) -> None:
        self._is_closing = True
        self._cannot_save = False  # It is worth one more try.
        if not self.tests:
            self.save_now()
        for feature in self.features:
            feature.close()
        self.engine.close()
        for connection in self._connections:
            connection.close_if_idle()

    def database_job(
        self, name: str, work: Callable[[], None], pause: float, max_age: int = _CONNECTION_SECONDS
    ) -> Job:
        self._connections.append(connection := database.OwnConnection(name, max_age))
        surroundings = database.uncounted if self.in_tests else connection.in_use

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
            if not self.tests:
                self.exchange_job.start()
        if self.snapshot.reads != reads:
            self.exchange_job.wake()
        if time.monotonic() - self._rechecked_at >= _RECHECK_SECONDS:
            self._rechecked_at = time.monotonic()
            self.members.recheck(self.rulebook.tiers)
            self.verified.recheck()

    def _exchange(self) -> None:
        if not self.snapshot.reads:
            self._publisher.restore(self.snapshot)
            return
        self._publisher.publish(self.snapshot)
        # Counts are safer in Redis than in a process that cannot save them.
        if self.database_answers and not (self.saves_at_once or self._cannot_save):
            for batch in self._publisher.collect():
                for feature in self.features:
                    feature.receive(batch)

    def _save(self) -> None:
        self.read_events()
        for feature in self.features:
            feature.save(at_once=self.in_tests or self.saves_at_once or self._is_closing)
        self._cannot_save = False

    def _do_chores(self) -> None:
        if self.database_answers:
            has_tidied = chores.run(self.features, self.snapshot.markers)
            if has_tidied:
                self.kinds.forget_deleted(Member)
