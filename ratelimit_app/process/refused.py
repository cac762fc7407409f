"""Remembers whose requests were refused before authentication, so that few need looking up."""

import time
from collections import Counter

from ratelimit_app.request.caller import Caller

_SECONDS = 60
_LOOK_UPS = 1000  # In that time.
_LOOK_UPS_AN_ADDRESS = 20


class RefusedCallers:
    """A cache by credentials, and a budget that keeps a flood from causing much work."""

    def __init__(self) -> None:
        self.known: dict[str, Caller] = {}
        self._looked_up: Counter[str] = Counter()
        self._total = 0
        self._ends = 0.0

    def renew(self) -> None:
        if (now := time.monotonic()) >= self._ends:
            self.known, self._looked_up, self._total, self._ends = {}, Counter(), 0, now + _SECONDS

    def may_look_up(self, address: str) -> bool:
        # No lock: a race costs a look-up more or less.
        if self._total >= _LOOK_UPS or self._looked_up[address] >= _LOOK_UPS_AN_ADDRESS:
            return False
        self._total += 1
        self._looked_up[address] += 1
        return True
