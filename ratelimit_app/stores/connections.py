"""Connections to one Redis that belong to the limiter alone."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import redis
from hiredis import pack_command
from redis import ConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    MovedError,
    RedisError,
    ResponseError,
    TryAgainError,
)
from redis.retry import Retry

Command = tuple[str | bytes | int, ...]
_MAX_IDLE = 64
_GLANCE_SECONDS = 0.25
_MAX_CONNECTING = 8  # Hundreds of TLS handshakes at once would outlast the timeout.
_CLUSTER_ERRORS: dict[str, type[ResponseError]] = {
    "ASK": AskError,
    "CROSSSLOT": ClusterCrossSlotError,
    "MOVED": MovedError,
    "TRYAGAIN": TryAgainError,
}


def own_options(timeout: float) -> dict[str, Any]:
    """Connection options that override the site's."""
    return {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        # A retry could run the script twice.
        "retry": Retry(NoBackoff(), 0),
        "health_check_interval": 0,
        "decode_responses": False,
        # Under RESP3, maintenance notices can stretch the timeouts to ten seconds.
        "protocol": 2,
    }


class Connections:
    """A pool that takes its address and credentials from a redis-py pool.

    redis-py's own pool costs as much as the script call, and its cap on connections makes many
    threads look like an outage.
    """

    def __init__(self, pool: ConnectionPool, timeout: float, **address: object) -> None:
        self._pool = pool
        self._options = (
            {
                name: value
                for name, value in pool.connection_kwargs.items()
                if not name.startswith(("maint", "orig_", "retry"))
            }
            | own_options(timeout)
            | address
        )
        self._idle: deque[Any] = deque(maxlen=_MAX_IDLE)
        self._connecting = threading.Semaphore(_MAX_CONNECTING)
        self._failed_at = float("-inf")
        self.lost_at = float("-inf")  # When one was last found closed. Redis may have restarted.

    def node_of(self, client: str) -> str:
        return ""

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """Send commands in one round trip. An error from Redis stands in place of its reply."""
        connection = self._take_idle() or self._connect()
        packed = b"".join(map(pack_command, commands))  # type: ignore[arg-type]
        connection.send_packed_command([packed], check_health=False)
        replies = []
        for _ in commands:
            try:
                replies.append(connection.read_response())
            except ResponseError as error:
                replies.append(_classified(error))
        # A connection that failed is not kept: its late reply must reach no other request.
        self._idle.append(connection)
        return replies

    def key_for_each_node(self) -> list[str]:
        """Keys with which `send_for` reaches every node once."""
        return [""]

    def send_for(self, client: str, commands: Sequence[Command]) -> list[Any]:
        """Send any commands to the node that holds this client's keys."""
        return self.send(commands)

    def wait_for(self, client: str, command: Command, goes_on: Callable[[], bool]) -> Any:
        """Send a command that blocks in Redis. None if `goes_on` turns false before the reply."""
        connection = self._take_idle() or self._connect()
        connection.send_command(*command, check_health=False)
        while not connection.can_read(timeout=_GLANCE_SECONDS):
            if not goes_on():
                connection.disconnect()
                return None
        reply = connection.read_response()
        self._idle.append(connection)
        return reply

    def note_lost(self) -> None:
        self.lost_at = time.monotonic()

    def close(self) -> None:
        self._idle.clear()

    def start_over(self) -> None:
        """Drop every connection. After one has failed, the others probably will."""
        self.close()

    def _take_idle(self) -> Any:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            try:
                # An idle socket is readable only if Redis has closed it, so discard it.
                if not connection.can_read():
                    return connection
            except RedisError:
                connection.disconnect()
            self.note_lost()

    def _connect(self) -> Any:
        asked_at = time.monotonic()
        with self._connecting:
            if self._failed_at > asked_at:  # Another thread failed while this one queued.
                raise redis.ConnectionError("Redis does not accept connections.")
            if connection := self._take_idle():
                return connection
            try:
                connection = self._pool.connection_class(**self._options)
                connection.connect()
            except BaseException:
                self._failed_at = time.monotonic()
                raise
            return connection


def _classified(error: ResponseError) -> ResponseError:
    """Older versions of redis-py give these errors their classes only in the cluster client."""
    code, _, rest = str(error).partition(" ")
    return _CLUSTER_ERRORS[code](rest) if code in _CLUSTER_ERRORS else error
