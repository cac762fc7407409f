"""Ready-made rules, fitted to this site, for the admin's form to start from."""

from collections.abc import Callable
from itertools import chain, count
from typing import Any

from ratelimit_app.callers import api_keys
from ratelimit_app.callers.addresses import header_name
from ratelimit_app.features.logins.login_routes import LoginRoute, login_routes
from ratelimit_app.features.shedding.advice import health_checks
from ratelimit_app.frameworks.code.inline import as_name
from ratelimit_app.models.rules import Rule, Tier
from ratelimit_app.rules.rule import ANONYMOUS, FAILED_LOGINS

Data = dict[str, Any]

BY_ADDRESS = "login-by-address"


def _login() -> list[Data]:
    routes = login_routes() or [LoginRoute("/accounts/login/", ["username"])]
    failures = {"methods": ["POST"], "count": FAILED_LOGINS, "lockout": ["1m", "5m", "1h"]}
    rules: list[Data] = []
    # By account and address, so that a stranger cannot lock a user out. One rule for each field.
    for field in dict.fromkeys(field for route in routes for field in route.fields):
        own = [route for route in routes if field in route.fields]
        is_optional = not all(route.always_has_field for route in own)
        rules.append(
            {
                "name": as_name(f"login-{field}") if rules else "login",
                "paths": [route.path for route in own],
                "key": ["ip", f"field:{field}"],
                **({"only_with": [f"field:{field}"]} if is_optional else {}),
                **failures,
                "limits": [{"rate": "5/15 minutes"}],
            }
        )
    # An address that tries a few passwords on each of many accounts.
    by_address = {"name": BY_ADDRESS, "paths": [route.path for route in routes], "key": ["ip"]}
    rules.append(by_address | failures | {"limits": [{"rate": "50/hour"}]})
    # Only requests with the header, so that a guesser shuts out no visitor at the same address.
    rules.append(_against_guessing("token-guessing", ["/**"], "header:Authorization"))
    if (header := api_keys.header()) and header != "HTTP_AUTHORIZATION":
        part = f"header:{header_name(header).title()}"
        rules.append(_against_guessing("key-guessing", ["/**"], part))
    if paths := [route.path for route in routes if route.checks_secrets]:
        rules.append(_against_guessing("secret-guessing", paths))
    return rules


def _against_guessing(name: str, paths: list[str], *only_with: str) -> Data:
    return {
        "name": name,
        "paths": paths,
        **({"only_with": list(only_with)} if only_with else {}),
        "key": ["ip"],
        "count": ["401"],
        "limits": [{"rate": "30/10 minutes"}],
    }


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


def _overload() -> Data:
    rule = {"name": "overload", "paths": ["/**"], "shed_load": True, "limits": []}
    return rule | {"exclude": [route.path for route in login_routes()] + health_checks()}


# A preset's first rule fills in the form. The others are saved with it.
PRESETS: dict[str, Callable[[], list[Data]]] = {
    "login": _login,
    "api": lambda: [_plans()],
    "scanners": lambda: [_scanners()],
    "overload": lambda: [_overload()],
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
