"""All that follows from a Django request's method, host and path. It is worked out once."""

from typing import Any, NamedTuple

from django.http import HttpRequest
from django.urls import ResolverMatch

from ratelimit_app.frameworks import drf
from ratelimit_app.frameworks.django import routing
from ratelimit_app.request.route import Route, Routes
from ratelimit_app.rules.keys import Need


class Destination(NamedTuple):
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
        self.routes, self.host = routes, host
        self.method, self.path = request.method or "", request.path_info
        self.destination: Destination | None = None  # Found when it is first needed.
        self._spellings = routing.spellings(request)
        self.route = route = routes.of(
            routes.rulebook.match(self.method, self._spellings, None, host)
        )
        # Staff are exempt on our admin pages, so there every rule waits for the view.
        self.may_be_own_admin = "/ratelimit_app" in self.path or "/jsi18n/" in self.path
        self.earliest = Need.ADDRESS
        if route.may_be_decided_on_arrival and routes.rulebook.covers_views:
            # If the view has enforced rules too, all are decided in one call, when it is reached.
            whole = self.destination_of(routing.resolved(request)).route
            self.earliest = Need.VIEW if whole.enforced != route.enforced else Need.ADDRESS
        self.acts_on_arrival = route.may_act_at(Need.ADDRESS)

    def destination_of(self, match: ResolverMatch | None) -> Destination:
        func, view_name = (match.func, match.view_name) if match else (None, "")
        known = self.destination
        if known and known.func is func and known.view_name == view_name:
            return known
        route = self.route_of(match)
        is_own_admin = routing.is_own_admin(match)
        has_throttle = drf.will_run_throttle(func)
        needs_us_first = is_own_admin or route.has_rules_without_user or route.may_act_at(Need.VIEW)
        scopes = drf.scopes_of(func, self.method) if self.routes.rulebook.covers_scopes else ()
        about = (routing.name_of_view(match), scopes, is_own_admin, has_throttle)
        found = Destination(func, view_name, route, *about, has_throttle and not needs_us_first)
        self.destination = found
        return found

    def route_of(self, match: ResolverMatch | None, live_scopes: tuple[str, ...] = ()) -> Route:
        rulebook = self.routes.rulebook
        if not rulebook.covers_views:
            return self.route
        view = routing.view_of(match, self.method, live_scopes)
        return self.routes.of(rulebook.match(self.method, self._spellings, view, self.host))


def target_of(request: HttpRequest, routes: Routes) -> Target:
    state, path = vars(request), request.path_info
    host = routing.host_of(request) if routes.rulebook.names_hosts else ""
    # A request may have a URLconf of its own, and URLs may be translated.
    key = (request.method, path, host, state.get("urlconf"), state.get("LANGUAGE_CODE"))
    if (target := routes.by_path.get(key)) is None:
        target = Target(request, routes, host)
        routes.remember(key, target.method + path + host, target)
    return target
