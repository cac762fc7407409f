"""Reads and writes the ledger's rows for single days."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from datetime import date
from typing import Any

from django.db import connections

from ratelimit_app.features.usage.ledger import Account, LedgerEntry
from ratelimit_app.features.usage.models import BILLED, DailyUsage, of_clients
from ratelimit_app.models.database import primary
from ratelimit_app.models.upsert import upsert

_KEY = (*Account._fields, "day")
_SUMS = (*BILLED, "counted")


def add(entries: Collection[LedgerEntry]) -> None:
    rows = _empty_rows(entries)
    for entry in entries:
        row = rows[*entry.account, entry.day]
        for name in _SUMS:
            row[name] += getattr(entry, name)
    if rows:
        upsert(DailyUsage, _KEY, rows, adds=_SUMS)


def lock(entries: Collection[LedgerEntry]) -> None:
    """Lock the entries' rows until the transaction ends. Missing rows are created."""
    upsert(DailyUsage, _KEY, _empty_rows(entries), adds=["used"])


def read(accounts: Collection[Account], since: int, *columns: str) -> dict[Account, list[Any]]:
    """Each account's days from `since` on. A day is its ordinal, followed by these columns."""
    days = DailyUsage.objects.using(primary()).filter(day__gte=date.fromordinal(since))
    folded = _case_folding()
    asked = {folded(account): account for account in accounts}
    found = defaultdict(list)
    for rows in of_clients(days, {account.client for account in accounts}):
        for client, rule, unit, day, *figures in rows.values_list(*_KEY, *columns):
            if account := asked.get(folded(Account(client, rule, unit))):
                found[account].append((day.toordinal(), *figures))
    return found


def _empty_rows(entries: Iterable[LedgerEntry]) -> dict[tuple[Any, ...], dict[str, Any]]:
    zeros = dict.fromkeys(_SUMS, 0)
    return {(*e.account, e.day): {"owner": e.customer.stored_owner, **zeros} for e in entries}


def _case_folding() -> Callable[[Account], Account]:
    """MySQL and MariaDB keep names that differ only in case in one row."""
    if connections[primary()].vendor != "mysql":
        return lambda account: account
    return lambda account: Account(account.client, account.rule.lower(), account.unit.lower())
