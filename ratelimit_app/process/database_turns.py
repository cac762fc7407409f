"""When a process that is cut off from the keeper goes to the database itself."""

import random
import time

_PAUSE_SECONDS = (3, 5)  # At random in this range, so that the processes do not all come together.
_QUESTIONS_A_PAUSE = 5
_BRIEF_SECONDS = 1


class DatabaseTurns:
    """One visit every few seconds, and a few more for requests that have a question."""

    def __init__(self) -> None:
        self._due_at: float | None = None
        self._cut_off_at: float | None = None
        self._questions_left = _QUESTIONS_A_PAUSE

    def is_due(self, is_cut_off: bool) -> bool:
        """Call it after each check-in."""
        now = time.monotonic()
        if is_cut_off and self._cut_off_at is None:
            self._cut_off_at, self._due_at = now, now + random.uniform(0, _PAUSE_SECONDS[1])
        elif not is_cut_off and self._cut_off_at is not None:
            # One more tells Redis what it has missed, even if the keeper has not survived.
            is_brief, self._cut_off_at = now - self._cut_off_at < _BRIEF_SECONDS, None
            self._due_at = None if is_brief else now + random.uniform(0, _BRIEF_SECONDS)
            self._questions_left = _QUESTIONS_A_PAUSE
        if self._due_at is None or now < self._due_at:
            return False
        self._due_at = now + random.uniform(*_PAUSE_SECONDS) if is_cut_off else None
        self._questions_left = _QUESTIONS_A_PAUSE
        return True

    def allows_question(self) -> bool:
        self._questions_left -= 1
        return self._questions_left >= 0
