"""A background job's connection to the site's database."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from django.db import connections, router

from ratelimit_app.models.database import own_alias, writing
from ratelimit_app.models.rules import Rule

CONNECT_SECONDS = 5
_DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {
    "postgresql": {"connect_timeout": CONNECT_SECONDS, "application_name": "ratelimit"},
    "mysql": {"connect_timeout": CONNECT_SECONDS, "read_timeout": 30},
}


class OwnConnection:
    """A connection that is not from the site's pool, and that the site never sees.

    It is opened by the first query, and closed after an error.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._alias = f"ratelimit-{name}"
        self._connection: Any = None
        self._socket: socket.socket | None = None  # A duplicate of PostgreSQL's.
        self._heard_at: float | None = None  # None unless it is in use.

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside the block, `primary()` names this connection."""
        connections[self._alias] = self._connection = self._connection or self._make()
        before = own_alias.set(self._alias)
        self._heard_at = time.monotonic()
        try:
            yield
        except BaseException:
            self._close()
            raise
        finally:
            self._heard_at = None
            own_alias.reset(before)
            del connections[self._alias]

    def is_silent_for(self, seconds: float) -> bool:
        return (heard_at := self._heard_at) is not None and time.monotonic() - heard_at > seconds

    def cut(self) -> None:
        """From another thread: make a query fail, since psycopg would wait for ever."""
        if own := self._socket:
            with suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)

    def close_if_idle(self) -> None:
        if self._heard_at is None:
            self._close()

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        own, self._socket = self._socket, None
        if own:
            own.close()
        if connection:
            connection.close()

    def _make(self) -> Any:
        template = connections.create_connection(router.db_for_write(Rule))
        options = _DEFAULT_OPTIONS.get(template.vendor, {}) | template.settings_dict["OPTIONS"]
        options.pop("pool", None)
        if template.vendor == "sqlite":
            options["transaction_mode"] = "EXCLUSIVE"
        own = {"OPTIONS": options, "AUTOCOMMIT": True, "CONN_MAX_AGE": None}
        # With the site's alias, so that its `connection_created` receivers set this one up too.
        connection: Any = type(template)(template.settings_dict | own, template.alias)
        connection.inc_thread_sharing()  # A job's turns never overlap, but may change threads.
        if template.vendor == "postgresql":
            connection.execute_wrappers.append(self._execute)
            connection.get_new_connection = partial(self._connect, connection.get_new_connection)
        return connection

    def _connect(self, connect: Callable[[Any], Any], parameters: Any) -> Any:
        raw = connect(parameters)
        before = self._socket
        self._socket = socket.fromfd(raw.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        if before:
            before.close()
        return raw

    def _execute(self, execute: Callable[..., Any], *query: Any) -> Any:
        self._heard_at = time.monotonic()
        # A read needs the time limits too. One that waits for a lock would outlive a cut.
        with nullcontext() if self._connection.in_atomic_block else writing():
            return execute(*query)
