"""The ledger in the database: adding to it, and reading what a counter is restored to."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import Any, TypeVar

from django.db import connections
from django.db.models import QuerySet

from ratelimit_app.features.usage.ledger import Account, Customer, Entry, UsageBatch
from ratelimit_app.features.usage.models import (
    DailyUsage,
    Doubt,
    LedgerWriter,
    Milestone,
    Usage,
    UsageReset,
)
from ratelimit_app.features.usage.restore import Answer, Question
from ratelimit_app.models.database import primary, writing
from ratelimit_app.request.clients import MAX_CLIENT_ID
from ratelimit_app.rules.calendar import BillingCalendar, Month
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.text import printable
from ratelimit_app.rules.values import MAX_NAME
from ratelimit_app.stores.base import Key

T = TypeVar("T")
Row = TypeVar("Row", DailyUsage, Usage)
Entries = Mapping[tuple[Account, date], Entry]

_BATCH = 500
_MAX_PRUNED = 5000  # Rows a minute, so that no transaction is long.
_MEMORY_SECONDS = 7 * DAY  # A worker that cannot save for longer might count one batch twice.


def save(writer: str, number: int, batch: UsageBatch, keeps_marks: bool) -> None:
    """Add a batch, unless this writer has saved the one of this number already."""
    with writing():
        writers = LedgerWriter.objects.using(primary())
        mark = {"batch": number, "at": time.time()}
        # The update waits for any earlier attempt whose commit is still under way.
        if not writers.filter(name=writer, batch__lt=number).update(**mark):
            if writers.filter(name=writer).exists():
                return
            writers.create(name=writer, **mark)
        _forgive(batch.resets)
        _add_to_days({key: entry for key, entry in batch.entries.items() if key[0].rule})
        _add_to_months(batch.entries)
        if keeps_marks:
            _insert_new(
                [Doubt(client=c, counter=counter) for c, counter in sorted(batch.needs_restore)]
            )
        _insert_new(
            [
                Milestone(key=each.key, details=each._asdict(), expires_at=each.expires_at)
                for each in sorted(batch.milestones, key=lambda each: each.key)
            ]
        )


def answer(questions: Collection[Question]) -> Answer:
    accounts = {account for question in questions for account in question.accounts}
    days = DailyUsage.objects.using(primary()).filter(day__gte=min(q.since for q in questions))
    counted: defaultdict[Account, dict[date, int]] = defaultdict(dict)
    for rows in _of_clients(days, {account.client for account in accounts}):
        for client, rule, unit, day, units in rows.values_list(*Account._fields, "day", "counted"):
            counted[Account(client, rule, unit)][day] = units
    months = _months_of({client for question in questions for client in question.months_of})
    return Answer(counted, {client: max(own) for client, own in months.items()})


def marks() -> dict[int, Key]:
    """Counters that need a restore, and that could not be marked while Redis was down."""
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
        LedgerWriter.objects.filter(at__lt=long_ago),
        Milestone.objects.filter(expires_at__lt=long_ago),
    ):
        pks: list[Any] = list(old.using(primary()).values_list("pk", flat=True)[:_MAX_PRUNED])
        for some in _in_batches(pks):
            with writing():
                old.using(primary()).filter(pk__in=some).delete()


def _forgive(resets: Mapping[Account, float]) -> None:
    for account, at in sorted(resets.items()):
        UsageReset.objects.using(primary()).create(at=at, **account._asdict())
        days = DailyUsage.objects.using(primary()).filter(**account._asdict())
        days.exclude(counted=0).update(counted=0)


def _add_to_days(entries: Entries) -> None:
    if not entries:
        return
    blanks = {key: {"owner": _owner(entry.customer)} for key, entry in entries.items()}
    rows = _locked(DailyUsage, "day", blanks)
    since = min(entry.counted_since for entry in entries.values())
    resets = UsageReset.objects.using(primary()).filter(at__gt=since).order_by("at")
    reset_at = {Account(row.client, row.rule, row.unit): row.at for row in resets}
    for key, entry in entries.items():
        rows[key].used += entry.used
        if entry.counted_since >= reset_at.get(key[0], 0):
            rows[key].counted += entry.counted
    _write(list(rows.values()), ["used", "counted"])


def _add_to_months(entries: Entries) -> None:
    if not entries:
        return
    known = _months_of({account.client for account, _ in entries}, min(day for _, day in entries))
    known |= _months_of({a.client for a, day in entries if not _has(known.get(a.client, ()), day)})
    blanks: dict[tuple[Account, date], dict[str, Any]] = {}
    added: defaultdict[tuple[Account, date], list[Entry]] = defaultdict(list)
    begun: defaultdict[Month, set[str]] = defaultdict(set)
    for (account, day), entry in sorted(entries.items(), key=lambda pair: pair[0][1]):
        own = known.setdefault(account.client, set())
        last = max((month for month in own if month.start <= day), default=None)
        calendar = BillingCalendar(entry.customer.billing_day or 1, last)
        if (month := calendar.month_of(day)) not in own:
            own.add(month)
            begun[month].add(account.client)
        ends = {"end": month.end, "next_end": calendar.after(month).end}
        blanks[account, month.start] = {"owner": _owner(entry.customer), **ends}
        added[account, month.start].append(entry)

    rows = _locked(Usage, "start", blanks)
    for key, row in rows.items():
        customer = added[key][-1].customer
        row.used += sum(entry.used for entry in added[key])
        row.tier, row.quota = customer.tier[:MAX_NAME], _quota(customer, row)
    _write(list(rows.values()), ["used", "tier", "quota"])
    for month, clients in begun.items():  # A changed billing day has moved the end of this month.
        before = Usage.objects.using(primary()).filter(end=month.start).exclude(next_end=month.end)
        for some in _of_clients(before, clients):
            some.update(next_end=month.end)


def _months_of(clients: set[str], since: date | None = None) -> dict[str, set[Month]]:
    rows = Usage.objects.using(primary())
    found: dict[str, set[Month]] = {}
    for some in _of_clients(rows.filter(end__gt=since) if since else rows, clients):
        for client, start, end in some.values_list("client", "start", "end"):
            found.setdefault(client, set()).add(Month(start, end))
    return found


def _has(months: Iterable[Month], day: date) -> bool:
    return any(month.start <= day < month.end for month in months)


def _quota(customer: Customer, row: Usage) -> int | None:
    """What the client's longest limit admits in this month."""
    if customer.quota is None:
        return None
    amount, days = customer.quota
    return amount * (row.end - row.start).days // days if days else amount


