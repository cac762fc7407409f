"""The ledger in the database: adding to it, and reading what a counter is restored to."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import date, timedelta
from typing import Any

from django.db import Error, connections

from ratelimit_app.features.usage import billing_months, ledger
from ratelimit_app.features.usage.billing_months import BATCH, MONTH_KEY, in_batches, of_clients
from ratelimit_app.features.usage.ledger import Account, Customer, Entry
from ratelimit_app.features.usage.models import (
    DailyUsage,
    Doubt,
    Milestone,
    Once,
    Usage,
    UsageReset,
)
from ratelimit_app.features.usage.restore import Question
from ratelimit_app.models.database import in_request, primary, writing
from ratelimit_app.models.upsert import upsert
from ratelimit_app.request.clients import MAX_CLIENT_ID
from ratelimit_app.rules.calendar import Month
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.text import printable
from ratelimit_app.rules.values import MAX_NAME
from ratelimit_app.stores.base import Key

_DAY_KEY = (*Account._fields, "day")
_ID_SECONDS = 8 * DAY
_MAX_PRUNED = 50_000  # Rows a minute, so that no transaction is long.
_MEMORY_SECONDS = 7 * DAY  # For resets and milestones. No batch is expected to wait for longer.


def add(entries: Sequence[Entry]) -> None:
    entries = [entry for entry in _without_repeats(entries) if entry.account.client]
    if entries:
        months = billing_months.place(entries)  # First, as a new subscription moves saved days.
        _add_to_days([entry for entry in entries if entry.account.rule])
        _add_to_months(entries, months)


def has_seen(once: str) -> bool:
    """On the caller's own connection. If that fails, the keeper will still recognise a repeat."""
    with suppress(Error), in_request():
        return Once.objects.using(primary()).filter(key=once).exists()
    return False


def forgive(resets: Iterable[Any]) -> None:
    """Each is an account, the time of its reset, and the first day that it forgives."""
    for its_account, at, since in resets:
        account = Account(*its_account)._asdict()
        UsageReset.objects.using(primary()).create(at=at, **account)
        days = DailyUsage.objects.using(primary()).filter(day__gte=date.fromordinal(since))
        days.filter(**account).exclude(counted=0).update(counted=0)


def keep_marks(keys: Iterable[Key]) -> None:
    _insert_new([Doubt(client=client, counter=counter) for client, counter in sorted(keys)])


def keep_milestones(items: Iterable[Any]) -> None:
    passed = sorted((ledger.Milestone(*item) for item in items), key=lambda each: each.key)
    _insert_new(
        [Milestone(each.key, each._asdict(), expires_at=each.expires_at) for each in passed]
    )


def counted(questions: Collection[Question]) -> dict[Account, list[Any]]:
    """For each account that is asked about: its days, with what a counter is restored to."""
    accounts = {account for question in questions for account in question.accounts}
    return _days_of(accounts, min(question.since for question in questions), "counted")


def _days_of(accounts: set[Account], since: int, *columns: str) -> dict[Account, list[Any]]:
    """Each day is its ordinal, and then these columns."""
    days = DailyUsage.objects.using(primary()).filter(day__gte=date.fromordinal(since))
    folded = _folding()
    asked, found = {folded(account): account for account in accounts}, defaultdict(list)
    for rows in of_clients(days, {account.client for account in accounts}):
        for client, rule, unit, day, *figures in rows.values_list(*_DAY_KEY, *columns):
            if account := asked.get(folded(Account(client, rule, unit))):
                found[account].append((day.toordinal(), *figures))
    return found


def marks() -> list[Doubt]:
    """Counters that need a restore, and that Redis has not been told of yet."""
    return list(Doubt.objects.using(primary())[:BATCH])


def drop_marks(pks: Collection[int]) -> None:
    with writing():
        Doubt.objects.using(primary()).filter(pk__in=pks).delete()


def prune(days: int, today: date) -> None:
    """Delete usage that is over `days` old. A month's days stay until all of the month can go."""
    oldest, long_ago = today - timedelta(days=days), time.time() - _MEMORY_SECONDS
    months = Usage.objects.using(primary())
    running = months.filter(end__gt=oldest, start__lt=oldest).order_by("start").first()
    for old in (
        DailyUsage.objects.filter(day__lt=running.start if running else oldest),
        Usage.objects.filter(end__lte=oldest),
        UsageReset.objects.filter(at__lt=long_ago),
        Once.objects.filter(at__lt=time.time() - _ID_SECONDS),
        Milestone.objects.filter(expires_at__lt=long_ago),
    ):
        pks: list[Any] = list(old.using(primary()).values_list("pk", flat=True)[:_MAX_PRUNED])
        for some in in_batches(pks):
            with writing():
                old.using(primary()).filter(pk__in=some).delete()


