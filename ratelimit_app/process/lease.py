"""Whether this process is the keeper, and whether it should go on being so."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ratelimit_app.process.exchange import FAULTS, DatabaseState, Exchange, News

if TYPE_CHECKING:
    from ratelimit_app.process.site import Runtime

_LISTEN_SECONDS = 0.5  # Between its tries, while Redis is down.
_DOWN_SECONDS = 3  # A database that has not answered for this long is taken to be down.
# A keeper that has not saved for the first of these leaves the lease to others for the second.
_STALLED_SECONDS, _ASIDE_SECONDS = 10, 0.5


class Lease:
    """Only check-ins advance its clock, so a pause of the process is not taken for a fault."""

    def __init__(self, process: "Runtime") -> None:
        self.is_held = False
        self._is_borrowed = False
        self._process = process
        self._now = self._saved_at = self._read_at = self._aside_until = 0.0
        self._ticked_at = time.monotonic()
        self._unanswered_since: float | None = None
        self._has_read = False
        self._listener = process.engine.background.add(
            "listener", self._listen, _LISTEN_SECONDS, is_needed=self._should_listen
        )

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

    def check_in(self, exchange: Exchange) -> News:
        """Take the lease if it is free, renew it, or give it up."""
        outbox = self._process.outbox
        is_wanted = self._is_borrowed or (self._process.is_awake and self._now >= self._aside_until)
        database = self.database if self.is_held else ""
        return exchange.check_in(outbox.name, outbox.last_sent, is_wanted, database)

    @contextmanager
    def borrowed(self) -> Iterator[bool]:
        """Hold the lease inside the block, if it is free."""
        self._is_borrowed = True
        try:
            self._process.check_in()
            yield self.is_held
        finally:
            self._is_borrowed = False
            if self.is_held:
                self._process.check_in()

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
        elif self.is_held and self._now - self._saved_at > _STALLED_SECONDS:
            self._aside_until = self._now + _ASIDE_SECONDS
        elif was_held and self._should_listen():
            self._listener.start()

    def note_saved(self) -> None:
        self._saved_at = self._now

    @contextmanager
    def reading(self) -> Iterator[None]:
        if self._unanswered_since is None:
            self._unanswered_since = self._now
        yield
        self._read_at, self._has_read, self._unanswered_since = self._now, True, None

    def _should_listen(self) -> bool:
        return (
            self._process.has_threads and not self._process.is_awake and not self._process.is_ending
        )

    def _listen(self) -> None:
        """When the site falls idle, its last keeper waits for a service to need one."""
        exchange = self._process.exchange
        with suppress(*FAULTS):
            if exchange and self._should_listen() and exchange.wait_for_call(self._should_listen):
                self._process.wake(share=0.4)  # The service calls again if it needs more.
