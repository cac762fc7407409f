"""Learnt rates on a rule's page: their charts, and filling one in."""

import math
from typing import Any

from django.http import HttpRequest

from ratelimit_app import models
from ratelimit_app.admin_base.parsing import read
from ratelimit_app.admin_base.sentences import length, tier_in_words
from ratelimit_app.features.learning import suggestions
from ratelimit_app.features.learning.suggestions import AMOUNTS, Suggestion
from ratelimit_app.features.learning.traffic import DAYS
from ratelimit_app.process import runtime
from ratelimit_app.rules.limits import Algorithm, Limit
from ratelimit_app.rules.rates import UNLIMITED, Rate, parse_rate
from ratelimit_app.rules.rule import AUTHENTICATED, Rule

_BAR = 10  # Its width in the chart, which is 100 high.
_FEWEST_BARS = 7
_MOST_NAMED = 10
_SUFFIXES = {10**9: "G", 10**6: "M", 1000: "k", 1: ""}


def learnt(row: models.Rule) -> dict[str, Any] | None:
    if not isinstance(rule := read(row), Rule) or not rule.learns_rates:
        return None
    found = suggestions.for_rule(rule, runtime.up_to_date())
    return {
        "days": DAYS,
        "enough": suggestions.ENOUGH_CLIENTS,
        "unit": rule.unit,
        "tiers": [_shown(each) for each in found],
    }


def _shown(found: Suggestion) -> dict[str, Any]:
    return vars(found) | {
        "who": tier_in_words(found.tier),
        "length": length(found.period),
        "is_in_force": found.rate and found.rate.amount == found.present,
        "far_above": [(models.Record(**name), n) for name, n in found.far_above[:_MOST_NAMED]],
        "chart": _chart(found),
    }


def _chart(found: Suggestion) -> dict[str, Any]:
    """A histogram of the peaks. Both scales are logarithmic, so that a few busy clients show."""
    marks = {"present": found.present, "suggested": found.rate and found.rate.amount}
    shown = [_place(amount) for amount in (*found.spread, *marks.values()) if amount]
    first = max(0, math.floor(min(shown)) - 1)
    amounts = AMOUNTS[first : max(math.ceil(max(shown)) + 1, first + _FEWEST_BARS)]
    top = math.log1p(max(found.spread.values()))
    bars = []
    for index, amount in enumerate(amounts):
        clients = found.spread.get(amount, 0)
        height = 100 * math.log1p(clients) / top
        geometry = {"x": str(index * _BAR + 1), "y": f"{100 - height:.1f}", "size": f"{height:.1f}"}
        bars.append({"amount": amount, "label": _short(amount), "clients": clients, **geometry})
    lines = {
        name: f"{max(0, _place(amount) - first) * _BAR - 0.3:.2f}"
        for name, amount in marks.items()
        if amount
    }
    return {"width": str(len(bars) * _BAR), "bars": bars, "lines": lines}


def _place(amount: int) -> float:
    """The amount's position, in bars from the left. A round amount is at its bar's right edge."""
    index = next(n for n, upper in enumerate(AMOUNTS) if amount <= upper)
    lower = AMOUNTS[index - 1] if index else 0
    return index + (amount - lower) / (AMOUNTS[index] - lower)


def _short(amount: int) -> str:
    size = next(size for size in _SUFFIXES if amount >= size)
    return f"{amount // size}{_SUFFIXES[size]}"


class Filling:
    """What a click on a suggestion changes in the limit rows of the form. It saves nothing."""

    def __init__(self, request: HttpRequest, row: models.Rule | None) -> None:
        self.changed: dict[int, dict[str, Any]] = {}  # By the row's number.
        self.added: list[dict[str, Any]] = []
        self.rate: Rate | None = None
        if request.method != "GET" or row is None or "fill" not in request.GET:
            return
        try:
            self.rate = parse_rate(request.GET["fill"])
        except ValueError:
            return
        if self.rate and isinstance(rule := read(row), Rule):
            self._fill(rule, request.GET.get("tier", ""), self.rate)

    def _fill(self, rule: Rule, tier: str, rate: Rate) -> None:
        rows = rule.limits_for(tier)
        replaced = next((row for row in rows if _is_replaced(row, rate)), None)
        filled = {"tier": tier, "rate": str(rate), "burst": None}
        has_own_rows = bool(rows) and rows[0].tier == tier
        if has_own_rows and replaced:
            self.changed[rule.limits.index(replaced)] = filled
            return
        self.added = [(replaced.as_data() if replaced else {}) | filled]
        if not has_own_rows:  # With a row of its own, a tier loses those it shared.
            self.added += [row.as_data() | {"tier": tier} for row in rows if row is not replaced]
        if tier == AUTHENTICATED and not has_own_rows:
            # Tiers without rows would now get the new ones, which were not learnt from them.
            own = {row.tier for row in rule.limits}
            kept = [row.as_data() for row in rows] or [{"rate": UNLIMITED}]
            others = models.Tier.objects.exclude(name__in=own).values_list("name", flat=True)
            self.added += [row | {"tier": other} for other in others for row in kept]


def _is_replaced(row: Limit, rate: Rate) -> bool:
    """Whether the rate replaces this row. Never a leaky bucket, whose job is to space requests."""
    is_alike = row.rate is not None and row.rate.period == rate.period
    return row.unlimited or (is_alike and row.algorithm is not Algorithm.LEAKY_BUCKET)
