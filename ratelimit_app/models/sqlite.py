"""Writing to a SQLite database without breaking the site's transactions.

A transaction that has read fails at once on its first write, whatever the timeout, if another
connection is writing or (in WAL mode) has written since it began. So background jobs write only
while the site has no transaction open.

SQLite's own locks cannot tell us that: even a failed try for one counts as writing for a moment.
So the site's transactions hold a shared lock on a second, empty database: the gate.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from django.db import OperationalError, connections, router, transaction
from django.db.backends.signals import connection_created

from ratelimit_app.models.rules import Rule

_TRIES = 100
_GATE_TRIES = 5
_GATE_DRAIN_SECONDS = 0.05  # New transactions wait this long at most for the open ones to end.
_GATE_WAIT_SECONDS = 5


def watch() -> None:
    connection_created.connect(_pass_through_gate)


@contextmanager
def between_site_transactions(alias: str) -> Iterator[None]:
    """An exclusive transaction. Raises OperationalError if the site leaves no gap for it."""
    connection = connections[alias]
    connection.ensure_connection()
    with ExitStack() as stack:
        if _file_of(connection):
            _shut(stack.enter_context(closing(_open_gate(connection, _GATE_DRAIN_SECONDS))))
        _begin_without_queueing(alias, stack)
        yield


def _begin_without_queueing(alias: str, stack: ExitStack) -> None:
    # A writer in SQLite's queue already counts as writing, so try again and again instead.
    raw = connections[alias].connection
    (timeout,) = raw.execute("PRAGMA busy_timeout").fetchone()
    raw.execute("PRAGMA busy_timeout = 0")
    try:
        for tries_left in reversed(range(_TRIES)):
            try:
                stack.enter_context(transaction.atomic(alias))
                return
            except OperationalError:
                if not tries_left:
                    raise
                time.sleep(0.003)
    finally:
        raw.execute(f"PRAGMA busy_timeout = {timeout}")


def _shut(gate: sqlite3.Connection) -> None:
    for _ in range(_GATE_TRIES):
        try:
            gate.execute("BEGIN EXCLUSIVE")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                return  # The file is another user's, say. History matters more than the gate.
            time.sleep(_GATE_DRAIN_SECONDS)
    raise OperationalError("The site's own transactions left no gap to write in.")


def _pass_through_gate(connection: Any, **kwargs: Any) -> None:
    """Make a connection of the site's hold the gate's shared lock during each transaction."""
    if connection.vendor != "sqlite" or "set_autocommit" in vars(connection):
        return
    is_at_risk = connection.transaction_mode in (None, "DEFERRED") and connection.get_autocommit()
    if is_at_risk and connection.alias == router.db_for_write(Rule) and _file_of(connection):
        # `atomic` begins and ends through this method. Django sends no signal for either.
        connection.set_autocommit = _GatedAutocommit(connection)


class _GatedAutocommit:
    """Stands in for a connection's `set_autocommit`."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._set_autocommit = connection.set_autocommit
        self._gate = ExitStack()

    def __call__(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        self._gate.close()
        self._set_autocommit(autocommit, *args, **kwargs)
        if not autocommit:
            with suppress(sqlite3.Error):  # No fault of the gate's may stop the site.
                gate = _open_gate(self._connection, _GATE_WAIT_SECONDS)
                self._gate.callback(gate.close)
                gate.executescript("BEGIN; SELECT * FROM sqlite_master;")


def _open_gate(connection: Any, timeout: float) -> sqlite3.Connection:
    gate = f"{_file_of(connection)}-ratelimit"
    return sqlite3.connect(gate, timeout=timeout, isolation_level=None, check_same_thread=False)


def _file_of(connection: Any) -> str:
    """Empty for a database in memory."""
    with suppress(sqlite3.Error):
        return str(connection.connection.execute("PRAGMA database_list").fetchone()[2])
    return ""
