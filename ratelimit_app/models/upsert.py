"""Adds to rows in bulk. The ORM would have to lock and read them first, which is much slower."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from django.db import connections
from django.db.models import Model

from ratelimit_app.models.database import primary


def upsert(
    model: type[Model],
    key: Sequence[str],
    rows: Mapping[tuple[Any, ...], Mapping[str, Any]],
    adds: Sequence[str] = (),
    sets: Sequence[str] = (),
) -> None:
    """Insert rows. Where one exists, add to the columns in `adds`, and replace those in `sets`.

    `rows` are by their values of the unique `key`, and all name the same columns in one order.
    """
    connection = connections[primary()]
    name = connection.ops.quote_name
    is_mysql = connection.vendor == "mysql"
    table = name(model._meta.db_table)
    columns = [*key, *next(iter(rows.values()))]
    new = "VALUES({})" if is_mysql else "excluded.{}"
    changes = [f"{c} = {table}.{c} + {new.format(c)}" for c in map(name, adds)]
    changes += [f"{c} = {new.format(c)}" for c in map(name, sets)]
    on_conflict = f"ON CONFLICT ({', '.join(map(name, key))}) DO UPDATE SET"
    names = ", ".join(map(name, columns))
    head = f"INSERT INTO {table} ({names})"
    tail = f"{'ON DUPLICATE KEY UPDATE' if is_mysql else on_conflict} {', '.join(changes)}"

    # Two saves lock their rows in the same order, and so cannot deadlock.
    values = [(*own, *rows[own].values()) for own in sorted(rows)]
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":  # psycopg is slow with many parameters.
            text = json.dumps([dict(zip(columns, row, strict=True)) for row in values], default=str)
            source = f"SELECT {names} FROM json_populate_recordset(NULL::{table}, %s)"
            cursor.execute(f"{head} {source} {tail}", [text])
        else:
            cursor.executemany(f"{head} VALUES ({', '.join(['%s'] * len(columns))}) {tail}", values)
