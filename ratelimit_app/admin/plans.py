"""Warns where a higher tier gets less than a lower one."""

import math
from collections.abc import Iterator, Mapping, Sequence

from django.utils.translation import gettext as _

from ratelimit_app.admin_base.sentences import rate_of, tier_in_words
from ratelimit_app.models import Tier
from ratelimit_app.rules.limits import Limit
from ratelimit_app.rules.rule import ANONYMOUS, AUTHENTICATED, Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook

Ranks = Mapping[str, int]  # Of the site's own tiers, by name.


def warnings_for_rule(rule: Rule, ranks: Ranks, only: str = "") -> Iterator[str]:
    """A warning for each tier that gets less than a lower one, or just for the tier `only`."""
    if not rule.has_tiers:
        return
    # A tier with a negative rank is there to hold its members back.
    order = {ANONYMOUS: -0.6, AUTHENTICATED: -0.5, **ranks}
    for high in order:
        if only and high != only:
            continue
        lower = sorted((low for low in order if order[low] < order[high]), key=order.__getitem__)
        if high == ANONYMOUS:
            # A tier by address with no rows gets the anonymous ones. Under a challenge, all
            # anonymous callers share a rate that is meant to be the tightest.
            lower = [low for low in lower if low in rule.tiers and not rule.challenge]
        for low in reversed(lower):
            theirs = rule.limits_for(low)
            smaller = [row for row in rule.limits_for(high) if theirs and _is_less(row, theirs)]
            if smaller:
                yield _(
                    "Under rule “%(rule)s”, %(high)s gets %(less)s, which is less than the lower "
                    "tier %(low)s gets: %(more)s."
                ) % {
                    "rule": rule.name,
                    "high": tier_in_words(high),
                    "less": rate_of(smaller[0]),
                    "low": tier_in_words(low),
                    "more": ", ".join(map(rate_of, theirs)),
                }
                break


def warnings_for_tier(tier: str, rulebook: Rulebook) -> list[str]:
    rules = (rule for rule in rulebook.rules.values() if rule.mode is not Mode.OFF)
    return [each for rule in rules for each in warnings_for_rule(rule, ranks_in(rulebook), tier)]


def ranks_in(rulebook: Rulebook) -> Ranks:
    return {tier.name: tier.rank for tier in rulebook.tiers.values()}


def stored_ranks() -> Ranks:
    """The ranks in the database. Unlike the rulebook, it has an edit that is not committed yet."""
    return dict(Tier.objects.values_list("name", "rank"))


def _is_less(row: Limit, others: Sequence[Limit]) -> bool:
    """Whether this row admits less than a tier with the `others` can use."""
    if row.concurrent:
        return row.concurrent < min(other.concurrent or math.inf for other in others)
    if row.rate is None or row.overage:
        return False
    seconds = row.rate.period.seconds
    # Over a shorter time, a longer limit counts at its even pace, as its users can keep that up.
    paces = (o.rate.amount * seconds / o.rate.period.seconds for o in others if o.rate)
    return row.rate.amount < min(paces, default=math.inf)
