"""Each of the site's routes, the rules that cover it, and how far they protect it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from django.utils.translation import gettext as _

from ratelimit_app.conf import MIDDLEWARE, middleware_position
from ratelimit_app.features.coverage.in_code import handlers_of, rules_in_code
from ratelimit_app.features.coverage.logins import seen_logins
from ratelimit_app.features.logins.login_routes import login_routes
from ratelimit_app.frameworks import drf
from ratelimit_app.frameworks.django import routing
from ratelimit_app.frameworks.django.coverage import UrlRoute, covered_routes, site_routes
from ratelimit_app.rules.rule import BUILT_IN_TIERS, FAILED_LOGINS, REQUESTS, Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook


class Level(IntEnum):
    """How far a route is protected from a client who sends many ordinary requests."""

    UNPROTECTED = 0
    PARTLY = 1
    PROTECTED = 2


class Protection(NamedTuple):
    """What one rule does for one route."""

    rule: Rule
    level: Level = Level.PROTECTED
    gap: str = ""  # Why it does no more.

    def __str__(self) -> str:
        return f"{self.rule.name} ({self.gap})" if self.gap else self.rule.name


@dataclass
class RouteReport:
    """One route, with every rule that covers some of its requests or would if it were on."""

    route: UrlRoute
    is_login: bool
    covers: list[Protection] = field(default_factory=list)

    @property
    def rules(self) -> list[str]:
        return sorted({each.rule.name for each in self.covers if each.rule.mode is not Mode.OFF})

    @property
    def allows_guessing(self) -> bool:
        guards = (each for each in self.covers if each.rule.count == FAILED_LOGINS)
        return self.is_login and not any(each.level for each in guards)

    @property
    def level(self) -> Level:
        best = max((each.level for each in self.covers), default=Level.UNPROTECTED)
        return min(best, Level.PARTLY) if self.allows_guessing else best

    def add(self, rule: Rule, *gaps: tuple[Level, str]) -> None:
        found = [*gaps, *_gaps(rule, self)]
        self.covers.append(Protection(rule, *min(found, key=lambda gap: gap[0], default=())))


def coverage(rulebook: Rulebook) -> list[RouteReport]:
    """A report for each route, the least protected first."""
    by_pattern: dict[str, UrlRoute] = {}
    for route in site_routes():
        by_pattern.setdefault(route.pattern, route)  # Django serves the first that fits.
    routes = list(by_pattern.values())
    logins = {login.path for login in [*login_routes(), *seen_logins()]}
    rows = {id(route): RouteReport(route, path in logins) for path, route in by_pattern.items()}
    for rule in rulebook.rules.values():
        for route in covered_routes(rule, routes):
            rows[id(route)].add(rule, *_gaps_in_reach(rule, route, rulebook))
    for row in rows.values():
        for rule in rules_in_code(row.route.match.func, rulebook):
            row.add(rule)
    return sorted(rows.values(), key=_urgency)


def _urgency(row: RouteReport) -> tuple[int, ...]:
    """The order of the report. Among equals, logins come first and the admin's pages last."""
    return row.level, bool(row.rules), not row.is_login, "admin" in row.route.match.app_names


def _gaps_in_reach(rule: Rule, route: UrlRoute, rulebook: Rulebook) -> Iterator[tuple[Level, str]]:
    if rule.mode is Mode.OFF:
        return
    any_path = route.pattern.replace("**", "*/*")
    views = (routing.view_of(route.match, method) for method in handlers_of(route.match.func))
    if not any(rule in rulebook.covering((any_path,), view) for view in (None, *views)):
        yield Level.UNPROTECTED, _("only some of its paths")
    if rule.edge:
        yield Level.PARTLY, _("only at the edge")
    elif middleware_position(MIDDLEWARE) is None and not drf.will_run_throttle(route.match.func):
        yield Level.UNPROTECTED, _("needs the middleware")


def _gaps(rule: Rule, row: RouteReport) -> Iterator[tuple[Level, str]]:
    """Each reason why the rule does not fully protect the route, with the level that is left."""
    only = _("only %s")
    guards_login = row.is_login and rule.count == FAILED_LOGINS
    if rule.mode is Mode.OFF:
        yield Level.UNPROTECTED, _("off")
    if all(limit.unlimited for limit in rule.limits):
        yield Level.UNPROTECTED, _("only under overload") if rule.shed_load else _("unlimited")
    if rule.is_guard and not guards_login:
        level = Level.UNPROTECTED if rule.counts_only_failures else Level.PARTLY
        yield level, only % (", ".join(rule.statuses) or _("failed logins"))
    if rule.conditions and not guards_login:  # A client can choose not to meet a condition.
        parts = dict.fromkeys(entry.partition(" ")[0] for entry in rule.only_with)
        yield Level.UNPROTECTED, _("only with %s") % ", ".join(parts)
    if rule.mode is Mode.SHADOW:
        yield Level.UNPROTECTED, _("shadow mode")
    methods = ["POST"] if guards_login else list(handlers_of(row.route.match.func))
    if not all(map(rule.covers_method, methods)):
        level = Level.PARTLY if any(map(rule.covers_method, methods)) else Level.UNPROTECTED
        yield level, only % ", ".join(rule.methods)
    if rule.hosts:
        yield Level.PARTLY, only % ", ".join(rule.hosts)
    if rule.unit != REQUESTS:
        yield Level.PARTLY, only % rule.unit
    if unlimited := list(filter(rule.is_unlimited_for, BUILT_IN_TIERS)):
        yield Level.PARTLY, _("no limit for %s") % ", ".join(unlimited)
