"""The ledger in the database: adding to it, and reading what a counter is restored to."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import date, timedelta
from functools import lru_cache
from typing import Any, TypeVar

from django.db import connections
from django.db.models import QuerySet

from ratelimit_app.features.usage import ledger
from ratelimit_app.features.usage.ledger import Account, Customer, Entry
from ratelimit_app.features.usage.models import DailyUsage, Doubt, Milestone, Usage, UsageReset
from ratelimit_app.features.usage.restore import Question
from ratelimit_app.models.database import primary, writing
from ratelimit_app.models.upsert import upsert
from ratelimit_app.request.clients import MAX_CLIENT_ID
from ratelimit_app.rules.calendar import BillingCalendar, Month
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.text import printable
from ratelimit_app.rules.values import MAX_NAME
from ratelimit_app.stores.base import Key

T = TypeVar("T")
Row = TypeVar("Row", DailyUsage, Usage)

_BATCH = 500
_MAX_PRUNED = 5000  # Rows a minute, so that no transaction is long.
_MEMORY_SECONDS = 7 * DAY  # For resets and milestones. No batch is expected to wait for longer.


def add(entries: Sequence[Entry]) -> None:
    _add_to_days([entry for entry in entries if entry.account.rule])
    _add_to_months(entries)


def forgive(resets: Iterable[Any]) -> None:
    """Given pairs of an account and the time of its reset."""
    for its_account, at in resets:
        account = Account(*its_account)._asdict()
        UsageReset.objects.using(primary()).create(at=at, **account)
        DailyUsage.objects.using(primary()).filter(**account).exclude(counted=0).update(counted=0)


def keep_marks(keys: Iterable[Key]) -> None:
    _insert_new([Doubt(client=client, counter=counter) for client, counter in sorted(keys)])


def keep_milestones(items: Iterable[Any]) -> None:
    passed = sorted((ledger.Milestone(*item) for item in items), key=lambda each: each.key)
    _insert_new(
        [Milestone(each.key, each._asdict(), expires_at=each.expires_at) for each in passed]
    )


def counted(questions: Collection[Question]) -> dict[Account, list[tuple[int, int]]]:
    """For each account that is asked about: days, as ordinals, and their settled units."""
    since = date.fromordinal(min(question.since for question in questions))
    days = DailyUsage.objects.using(primary()).filter(day__gte=since)
    folded = _folding()
    asked = {folded(account): account for question in questions for account in question.accounts}
    found = defaultdict(list)
    for rows in _of_clients(days, {account.client for account in asked.values()}):
        for *names, day, units in rows.values_list(*Account._fields, "day", "counted"):
            if account := asked.get(folded(Account(*names))):
                found[account].append((day.toordinal(), units))
    return found


def last_months(clients: set[str]) -> dict[str, Month]:
    return {client: max(months) for client, months in _months_of(clients).items()}


def marks() -> dict[int, Key]:
    """Counters that need a restore, and that Redis has not been told of yet."""
    rows = Doubt.objects.using(primary()).values_list("pk", "client", "counter")[:_BATCH]
    return {pk: (client, counter) for pk, client, counter in rows}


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
        Milestone.objects.filter(expires_at__lt=long_ago),
    ):
        pks: list[Any] = list(old.using(primary()).values_list("pk", flat=True)[:_MAX_PRUNED])
        for some in _in_batches(pks):
            with writing():
                old.using(primary()).filter(pk__in=some).delete()


def _add_to_days(entries: Sequence[Entry]) -> None:
    if not entries:
        return
    since = min(entry.counted_since for entry in entries)
    resets = UsageReset.objects.using(primary()).filter(at__gt=since).order_by("at")
    reset_at = {Account(row.client, row.rule, row.unit): row.at for row in resets}
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for entry in entries:
        if (row := rows.get(key := (*entry.account, entry.day))) is None:
            row = rows[key] = {"owner": _owner(entry.customer), "used": 0, "counted": 0}
        row["used"] += entry.used
        if entry.counted_since >= reset_at.get(entry.account, 0):
            row["counted"] += entry.counted
    upsert(DailyUsage, (*Account._fields, "day"), rows, adds=("used", "counted"))


def _add_to_months(entries: Sequence[Entry]) -> None:
    days = {(entry.account.client, entry.day) for entry in entries}
    known = _months_of({client for client, _ in days}, min(day for _, day in days))
    known |= _months_of({client for client, day in days if not _has(known.get(client, ()), day)})
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    begun: defaultdict[Month, set[str]] = defaultdict(set)
    for entry in sorted(entries, key=lambda entry: entry.day):
        account, customer = entry.account, entry.customer
        own = known.setdefault(account.client, set())
        last = max((month for month in own if month.start <= entry.day), default=None)
        month, after = _month_and_next(BillingCalendar(customer.billing_day or 1, last), entry.day)
        if month not in own:
            own.add(month)
            begun[month].add(account.client)
        if (row := rows.get(key := (*account, month.start))) is None:
            row = rows[key] = {
                "owner": _owner(customer),
                "end": month.end,
                "next_end": after.end,
                "used": 0,
            }
        row["used"] += entry.used
        row["tier"], row["quota"] = customer.tier[:MAX_NAME], _quota(customer, month)

    upsert(Usage, (*Account._fields, "start"), rows, adds=("used",), sets=("tier", "quota"))
    for month, clients in begun.items():  # A changed billing day has moved the end of this month.
        before = Usage.objects.using(primary()).filter(end=month.start).exclude(next_end=month.end)
        for some in _of_clients(before, clients):
            some.update(next_end=month.end)


@lru_cache(maxsize=1024)
def _month_and_next(calendar: BillingCalendar, day: date) -> tuple[Month, Month]:
    return (month := calendar.month_of(day)), calendar.after(month)


def _months_of(clients: set[str], since: date | None = None) -> dict[str, set[Month]]:
    rows = Usage.objects.using(primary())
    found: dict[str, set[Month]] = {}
    for some in _of_clients(rows.filter(end__gt=since) if since else rows, clients):
        for client, start, end in some.values_list("client", "start", "end"):
            found.setdefault(client, set()).add(Month(start, end))
    return found


def _has(months: Iterable[Month], day: date) -> bool:
    return any(month.start <= day < month.end for month in months)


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
        type(rows[0]).objects.using(primary()).bulk_create(rows, _BATCH, ignore_conflicts=True)


def _of_clients(rows: QuerySet[Row], clients: Collection[str]) -> Iterator[QuerySet[Row]]:
    return (rows.filter(client__in=some) for some in _in_batches(sorted(clients)))


def _in_batches(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))