def _owner(customer: Customer) -> str:
    return printable(customer.owner, MAX_CLIENT_ID)


def _locked(
    model: type[Row], when: str, blanks: Mapping[tuple[Account, date], dict[str, Any]]
) -> dict[tuple[Account, date], Row]:
    """These rows, created if need be. All workers lock in one order, so that none deadlock."""
    rows = model.objects.using(primary()).filter(**{f"{when}__in": {day for _, day in blanks}})
    batches = list(_of_clients(rows, {account.client for account, _ in blanks}))
    columns = (*Account._fields, when)

    def keys() -> dict[tuple[Account, date], int]:
        listed = (row for some in batches for row in some.values_list(*columns, "pk"))
        return {(Account(*row[:3]), row[3]): row[4] for row in listed}

    if missing := sorted(blanks.keys() - (pks := keys())):
        _insert_new([model(**a._asdict(), **{when: day}, **blanks[a, day]) for a, day in missing])
        pks = keys()
    in_order = model.objects.using(primary()).select_for_update().order_by("pk")
    wanted = _in_batches(sorted(pks[key] for key in blanks))
    locked = (row for some in wanted for row in in_order.filter(pk__in=some))
    return {(Account(row.client, row.rule, row.unit), getattr(row, when)): row for row in locked}


def _write(rows: list[Row], fields: list[str]) -> None:
    """Save rows that exist. As one upsert, that takes a fraction of `bulk_update`'s time."""
    names_key = connections[primary()].features.supports_update_conflicts_with_target
    type(rows[0]).objects.using(primary()).bulk_create(
        rows,
        _BATCH,
        update_conflicts=True,
        update_fields=fields,
        unique_fields=["pk"] if names_key else None,
    )


def _insert_new(rows: Sequence[Any]) -> None:
    if rows:
        type(rows[0]).objects.using(primary()).bulk_create(rows, _BATCH, ignore_conflicts=True)


def _of_clients(rows: QuerySet[Row], clients: Collection[str]) -> Iterator[QuerySet[Row]]:
    return (rows.filter(client__in=some) for some in _in_batches(sorted(clients)))


def _in_batches(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))
