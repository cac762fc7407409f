"""Warns where a higher tier gets less than a lower one."""

import math
from collections.abc import Iterator, Mapping, Sequence

from django.utils.translation import gettext as _

from ratelimit_app.admin_base.sentences import rate_of, tier_in_words
from ratelimit_app.rules.rule import ANONYMOUS, AUTHENTICATED, Limit, Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook

Ranks = Mapping[str, int]  # Of the site's own tiers, by name.


def warnings_for_rule(rule: Rule, ranks: Ranks, only: str = "") -> Iterator[str]:
    """One for each tier that gets less, or just for the tier `only`."""
    # A tier with a negative rank is there to hold its members back.
    order = {ANONYMOUS: -0.6, AUTHENTICATED: -0.5, **ranks}
    for high in (order.keys() & {only} if only else order) if rule.has_tiers else ():
        lower = sorted((low for low in order if order[low] < order[high]), key=order.__getitem__)
        if high == ANONYMOUS:
            # A tier by address with no rows gets the anonymous ones. Under a challenge, all
            # anonymous callers share a rate that is meant to be the tightest.
            lower = [low for low in lower if low in rule.tiers and not rule.challenge]
        cuts = ((low, row) for low in reversed(lower) for row in _cuts(rule, high, low))
        if cut := next(cuts, None):
            text = _(
                "Under rule “%(rule)s”, %(high)s gets %(less)s, which is less than the lower tier "
                "%(low)s gets: %(more)s."
            )
            yield text % {
                "rule": rule.name,
                "high": tier_in_words(high),
                "less": rate_of(cut[1]),
                "low": tier_in_words(cut[0]),
                "more": ", ".join(map(rate_of, rule.limits_for(cut[0]))),
            }


def warnings_for_tier(tier: str, rulebook: Rulebook) -> list[str]:
    rules = (rule for rule in rulebook.rules.values() if rule.mode is not Mode.OFF)
    return [each for rule in rules for each in warnings_for_rule(rule, ranks_in(rulebook), tier)]


def ranks_in(rulebook: Rulebook) -> Ranks:
    return {tier.name: tier.rank for tier in rulebook.tiers.values()}


def _cuts(rule: Rule, high: str, low: str) -> list[Limit]:
    """The higher tier's rows that admit less than the lower tier can use."""
    theirs = rule.limits_for(low)
    return [row for row in rule.limits_for(high) if theirs and _is_less(row, theirs)]


def _is_less(row: Limit, others: Sequence[Limit]) -> bool:
    if row.concurrent:
        return row.concurrent < min(other.concurrent or math.inf for other in others)
    if row.rate is None or row.overage:
        return False
    seconds = row.rate.period.seconds
    # Over a shorter time, a longer limit counts at its even pace, as its users can keep that up.
    paces = (o.rate.amount * seconds / o.rate.period.seconds for o in others if o.rate)
    return row.rate.amount < min(paces, default=math.inf)
