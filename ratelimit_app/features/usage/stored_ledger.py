"""The ledger in the database: adding to it, and reading what a counter is restored to."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import date, timedelta
from typing import Any

from django.db import Error, connections

from ratelimit_app.features.usage import balances, billing_months, ledger
from ratelimit_app.features.usage.balances import Purse
from ratelimit_app.features.usage.billing_months import (
    BATCH,
    BILLED,
    MONTH_KEY,
    BillingMonth,
    in_batches,
    of_clients,
)
from ratelimit_app.features.usage.ledger import Account, Customer, LedgerEntry, Unsettled
from ratelimit_app.features.usage.models import (
    DailyUsage,
    Doubt,
    Draw,
    Milestone,
    Once,
    Usage,
    UsageReset,
)
from ratelimit_app.features.usage.restore import LedgerQuestion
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


def add(entries: Sequence[LedgerEntry]) -> list[Unsettled]:
    """Save the entries. Returns what is left to do for those of unknown tier."""
    entries = [entry for entry in _without_repeats(entries) if entry.account.client]
    if not entries:
        return []
    if saved := _take_out_of_assumed_months(entries):
        _add_to_months(saved, billing_months.place(saved))
    places = billing_months.place(entries)  # First, as a new subscription moves saved days.
    billed = [(e, place.month) for e, place in zip(entries, places, strict=True) if e.account.rule]
    _forgive_what_was_reset(entries)
    unsettled = _work_out_sources(billed)
    _add_to_days([entry for entry, _ in billed])
    _add_to_months(entries, places)
    return unsettled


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
        # The quota starts afresh. Granted units that were used stay so.
        Draw.objects.using(primary()).filter(day__gte=date.fromordinal(since), **account).delete()


def keep_marks(keys: Iterable[Key]) -> None:
    _insert_new([Doubt(client=client, counter=counter) for client, counter in sorted(keys)])


def keep_milestones(items: Iterable[Any]) -> None:
    passed = sorted((ledger.Milestone(*item) for item in items), key=lambda each: each.key)
    _insert_new(
        [Milestone(each.key, each._asdict(), expires_at=each.expires_at) for each in passed]
    )


def counted(questions: Collection[LedgerQuestion]) -> dict[Account, list[Any]]:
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
        Draw.objects.filter(day__lt=running.start if running else oldest),
        Usage.objects.filter(end__lte=oldest),
        UsageReset.objects.filter(at__lt=long_ago),
        Once.objects.filter(at__lt=time.time() - _ID_SECONDS),
        Milestone.objects.filter(expires_at__lt=long_ago),
    ):
        pks: list[Any] = list(old.using(primary()).values_list("pk", flat=True)[:_MAX_PRUNED])
        for some in in_batches(pks):
            with writing():
                old.using(primary()).filter(pk__in=some).delete()


def _without_repeats(entries: Sequence[LedgerEntry]) -> list[LedgerEntry]:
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


def _take_out_of_assumed_months(entries: Sequence[LedgerEntry]) -> list[LedgerEntry]:
    """Delete the assumed months of clients whose anchor is known now. Returns their days."""
    anchors = {e.account.client: e.customer.anchor for e in entries if e.customer.has_anchor}
    saved = []
    for row in billing_months.assumed(anchors, max(entry.day for entry in entries)):
        account = Account(row.client, row.rule, row.unit)
        quota = None if row.quota is None else (row.quota, 0)
        customer = Customer(row.owner, row.tier, anchors[row.client], quota)
        days = _days_of({account}, row.start.toordinal(), *BILLED)
        for day, *sums in days[account]:
            billed = dict(zip(BILLED, sums, strict=True))
            saved.append(LedgerEntry(account, date.fromordinal(day), customer, **billed))
        Usage.objects.using(primary()).filter(pk=row.pk).delete()
    return saved


def _forgive_what_was_reset(entries: Sequence[LedgerEntry]) -> None:
    since = min(entry.counted_since for entry in entries)
    resets = UsageReset.objects.using(primary()).filter(at__gt=since).order_by("at")
    reset_at = {Account(row.client, row.rule, row.unit): row.at for row in resets}
    for entry in entries:
        if entry.counted_since < reset_at.get(entry.account, 0):
            entry.counted = 0


def _add_to_days(entries: Sequence[LedgerEntry]) -> None:
    rows = _day_rows(entries)
    for entry in entries:
        row = rows[*entry.account, entry.day]
        for name in (*BILLED, "counted"):
            row[name] += getattr(entry, name)
    if rows:
        upsert(DailyUsage, _DAY_KEY, rows, adds=(*BILLED, "counted"))


def _day_rows(entries: Iterable[LedgerEntry]) -> dict[tuple[Any, ...], dict[str, Any]]:
    zeros = dict.fromkeys((*BILLED, "counted"), 0)
    return {(*e.account, e.day): {"owner": _owner(e.customer), **zeros} for e in entries}


def _work_out_sources(billed: Sequence[tuple[LedgerEntry, Month]]) -> list[Unsettled]:
    """Give each entry the part of it that grants pay, and the part that is overage."""
    if not (starts := [start for entry, month in billed for start in _window_starts(entry, month)]):
        return []
    with_quota = {entry.account for entry, _ in billed if entry.customer.window}
    accounts = {e.account for e, _ in billed if e.customer.overage or e.customer.plans}
    accounts |= balances.purses(with_quota, date.fromordinal(min(starts)), to_change=False).keys()
    if not (billed := [(entry, month) for entry, month in billed if entry.account in accounts]):
        return []
    rows = _day_rows(entry for entry, _ in billed)
    upsert(DailyUsage, _DAY_KEY, rows, adds=["used"])  # It only locks the rows.
    purses = balances.purses(accounts, date.fromordinal(min(starts)), to_change=True)
    days = _days_of(accounts, min(starts), "counted", "overage")
    unsettled = []
    for entry, month in billed:
        customer, own_days = entry.customer, days.setdefault(entry.account, [])
        purse = purses.get(entry.account) or Purse()
        _split(entry, month, purse, own_days)
        if customer.plans:
            by_tier = {
                tier: (quota, _part_over(entry.counted, _window(quota, overage, month), own_days))
                for tier, quota, overage, _ in customer.plans
            }
            about = (entry.account, entry.day.toordinal(), customer.owner, customer.anchor)
            unsettled.append(Unsettled(*about, by_tier))
        own_days.append((entry.day.toordinal(), entry.counted, entry.overage))
    balances.save(purses.values())
    return unsettled


def _split(entry: LedgerEntry, month: Month, purse: Purse, days: Sequence[Any]) -> None:
    """Use comes from the quota first, then from grants, and only then is it overage."""
    customer = entry.customer
    overage = _window(customer.quota, customer.overage, month)
    if window := _window(customer.quota, customer.window, month):
        plan, first, end = window
        quota = plan if purse.own_quota is None else purse.own_quota
        drawn = purse.drawn(first, end)
        room = quota + drawn - _counted_in(days, first, end)
        if entry.counted < 0:
            entry.granted = -purse.refund(entry, first)
            entry.moves_limit = room < 0 and any(each.unused for each in purse.grants.values())
        else:
            entry.granted = purse.pay(entry, room)
        if overage and list(overage[1:]) == [first, end]:
            # A refund's receipt may name an earlier quota.
            overage = (quota if overage[0] == plan else overage[0]) + drawn, first, end
        if customer.quota and customer.quota[0] == plan:
            entry.customer = customer._replace(quota=(quota, customer.quota[1]))
    if overage:
        # After an upgrade, a refund can seem to be of more overage than there was.
        least = -sum(units for day, _, units in days if overage[1] <= day < overage[2])
        entry.overage = max(least, _part_over(entry.counted - entry.granted, overage, days))


def _window_starts(entry: LedgerEntry, month: Month) -> list[int]:
    customer = entry.customer
    windows = [customer.overage, customer.window, *(plan[2] for plan in customer.plans)]
    return [month.start.toordinal(), *(window[1] for window in windows if window)]


def _window(quota: Any, window: Any, month: Month) -> Any:
    """One of a customer's windows, with the ledger's month: a process may only have assumed one."""
    if quota and window and quota[1] == 0 and window[2] - window[1] >= ledger.SHORTEST_MONTH:
        return window[0], month.start.toordinal(), month.end.toordinal()
    return window


def _part_over(units: int, window: Any, days: Sequence[Any]) -> int:
    if window is None:
        return 0
    amount, first, end = window
    over: int = _counted_in(days, first, end) - amount
    return max(0, over + units) - max(0, over)


def _counted_in(days: Sequence[Any], first: int, end: int) -> int:
    return sum(units for day, units, _ in days if first <= day < end)


def _add_to_months(entries: Sequence[LedgerEntry], places: Sequence[BillingMonth]) -> None:
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for entry, (month, after, is_assumed) in zip(entries, places, strict=True):
        customer = entry.customer
        if (row := rows.get(key := (*entry.account, month.start))) is None:
            ends = {"end": month.end, "next_end": after.end, "is_assumed": is_assumed}
            row = rows[key] = {"owner": _owner(customer), **ends, **dict.fromkeys(BILLED, 0)}
        for name in BILLED:
            row[name] += getattr(entry, name)
        row["tier"], row["quota"] = customer.tier[:MAX_NAME], _quota(customer, month)
    upsert(Usage, MONTH_KEY, rows, adds=BILLED, sets=("tier", "quota"))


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
