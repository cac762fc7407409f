"""The ledger in the database: saving entries, resets and marks, and deleting old rows."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, timedelta
from typing import Any

from django.db import Error

from ratelimit_app.features.usage import billing_months, days, sources
from ratelimit_app.features.usage.ledger import Account, LedgerEntry
from ratelimit_app.features.usage.models import (
    BATCH,
    DailyUsage,
    Doubt,
    Draw,
    Milestone,
    Once,
    Usage,
    UsageReset,
    in_batches,
)
from ratelimit_app.features.usage.restore import LedgerQuestion, mark
from ratelimit_app.models.database import in_request, primary, writing
from ratelimit_app.rules.rates import DAY
from ratelimit_app.stores.base import Key, Store

_ID_SECONDS = 8 * DAY
_MAX_PRUNED = 50_000  # Rows a minute, so that no transaction is long.
_MEMORY_SECONDS = 7 * DAY  # For resets and milestones. No batch is expected to wait for longer.


def add(entries: Sequence[LedgerEntry]) -> list[sources.Unsettled]:
    """Save the entries. Returns what is left to do for those of unknown tier."""
    entries = [entry for entry in _without_repeats(entries) if entry.account.client]
    if not entries:
        return []
    billing_months.remake_assumed(entries)
    months = billing_months.months_for(entries)  # First, as a new subscription moves saved days.
    billed = [(e, its.month) for e, its in zip(entries, months, strict=True) if e.account.rule]
    _forgive_what_was_reset(entries)
    unsettled = sources.divide(billed)
    days.add([entry for entry, _ in billed])
    billing_months.add(entries, months)
    return unsettled


def has_seen(once: str) -> bool:
    """Whether this key is saved. If the query fails, the keeper will still recognise a repeat."""
    with suppress(Error), in_request():
        return Once.objects.using(primary()).filter(key=once).exists()
    return False


def counted(question: LedgerQuestion) -> dict[Account, list[Any]]:
    """For each account that is asked about: its days, with what a counter is restored to."""
    return days.read(question.accounts, question.since, "counted")


def forgive(resets: Iterable[Any]) -> None:
    """Save resets. Each is an account, the time of its reset, and the first day it forgives."""
    for its_account, at, since in resets:
        account = Account(*its_account)._asdict()
        forgiven = account | {"day__gte": date.fromordinal(since)}
        UsageReset.objects.using(primary()).create(at=at, **account)
        DailyUsage.objects.using(primary()).filter(**forgiven).exclude(counted=0).update(counted=0)
        # The quota starts afresh. Granted units that were used stay used.
        Draw.objects.using(primary()).filter(**forgiven).delete()


def keep_marks(keys: Iterable[Key]) -> None:
    """Save that these counters need a check against the ledger."""
    rows = [Doubt(client=client, counter=counter) for client, counter in sorted(keys)]
    Doubt.objects.using(primary()).bulk_create(rows, BATCH, ignore_conflicts=True)


def send_marks(store: Store) -> None:
    """Tell the store of the saved marks, and delete those that it has taken."""
    rows = Doubt.objects.using(primary())
    while not store.fault and (marked := list(rows[:BATCH])):
        mark(store, [(each.client, each.counter) for each in marked])
        if not store.fault:
            with writing():
                rows.filter(pk__in=[each.pk for each in marked]).delete()


def prune(kept_days: int, today: date) -> None:
    """Delete usage that is older than that. A month's days stay until all of the month can go."""
    oldest = today - timedelta(days=kept_days)
    long_ago = time.time() - _MEMORY_SECONDS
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
    now = time.time()
    rows = Once.objects.using(primary())
    rows.bulk_create([Once(key, now) for key in sorted(keys)], BATCH, ignore_conflicts=True)
    new = {row.key for some in in_batches(list(keys)) for row in rows.filter(key__in=some, at=now)}
    kept = []
    for entry in entries:
        if not entry.once or entry.once in new:
            new.discard(entry.once)
            kept.append(entry)
    return kept


def _forgive_what_was_reset(entries: Sequence[LedgerEntry]) -> None:
    since = min(entry.counted_since for entry in entries)
    resets = UsageReset.objects.using(primary()).filter(at__gt=since).order_by("at")
    reset_at = {row.account: row.at for row in resets}
    for entry in entries:
        if entry.counted_since < reset_at.get(entry.account, 0):
            entry.counted = 0
