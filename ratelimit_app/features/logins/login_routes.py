"""The site's login routes, and the field that names the account on each."""

from contextlib import suppress
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model

from ratelimit_app.callers import allauth
from ratelimit_app.frameworks.django.coverage import UrlRoute, covered_routes, site_routes
from ratelimit_app.rules.keys import is_account_field
from ratelimit_app.rules.rule import FAILED_LOGINS, Rule

_LOGIN_VIEWS = {"LoginView", "ObtainAuthToken", "TokenObtainPairView", "TokenObtainSlidingView"}
_NINJA_JWT_LOGINS = {"token_obtain_pair", "token_obtain_sliding"}
_OAUTH_TOKEN_VIEW = "oauth2_provider.views.base.TokenView"


class LoginRoute(NamedTuple):
    """A route that checks passwords."""

    path: str
    fields: list[str]  # A client sends one of them.
    is_sure: bool = True  # False if the fields are a guess.
    checks_secrets: bool = False  # It answers a wrong client secret with 401, and sends no signal.

    @property
    def always_has_field(self) -> bool:
        return self.is_sure and len(self.fields) == 1


def login_routes(routes: list[UrlRoute] | None = None) -> list[LoginRoute]:
    """The routes that check passwords. Of several with one path, the first serves and is read."""
    first: dict[str, UrlRoute] = {}
    found: dict[str, LoginRoute] = {}
    for route in site_routes() if routes is None else routes:
        serving = first.setdefault(route.template, route)
        if _as_login(route) and (login := _as_login(serving, takes_logins=True)):
            found.setdefault(login.path, login)
    return list(found.values())


def wrong_fields(rule: Rule) -> list[LoginRoute]:
    """The login routes that a rule covers, and whose forms have none of the fields in its key."""
    names = {part.name for part in rule.body_parts}
    if rule.count != FAILED_LOGINS or not names:
        return []
    routes = site_routes()
    paths = {route.pattern for route in covered_routes(rule, routes)}
    covered = [route for route in login_routes(routes) if route.path in paths]
    return [route for route in covered if route.is_sure and names.isdisjoint(route.fields)]


def _as_login(route: UrlRoute, takes_logins: bool = False) -> LoginRoute | None:
    view = route.match.func
    view_class = getattr(view, "view_class", object)
    ancestors = view_class.__mro__
    path = route.pattern
    if any(f"{cls.__module__}.{cls.__name__}" == _OAUTH_TOKEN_VIEW for cls in ancestors):
        # Only the password grant has a username.
        return LoginRoute(path, ["username"], is_sure=False, checks_secrets=True)
    if fields := allauth.login_fields(view_class):
        return LoginRoute(path, fields)
    if route.match.url_name in _NINJA_JWT_LOGINS and view_class is object:
        return LoginRoute(path, [get_user_model().USERNAME_FIELD])
    is_named = takes_logins or route.match.url_name == "login"
    if not is_named and _LOGIN_VIEWS.isdisjoint(c.__name__ for c in ancestors):
        return None
    if site := getattr(view, "__self__", None):  # An admin site's own login.
        return LoginRoute(path, _account_fields(getattr(site, "login_form", None)) or ["username"])

    prefix = getattr(view_class, "login_prefix", "")  # Oscar's page has two forms.
    if prefix and (fields := _account_fields(getattr(view_class, "login_form_class", None))):
        return LoginRoute(path, [f"{prefix}-{name}" for name in fields])
    arguments = getattr(view, "view_initkwargs", {})
    declared = _declared_form(view_class, arguments)
    if fields := _account_fields(declared):
        if prefix := arguments.get("prefix", getattr(view_class, "prefix", "")):
            return LoginRoute(path, [f"{prefix}-{name}" for name in fields])
        # dj-rest-auth declares both fields, and allauth's settings say which it reads.
        allowed = allauth.login_methods() if len(fields) > 1 else None
        return LoginRoute(path, [name for name in fields if name in (allowed or fields)] or fields)
    if _field_names(declared):
        return None  # It takes no password. It may be a social login.
    guesses = dict.fromkeys([get_user_model().USERNAME_FIELD, "username", "email"])
    return LoginRoute(path, list(guesses), is_sure=False)


def _declared_form(view_class: Any, arguments: dict[str, Any]) -> Any:
    """The class of the view's form or serializer."""
    for method in ("get_form_class", "get_serializer_class"):
        with suppress(Exception):  # It may need a request.
            return getattr(view_class(**arguments), method)()
    return arguments.get("serializer_class", getattr(view_class, "serializer_class", None))


def _field_names(form_class: Any) -> list[str]:
    with suppress(Exception):
        return list(form_class().fields)
    return list(getattr(form_class, "base_fields", ()))


def _account_fields(form_class: Any) -> list[str]:
    names = _field_names(form_class)
    own = get_user_model().USERNAME_FIELD
    has_password = any("passw" in name.lower() for name in names)
    return [name for name in names if has_password and (name == own or is_account_field(name))]
