"""Connections to one Redis that belong to the limiter alone."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import hiredis
from redis import ConnectionPool, RedisError, ResponseError
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection
from redis.retry import Retry

Command = tuple[str | bytes | int, ...]
_MAX_IDLE = 64
_MAX_CONNECTING = 8  # Hundreds of TLS handshakes at once would outlast the timeout.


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
        "driver_info": None,
    }


class Connections:
    """Takes the address and credentials from a redis-py pool, but holds its own connections.

    The pool's bookkeeping costs as much as the script call, and its cap on connections
    makes many threads look like an outage.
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
        self._idle: deque[AbstractConnection] = deque(maxlen=_MAX_IDLE)
        self._connecting = threading.Semaphore(_MAX_CONNECTING)
        self._failed_at = float("-inf")

    def node_of(self, client: str) -> str:
        return ""

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """Send the commands at once. Redis's objection to one is returned in its place."""
        connection = self._take() or self._connect()
        replies = []
        try:
            packed = b"".join([hiredis.pack_command(command) for command in commands])  # type: ignore[arg-type]
            connection.send_packed_command((packed,), check_health=False)
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except ResponseError as objection:
                    replies.append(objection)
        except BaseException:
            connection.disconnect()  # Or a late reply would reach the next request.
            raise
        self._idle.append(connection)
        return replies

    def close(self) -> None:
        self._idle.clear()

    start_over = close  # After one connection has failed, the rest are as likely to.

    def _take(self) -> AbstractConnection | None:
        while True:
            try:
                connection = self._idle.pop()
                if not connection.can_read():  # Only a closed one has anything to say.
                    return connection
            except IndexError:
                return None
            except RedisError:
                continue

    def _connect(self) -> AbstractConnection:
        asked_at = time.monotonic()
        with self._connecting:
            if self._failed_at > asked_at:  # While we queued; one timeout is enough.
                raise RedisError("Redis does not accept connections.")
            connection = self._take() or self._pool.connection_class(**self._options)
            try:
                connection.connect()
            except BaseException:
                self._failed_at = time.monotonic()
                raise
            return connection
