"""In a site's own tests: doing the jobs' work on the test's thread, and keeping tests apart."""

import secrets
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from django.db import Error

from ratelimit_app.models.database import primary, uncounted
from ratelimit_app.models.markers import Marker
from ratelimit_app.process.outbox import Outbox
from ratelimit_app.rules.rulebook import Rulebook

if TYPE_CHECKING:
    from ratelimit_app.process.site import Runtime


class TestIsolation:
    """Notices that a new test has begun, by a marker row that each test's rollback removes."""

    def __init__(self, process: "Runtime") -> None:
        self._process = process
        self._forbids_database = False
        self._test: str | None = None
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Before each use: do what the threads of a live site would have done by now."""
        process = self._process
        process.members.forget()
        process.verified.forget()
        process.engine.routes.by_path.clear()  # A test may have patched a view.
        with self._lock:
            process.database_answers = self._enter_current_test()
            if process.database_answers:
                with suppress(Error), uncounted():
                    process.refresh()
        for feature in process.features:
            feature.prepare_test()

    def save(self) -> None:
        if self._forbids_database:
            self._forget()
        elif self._process.keeper.make_trip(0):
            with uncounted():
                for feature in self._process.features:
                    feature.watch()

    def _enter_current_test(self) -> bool:
        """Start afresh if the test is a new one. False if its database cannot be read."""
        process = self._process
        self._forbids_database = False
        try:
            test = _test_marker()
        except Error:
            return False  # As in production, the last rules stay.
        except Exception:  # Each test runner forbids the database with its own exception.
            if process.publication:
                process.publication = {}
                process.follow(Rulebook())
            self._forbids_database = True
            return False
        if test != self._test:
            self._test = test
            process.engine.store.start_afresh(f"test-{test}")
            process.engine.refusal_cache.clear()
            self._forget()
        return True

    def _forget(self) -> None:
        self._process.outbox = Outbox()
        for feature in self._process.features:
            feature.forget()


def _test_marker() -> str:
    with uncounted():
        markers = Marker.objects.using(primary())
        new = {"value": secrets.token_hex(4)}
        return markers.get_or_create(name=Marker.TEST, defaults=new)[0].value
