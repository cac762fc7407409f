"""Connections to one Redis that belong to the limiter alone."""

import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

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
_FULL_SECONDS = 30  # How long threads share the open connections, once Redis has refused one.
_BLOCKED_SECONDS = 1  # How long a command that was already blocked may still hold its connection.
_POLL_SECONDS = 0.02
_CLUSTER_ERRORS: dict[str, type[ResponseError]] = {
    "ASK": AskError,
    "CROSSSLOT": ClusterCrossSlotError,
    "MOVED": MovedError,
    "TRYAGAIN": TryAgainError,
}


class TurnedAwayError(RedisError):
    """Redis has no room for another connection. Unlike a ConnectionError, it means no restart."""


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
    threads look like an outage. This one grows until Redis turns a connection away. Threads then
    take turns with those that are open.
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
        self._open: WeakSet[Any] = WeakSet()  # Idle, in use, or still connecting.
        self._connecting = threading.Semaphore(_MAX_CONNECTING)
        self._waiting: deque[SimpleQueue[Any]] = deque()  # Threads, in their order.
        self._handing_over = threading.RLock()
        self._patience = timeout + _BLOCKED_SECONDS
        self._failed_at = float("-inf")
        self._full_until = float("-inf")
        self._failure: type[RedisError] = redis.ConnectionError
        self.lost_at = float("-inf")  # When one was last found closed. Redis may have restarted.

    def node_of(self, client: str) -> str:
        return ""

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """Send commands in one round trip. An error from Redis stands in place of its reply."""
        packed = b"".join(map(pack_command, commands))  # type: ignore[arg-type]
        connection = self._take_idle() or self._obtain()
        replies = []
        try:
            connection.send_packed_command([packed], check_health=False)
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except ResponseError as error:
                    replies.append(_classified(error))
        except BaseException:
            self._discard(connection)  # Its late reply must reach no other request.
            raise
        else:
            self._idle.append(connection)
        finally:
            if self._waiting:
                self._hand_over()
        return replies

    def key_for_each_node(self) -> list[str]:
        """Keys with which `send_for` reaches every node once."""
        return [""]

    def send_for(self, client: str, commands: Sequence[Command]) -> list[Any]:
        """Send any commands to the node that holds this client's keys."""
        return self.send(commands)

    def wait_for(self, client: str, command: Command, goes_on: Callable[[], bool]) -> Any:
        """Send a command that blocks in Redis. None if `goes_on` turns false before the reply."""
        # BLOCK 0 holds up no request, since only an idle process uses it.
        if self._is_full and "BLOCK" in command and command[command.index("BLOCK") + 1]:
            return self._poll(command, goes_on)
        connection = self._take_idle() or self._obtain()
        try:
            connection.send_command(*command, check_health=False)
            while not connection.can_read(timeout=_GLANCE_SECONDS):
                if not goes_on():
                    self._discard(connection)
                    return None
            reply = connection.read_response()
        except BaseException:
            self._discard(connection)
            raise
        else:
            self._idle.append(connection)
        finally:
            self._hand_over()
        return reply

    def note_lost(self) -> None:
        self.lost_at = time.monotonic()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._discard(self._idle.pop())
        self._hand_over()

    def start_over(self) -> None:
        """Drop every connection. After one has failed, the others probably will."""
        self.close()

    @property
    def _is_full(self) -> bool:
        return time.monotonic() < self._full_until

    def _poll(self, command: Command, goes_on: Callable[[], bool]) -> Any:
        """Repeat a command without its BLOCK, so that other threads can use the connection."""
        at = command.index("BLOCK")
        deadline = time.monotonic() + int(command[at + 1]) / 1000
        while True:
            (reply,) = self.send([command[:at] + command[at + 2 :]])
            if isinstance(reply, Exception):
                raise reply
            if reply or time.monotonic() >= deadline or not goes_on():
                return reply
            time.sleep(_POLL_SECONDS)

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
                pass
            self._discard(connection)
            self.note_lost()

    def _discard(self, connection: Any) -> None:
        self._open.discard(connection)
        connection.disconnect()
        if not self._open:
            self._full_until = float("-inf")

    def _obtain(self) -> Any:
        """A new connection or, if Redis turns that away, the next one that another thread frees."""
        asked_at = time.monotonic()
        deadline = asked_at + self._patience
        while True:
            if self._is_full and (connection := self._wait_in_line(deadline)):
                return connection
            with self._connecting:
                if self._failed_at > asked_at:  # Another thread failed while this one queued.
                    raise self._failure("Redis does not accept connections.")
                try:
                    return self._take_idle() or self._connect()
                except BaseException as error:
                    is_full = isinstance(error, TurnedAwayError)
                    if is_full and self._open and time.monotonic() < deadline:
                        self._full_until = time.monotonic() + _FULL_SECONDS
                        continue
                    self._failure = TurnedAwayError if is_full else redis.ConnectionError
                    self._failed_at = time.monotonic()
                    self._hand_over()
                    raise

    def _connect(self) -> Any:
        connection = self._pool.connection_class(**self._options)
        self._open.add(connection)
        try:
            connection.connect()
            # Redis accepts the socket before it turns it away, so only a reply shows that it stays.
            with suppress(ResponseError):
                connection.send_command("PING", check_health=False)
                connection.read_response()
        except BaseException as error:
            self._discard(connection)
            if _is_turned_away(error):
                message = f"Redis closes new connections, as it does at its maxclients: {error}"
                raise TurnedAwayError(message) from error
            raise
        return connection

    def _wait_in_line(self, deadline: float) -> Any:
        """Wait for a free connection. None if none is freed in time, or none is open."""
        place: SimpleQueue[Any] = SimpleQueue()
        self._waiting.append(place)
        try:
            self._hand_over()
            return place.get(timeout=max(0, deadline - time.monotonic()))
        except Empty:
            pass
        finally:
            with self._handing_over, suppress(ValueError):
                self._waiting.remove(place)
        return None if place.empty() else place.get()

    def _hand_over(self) -> None:
        """Give idle connections to the waiting threads. If none is open, wake them with None."""
        with self._handing_over:
            while self._waiting:
                connection = self._take_idle()
                if connection is None and self._open:
                    return
                self._waiting.popleft().put(connection)


def _is_turned_away(error: BaseException) -> bool:
    """Whether Redis has closed a new connection because it is full."""
    if not isinstance(error, redis.ConnectionError):
        return False
    # Redis's message is often lost as it closes the socket, and under TLS it sends none.
    closed = BrokenPipeError | ConnectionResetError | ssl.SSLEOFError | ssl.SSLZeroReturnError
    if isinstance(error.__context__, closed):
        return True
    return "max number of clients" in str(error) or "closed by server" in str(error)


def _classified(error: ResponseError) -> ResponseError:
    """Give a Cluster's error its class. Older redis-py does so only in its cluster client."""
    code, _, rest = str(error).partition(" ")
    return _CLUSTER_ERRORS[code](rest) if code in _CLUSTER_ERRORS else error
