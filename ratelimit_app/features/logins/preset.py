"""The preset "Protect login", fitted to the site's login routes."""

from typing import Any

from ratelimit_app.callers import api_keys
from ratelimit_app.callers.addresses import header_name
from ratelimit_app.features.logins.login_routes import LoginRoute, login_routes
from ratelimit_app.frameworks.code.inline import as_name
from ratelimit_app.rules.rule import FAILED_LOGINS

BY_ADDRESS = "login-by-address"


def login_rules() -> list[dict[str, Any]]:
    routes = login_routes() or [LoginRoute("/accounts/login/", ["username"])]
    failures = {"methods": ["POST"], "count": FAILED_LOGINS, "lockout": ["1m", "5m", "1h"]}
    rules: list[dict[str, Any]] = []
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


def _against_guessing(name: str, paths: list[str], *only_with: str) -> dict[str, Any]:
    return {
        "name": name,
        "paths": paths,
        **({"only_with": list(only_with)} if only_with else {}),
        "key": ["ip"],
        "count": ["401"],
        "prefetch": True,
        "limits": [{"rate": "30/10 minutes"}],
    }
