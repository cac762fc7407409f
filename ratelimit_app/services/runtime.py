"""What a process keeps between requests, and the thread that keeps it current."""

import atexit
import logging
import os
import sys
import threading
import time
from typing import Any

from django.core.signals import request_finished, setting_changed
from django.db import Error, connections
from django.dispatch import receiver

from ratelimit_app.conf import read_config
from ratelimit_app.core.addresses import Proxies
from ratelimit_app.engine.tally import Tally
from ratelimit_app.engine.ticker import Ticker
from ratelimit_app.models import Marker
from ratelimit_app.services import database, history
from ratelimit_app.services.backend import build_store
from ratelimit_app.services.members import Members
from ratelimit_app.services.snapshot import Snapshot

logger = logging.getLogger("ratelimit_app")

_POLL_SECONDS = 0.3
_SAVE_SECONDS = 0.8
_FIRST_LOAD_SECONDS = 5
_SILENT_SECONDS = 3  # A database that has not answered for this long is not asked by requests.


class Runtime:
    def __init__(self) -> None:
        self.config = read_config()
        self.proxies = self.config.trusted_proxies or Proxies()
        self.store = build_store(self.config)
        self.snapshot = Snapshot(self.config)
        self.members = Members()
        self.tally = Tally()
        self.untrusted_proxy: str | None = None
        # A test's rows exist only inside its transaction, so its own thread must do the work.
        self.in_tests = _in_tests()
        self.ready = not self.config.enabled
        self._loaded = threading.Event()
        self._load_by = time.monotonic() + _FIRST_LOAD_SECONDS
        self._answered_at = self._saved_at = float("-inf")
        self._save_seconds = _SAVE_SECONDS
        self._failing = False
        self._ticker = Ticker("database", _POLL_SECONDS, self._tick, self._last_tick)
        if self.in_tests:
            request_finished.connect(self.save_in_test)
        elif self.config.enabled:
            self._ticker.start()

    @property
    def database_answers(self) -> bool:
        return time.monotonic() - self._answered_at < _SILENT_SECONDS

    def get_ready(self) -> None:
        """Block until the rules are loaded. In tests, that is before every request."""
        if not self.in_tests:
            self._loaded.wait(self._load_by - time.monotonic())
            self.ready = True
            return
        self.members.forget()
        try:
            with database.uncounted():
                self._refresh()
        except Exception:  # Test runners forbid queries in ways of their own.
            self.snapshot = Snapshot(self.config)

    def save_in_test(self, **kwargs: Any) -> None:
        if self.in_tests:
            try:
                with database.uncounted():
                    self._save()
            except Exception:
                self.tally.take()

    def expect_exit(self) -> None:
        """Save now and from now on, because the process may be killed without notice."""
        self._save_seconds = 0
        self._ticker.hurry(0.01)

    def close(self) -> None:
        self._ticker.stop()
        self.store.close()
        request_finished.disconnect(self.save_in_test)

    def _tick(self) -> None:
        try:
            self._refresh()
            self._loaded.set()
            if time.monotonic() - self._saved_at >= self._save_seconds:
                self._saved_at = time.monotonic()
                self._save()
                self.members.recheck(self.snapshot.policy.tiers)
                if history.claim_roll_up(self.snapshot.markers.get(Marker.ROLL_UP)):
                    threading.Thread(target=self._roll_up, name="ratelimit-roll-up").start()
        except Error as error:
            if not self._failing:
                logger.warning("The database failed; the last rules stay in force: %s", error)
            self._failing = True
            connections.close_all()
        else:
            self._failing = False
        finally:
            self._loaded.set()

    def _last_tick(self) -> None:
        try:
            self._save()
        finally:
            connections.close_all()

    def _refresh(self) -> None:
        snapshot = self.snapshot
        tiers, members = snapshot.policy.tiers, snapshot.markers.get(Marker.MEMBERS)
        snapshot.refresh()
        if (tiers, members) != (snapshot.policy.tiers, snapshot.markers.get(Marker.MEMBERS)):
            self.members.forget()
        self._answered_at = time.monotonic()

    def _save(self) -> None:
        if counts := self.tally.take():
            try:
                with database.writing():
                    history.save(counts)
            except BaseException:
                self.tally.put_back(counts)
                raise
        if self.untrusted_proxy and Marker.PROXY not in self.snapshot.markers:
            with database.writing():
                Marker.put(Marker.PROXY, self.untrusted_proxy)

    def _roll_up(self) -> None:
        try:
            history.roll_up(self.config.history_days, time.time())
        except Error as error:
            logger.warning("History was not rolled up; the next minute will try again: %s", error)
        finally:
            connections.close_all()


_runtime: Runtime | None = None
_lock = threading.Lock()


def current() -> Runtime:
    """Made on first use, and so after the fork of a preloading server."""
    global _runtime
    if _runtime is None:
        with _lock:
            _runtime = _runtime or Runtime()
    return _runtime


def running() -> Runtime | None:
    return _runtime


@atexit.register
def reset() -> None:
    global _runtime
    runtime, _runtime = _runtime, None
    if runtime:
        runtime.close()


def _forget_parent() -> None:
    global _runtime, _lock
    _runtime, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


@receiver(setting_changed)
def _follow_settings(setting: str, **kwargs: Any) -> None:
    if setting in ("RATELIMIT", "CACHES", "TIME_ZONE", "ROOT_URLCONF", "LANGUAGES", "MIDDLEWARE"):
        reset()


def _in_tests() -> bool:
    """Whether `setup_test_environment` is in effect, as under Django's runner and pytest-django."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")
