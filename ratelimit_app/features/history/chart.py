"""Allowed, blocked and would-be-blocked requests over time, as the geometry of an SVG."""

import time
from typing import Any

from django.db.models import QuerySet
from django.utils.formats import date_format

from ratelimit_app.admin_base.formats import moment
from ratelimit_app.features.history import totals
from ratelimit_app.features.history.models import Count
from ratelimit_app.rules.rates import DAY

_HEIGHT = 100


def chart(counts: QuerySet[Count], seconds: int, are_totals: bool) -> dict[str, Any]:
    """The chart's bars, labels and size for the last `seconds`.

    `are_totals` says that `counts` are the site's totals. In those, a request that a shadow rule
    would block is also counted as allowed, so the allowed part is drawn without it.
    """
    span = totals.span_for(seconds)
    now = time.time()
    # Step by half a span, so that a 23-hour day is not skipped.
    moments = [*range(int(now) - seconds, int(now), span // 2), now]
    bars = {totals.start_of(at, span): dict.fromkeys(totals.FIGURES, 0) for at in moments}
    for (start,), figures in totals.summed(counts, "start").items():
        bar = bars.get(totals.start_of(start, span), {})
        for name in bar:
            bar[name] += figures[name]
    drawn = [
        bar | {"allowed": bar["allowed"] - bar["would_block"] * are_totals} for bar in bars.values()
    ]
    peak = max(1, *(sum(bar.values()) for bar in drawn))
    labels = [
        date_format(moment(start), "MONTH_DAY_FORMAT" if span == DAY else "H:i") for start in bars
    ]
    return {
        "width": len(bars) * 10,
        "peak": peak,
        "ticks": [labels[0], labels[len(labels) // 2], labels[-1]],
        "bars": [
            {"x": str(index * 10 + 1), "label": label, "parts": _stacked(drawn[index], peak), **bar}
            for index, (label, bar) in enumerate(zip(labels, bars.values(), strict=True))
        ],
    }


def _stacked(bar: dict[str, int], peak: int) -> list[tuple[str, str, str]]:
    """The name, top and height of each part of a bar, as text so that it is not localised."""
    parts = []
    top = float(_HEIGHT)
    for name in ("allowed", "would_block", "blocked"):
        if bar[name] > 0:
            height = _HEIGHT * bar[name] / peak
            top -= height
            parts.append((name, f"{top:.2f}", f"{max(height, 0.6):.2f}"))
    return parts