def _without_repeats(entries: Sequence[Entry]) -> list[Entry]:
    if not (keys := {entry.once for entry in entries if entry.once}):
        return list(entries)
    # A row has this time only if this save has made it, even if two saves run at once.
    now, rows = time.time(), Once.objects.using(primary())
    _insert_new([Once(key, now) for key in sorted(keys)])
    new = {row.key for some in in_batches(list(keys)) for row in rows.filter(key__in=some, at=now)}
    kept = []
    for entry in entries:
        if not entry.once or entry.once in new:
            new.discard(entry.once)
            kept.append(entry)
    return kept


def _add_to_days(entries: Sequence[Entry]) -> None:
    if not entries:
        return
    since = min(entry.counted_since for entry in entries)
    resets = UsageReset.objects.using(primary()).filter(at__gt=since).order_by("at")
    reset_at = {Account(row.client, row.rule, row.unit): row.at for row in resets}
    for entry in entries:
        if entry.counted_since < reset_at.get(entry.account, 0):
            entry.counted = 0
    _work_out_overage(entries)
    rows = _day_rows(entries)
    for entry in entries:
        row = rows[*entry.account, entry.day]
        row["used"] += entry.used
        row["counted"] += entry.counted
        row["overage"] += entry.overage
    upsert(DailyUsage, _DAY_KEY, rows, adds=("used", "counted", "overage"))


def _day_rows(entries: Iterable[Entry]) -> dict[tuple[Any, ...], dict[str, Any]]:
    zeros = {"used": 0, "counted": 0, "overage": 0}
    return {(*e.account, e.day): {"owner": _owner(e.customer), **zeros} for e in entries}


def _work_out_overage(entries: Sequence[Entry]) -> None:
    """The part of each entry that lies past the quota that its request had."""
    accounts = {entry.account for entry in entries if entry.customer.overage}
    if not (entries := [entry for entry in entries if entry.account in accounts]):
        return
    upsert(DailyUsage, _DAY_KEY, _day_rows(entries), adds=["used"])  # It only locks the rows.
    since = min(own[1] for entry in entries if (own := entry.customer.overage))
    days = _days_of(accounts, since, "counted", "overage")
    for entry in entries:
        own_days = days.setdefault(entry.account, [])
        if entry.customer.overage:
            amount, first, end = entry.customer.overage
            window = [figures for day, *figures in own_days if first <= day < end]
            over = sum(units for units, _ in window) - amount
            # After an upgrade, a refund can seem to be of more overage than there was.
            least = -sum(overage for _, overage in window)
            entry.overage = max(least, max(0, over + entry.counted) - max(0, over))
        own_days.append((entry.day.toordinal(), entry.counted, entry.overage))


def _add_to_months(entries: Sequence[Entry], months: Sequence[tuple[Month, Month]]) -> None:
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for entry, (month, after) in zip(entries, months, strict=True):
        customer = entry.customer
        if (row := rows.get(key := (*entry.account, month.start))) is None:
            ends = {"end": month.end, "next_end": after.end}
            row = rows[key] = {"owner": _owner(customer), **ends, "used": 0, "overage": 0}
        row["used"] += entry.used
        row["overage"] += entry.overage
        row["tier"], row["quota"] = customer.tier[:MAX_NAME], _quota(customer, month)
    upsert(Usage, MONTH_KEY, rows, adds=("used", "overage"), sets=("tier", "quota"))


def _quota(customer: Customer, month: Month) -> int | None:
    """What the client's longest limit admits in this month."""
    if customer.quota is None:
        return None
    amount, days = customer.quota
    return amount * (month.end - month.start).days // days if days else amount


def _owner(customer: Customer) -> str:
    return printable(customer.owner, MAX_CLIENT_ID)


def _folding() -> Callable[[Account], Account]:
    """MySQL and MariaDB keep names that differ only in case in one row."""
    if connections[primary()].vendor != "mysql":
        return lambda account: account
    return lambda account: Account(account.client, account.rule.lower(), account.unit.lower())


def _insert_new(rows: Sequence[Any]) -> None:
    if rows:
        type(rows[0]).objects.using(primary()).bulk_create(rows, BATCH, ignore_conflicts=True)
