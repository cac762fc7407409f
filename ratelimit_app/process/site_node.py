"""Commands and scripts for the Redis node that holds a site's own keys, as opposed to counters."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha1
from importlib.resources import files
from typing import Any

import redis
from redis.exceptions import InvalidResponse, NoScriptError

from ratelimit_app.stores.connections import Command
from ratelimit_app.stores.redis import RedisStore

FAULTS = (redis.RedisError, OSError)
_HASH_TAG = "site"  # It puts all these keys in one slot of a Cluster.


def key_prefix(store: RedisStore) -> str:
    return f"{store.prefix}{{{_HASH_TAG}}}"


class Script:
    """A Lua file in one of our packages."""

    def __init__(self, package: str, name: str) -> None:
        self._text = files(package).joinpath(name).read_bytes()
        self._sha = sha1(self._text, usedforsecurity=False).hexdigest()

    def run(self, store: RedisStore, keys: Sequence[str], *arguments: Any) -> Any:
        """Return the script's reply, or raise one of `FAULTS`."""
        rest: Command = (len(keys), *keys, *arguments)
        try:
            return _send(store, ("EVALSHA", self._sha, *rest))
        except NoScriptError:
            return _send(store, ("EVAL", self._text, *rest))


class SiteNode:
    """Checks the type of each reply. After a fault it drops the store's connections, and raises."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store

    def send(self, expected: Any, *command: str | bytes | int) -> Any:
        with self._starting_over_on_faults():
            return _checked(_send(self._store, command), expected, command[0])

    def run(self, expected: Any, script: Script, keys: Sequence[str], *arguments: Any) -> Any:
        with self._starting_over_on_faults():
            return _checked(script.run(self._store, keys, *arguments), expected, "EVALSHA")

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


def _send(store: RedisStore, command: Command) -> Any:
    (answer,) = store.connections.send_for(_HASH_TAG, [command])
    if isinstance(answer, Exception):
        raise answer
    return answer


def _checked(answer: Any, expected: Any, command: object) -> Any:
    if not isinstance(answer, expected):
        raise InvalidResponse(f"{command!r} was answered with {answer!r:.80}")
    return answer
