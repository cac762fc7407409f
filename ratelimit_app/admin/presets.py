"""Ready-made rules, fitted to this site, for the admin's form to start from."""

from collections.abc import Callable
from itertools import chain, count
from typing import Any

from ratelimit_app.features.logins.preset import BY_ADDRESS, login_rules
from ratelimit_app.features.shedding.advice import shedding_preset
from ratelimit_app.models.rules import Rule, Tier
from ratelimit_app.rules.rule import ANONYMOUS

Data = dict[str, Any]


def _plans() -> Data:
    limits = [{"tier": ANONYMOUS, "rate": "20/minute"}, {"tier": ANONYMOUS, "rate": "200/day"}]
    limits += [{"rate": "60/minute"}, {"rate": "1000/day"}]
    for step, tier in enumerate(Tier.objects.order_by("rank", "name")[:4], 1):
        rates = f"{60 * 5**step}/minute", f"{1000 * 10**step}/day"
        limits += [{"tier": tier.name, "rate": rate} for rate in rates]
    return {"name": "api", "paths": ["/api/**"], "limits": limits}


def _scanners() -> Data:
    return {
        "name": "scanners",
        "paths": ["/**"],
        "key": ["ip"],
        "count": ["404"],
        "lockout": ["10m", "1h", "1d"],
        "limits": [{"rate": "60/10 minutes"}],
    }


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
    "scanners": lambda: [_scanners()],
    "crawlers": lambda: [_crawlers()],
    "overload": lambda: [shedding_preset()],
}


def free_name(name: str) -> str:
    taken = {each.lower() for each in Rule.objects.values_list("name", flat=True)}
    return next(n for n in chain([name], (f"{name}-{n}" for n in count(2))) if n not in taken)


def companions(preset: list[Data], first: Data) -> list[Data]:
    """The preset's other rules that the site lacks, fitted to its first rule as that was saved."""
    taken = {name.lower() for name in Rule.objects.values_list("name", flat=True)}
    rules = [dict(rule) for rule in preset[1:] if rule["name"] not in taken]
    for rule in rules:
        if "mode" in first:
            rule["mode"] = first["mode"]
        if rule["name"] == BY_ADDRESS:
            rule["paths"] = list(dict.fromkeys([*rule["paths"], *first.get("paths", ())]))
    return rules
