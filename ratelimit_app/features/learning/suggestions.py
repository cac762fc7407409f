"""The rate that a rule's recent traffic suggests, for each tier."""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from ratelimit_app.features.learning import traffic
from ratelimit_app.features.learning.peaks import Name, Peaks
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.rates import ROUND_AMOUNTS, UNTOUCHED, Period, Rate
from ratelimit_app.rules.rule import Rule

# A fixed window, such as a quota of tokens, may be up to a thousand times as large as other rates.
AMOUNTS = sorted({*ROUND_AMOUNTS, *(1000 * amount for amount in ROUND_AMOUNTS)})
ENOUGH_CLIENTS = 100
_FAR = 4  # A client this many times as busy as another is far above it.
_TOO_FEW_UNITS = 10  # A peak of this or less is never far above another.
_MOST_FAR_ABOVE = 0.05  # A larger share of the clients is a kind of customer, not an exception.


@dataclass
class Suggestion:
    """What is learnt of one tier. Its name is empty if the rule does not tell tiers apart."""

    tier: str
    period: Period
    clients: int
    rate: Rate | None  # None if there are too few clients.
    present: int | None  # The amount of the tier's limit for this period.
    busiest: int
    spread: dict[int, float]  # For each round amount: the clients whose peak rounds up to it.
    far_above: list[tuple[Name, int]]  # Each with its peak.


def for_rule(rule: Rule, runtime: Runtime) -> list[Suggestion]:
    rulebook = runtime.rulebook
    learnt = traffic.read(rulebook.naming.series(rule), runtime.engine.clock.time())
    names_now = {first: now for now, first in rulebook.naming.tiers.items()}
    found = []
    for (first_name, period), peaks in learnt.items():
        tier = names_now.get(first_name, first_name)
        exists = not tier or rulebook.tier_named(tier)
        if exists and period == rule.learnt_period(tier).seconds:
            found.append(_suggestion(rule, tier, peaks))
    return sorted(found, key=lambda each: (rulebook.level_of(each.tier), each.tier))


def _suggestion(rule: Rule, tier: str, peaks: Peaks) -> Suggestion:
    ranked = peaks.weighted()
    period = rule.learnt_period(tier)
    counts = list(accumulate(weight for _, weight in ranked))
    clients = round(counts[-1])
    may_be_touched = int(clients * (1 - UNTOUCHED) + 1e-9)
    place = max(bisect_left(counts, may_be_touched + 1), _far_above(ranked, clients))
    needed = max(ranked[place][0], _needed_by_sample(peaks.sample(), place / clients))

    spread = defaultdict[int, float](float)
    for peak, weight in ranked:
        spread[_rounded_up(peak)] += weight
    # A rule that counts statuses refuses a client whose bucket is full, whatever comes next.
    amount = _rounded_up(max(rule.cost, needed + (rule.cost if rule.statuses else 0)))
    is_enough = clients >= ENOUGH_CLIENTS
    named = ((name, peaks.peak_of(c)) for c in peaks.busiest() if (name := peaks.names.get(c)))
    rates = (row.rate for row in rule.limits_for(tier) if row.rate and row.rate.period == period)
    return Suggestion(
        tier=tier,
        period=period,
        clients=clients,
        rate=Rate(amount, period) if is_enough else None,
        present=min((rate.amount for rate in rates), default=None),
        busiest=ranked[0][0],
        spread=dict(spread),
        far_above=[(name, peak) for name, peak in named if is_enough and _is_far(peak, needed)],
    )


def _needed_by_sample(sample: list[int], share_set_aside: float) -> int:
    """The peak that the sample says must be admitted.

    A slow, steady client may be dropped before it ranks among the busiest, but a sampled one stays.
    A sample is coarse, so it counts only where it shows more busy clients than chance would.
    """
    expected = len(sample) * max(share_set_aside, 1 - UNTOUCHED)
    place = math.ceil(expected + 2 * math.sqrt(expected))
    return sample[place] if place < len(sample) else 0


def _far_above(ranked: list[tuple[int, float]], clients: int) -> int:
    """How many of the busiest clients stand apart. The more they are, the wider the gap must be."""
    most = min(int(clients * _MOST_FAR_ABOVE), len(ranked) - 1)
    gaps = (n for n in range(most, 0, -1) if _is_far(ranked[n - 1][0], ranked[n][0], max(_FAR, n)))
    return next(gaps, 0)


def _is_far(peak: int, lower_peak: int, times: int = _FAR) -> bool:
    return peak > _TOO_FEW_UNITS and peak >= times * max(1, lower_peak)


def _rounded_up(units: int) -> int:
    return AMOUNTS[min(bisect_left(AMOUNTS, units), len(AMOUNTS) - 1)]
