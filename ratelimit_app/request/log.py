"""Keeps a flood of requests from becoming a flood of log lines."""

import time

_LINES_A_MINUTE = 60


class LineBudget:
    """Limits log lines to one a minute for each subject, and 60 a minute in all."""

    def __init__(self) -> None:
        self._subjects: set[object] = set()
        self._ends = 0.0
        self._left_out = 0

    def take(self, subject: object, times: int = 1) -> int | None:
        """None if this line must be left out. Otherwise, how many were since the last one."""
        # No lock: a race costs a line more or less.
        if (now := time.monotonic()) >= self._ends:
            self._subjects, self._ends = set(), now + 60
        if subject in self._subjects or len(self._subjects) >= _LINES_A_MINUTE:
            self._left_out += times
            return None
        self._subjects.add(subject)
        left_out, self._left_out = self._left_out, times - 1
        return left_out
