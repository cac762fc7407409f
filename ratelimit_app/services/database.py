"""Using the site's database without getting in the site's way."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.db import OperationalError, connections, router, transaction

from ratelimit_app.models import Rule

_SQLITE_TRIES = 100


def primary() -> str:
    """The alias to read as well as write: a replica's lag would delay an edit."""
    return router.db_for_write(Rule)


@contextmanager
def writing() -> Iterator[None]:
    """A transaction for background work."""
    connection = connections[primary()]
    with ExitStack() as stack:
        if connection.vendor == "sqlite" and not connection.in_atomic_block:
            _begin_when_idle(connection, stack)
        else:
            stack.enter_context(transaction.atomic(connection.alias))
        yield


def _begin_when_idle(connection: Any, stack: ExitStack) -> None:
    # If we queued for SQLite's lock, a request that has read and now wants to write would get
    # "database is locked" at once. So we take the lock only when nobody else holds any.
    connection.ensure_connection()
    raw, mode = connection.connection, connection.transaction_mode
    (patience,) = raw.execute("PRAGMA busy_timeout").fetchone()
    raw.execute("PRAGMA busy_timeout = 0")
    connection.transaction_mode = "EXCLUSIVE"
    try:
        for tries_left in reversed(range(_SQLITE_TRIES)):
            try:
                stack.enter_context(transaction.atomic(connection.alias))
                return
            except OperationalError:
                if not tries_left:
                    raise
                time.sleep(0.003)
    finally:
        connection.transaction_mode = mode
        raw.execute(f"PRAGMA busy_timeout = {patience}")


@contextmanager
def uncounted() -> Iterator[None]:
    """Keep queries that a live site makes in the background out of `assertNumQueries`."""
    connection = connections[primary()]
    logged, connection.force_debug_cursor = connection.force_debug_cursor, False
    try:
        yield
    finally:
        connection.force_debug_cursor = logged
