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
        """Ask to log a line. Returns None if it must be left out.

        Otherwise returns how many lines have been left out since the last one.
        """
        # No lock: a race costs a line more or less.
        if (now := time.monotonic()) >= self._ends:
            self._subjects = set()
            self._ends = now + 60
        if subject in self._subjects or len(self._subjects) >= _LINES_A_MINUTE:
            self._left_out += times
            return None
        self._subjects.add(subject)
        left_out = self._left_out
        self._left_out = times - 1
        return left_out
