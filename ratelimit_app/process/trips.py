"""When a process that is cut off from the keeper makes a trip to the database.

In a trip, a process that is not the keeper connects, does the keeper's work once, and disconnects.
"""

import random
import time

from ratelimit_app.process import timing

_QUESTIONS_A_PAUSE = 5


class TripSchedule:
    """Allows one trip every few seconds, and a few more for requests that have a question."""

    def __init__(self) -> None:
        self._due_at: float | None = None
        self._cut_off_at: float | None = None
        self._questions_left = _QUESTIONS_A_PAUSE

    def is_due(self, is_cut_off: bool) -> bool:
        """Whether to make a trip now. Call it after each check-in."""
        now = time.monotonic()
        if is_cut_off and self._cut_off_at is None:
            self._cut_off_at = now
            self._due_at = now + random.uniform(0, max(timing.TRIP_PAUSE_SECONDS))
        elif not is_cut_off and self._cut_off_at is not None:
            # One more trip tells Redis what it has missed, even if the keeper has not survived.
            is_brief = now - self._cut_off_at < timing.BRIEF_CUT_SECONDS
            self._cut_off_at = None
            self._due_at = None if is_brief else now + random.uniform(0, timing.BRIEF_CUT_SECONDS)
            self._questions_left = _QUESTIONS_A_PAUSE
        if self._due_at is None or now < self._due_at:
            return False
        self._due_at = now + random.uniform(*timing.TRIP_PAUSE_SECONDS) if is_cut_off else None
        self._questions_left = _QUESTIONS_A_PAUSE
        return True

    def allows_question(self) -> bool:
        self._questions_left -= 1
        return self._questions_left >= 0
