"""Commands and scripts for the Redis node that holds a site's own keys, as opposed to counters."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import redis
from redis.exceptions import InvalidResponse

from ratelimit_app.stores.connections import Command
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.scripts import Script

FAULTS = (redis.RedisError, OSError)
_HASH_TAG = "site"  # It puts all these keys in one slot of a Cluster.


def key_prefix(store: RedisStore) -> str:
    return f"{store.prefix}{{{_HASH_TAG}}}"


def run_script(store: RedisStore, script: Script, keys: Sequence[str], *arguments: Any) -> Any:
    """Return the script's reply, or raise one of `FAULTS`."""
    command: Command = ("EVALSHA", script.digest, len(keys), *keys, *arguments)
    (answer,) = script.run(partial(store.connections.send_for, _HASH_TAG), [command])
    return _unless_error(answer)


class SiteNode:
    """Sends commands and checks their replies. A fault drops the connections, and is raised."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store

    def send(self, expected: Any, *command: str | bytes | int) -> Any:
        with self._starting_over_on_faults():
            (answer,) = self._store.connections.send_for(_HASH_TAG, [command])
            return _checked(_unless_error(answer), expected, command[0])

    def run(self, expected: Any, script: Script, keys: Sequence[str], *arguments: Any) -> Any:
        with self._starting_over_on_faults():
            return _checked(run_script(self._store, script, keys, *arguments), expected, "EVALSHA")

    def wait_for(self, command: Command, goes_on: Callable[[], bool]) -> Any:
        """Send a command that blocks. None if `goes_on` turns false before the reply."""
        with self._starting_over_on_faults():
            return self._store.connections.wait_for(_HASH_TAG, command, goes_on)

    def run_id(self) -> bytes | None:
        """The id that Redis draws at each start. None if it refuses INFO, or does not tell."""
        with self._starting_over_on_faults():
            (info,) = self._store.connections.send_for(_HASH_TAG, [("INFO", "server")])
        found = re.search(rb"^run_id:(\w+)", info, re.M) if type(info) is bytes else None
        return found[1] if found else None

    @contextmanager
    def _starting_over_on_faults(self) -> Iterator[None]:
        try:
            yield
        except FAULTS as error:
            if isinstance(error, redis.ConnectionError):
                self._store.connections.note_lost()
            self._store.connections.start_over()  # The primary, or the slot, may have moved.
            raise


def _unless_error(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise answer
    return answer


def _checked(answer: Any, expected: Any, command: object) -> Any:
    if not isinstance(answer, expected):
        raise InvalidResponse(f"{command!r} was answered with {answer!r:.80}")
    return answer
