"""The preset "Protect login", fitted to the site's login routes."""

from typing import Any

from ratelimit_app.callers import api_keys
from ratelimit_app.callers.addresses import header_name
from ratelimit_app.features.coverage.logins import seen_logins
from ratelimit_app.features.logins.login_routes import LoginRoute, login_routes
from ratelimit_app.frameworks.code.inline import as_name
from ratelimit_app.rules.rule import FAILED_LOGINS

BY_ADDRESS = "login-by-address"


def login_rules() -> list[dict[str, Any]]:
    routes = _named_and_seen() or [LoginRoute("/accounts/login/", ["username"])]
    failures = {"methods": ["POST"], "count": FAILED_LOGINS}
    locks = {"lockout": ["1m", "5m", "1h"]}
    rules: list[dict[str, Any]] = []
    for field in dict.fromkeys(field for route in routes for field in route.fields):
        own = [route for route in routes if field in route.fields]
        part = f"field:{field}"
        suffix = f"-{field}" if rules else ""
        shared: dict[str, Any] = {"paths": [route.path for route in own], **failures}
        if not all(route.always_has_field for route in own):
            shared["only_with"] = [part]
        # Only with the address in the key, so that a stranger cannot lock a user out.
        strict = {"key": ["ip", part], "limits": [{"rate": "5/15 minutes"}], **locks}
        rules.append({"name": as_name(f"login{suffix}"), **shared, **strict})
        if field != "phone":  # A number's account cannot be looked up, so no browser is known.
            wide = {"key": [part], "known_browsers": True, "limits": [{"rate": "30/hour"}]}
            rules.append({"name": as_name(f"login-by-account{suffix}"), **shared, **wide})
    # An address that tries a few passwords on each of many accounts.
    by_address = {"name": BY_ADDRESS, "paths": [route.path for route in routes], "key": ["ip"]}
    rules.append(by_address | failures | locks | {"limits": [{"rate": "50/hour"}]})
    # Only requests with the header, so that a guesser shuts out no visitor at the same address.
    rules.append(_against_guessing("token-guessing", ["/**"], "header:Authorization"))
    if (header := api_keys.header()) and header != "HTTP_AUTHORIZATION":
        part = f"header:{header_name(header).title()}"
        rules.append(_against_guessing("key-guessing", ["/**"], part))
    if paths := [route.path for route in routes if route.checks_secrets]:
        # No `distinct`: a secret comes in a header or a field, so either could be a constant decoy.
        rules.append(_against_guessing("secret-guessing", paths))
    return rules


def _named_and_seen() -> list[LoginRoute]:
    """The logins that are known by their views or names, and those where one has failed."""
    found = {route.path: route for route in login_routes()}
    for seen in seen_logins():
        if not (known := found.setdefault(seen.path, seen)).is_sure:
            fields = list(dict.fromkeys(known.fields + seen.fields))
            found[seen.path] = known._replace(fields=fields)
    return list(found.values())


def _against_guessing(name: str, paths: list[str], *header: str) -> dict[str, Any]:
    return {
        "name": name,
        "paths": paths,
        **({"only_with": list(header), "distinct": list(header)} if header else {}),
        "key": ["ip"],
        "count": ["401"],
        "prefetch": True,
        "limits": [{"rate": "30/10 minutes"}],
    }
