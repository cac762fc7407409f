"""Using the site's database without getting in the site's way."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from django.db import DataError, IntegrityError, connections, router, transaction
from django.db.models import Model, QuerySet

from ratelimit_app.models import sqlite
from ratelimit_app.models.rules import Rule
from ratelimit_app.request.log import LineBudget

logger = logging.getLogger("ratelimit_app")

# What a database or its driver raises for a value that it cannot store.
BAD_VALUE = (DataError, IntegrityError, ValueError, TypeError, OverflowError)
_own_alias: ContextVar[str | None] = ContextVar("ratelimit_alias", default=None)
_warnings = LineBudget()


def primary() -> str:
    """The alias to read as well as write: a replica's lag would delay an edit."""
    return _own_alias.get() or router.db_for_write(Rule)


def alias_for(model: type[Model]) -> str:
    """`primary()` for one of the site's models, unless that model is in another database."""
    alias = router.db_for_write(model)
    return primary() if alias == router.db_for_write(Rule) else alias


def as_the_sites(row: Any) -> Any:
    """A row that was read on a job's connection would look for its relations there."""
    row._state.db = router.db_for_write(type(row))
    for field in row._meta.fields:
        if field.is_relation and field.is_cached(row) and (related := getattr(row, field.name)):
            related._state.db = row._state.db
    return row


class OwnConnection:
    """A background job's connection. It is not from the site's pool, and the site never sees it.

    It is opened by the first query, and closed after an error or when it is `max_age` seconds old.
    """

    def __init__(self, name: str, max_age: int) -> None:
        self._alias = f"ratelimit-{name}"
        self._max_age = max_age
        self._connection: Any = None
        self._is_in_use = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside the block, `primary()` names this connection."""
        connections[self._alias] = self._connection = self._connection or self._make()
        before, self._is_in_use = _own_alias.set(self._alias), True
        try:
            yield
            self._connection.close_if_unusable_or_obsolete()
        except BaseException:
            self._close()
            raise
        finally:
            self._is_in_use = False
            _own_alias.reset(before)
            del connections[self._alias]

    def close_if_idle(self) -> None:
        if not self._is_in_use:
            self._close()

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _make(self) -> Any:
        template = connections.create_connection(router.db_for_write(Rule))
        options = dict(template.settings_dict["OPTIONS"])
        options.pop("pool", None)
        if template.vendor == "sqlite":
            options["transaction_mode"] = "EXCLUSIVE"
        own = {"OPTIONS": options, "AUTOCOMMIT": True, "CONN_MAX_AGE": self._max_age}
        # With the site's alias, so that its `connection_created` receivers set this one up too.
        connection = type(template)(template.settings_dict | own, template.alias)
        connection.inc_thread_sharing()  # A job's turns never overlap, but may change threads.
        return connection


@contextmanager
def writing() -> Iterator[None]:
    """A transaction for background work."""
    alias = primary()
    connection = connections[alias]
    is_own_sqlite = _own_alias.get() and connection.vendor == "sqlite"
    if is_own_sqlite and not connection.in_atomic_block:
        with sqlite.between_site_transactions(alias):
            yield
    else:
        with transaction.atomic(alias):
            yield


def insert(rows: Sequence[Model], refusals: tuple[type[Exception], ...] = BAD_VALUE) -> None:
    """Insert rows of one model. A row that meets one of `refusals` is dropped, and only that."""
    if not rows:
        return
    try:
        with transaction.atomic(primary()):
            type(rows[0])._default_manager.using(primary()).bulk_create(rows, batch_size=500)
    except refusals as error:
        if len(rows) > 1:
            insert(rows[: len(rows) // 2], refusals)
            insert(rows[len(rows) // 2 :], refusals)
        elif _warnings.take(type(error)) is not None:
            logger.warning("The database refused a row of history: %s", type(error).__name__)


@contextmanager
def in_request() -> Iterator[None]:
    """For a query on a request's connection. If it fails, the site's transaction must go on."""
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
    """For background work. It takes no write lock if there is nothing to delete."""
    if rows.using(primary()).exists():
        with writing():
            rows.using(primary()).delete()
