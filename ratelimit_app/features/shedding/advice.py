"""For the author of a rule that sheds load: warnings, the order of shedding, and the preset."""

import re
from itertools import groupby
from typing import Any

from django.utils.translation import gettext as _

from ratelimit_app.features.logins.login_routes import login_routes
from ratelimit_app.frameworks.django.coverage import UrlRoute, covered_routes, site_routes
from ratelimit_app.models.rules import Tier
from ratelimit_app.rules.rule import ANONYMOUS, AUTHENTICATED, Rule

_HEALTH_CHECK = re.compile(
    r"_?(health([-_]?check)?z?|ht|ping|up|read(yz?|iness)|live(z|ness)|metrics)"
)
_MOST_NAMED = 5


def _health_checks(routes: list[UrlRoute]) -> list[str]:
    """The routes that look like health checks or metrics, by their last segment or their name."""
    return [
        route.pattern
        for route in routes
        if _HEALTH_CHECK.fullmatch(route.pattern.rstrip("/").rpartition("/")[2])
        or getattr(route.match.func, "__module__", "") == "ratelimit_app.metrics"
        or _HEALTH_CHECK.fullmatch(route.name.rpartition(":")[2])
    ]


def shedding_warnings(rule: Rule) -> list[str]:
    """Warn of logins and health checks that the rule covers. Being anonymous, they go first."""
    if not rule.shed_load:
        return []
    routes = covered_routes(rule)
    warnings = []
    if logins := [route.path for route in login_routes(routes)]:
        text = _(
            "Rule “%(rule)s” sheds load, and covers a login: %(paths)s. A login is anonymous, so "
            "under overload customers cannot sign in. Add it to “Except paths”."
        )
        warnings.append(text % {"rule": rule.name, "paths": ", ".join(logins[:_MOST_NAMED])})
    if checks := _health_checks(routes):
        text = _(
            "Rule “%(rule)s” sheds load, and covers what looks like a health check: %(paths)s. "
            "If that is shed, the server seems to be down. Add it to “Except paths”."
        )
        warnings.append(text % {"rule": rule.name, "paths": ", ".join(checks[:_MOST_NAMED])})
    elif not rule.exclude:
        text = _(
            "Rule “%s” sheds load. If it covers a health check, add that path to “Except paths”: "
            "health checks are anonymous, and would be shed first."
        )
        warnings.append(text % rule.name)
    return warnings


def order_of_shedding() -> list[list[str]]:
    """Groups of tiers, from the first to be shed to the last."""
    tiers = Tier.objects.order_by("rank", "name")
    ranked = ([tier.name for tier in own] for _, own in groupby(tiers, lambda tier: tier.rank))
    return [[ANONYMOUS], [AUTHENTICATED], *ranked]


def shedding_preset() -> dict[str, Any]:
    rule = {"name": "overload", "paths": ["/**"], "shed_load": True, "limits": []}
    logins = [route.path for route in login_routes()]
    return rule | {"exclude": logins + _health_checks(site_routes())}
