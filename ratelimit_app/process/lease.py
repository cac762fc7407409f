"""Whether this process is the keeper, and whether it should go on being so."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ratelimit_app.process import exits, timing
from ratelimit_app.process.database_watch import DatabaseWatch
from ratelimit_app.process.exchange import FAULTS, Exchange, News, Rank

if TYPE_CHECKING:
    from ratelimit_app.process.site import Runtime


class Lease:
    """This process's claim to be the keeper.

    Only check-ins advance its clock, `now`, so a pause of the process is not taken for a fault.
    """

    def __init__(self, process: "Runtime", database: DatabaseWatch) -> None:
        self.is_held = False
        self._is_borrowed = False
        self._process = process
        self._database = database
        self.now = self._saved_at = self._failing_until = 0.0
        self._ticked_at = time.monotonic()
        self._listener = process.engine.background.add(
            "listener", self._listen, timing.LISTEN_SECONDS, is_needed=self._should_listen
        )

    @property
    def is_on_duty(self) -> bool:
        """Whether the keeper's jobs run. With no Redis, a process is its own keeper."""
        if not self._process.exchange:
            return self._process.is_awake
        return self.is_held and self._process.has_threads

    @property
    def _rank(self) -> Rank | None:
        if not (self._is_borrowed or self._process.is_awake):
            return None
        if self._database.is_down or self.now < self._failing_until:
            return Rank.FAILING
        return Rank.WEB_WORKER if exits.is_serving() else Rank.SCRIPT

    def check_in(self, exchange: Exchange) -> News:
        """Take the lease if it is free or in worse hands, renew it, or give it up."""
        outbox = self._process.outbox
        return exchange.check_in(outbox.name, outbox.last_sent, self._rank, self._database.state)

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
        """Advance the clock, and note who holds the lease. `news` is None after a fault."""
        before, self._ticked_at = self._ticked_at, time.monotonic()
        self.now += min(timing.LONGEST_TICK_SECONDS, self._ticked_at - before)
        was_held = self.is_held
        self.is_held = bool(news and news.keeper == self._process.outbox.name)
        if self.is_held and not was_held:
            self._saved_at = self.now
        elif self.is_held and self.now - self._saved_at > timing.STALLED_SECONDS:
            self._failing_until = self.now + timing.FAILING_SECONDS
        elif was_held and self._should_listen():
            self._listener.start()

    def note_saved(self) -> None:
        self._saved_at = self._failing_until = self.now

    def _should_listen(self) -> bool:
        process = self._process
        return process.has_threads and not process.is_awake and not process.is_ending

    def _listen(self) -> None:
        """When the site falls idle, its last keeper waits for a service to need one."""
        exchange = self._process.exchange
        with suppress(*FAULTS):
            if exchange and self._should_listen() and exchange.wait_for_call(self._should_listen):
                self._process.wake(timing.CALLED_SHARE)  # The service calls again if it needs more.
