"""Where each client's billing months begin and end, as the ledger's rows record it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import date, timedelta
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from django.db.models import F, QuerySet, Sum

from ratelimit_app.features.usage.ledger import Account, LedgerEntry
from ratelimit_app.features.usage.models import AccountRow, DailyUsage, Grant, Usage
from ratelimit_app.models.database import primary
from ratelimit_app.models.upsert import upsert
from ratelimit_app.rules.calendar import THE_FIRST, UNKNOWN_ANCHOR, BillingCalendar, Month

T = TypeVar("T")
Row = TypeVar("Row", bound=AccountRow)
BATCH = 500
BILLED = ("used", "overage", "granted")  # The columns that a month sums up from its days.
MONTH_KEY = (*Account._fields, "start")


class BillingMonth(NamedTuple):
    """The billing month that an entry belongs to."""

    month: Month
    after: Month
    is_assumed: bool  # It is the client's first, and nothing has told us the billing day.


def last_months(clients: set[str]) -> dict[str, Month]:
    return {client: max(months) for client, months in _months_of(clients).items()}


def assumed(clients: Collection[str], today: date) -> list[Usage]:
    """All the rows of these clients' running months that were begun without knowing the anchor."""
    running = Usage.objects.using(primary()).filter(end__gt=today)
    found = of_clients(running.filter(is_assumed=True), clients)
    unsure = {client for some in found for client in some.values_list("client", flat=True)}
    return [row for some in of_clients(running, unsure) for row in some]


def anchor_after(last: Month | None) -> date:
    """For a client whose anchor cannot be looked up: one that keeps the billing day as it is."""
    if last is None:
        return UNKNOWN_ANCHOR
    is_cut_by_short_month = (last.end + timedelta(days=1)).day == 1
    day = max(last.end.day, last.start.day) if is_cut_by_short_month else last.end.day
    return THE_FIRST.replace(day=day)


def place(entries: Sequence[LedgerEntry]) -> list[BillingMonth]:
    """Find each entry's month. Earlier months are made to fit any new one."""
    days = {(entry.account.client, entry.day) for entry in entries}
    known = _months_of({client for client, _ in days}, min(day for _, day in days))
    known |= _months_of(
        {c for c, day in days if not any(m.start <= day < m.end for m in known.get(c, ()))}
    )
    seen_before = set(known)
    begun: defaultdict[Month, set[str]] = defaultdict(set)
    for entry in sorted(entries, key=lambda entry: entry.day):
        client = entry.account.client
        last, month, after = _months_around(entry, own := known.setdefault(client, set()))
        if month not in own:
            if last and month.start < last.end:
                _cut_short(client, last, month, after)
                _move_grants(client, last, month)
                own ^= {last, Month(last.start, month.start)}
            own.add(month)
            begun[month].add(client)
    for month, clients in begun.items():  # A changed billing day has moved the end of this month.
        before = Usage.objects.using(primary()).filter(end=month.start).exclude(next_end=month.end)
        for some in of_clients(before, clients):
            some.update(next_end=month.end)
    places = []
    for entry in entries:
        client = entry.account.client
        is_assumed = client not in seen_before and not entry.customer.has_anchor
        places.append(BillingMonth(*_months_around(entry, known[client])[1:], is_assumed))
    return places


def of_clients(rows: QuerySet[Row], clients: Collection[str]) -> Iterator[QuerySet[Row]]:
    return (rows.filter(client__in=some) for some in in_batches(sorted(clients)))


def in_batches(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))


def _months_around(entry: LedgerEntry, known: set[Month]) -> tuple[Month | None, Month, Month]:
    last = max((month for month in known if month.start <= entry.day), default=None)
    return last, *_month_and_next(entry.customer.anchor, last, entry.day)


@lru_cache(maxsize=4096)
def _month_and_next(anchor: int, last: Month | None, day: date) -> tuple[Month, Month]:
    given = date.fromordinal(anchor)
    calendar = BillingCalendar(anchor_after(last) if given == UNKNOWN_ANCHOR else given, last)
    return (month := calendar.month_of(day)), calendar.after(month)


def _cut_short(client: str, last: Month, month: Month, after: Month) -> None:
    """A new subscription ends the `last` month early, and takes over its days from then on."""
    rows = Usage.objects.using(primary()).filter(client=client, start=last.start, end=last.end)
    days = DailyUsage.objects.using(primary()).filter(client=client, day__gte=month.start)
    for row in rows.select_for_update():
        own = days.filter(rule=row.rule, unit=row.unit, day__lt=last.end)
        moved = own.aggregate(**{name: Sum(name, default=0) for name in BILLED})
        less: dict[str, Any] = {name: F(name) - units for name, units in moved.items()}
        rows.filter(pk=row.pk).update(end=month.start, next_end=month.end, **less)
        plan = {"owner": row.owner, "tier": row.tier, "quota": row.quota}
        new = {"end": month.end, "next_end": after.end, **plan, **{n: int(moved[n]) for n in moved}}
        upsert(Usage, MONTH_KEY, {(client, row.rule, row.unit, month.start): new}, adds=list(moved))


def _months_of(clients: set[str], since: date | None = None) -> dict[str, set[Month]]:
    rows = Usage.objects.using(primary())
    found: dict[str, set[Month]] = {}
    for some in of_clients(rows.filter(end__gt=since) if since else rows, clients):
        for client, start, end in some.values_list("client", "start", "end"):
            found.setdefault(client, set()).add(Month(start, end))
    return found


def _move_grants(client: str, last: Month, month: Month) -> None:
    """They end with the `last` month. Those of the new month's first day belong to that."""
    running = Grant.objects.using(primary()).filter(client=client, ends__gt=month.start)
    running.filter(granted_on__lt=month.start).update(ends=month.start)
    running.filter(ends=last.end).update(ends=month.end)
