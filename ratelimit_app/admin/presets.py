"""Ready-made rules, fitted to this site, for the admin's form to start from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from typing import Any

from django.db import transaction
from django.http import HttpRequest

from ratelimit_app.features.challenge.preset import SEARCH_ENGINES, crowds_preset
from ratelimit_app.features.logins.preset import BY_ADDRESS, login_rules
from ratelimit_app.features.shedding.advice import shedding_preset
from ratelimit_app.features.suspects.preset import scanners_preset
from ratelimit_app.models.database import primary
from ratelimit_app.models.rules import Rule, Tier
from ratelimit_app.rules.rule import ANONYMOUS, MAX_LIMITS

Data = dict[str, Any]
_MOST_PLANS = (MAX_LIMITS - 4) // 2


def _plans() -> Data:
    limits = [{"tier": ANONYMOUS, "rate": "20/minute"}, {"tier": ANONYMOUS, "rate": "200/day"}]
    limits += [{"rate": "60/minute"}, {"rate": "1000/day"}]
    tiers = list(Tier.objects.filter(rank__gte=0).order_by("rank", "name"))[-_MOST_PLANS:]
    ranks = sorted({tier.rank for tier in tiers})
    for tier in tiers:
        step = ranks.index(tier.rank) + 1
        # After the fourth step, each adds as much as the fourth has.
        steep, times = min(step, 4), max(1, step - 3)
        rates = f"{60 * 5**steep * times}/minute", f"{1000 * 10**steep * times}/day"
        limits += [{"tier": tier.name, "rate": rate} for rate in rates]
    # In shadow mode, because a client whose key we cannot read would count as anonymous.
    return {"name": "api", "mode": "shadow", "paths": ["/api/**"], "limits": limits}


# The names that their operators publish. Google-Extended and the like appear only in robots.txt.
_AI_CRAWLERS = (
    *("GPTBot", "OAI-SearchBot", "ClaudeBot", "Claude-SearchBot", "PerplexityBot", "CCBot"),
    *("Bytespider", "Amazonbot", "meta-externalagent", "Diffbot", "cohere-training-data-crawler"),
)


def _crawlers() -> Data:
    """A crawler comes from many networks, so only one counter for all of them bounds the load."""
    return {
        "name": "ai-crawlers",
        "mode": "shadow",
        "paths": ["/**"],
        "exclude": ["/robots.txt"],
        "only_with": [f"header:User-Agent = *{name}*" for name in _AI_CRAWLERS],
        "key": ["global"],
        "limits": [{"rate": "60/minute", "burst": 20}],
    }


# A preset's first rule fills in the form. The others are saved with it.
PRESETS: dict[str, Callable[[], list[Data]]] = {
    "login": login_rules,
    "api": lambda: [_plans()],
    "scanners": lambda: [scanners_preset()],
    "crawlers": lambda: [_crawlers()],
    "crowds": crowds_preset,
    "overload": lambda: [shedding_preset()],
}


@contextmanager
def tier_on_trial(request: HttpRequest) -> Iterator[None]:
    """Add the tier of search engines if a posted form names it. It stays if a rule then uses it."""
    is_named = any(k.endswith("-tier") and v == SEARCH_ENGINES for k, v in request.POST.items())
    may_add = is_named and request.user.has_perm("ratelimit_app.add_tier")
    if not may_add or Tier.objects.using(primary()).filter(name=SEARCH_ENGINES).exists():
        yield
        return
    with transaction.atomic(primary()):
        Tier.objects.create(name=SEARCH_ENGINES, rank=-1)  # It is no plan that customers buy.
        yield
        is_used = Rule.objects.using(primary()).filter(limits__tier=SEARCH_ENGINES).exists()
        transaction.set_rollback(not is_used, primary())


def free_name(name: str) -> str:
    taken = {each.lower() for each in Rule.objects.values_list("name", flat=True)}
    return next(n for n in chain([name], (f"{name}-{n}" for n in count(2))) if n not in taken)


def companions(preset: list[Data], first: Data) -> list[Data]:
    """The preset's other rules that the site lacks, fitted to its first rule as that was saved."""
    taken = {name.lower() for name in Rule.objects.values_list("name", flat=True)}
    rules = [dict(rule) for rule in preset[1:] if rule["name"] not in taken]

    def is_for_same_account(rule: Data) -> bool:
        return rule.get("known_browsers", False) and set(rule["key"]) <= set(first.get("key", ()))

    for rule in rules:
        if "mode" in first:
            rule["mode"] = first["mode"]
        if rule["name"] == BY_ADDRESS or is_for_same_account(rule):
            rule["paths"] = list(dict.fromkeys([*rule["paths"], *first.get("paths", ())]))
    return rules
