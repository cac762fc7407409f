"""Ready-made rules, fitted to this site, for the admin's form to start from."""

from collections.abc import Callable
from itertools import chain, count

from django.http import HttpRequest

from ratelimit_app.features.challenge.preset import crowds_preset
from ratelimit_app.features.logins.preset import BY_ADDRESS, login_rules
from ratelimit_app.features.shedding.advice import shedding_preset
from ratelimit_app.features.suspects.preset import scanners_preset
from ratelimit_app.models.rules import Rule, Tier
from ratelimit_app.rules.rule import ANONYMOUS, MAX_LIMITS
from ratelimit_app.transfer.difference import Data

_MOST_PLANS = (MAX_LIMITS - 4) // 2


def _plans() -> Data:
    limits = [{"tier": ANONYMOUS, "rate": "20/minute"}, {"tier": ANONYMOUS, "rate": "200/day"}]
    limits += [{"rate": "60/minute"}, {"rate": "1000/day"}]
    tiers = list(Tier.objects.filter(rank__gte=0).order_by("rank", "name"))[-_MOST_PLANS:]
    ranks = sorted({tier.rank for tier in tiers})
    for tier in tiers:
        step = ranks.index(tier.rank) + 1
        # The first four steps multiply the rates. Each later step adds the fourth step's rates.
        steep = min(step, 4)
        times = max(1, step - 3)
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
    """One counter for all AI crawlers, since each of them comes from many networks."""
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


def asked_for(request: HttpRequest) -> list[Data]:
    """The rules of the preset that the link names."""
    make = PRESETS.get(request.GET.get("preset", ""))
    return make() if make else []


def free_name(name: str) -> str:
    """This name, with a number after it if a rule has it already."""
    numbered = (f"{name}-{number}" for number in count(2))
    return next(filter(_is_free, chain([name], numbered)))


def _is_free(name: str) -> bool:
    return not Rule.objects.filter(name__iexact=name).exists()


def companions(preset: list[Data], first: Data) -> list[Data]:
    """The preset's other rules that the site lacks, fitted to its first rule as that was saved."""
    rules = [dict(rule) for rule in preset[1:] if _is_free(rule["name"])]

    def is_for_same_account(rule: Data) -> bool:
        return rule.get("known_browsers", False) and set(rule["key"]) <= set(first.get("key", ()))

    for rule in rules:
        if "mode" in first:
            rule["mode"] = first["mode"]
        if rule["name"] == BY_ADDRESS or is_for_same_account(rule):
            rule["paths"] = list(dict.fromkeys([*rule["paths"], *first.get("paths", ())]))
    return rules
