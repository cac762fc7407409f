"""Keeps each of a site's own tests apart from the others."""

import secrets
import threading
from collections.abc import Sequence

from django.db import Error

from ratelimit_app.models.database import primary, uncounted
from ratelimit_app.models.markers import Marker
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.process.snapshot import Snapshot
from ratelimit_app.request.engine import Engine


class TestIsolation:
    """Notices that a new test has begun, by a marker row that each test's rollback removes."""

    def __init__(self, engine: Engine, snapshot: Snapshot, features: Sequence[SiteFeature]) -> None:
        self.forbids_database = False
        self._features = features
        self._engine = engine
        self._snapshot = snapshot
        self._test: str | None = None
        self._lock = threading.Lock()

    def enter_current_test(self) -> bool:
        """Start afresh if the test is a new one. False if its database cannot be read."""
        with self._lock:
            self.forbids_database = False
            try:
                test = _test_marker()
            except Error:
                return False  # As in production, the last rules stay.
            except Exception:  # Each test runner forbids the database with its own exception.
                self._snapshot.clear()
                self.forbids_database = True
                return False
            if test != self._test:
                self._test = test
                self._engine.store.start_afresh(f"test-{test}")
                self._engine.refusal_cache.clear()
                for feature in self._features:
                    feature.forget()
            return True


def _test_marker() -> str:
    with uncounted():
        markers, new = Marker.objects.using(primary()), {"value": secrets.token_hex(4)}
        return markers.get_or_create(name=Marker.TEST, defaults=new)[0].value
