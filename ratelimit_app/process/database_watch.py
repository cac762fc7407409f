"""Whether the database answers this process. Only the process's own connection decides that."""

from collections.abc import Iterator
from contextlib import contextmanager

from ratelimit_app.process import timing
from ratelimit_app.process.exchange import DatabaseState


class DatabaseWatch:
    """Times the small query with which each reading of the rules begins.

    What the keeper says of its own connection only makes this process try for itself.
    """

    def __init__(self) -> None:
        self._now = self._tried_at = 0.0
        self._answered_at = float("-inf")
        self._unanswered_since: float | None = None
        self.is_doubted = False  # By the keeper.

    @property
    def is_down(self) -> bool:
        patience = timing.DOUBTED_SECONDS if self.is_doubted else timing.DATABASE_DOWN_SECONDS
        return self._unanswered_since is not None and self._now - self._unanswered_since > patience

    @property
    def is_fresh(self) -> bool:
        return self._now - self._answered_at <= timing.DATABASE_FRESH_SECONDS

    @property
    def state(self) -> DatabaseState:
        if self.is_down:
            return "down"
        return "up" if self.is_fresh and self._unanswered_since is None else ""

    def note_check_in(self, now: float, is_doubted: bool) -> bool:
        """Take the lease's time and the keeper's view. Returns whether to try the database now."""
        is_waiting = self._unanswered_since is not None
        keeper_disagrees = is_doubted != self.is_doubted and is_doubted != is_waiting
        self._now = now
        self.is_doubted = is_doubted
        return keeper_disagrees or (
            is_waiting and now - self._tried_at >= timing.DATABASE_RETRY_SECONDS
        )

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Wrap a query. The database has answered if the block ends without an error."""
        self._tried_at = self._now
        if self._unanswered_since is None:
            self._unanswered_since = self._now
        yield
        self._answered_at = self._now
        self._unanswered_since = None
