"""All that follows from a Django request's method, host and path. It is worked out once."""

from dataclasses import dataclass
from typing import Any

from django.http import HttpRequest
from django.urls import ResolverMatch

from ratelimit_app.frameworks import drf
from ratelimit_app.frameworks.django import routing
from ratelimit_app.request.route import Route, Routes
from ratelimit_app.rules.keys import Need


@dataclass(slots=True)
class Destination:
    """The view that a target leads to, and its whole route: by path, view name and scope."""

    func: Any  # None if the URL is unknown.
    view_name: str
    route: Route
    name: str  # Under which its requests are counted.
    scopes: tuple[str, ...]
    is_own_admin: bool
    has_throttle: bool
    leaves_all_to_throttle: bool


class Target:
    """One method, host and path. Its requests share it until the rulebook changes."""

    def __init__(self, request: HttpRequest, routes: Routes, host: str) -> None:
        self.routes = routes
        self.host = host
        self.method = request.method or ""
        self.path = request.path_info
        self.destination: Destination | None = None  # Found when it is first needed.
        self._spellings = routing.spellings(request)
        route = routes.of(routes.rulebook.match(self.method, self._spellings, None, host))
        self.route = route
        # Staff are exempt on our admin pages, so there every rule waits for the view.
        self.may_be_own_admin = "/ratelimit_app" in self.path or "/jsi18n/" in self.path
        self.earliest = Need.ADDRESS
        if routes.rulebook.covers_views and _may_be_decided_on_arrival(route):
            # If the view has enforced rules too, all are decided in one call, when it is reached.
            whole = self.destination_of(routing.resolved(request)).route
            self.earliest = Need.VIEW if whole.enforced != route.enforced else Need.ADDRESS
        self.acts_on_arrival = route.first_point is Need.ADDRESS

    def destination_of(self, match: ResolverMatch | None) -> Destination:
        func = match.func if match else None
        view_name = match.view_name if match else ""
        known = self.destination
        if known and known.func is func and known.view_name == view_name:
            return known
        route = self.route_of(match)
        is_own_admin = routing.is_own_admin(match)
        has_throttle = drf.will_run_throttle(func)
        needs_us_first = route.has_rules_without_user or route.first_point < Need.USER
        self.destination = found = Destination(
            func=func,
            view_name=view_name,
            route=route,
            name=routing.name_of_view(match),
            scopes=drf.scopes_of(func, self.method) if self.routes.rulebook.covers_scopes else (),
            is_own_admin=is_own_admin,
            has_throttle=has_throttle,
            leaves_all_to_throttle=has_throttle and not (is_own_admin or needs_us_first),
        )
        return found

    def route_of(self, match: ResolverMatch | None, live_scopes: tuple[str, ...] = ()) -> Route:
        rulebook = self.routes.rulebook
        if not rulebook.covers_views:
            return self.route
        view = routing.view_of(match, self.method, live_scopes)
        return self.routes.of(rulebook.match(self.method, self._spellings, view, self.host))


def target_of(request: HttpRequest, routes: Routes) -> Target:
    """The request's target, from the cache if it is there."""
    path = request.path_info
    host = routing.host_of(request) if routes.rulebook.names_hosts else ""
    # A request may have a URLconf of its own, and URLs may be translated.
    urlconf = getattr(request, "urlconf", None)
    key = (request.method, path, host, urlconf, getattr(request, "LANGUAGE_CODE", None))
    if (target := routes.by_path.get(key)) is None:
        target = Target(request, routes, host)
        routes.remember(key, target.method + path + host, target)
    return target


def _may_be_decided_on_arrival(route: Route) -> bool:
    return any(rule.need is Need.ADDRESS and not rule.is_guard for rule in route.enforced)
