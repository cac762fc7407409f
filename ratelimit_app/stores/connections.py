"""Connections to one Redis that belong to the limiter alone."""

import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import redis
from hiredis import Reader, pack_command
from redis import ConnectionPool
from redis.backoff import NoBackoff
from redis.retry import Retry

Command = tuple[str | bytes | int, ...]
_MAX_IDLE = 64
_READ_SIZE = 16_384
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


class _Line:
    """redis-py finds the server and signs in; then we use its socket, which is quicker."""

    def __init__(self, connection: Any) -> None:
        connection.connect()
        self.connection = connection  # It closes the socket when it goes.
        self.socket: socket.socket = connection._sock
        self.reader = Reader(replyError=connection._parser.parse_error)
        self.has_news: Callable[[int], object]
        if sys.platform == "win32":  # It has no `poll`; elsewhere `select` fails on high numbers.
            self.has_news = lambda timeout: select.select([connection._sock], [], [], timeout)[0]
        else:
            poller = select.poll()
            poller.register(self.socket, select.POLLIN)
            self.has_news = poller.poll

    def read(self) -> Any:
        while (reply := self.reader.gets()) is False:
            if not (received := self.socket.recv(_READ_SIZE)):
                raise redis.ConnectionError("Redis closed the connection.")
            self.reader.feed(received)
        return reply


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
        self._idle: deque[_Line] = deque(maxlen=_MAX_IDLE)
        self._connecting = threading.Semaphore(_MAX_CONNECTING)
        self._failed_at = float("-inf")

    def node_of(self, client: str) -> str:
        return ""

    def ask(self, command: Command) -> Any:
        """Redis's objection to a command is returned in place of its reply."""
        line = self._take() or self._connect()
        line.socket.sendall(pack_command(command))  # type: ignore[arg-type]
        reply = line.read()
        self._idle.append(line)  # Not one that failed: its late reply must reach no other request.
        return reply

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """The same for many commands, in one round trip."""
        line = self._take() or self._connect()
        line.socket.sendall(b"".join(map(pack_command, commands)))  # type: ignore[arg-type]
        replies = [line.read() for _ in commands]
        self._idle.append(line)
        return replies

    def send_for(self, client: str, commands: Sequence[Command]) -> list[Any]:
        """Send any commands to the node that holds this client's keys."""
        return self.send(commands)

    def close(self) -> None:
        self._idle.clear()

    start_over = close  # After one connection has failed, the rest are as likely to.

    def _take(self) -> _Line | None:
        try:
            while (line := self._idle.pop()).has_news(0):  # Only a closed one has any.
                continue
        except IndexError:
            return None
        return line

    def _connect(self) -> _Line:
        asked_at = time.monotonic()
        with self._connecting:
            if self._failed_at > asked_at:  # While we queued; one timeout is enough.
                raise redis.ConnectionError("Redis does not accept connections.")
            try:
                return self._take() or _Line(self._pool.connection_class(**self._options))
            except BaseException:
                self._failed_at = time.monotonic()
                raise
