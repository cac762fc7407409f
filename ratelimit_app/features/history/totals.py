"""The history of request counts: saving them, merging old rows, and reading them back.

A save only inserts rows, so two saves never wait for one another. Once a minute, the keeper merges
old rows into rows with a longer span: minutes, then hours, then days.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeVar

from django.db.models import Q, QuerySet, Sum
from django.utils import timezone

from ratelimit_app.features.history import records
from ratelimit_app.features.history.models import MAX_ROUTE, Count, Record
from ratelimit_app.models.database import delete_old, primary, writing
from ratelimit_app.rules.rates import DAY, Period
from ratelimit_app.rules.text import printable
from ratelimit_app.rules.values import MAX_NAME

FIGURES = ("allowed", "blocked", "would_block")
MINUTE = 60
HOUR = 3600
_SPANS = (0, MINUTE, HOUR, DAY)
# For each span, how many seconds its rows are kept before they are merged into the next span.
_KEPT = {0: 0, MINUTE: HOUR + 5 * MINUTE, HOUR: DAY + HOUR}
_MERGING = -1  # The span of rows while they are merged.
_FOREVER = -2  # The span of the rows that hold the totals of expired history.
_LABELS = ("start", "rule", "tier", "route")
M = TypeVar("M", Count, Record)
Sums = defaultdict[tuple[Any, ...], Counter[str]]


def save(counts: Iterable[Any]) -> None:
    """Insert the counts, which are pairs of an `Outcome` and its number of requests."""
    sums: Sums = defaultdict(Counter)
    for outcome, requests in counts:
        minute, tier, route, *rules = outcome
        tier = printable(tier, MAX_NAME)
        for figure, names in zip(FIGURES, rules, strict=True):
            for rule in set(names):  # Stacked decorators share a name; count it once.
                sums[minute, rule, tier, ""][figure] += requests
        _, blocked, would_block = rules
        whole = sums[minute, "", tier, printable(route, MAX_ROUTE)]
        whole["blocked" if blocked else "allowed"] += requests
        whole["would_block"] += requests if would_block and not blocked else 0
    _insert(sums, span=0)


def _insert(sums: Mapping[tuple[Any, ...], Mapping[str, int]], span: int) -> None:
    rows = [
        Count(span=span, **dict(zip(_LABELS, labels, strict=True)), **figures)
        for labels, figures in sums.items()
        if any(figures.values())
    ]
    Count.objects.using(primary()).bulk_create(rows, batch_size=500)


def roll_up(days: int, now: float) -> None:
    """Merge old counts and records into longer spans, and delete those older than `days`."""
    counts = Count.objects.using(primary())
    blocks = Record.objects.using(primary())
    for span, wider in pairwise(_SPANS):
        old = {"span": span, "start__lt": start_of(now - _KEPT[span], wider)}
        with _merging(counts.filter(**old)) as rows:
            sums: Sums = defaultdict(Counter)
            for (start, *labels), figures in summed(rows, *_LABELS).items():
                sums[start_of(start, wider), *labels].update(figures)
            _insert(sums, wider)
        with _merging(blocks.filter(**old)) as rows:
            moved = list(rows)
            for record in moved:
                record.pk = None
                record.start = start_of(record.start, wider)
                record.span = wider
            blocks.bulk_create(records.merged(moved, wider, now), batch_size=500)
    expired = {"span": DAY, "start__lt": start_of(now - days * DAY, DAY)}
    delete_old(blocks.filter(**expired))
    if counts.filter(**expired).exists():
        # Keep each rule's total in an undated row: a Prometheus counter must never decrease.
        with _merging(counts.filter(Q(**expired) | Q(span=_FOREVER))) as rows:
            _insert({(0, rule, "", ""): own for rule, own in by_rule(rows).items()}, _FOREVER)


@contextmanager
def _merging(rows: QuerySet[M]) -> Iterator[QuerySet[M]]:
    """Yield the rows to merge, and then delete them.

    The rows are marked first, so that rows which other workers commit meanwhile are left alone.
    """
    with writing():
        marked = rows.model._default_manager.using(primary()).filter(span=_MERGING)
        rows.update(span=_MERGING)
        yield marked
        marked.delete()


def start_of(moment: float, span: int) -> int:
    if span == DAY:
        return Period(1, "day").edge(moment, timezone.get_default_timezone())
    return int(moment) // span * span


def span_for(seconds: int) -> int:
    """The shortest span (minute, hour or day) that is still kept for history `seconds` old."""
    return next((span for span in (MINUTE, HOUR) if seconds <= _KEPT[span]), DAY)


def beginning(seconds: int) -> int:
    """When the last `seconds` began, rounded down to a minute, hour or day."""
    return start_of(time.time() - seconds, span_for(seconds))


def since(seconds: int, model: Any = Count) -> QuerySet[Any]:
    rows: QuerySet[Any] = model.objects.using(primary())
    return rows.filter(start__gte=beginning(seconds))


def summed(counts: QuerySet[Count], *labels: str) -> dict[tuple[Any, ...], dict[str, int]]:
    rows = counts.order_by().values_list(*labels).annotate(*(Sum(name) for name in FIGURES))
    size = len(labels)
    return {row[:size]: dict(zip(FIGURES, map(int, row[size:]), strict=True)) for row in rows}


def by_rule(counts: QuerySet[Count], also: Iterable[str] = ()) -> dict[str, dict[str, int]]:
    """Each counted rule's figures. The rules in `also` get zeros if they have no counts."""
    zeros = {rule: dict.fromkeys(FIGURES, 0) for rule in also}
    return zeros | {rule: figures for (rule,), figures in summed(counts, "rule").items() if rule}
