"""The ledger's rows for billing months: where each month begins and ends, and its sums."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import date, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

from django.db.models import F, Sum

from ratelimit_app.features.usage import days
from ratelimit_app.features.usage.ledger import Account, Customer, LedgerEntry
from ratelimit_app.features.usage.models import BILLED, DailyUsage, Grant, Usage, of_clients
from ratelimit_app.models.database import primary
from ratelimit_app.models.upsert import upsert
from ratelimit_app.rules.calendar import THE_FIRST, UNKNOWN_ANCHOR, BillingCalendar, Month
from ratelimit_app.rules.values import MAX_NAME

_KEY = (*Account._fields, "start")


class BillingMonth(NamedTuple):
    """The billing month that an entry belongs to."""

    month: Month
    after: Month
    is_assumed: bool  # It is the client's first, and nothing has told us the billing day.


def months_for(entries: Sequence[LedgerEntry]) -> list[BillingMonth]:
    """Find each entry's month. Earlier months are made to fit any new one."""
    seen = {(entry.account.client, entry.day) for entry in entries}
    known = _saved_months({client for client, _ in seen}, min(day for _, day in seen))
    known |= _saved_months(
        {c for c, day in seen if not any(m.start <= day < m.end for m in known.get(c, ()))}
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
    found = []
    for entry in entries:
        client = entry.account.client
        is_assumed = client not in seen_before and not entry.customer.has_anchor
        found.append(BillingMonth(*_months_around(entry, known[client])[1:], is_assumed))
    return found


def add(entries: Sequence[LedgerEntry], months: Sequence[BillingMonth]) -> None:
    """Add each entry to the sums of its month."""
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for entry, (month, after, is_assumed) in zip(entries, months, strict=True):
        customer = entry.customer
        if (row := rows.get(key := (*entry.account, month.start))) is None:
            ends = {"end": month.end, "next_end": after.end, "is_assumed": is_assumed}
            row = rows[key] = {"owner": customer.stored_owner, **ends, **dict.fromkeys(BILLED, 0)}
        for name in BILLED:
            row[name] += getattr(entry, name)
        row["tier"] = customer.tier[:MAX_NAME]
        row["quota"] = _quota_in(month, customer)
    upsert(Usage, _KEY, rows, adds=BILLED, sets=("tier", "quota"))


def remake_assumed(entries: Sequence[LedgerEntry]) -> None:
    """Make assumed months again from their days, for clients whose anchor the entries give."""
    anchors = {e.account.client: e.customer.anchor for e in entries if e.customer.has_anchor}
    saved = []
    for row in assumed(anchors, max(entry.day for entry in entries)):
        quota = None if row.quota is None else (row.quota, 0)
        customer = Customer(row.owner, row.tier, anchors[row.client], quota)
        for day, *sums in days.read([row.account], row.start.toordinal(), *BILLED)[row.account]:
            billed = dict(zip(BILLED, sums, strict=True))
            saved.append(LedgerEntry(row.account, date.fromordinal(day), customer, **billed))
        Usage.objects.using(primary()).filter(pk=row.pk).delete()
    if saved:
        add(saved, months_for(saved))


def assumed(clients: Collection[str], today: date) -> list[Usage]:
    """All the rows of these clients' running months that were begun without knowing the anchor."""
    running = Usage.objects.using(primary()).filter(end__gt=today)
    found = of_clients(running.filter(is_assumed=True), clients)
    unsure = {client for some in found for client in some.values_list("client", flat=True)}
    return [row for some in of_clients(running, unsure) for row in some]


def last_months(clients: set[str]) -> dict[str, Month]:
    return {client: max(months) for client, months in _saved_months(clients).items()}


def anchor_after(last: Month | None) -> date:
    """An anchor that keeps the `last` month's billing day, for when the real one is unknown."""
    if last is None:
        return UNKNOWN_ANCHOR
    is_cut_by_short_month = (last.end + timedelta(days=1)).day == 1
    day = max(last.end.day, last.start.day) if is_cut_by_short_month else last.end.day
    return THE_FIRST.replace(day=day)


@lru_cache(maxsize=4096)
def month_and_next(anchor: int, last: Month | None, day: date) -> tuple[Month, Month]:
    given = date.fromordinal(anchor)
    calendar = BillingCalendar(anchor_after(last) if given == UNKNOWN_ANCHOR else given, last)
    return (month := calendar.month_of(day)), calendar.after(month)


def _months_around(entry: LedgerEntry, known: set[Month]) -> tuple[Month | None, Month, Month]:
    """The last known month that has begun by the entry's day, the entry's month, and the next."""
    last = max((month for month in known if month.start <= entry.day), default=None)
    return last, *month_and_next(entry.customer.anchor, last, entry.day)


def _cut_short(client: str, last: Month, month: Month, after: Month) -> None:
    """End the `last` month where a new subscription begins, and move its later days to `month`."""
    rows = Usage.objects.using(primary()).filter(client=client, start=last.start, end=last.end)
    later = DailyUsage.objects.using(primary()).filter(day__gte=month.start, day__lt=last.end)
    for row in rows.select_for_update():
        own = later.filter(**row.account._asdict())
        moved = own.aggregate(**{name: Sum(name, default=0) for name in BILLED})
        less: dict[str, Any] = {name: F(name) - units for name, units in moved.items()}
        rows.filter(pk=row.pk).update(end=month.start, next_end=month.end, **less)
        plan = {"owner": row.owner, "tier": row.tier, "quota": row.quota}
        new = {"end": month.end, "next_end": after.end, **plan, **{n: int(moved[n]) for n in moved}}
        upsert(Usage, _KEY, {(*row.account, month.start): new}, adds=BILLED)


def _move_grants(client: str, last: Month, month: Month) -> None:
    """End the grants of a month that is cut short. Those made since then end with the new one."""
    running = Grant.objects.using(primary()).filter(client=client, ends__gt=month.start)
    running.filter(granted_on__lt=month.start).update(ends=month.start)
    running.filter(ends=last.end).update(ends=month.end)


def _saved_months(clients: set[str], since: date | None = None) -> dict[str, set[Month]]:
    rows = Usage.objects.using(primary())
    found: dict[str, set[Month]] = {}
    for some in of_clients(rows.filter(end__gt=since) if since else rows, clients):
        for client, start, end in some.values_list("client", "start", "end"):
            found.setdefault(client, set()).add(Month(start, end))
    return found


def _quota_in(month: Month, customer: Customer) -> int | None:
    """What the client's longest limit admits in this month."""
    if customer.quota is None:
        return None
    amount, length = customer.quota
    return amount * (month.end - month.start).days // length if length else amount
