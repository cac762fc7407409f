"""A short log in Redis of the counters that were reset, for processes that hold copies of them."""

import json
import time
from collections.abc import Sequence

from redis.exceptions import RedisError

from ratelimit_app.stores.base import Key
from ratelimit_app.stores.connections import Command
from ratelimit_app.stores.redis import RedisStore

HASH_TAG = "site"
_MAX_ENTRIES = 1000
_KEPT_SECONDS = 600


class ResetLog:
    """Writes and reads the log. It raises no fault: a copy that misses its reset ends soon."""

    def __init__(self, redis: RedisStore) -> None:
        self._redis = redis
        self.skip_to_now()

    def skip_to_now(self) -> None:
        self._position: int | bytes = int(time.time() * 1000)

    def add(self, keys: Sequence[Key]) -> None:
        entry = ("XADD", self._name, "MAXLEN", "~", _MAX_ENTRIES, "*", "keys", json.dumps(keys))
        self._send([entry, ("EXPIRE", self._name, _KEPT_SECONDS)])

    def read_new(self) -> list[Key]:
        streams = self._send([("XREAD", "STREAMS", self._name, self._position)])
        if not isinstance(streams, list):
            return []
        ((_, entries),) = streams
        self._position = entries[-1][0]
        return [tuple(key) for _, (_, keys) in entries for key in json.loads(keys)]

    @property
    def _name(self) -> str:
        return f"{self._redis.prefix}{{{HASH_TAG}}}resets"

    def _send(self, commands: list[Command]) -> object:
        try:
            return self._redis.connections.send_for(HASH_TAG, commands)[0]
        except (RedisError, OSError):
            return None
