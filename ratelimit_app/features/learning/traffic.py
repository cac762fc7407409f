"""What is learnt from traffic, in the database. The keeper inserts rows, and merges them."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from django.db.models import Value
from django.db.models.functions import StrIndex, Substr

from ratelimit_app.features.learning.models import Traffic
from ratelimit_app.features.learning.peaks import Name, Peaks
from ratelimit_app.models.database import delete_old, primary, writing
from ratelimit_app.rules.rates import DAY

DAYS = 7
_LATEST_SAVE_SECONDS = 120  # Every worker is assumed to have saved its samples after this long.
_ROWS_AT_ONCE = 500


def save(samples: Iterable[Any]) -> None:
    rows = [
        Traffic(series=series, tier=tier, period=period, at=at, peaks=json.dumps(peaks))
        for series, tier, period, at, peaks in samples
    ]
    Traffic.objects.using(primary()).bulk_create(rows, _ROWS_AT_ONCE)


def read(series: str, now: float) -> dict[tuple[str, int], Peaks]:
    """The last days' peaks, by the tier's first name and the period."""
    rows = Traffic.objects.using(primary()).filter(series=series, at__gte=_first_day(now, DAYS))
    found: defaultdict[tuple[str, int], Peaks] = defaultdict(Peaks)
    for row in rows.iterator(chunk_size=20):
        found[row.tier, row.period].merge(_peaks_of(row))
    return found


def names() -> Iterator[tuple[int, Name]]:
    """Each name, with its row's key. Only the end of a row is read: the peaks before are large."""
    end = Substr("peaks", StrIndex("peaks", Value('"names"')))
    for pk, text in Traffic.objects.using(primary()).values_list("pk", end):
        yield from ((pk, name) for _, name in json.loads("{" + text)["names"])


def erase_names(is_erased: Callable[[Name], bool]) -> int:
    """Erase the chosen names, and keep their peaks. Returns how many were erased."""
    rows = Traffic.objects.using(primary())
    found = [pk for pk, name in names() if is_erased(name)]
    for pk in set(found):
        with writing():
            for row in rows.filter(pk=pk).select_for_update():
                peaks = _peaks_of(row)
                peaks.names = {c: name for c, name in peaks.names.items() if not is_erased(name)}
                rows.filter(pk=pk).update(peaks=json.dumps(peaks.as_data()))
    return len(found)


def roll_up(history_days: int, now: float) -> None:
    """Move the peaks of periods that are over into one row for each day."""
    rows = Traffic.objects.using(primary())
    subjects = rows.filter(is_closed=False).values("series", "tier", "period").distinct()
    for subject in list(subjects):
        with writing():
            _merge(subject, now)
    # Rows name a few clients, so they are kept no longer than the history.
    delete_old(rows.filter(at__lt=_first_day(now, min(DAYS, history_days))))


def _merge(subject: Any, now: float) -> None:
    rows = Traffic.objects.using(primary()).filter(**subject)
    peaks = Peaks()
    times = {}  # By row.
    # Locked, in case a slow merge is still running when another worker has the next turn.
    for row in rows.filter(is_closed=False).select_for_update().iterator(chunk_size=20):
        peaks.merge(_peaks_of(row))
        times[row.pk] = row.at
    if not (merged := list(times)):
        return
    at = max(times.values())
    for start in range(0, len(merged), _ROWS_AT_ONCE):
        rows.filter(pk__in=merged[start : start + _ROWS_AT_ONCE]).delete()
    peaks.trim()
    rest = peaks.close(int(2 * (now - _LATEST_SAVE_SECONDS)) // subject["period"])
    if rest.halves:
        rows.create(**subject, at=at, peaks=json.dumps(rest.as_data()))

    midnight = {"is_closed": True, "at": at // DAY * DAY}
    day = rows.filter(**midnight).first() or Traffic(**subject, **midnight)
    whole = _peaks_of(day) if day.pk else Peaks()
    whole.merge(peaks)
    whole.trim()
    if (text := json.dumps(whole.as_data())) != day.peaks:
        day.peaks = text
        day.save(using=primary())


def _peaks_of(row: Traffic) -> Peaks:
    return Peaks.from_data(json.loads(row.peaks))


def _first_day(now: float, days: int) -> int:
    return (int(now) // DAY - days) * DAY
