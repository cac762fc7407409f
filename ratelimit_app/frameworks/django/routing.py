"""What the URLconf says of a request."""

import re
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.core.exceptions import DisallowedHost
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponseBase
from django.urls import NoReverseMatch, Resolver404, ResolverMatch, resolve, reverse
from django.utils.encoding import escape_uri_path
from django.utils.translation import get_language

from ratelimit_app.conf import middleware_position
from ratelimit_app.frameworks import drf
from ratelimit_app.rules.hosts import host_name
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import View

_MAX_CACHED_PATH = 200
_LOGOUT = re.compile(r"(?i)(log|sign)[_-]?out(view)?\b")


def resolved(request: HttpRequest, path: str | None = None) -> ResolverMatch | None:
    """The view for the request's path, or for another one. None if there is no such view."""
    if path is None and request.resolver_match:
        return request.resolver_match
    path = path or request.path_info
    look_up = _resolve_cached if len(path) <= _MAX_CACHED_PATH else resolve_in
    # The language is in the cache's key, because URLs may be translated.
    return look_up(getattr(request, "urlconf", None), path, getattr(request, "LANGUAGE_CODE", None))


def resolve_in(urlconf: Any, path: str, language: str | None = None) -> ResolverMatch | None:
    try:
        return resolve(path, urlconf)
    except Resolver404:
        return None


_resolve_cached = lru_cache(maxsize=1024)(resolve_in)


def is_narrowed_to(rule: Rule, request: HttpRequest) -> bool:
    """Whether the rule's methods and hosts include this request's. Its paths do not count."""
    is_its_host = not rule.hosts or rule.covers_host(host_of(request))
    return is_its_host and rule.covers_method(request.method or "")


def host_of(request: HttpRequest) -> str:
    try:
        return host_name(request.get_host())
    except (DisallowedHost, KeyError):  # Django refuses a host only where something asks for it.
        return host_name(request.META.get("HTTP_HOST", ""))


def spellings(request: HttpRequest) -> tuple[str, ...]:
    """The path, and the path without its DRF format suffix if that is what it ends in."""
    path = request.path_info
    if "." not in path:
        return (path,)
    stem, _, suffix = path.rstrip("/").rpartition(".")
    match = "/" not in suffix and resolved(request)
    return (path, stem) if match and drf.has_format_suffix(match, suffix) else (path,)


def view_of(match: ResolverMatch | None, method: str, live_scopes: tuple[str, ...] = ()) -> View:
    if match is None:
        return View()
    by_app = ":".join([*match.app_names, match.url_name or ""])
    return View((match.view_name, by_app), drf.scopes_of(match.func, method) + live_scopes)


def name_of_view(match: ResolverMatch | None) -> str:
    """The name under which a view is counted: its URL name, or else its pattern."""
    if match is None:
        return ""
    return match.view_name if match.url_name else f"/{match.route}"


def is_own_admin(match: ResolverMatch | None) -> bool:
    if match is None or "admin" not in match.app_names:
        return False
    if match.url_name == "app_list":
        return match.kwargs.get("app_label") == "ratelimit_app"
    # Every admin page loads `jsi18n`, and its scripts fail without.
    return (match.url_name or "").startswith(("ratelimit_app_", "jsi18n"))


def is_logout(match: ResolverMatch | None) -> bool:
    view = match and getattr(match.func, "view_class", object).__name__
    return bool(match and _LOGOUT.search(f"{match.url_name} {view}"))


def logout_url(request: HttpRequest) -> str:
    """The site's URL for logging out, if it has a usual name. Only staff get the admin's."""
    is_staff = getattr(getattr(request, "user", None), "is_staff", False)
    for name in ("logout", "account_logout", "customer:logout", *(["admin:logout"] * is_staff)):
        with suppress(NoReverseMatch):
            return reverse(name, getattr(request, "urlconf", None))
    return ""


def redirects_to_same_view(request: HttpRequest, response: HttpResponseBase) -> bool:
    """Whether Django sends the client to the same path with a slash or a language added."""
    status = response.status_code
    if status == 301 and response.get("Location", "").partition("?")[0] == (
        f"{escape_uri_path(request.path)}/"
    ):
        return True
    # The middleware that redirects usually stands above ours, so we see the 404 that it replaces.
    return status in (302, 404) and will_be_redirected(request)


def will_be_redirected(request: HttpRequest) -> bool:
    """Whether no view has this path, but Django's middleware will find one that nearly has."""
    if resolved(request):
        return False
    path = request.path_info
    adds_slash = settings.APPEND_SLASH and not path.endswith("/")
    paths = [f"{path}/"] if adds_slash and _installed("common.CommonMiddleware") else []
    urlconf = getattr(request, "urlconf", settings.ROOT_URLCONF)
    if _installed("locale.LocaleMiddleware") and all(is_language_prefix_patterns_used(urlconf)):
        paths += [f"/{get_language()}{path}", f"/{get_language()}{path}{'/' * adds_slash}"]
    return any(resolved(request, other) for other in paths)


@cache
def _installed(middleware: str) -> bool:
    return middleware_position(f"django.middleware.{middleware}") is not None


@receiver(setting_changed)
def _forget(**kwargs: Any) -> None:
    _resolve_cached.cache_clear()
    _installed.cache_clear()
