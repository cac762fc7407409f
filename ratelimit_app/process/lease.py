"""Whether this process is the keeper, and whether it should go on being so."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ratelimit_app.process.exchange import LEASE_SECONDS, DatabaseState, News

if TYPE_CHECKING:
    from ratelimit_app.process.site import Runtime

_DOWN_SECONDS = 3  # A database that has not answered for this long is taken to be down.
_ASIDE_SECONDS = 2  # A keeper that cannot save leaves the lease to the others for this long.


class Lease:
    """Only check-ins advance its clock, so a pause of the process is not taken for a fault."""

    def __init__(self, process: "Runtime") -> None:
        self.is_held = False
        self.is_borrowed = False  # Without threads, a request holds the lease for one turn.
        self._process = process
        self._now = self._saved_at = self._read_at = self._aside_until = 0.0
        self._ticked_at = time.monotonic()
        self._unanswered_since: float | None = None
        self._has_read = False

    @property
    def is_wanted(self) -> bool:
        return self.is_borrowed or (self._process.is_awake and self._now >= self._aside_until)

    @property
    def is_on_duty(self) -> bool:
        """Whether the keeper's jobs run. With no Redis, a process is its own keeper."""
        if not self._process.exchange:
            return self._process.is_awake
        return self.is_held and self._process.has_threads

    @property
    def seconds_since_read(self) -> float:
        return self._now - self._read_at

    @property
    def database(self) -> DatabaseState:
        """What this process's own recent visits say of the database, if anything."""
        since = self._unanswered_since
        if since is not None and self._now - since > _DOWN_SECONDS:
            return "down"
        return "up" if self._has_read and since is None else ""

    def note_news(self, news: News | None) -> None:
        """After each check-in, with None if that has failed."""
        before, self._ticked_at = self._ticked_at, time.monotonic()
        self._now += min(1, self._ticked_at - before)
        was_held, self.is_held = (
            self.is_held,
            bool(news and news.keeper == self._process.outbox.name),
        )
        if self.is_held and not was_held:
            self._saved_at = self._read_at = self._now
            self._has_read, self._unanswered_since = False, None
        elif self.is_held and self._now - self._saved_at > LEASE_SECONDS:
            self._aside_until = self._now + _ASIDE_SECONDS

    def note_saved(self) -> None:
        self._saved_at = self._now

    @contextmanager
    def reading(self) -> Iterator[None]:
        if self._unanswered_since is None:
            self._unanswered_since = self._now
        yield
        self._read_at, self._has_read, self._unanswered_since = self._now, True, None
