"""The clients that have reached a limit on failures: the list in Redis, and a process's copy."""

import math
import threading
from itertools import chain
from typing import Any

from ratelimit_app.process.site_node import FAULTS, key_prefix, run_script
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.scripts import Script

MAX_SHARED = 10_000

_SCRIPT = Script.load(__package__, "shared.lua")
_KEYS = ("suspects", "suspects-by-end", "suspects-overflow")


class SharedSuspects:
    """A process's copy. A suspect is a counter and a client, as one text. Times are Unix times."""

    def __init__(self, redis: RedisStore) -> None:
        self.until: dict[str, float] = {}
        # The copy may lack some suspects until then. It is infinite until the list has been read.
        self.incomplete_until = math.inf
        self.read_at = -math.inf
        self._redis = redis
        self._position = 0
        self._unsent: dict[str, int] = {}
        self._lock = threading.Lock()

    def add(self, suspect: str, until: float) -> None:
        """Note a suspect, for the next `exchange` to send."""
        if len(self._unsent) < MAX_SHARED:
            self._unsent[suspect] = math.ceil(until)

    def exchange(self, now: float) -> None:
        """Send the new suspects, and fetch those that others have added. It blocks."""
        with self._lock:
            unsent, self._unsent = self._unsent, {}
            unsent = {suspect: until for suspect, until in unsent.items() if until > now + 1}
            try:
                self.incomplete_until, self._position, *found = self._run(int(now), unsent)
            except FAULTS:  # Requests will meet the fault too, and report it.
                self.incomplete_until = math.inf
                self._unsent = unsent | self._unsent
                return
            self.until.update(zip(map(bytes.decode, found[::2]), found[1::2], strict=True))
            self.read_at = now

    def drop_ended(self, now: float) -> None:
        with self._lock:
            self.until = {suspect: until for suspect, until in self.until.items() if until > now}

    def _run(self, now: int, unsent: dict[str, int]) -> Any:
        keys = [key_prefix(self._redis) + name for name in _KEYS]
        new = chain.from_iterable(unsent.items())
        return run_script(self._redis, _SCRIPT, keys, MAX_SHARED, now, self._position, *new)
