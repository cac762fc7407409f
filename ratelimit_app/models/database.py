"""Using the site's database without getting in the site's way."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from django.db import NotSupportedError, ProgrammingError, connections, router, transaction
from django.db.models import Model, QuerySet

from ratelimit_app.models import sqlite
from ratelimit_app.models.rules import Rule
from ratelimit_app.rules.text import digest

own_alias: ContextVar[str | None] = ContextVar("ratelimit_alias", default=None)  # Of a job.
# A job waits only briefly for a lock, and the server ends its transaction if its process freezes.
LOCK_WAIT_SECONDS = 1
IDLE_TRANSACTION_SECONDS = 10
# On PostgreSQL the settings last for one transaction, since a pooler may share the session.
_TIME_LIMITS = {
    "postgresql": f"SELECT set_config('lock_timeout', '{LOCK_WAIT_SECONDS}s', true), "
    f"set_config('idle_in_transaction_session_timeout', '{IDLE_TRANSACTION_SECONDS}s', true)",
    "mysql": f"SET SESSION innodb_lock_wait_timeout = {LOCK_WAIT_SECONDS}, "
    f"lock_wait_timeout = {LOCK_WAIT_SECONDS}, wait_timeout = {IDLE_TRANSACTION_SECONDS}",
}


def primary() -> str:
    """The alias to read as well as write: a replica's lag would delay an edit."""
    return own_alias.get() or router.db_for_write(Rule)


def alias_for(model: type[Model]) -> str:
    """`primary()` for one of the site's models, unless that model is in another database."""
    alias = router.db_for_write(model)
    return primary() if alias == router.db_for_write(Rule) else alias


def as_the_sites(row: Any) -> Any:
    """Make a row that was read on a job's connection load its relations on the site's."""
    row._state.db = router.db_for_write(type(row))
    for field in row._meta.fields:
        if field.is_relation and field.is_cached(row) and (related := getattr(row, field.name)):
            related._state.db = row._state.db
    return row


@contextmanager
def writing() -> Iterator[None]:
    """A transaction for background work."""
    alias = primary()
    connection = connections[alias]
    begins_own = own_alias.get() and not connection.in_atomic_block
    is_gated = begins_own and connection.vendor == "sqlite"
    with sqlite.between_site_transactions(alias) if is_gated else transaction.atomic(alias):
        if begins_own and connection.vendor in _TIME_LIMITS:
            with connection.cursor() as cursor:
                cursor.execute(_TIME_LIMITS[connection.vendor])
        yield


@contextmanager
def in_request() -> Iterator[None]:
    """Wrap a query on a request's connection, so that a failure spares the site's transaction."""
    is_in_transaction = connections[primary()].in_atomic_block
    with uncounted(), transaction.atomic(primary()) if is_in_transaction else nullcontext():
        yield


@contextmanager
def uncounted() -> Iterator[None]:
    """Keep queries that a live site makes in the background out of `assertNumQueries`."""
    connection = connections[primary()]
    logged, connection.force_debug_cursor = connection.force_debug_cursor, False
    try:
        yield
    finally:
        connection.force_debug_cursor = logged


def delete_old(rows: QuerySet[Any]) -> None:
    """Delete rows in the background. It takes no write lock if there are none."""
    if rows.using(primary()).exists():
        with writing():
            rows.using(primary()).delete()


def address_of_database() -> str:
    """A digest of where the settings say that the site's database is."""
    own = connections.settings[router.db_for_write(Rule)]
    return digest(str([own[name] for name in ("HOST", "PORT", "NAME")]))


def identity_of_server() -> str:
    """What PostgreSQL calls this database, by which two at `localhost` differ. Otherwise empty."""
    connection = connections[primary()]
    if connection.vendor == "postgresql":
        # A server that only speaks PostgreSQL's protocol may lack the function.
        with (
            suppress(ProgrammingError, NotSupportedError),
            writing(),
            connection.cursor() as cursor,
        ):
            cursor.execute(
                "SELECT system_identifier, oid FROM pg_control_system(), pg_database "
                "WHERE datname = current_database()"
            )
            return " ".join(map(str, cursor.fetchone()))
    return ""
