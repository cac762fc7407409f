"""The clients that have reached a limit on failures: the list in Redis, and a process's copy."""

import math
import threading
from hashlib import sha1
from importlib.resources import files
from itertools import chain
from typing import Any

from redis.exceptions import NoScriptError

from ratelimit_app.process.exchange import FAULTS
from ratelimit_app.stores.connections import Command
from ratelimit_app.stores.redis import RedisStore

MAX_SHARED = 10_000

_SCRIPT = files(__package__).joinpath("shared.lua").read_bytes()
_SHA = sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_KEYS = ("suspects", "suspects-by-end", "suspects-overflow")


class SharedSuspects:
    """Each suspect is a rule's counter and a client, as one text. Times are Unix times."""

    def __init__(self, redis: RedisStore) -> None:
        self.until: dict[str, float] = {}
        # The copy lacks some suspects until then. It does until it has been read.
        self.incomplete_until = math.inf
        self.read_at = -math.inf
        self._redis = redis
        self._position = 0
        self._unsent: dict[str, int] = {}
        self._lock = threading.Lock()

    def add(self, suspect: str, until: float) -> None:
        """The next `exchange` tells the other processes."""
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

    def _run(self, now: int, unsent: dict[str, int]) -> list[Any]:
        keys = [f"{self._redis.prefix}{{site}}{name}" for name in _KEYS]
        new: list[Any] = list(chain.from_iterable(unsent.items()))
        rest: Command = (len(keys), *keys, MAX_SHARED, now, self._position, *new)
        send = self._redis.connections.send_for
        (answer,) = send("site", [("EVALSHA", _SHA, *rest)])
        if isinstance(answer, NoScriptError):
            (answer,) = send("site", [("EVAL", _SCRIPT, *rest)])
        if isinstance(answer, Exception):
            raise answer
        return list(answer)
