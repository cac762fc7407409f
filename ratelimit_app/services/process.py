"""What a process keeps between requests, and the two ways in which that stays current."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from django.db import Error, connections

from ratelimit_app import signals
from ratelimit_app.conf import read_config
from ratelimit_app.core.addresses import Proxies
from ratelimit_app.engine.engine import Clock, Engine
from ratelimit_app.engine.ticker import Ticker
from ratelimit_app.models import Marker
from ratelimit_app.services import chores, database, history, publishing, records
from ratelimit_app.services.backend import build_store
from ratelimit_app.services.members import Members
from ratelimit_app.services.snapshot import Snapshot

logger = logging.getLogger("ratelimit_app")

_POLL_SECONDS = 0.3
_SAVE_SECONDS = 0.8
_FIRST_LOAD_SECONDS = _LAST_SAVE_SECONDS = 5
_SILENT_SECONDS = 3  # A database that has not answered for this long is not asked by requests.


class Runtime(ABC):
    def __init__(self, clock: Clock) -> None:
        self.config = read_config()
        self.proxies = self.config.trusted_proxies or Proxies()
        store = build_store(self.config, clock)
        self.engine = Engine(store, clock, self.config.load_thresholds, self.config.load)
        self.engine.journal.near_share = self.config.alerts.quota_share
        self.snapshot = Snapshot(self.config)
        self.members = Members()
        self.untrusted_proxy: str | None = None
        self.before_responding: Callable[[], None] | None = None
        self.ready = not self.config.enabled
        self._memberships: object = None
        self._answered_at = float("-inf")

    @property
    def database_answers(self) -> bool:
        return time.monotonic() - self._answered_at < _SILENT_SECONDS

    @abstractmethod
    def get_ready(self) -> None:
        """Block until the rules are loaded. Call it whenever `ready` is false."""

    def close(self) -> None:
        self.engine.close()

    def refresh(self) -> None:
        snapshot = self.snapshot
        snapshot.refresh()
        self.engine.overrides = snapshot.overrides
        memberships = (snapshot.policy.tiers, snapshot.markers.get(Marker.MEMBERS))
        if memberships != self._memberships:
            self._memberships = memberships
            self.members.forget()
        self._answered_at = time.monotonic()

    def save(self) -> None:
        counts, entries = self.engine.tally.take(), self.engine.journal.take()
        if counts or entries:
            try:
                with database.writing():
                    history.save(counts)
                    records.save(entries)
            except BaseException:
                self.engine.tally.put_back(counts)
                self.engine.journal.put_back(entries)
                raise
        if self.untrusted_proxy and Marker.PROXY not in self.snapshot.markers:
            with database.writing():
                Marker.put(Marker.PROXY, self.untrusted_proxy)


class LiveRuntime(Runtime):
    """A thread does all the database work, so that no request waits for any."""

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self._loaded = threading.Event()
        self._load_by = time.monotonic() + _FIRST_LOAD_SECONDS
        self._saved_at = float("-inf")
        self._saving = threading.Lock()
        self._published = ""
        self._failing = False
        self._ticker = Ticker("database", _POLL_SECONDS, self._tick, self._last_tick)
        self._sampler = Ticker("load", 1, self._sample_load)
        self._chores = Ticker("chores", 1, self._do_chores)
        self._outage: str | None = None
        signals.outage_changed.connect(self._note_outage)
        if self.config.enabled:
            self._ticker.start()

    def get_ready(self) -> None:
        self._loaded.wait(self._load_by - time.monotonic())
        self.ready = True

    def save(self) -> None:
        with self._saving:  # So that the last save also waits for one that is under way.
            super().save()

    def expect_exit(self) -> None:
        """Save now, and from now on before each response: the end will come without notice."""
        self.before_responding = self.expect_exit
        saver = threading.Thread(target=self._last_tick, name="ratelimit-exit", daemon=True)
        saver.start()
        saver.join(_LAST_SAVE_SECONDS)

    def close(self) -> None:
        self._ticker.stop()
        self._sampler.stop()
        self._chores.stop()
        super().close()

    def _tick(self) -> None:
        try:
            self.refresh()
            if self.snapshot.policy.adaptive:
                self._sampler.start()
            self._loaded.set()
            is_due = time.monotonic() - self._saved_at >= _SAVE_SECONDS
            if is_due or self._published != publishing.stamp_of(self.snapshot):
                self._published = publishing.stamp_of(self.snapshot)
                publishing.exchange(self.engine, self.snapshot, self.config)
            if is_due:
                self._saved_at = time.monotonic()
                self.save()
                self.members.recheck(self.snapshot.policy.tiers)
                self._chores.start()
        except Error as error:
            if not self._failing:
                logger.warning("The database failed; the last rules stay in force: %s", error)
            self._failing = True
            connections.close_all()
        else:
            self._failing = False
        finally:
            self._loaded.set()

    def _sample_load(self) -> None:
        if self.snapshot.policy.adaptive:
            self.engine.load.sample()

    def _last_tick(self) -> None:
        try:
            self.save()
        finally:
            connections.close_all()

    def _do_chores(self) -> None:
        fault, self._outage = self.engine.store.fault or self._outage, None
        try:
            if self.database_answers:
                chores.run(self.config, self.snapshot.markers, fault)
        except Error as error:
            logger.debug("The next turn will try these chores again: %s", error)
        finally:
            connections.close_all()

    def _note_outage(self, reason: str | None, **kwargs: Any) -> None:
        self._outage = reason or self._outage  # It may be over before the next turn.


class RuntimeInTests(Runtime):
    """A test's rows exist only inside its transaction, so its own thread does the work."""

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self._test: str | None = None
        self._lock = threading.Lock()

    def get_ready(self) -> None:
        if self.config.load:  # The test machine's own load is no business of the tests.
            self.engine.load.sample()
        with self._lock, database.uncounted():
            self.members.forget()
            try:
                self.refresh()
                self._notice_new_test()
            except Error:
                pass  # As in production, the last rules stay.
            except Exception:  # A test without a database: runners forbid it in ways of their own.
                self.snapshot = Snapshot(self.config)
                self.engine.overrides = self.snapshot.overrides

    def catch_up(self) -> None:
        self.get_ready()
        with self._lock, database.uncounted():
            self.save()

    def _notice_new_test(self) -> None:
        # The marker goes with the test's transaction, and the test's counters go with the marker.
        if Marker.TEST not in self.snapshot.markers:
            Marker.revise(Marker.TEST)
            self.refresh()
        if (test := self.snapshot.markers[Marker.TEST]) != self._test:
            self._test = test
            self.engine.store.start_afresh(f"test-{test[:8]}")
            self.engine.tally.take()
            self.engine.journal.take()
            self.engine.refusals.known.clear()
