"""Runs the requests in a log through the real engine, in memory, and reports what rules did."""

import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.core.exceptions import SuspiciousOperation
from django.http import HttpRequest, QueryDict
from django.utils import timezone, translation

from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.features.coverage.mistakes import coverage_warnings
from ratelimit_app.features.history.totals import FIGURES
from ratelimit_app.features.replay.accesslog import Hit
from ratelimit_app.features.replay.senders import Senders
from ratelimit_app.features.replay.sizing import Sizing
from ratelimit_app.frameworks.django import routing
from ratelimit_app.frameworks.django.incoming import RequestValues
from ratelimit_app.frameworks.django.target import Target
from ratelimit_app.process.snapshot import language_prefixes
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decide import ASYNC, decide
from ratelimit_app.request.engine import Clock, Engine
from ratelimit_app.request.route import Route, Routes
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import BY_ADDRESS, USER, Need
from ratelimit_app.rules.meters import MICROSECONDS
from ratelimit_app.rules.rule import ANONYMOUS, AUTHENTICATED, FAILED_LOGINS, REQUESTS, Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.memory import MemoryStore

_HARDEST_HIT = 5


class _LogClock(Clock):
    """A clock that shows the time of the current line of the log."""

    is_real = False
    now = 0

    def time(self) -> float:
        return self.now

    def sleep(self, seconds: float) -> None:
        pass  # A request that waits its turn does not hold up the next line.


@dataclass
class Result:
    """What one rule did to the requests in the log."""

    rule: Rule
    sizing: Sizing | None
    figures: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)  # By client, in words.

    def as_data(self) -> dict[str, Any]:
        suggested = self.sizing and self.sizing.suggestion()
        # A rule that counts statuses refuses a client whose bucket is full, whatever comes next.
        spare = self.rule.cost if self.rule.statuses else 0
        return {
            "hardest_hit": dict(self.refused.most_common(_HARDEST_HIT)),
            "clients_hit": len(self.refused),
            "suggestion": suggested and {"rate": str(suggested[0]), "burst": suggested[1] + spare},
            "caveats": [*coverage_warnings(self.rule), *_caveats(self.rule)],
        }


class Replay:
    """One run of some rules over a log."""

    def __init__(self, rules: Iterable[Rule], proxies: Proxies) -> None:
        active = [rule for rule in rules if rule.mode is not Mode.OFF]
        self.unjudged = {rule.name: why for rule in active if (why := _obstacle(rule))}
        judged = [rule for rule in active if rule.name not in self.unjudged]
        self.results = {rule.name: Result(rule, _sizing(rule)) for rule in judged}
        judged = [replace(rule, edge=False) for rule in judged]  # A log has only one layer.
        self._rulebook = Rulebook(judged, (), timezone.get_default_timezone(), language_prefixes())
        self._senders = Senders(proxies)
        self._clock = _LogClock()
        store = MemoryStore(lambda: self._clock.now * MICROSECONDS, sys.maxsize)
        self._engine = Engine(store, self._clock)
        self._engine.routes = Routes(self._rulebook)  # No feature takes part.
        self._covering = lru_cache(maxsize=20_000)(self._cover)

    def run(self, hits: Iterable[Hit]) -> dict[str, Any]:
        """The report. Raises ValueError if rules count by address, and the log hides addresses."""
        has_agents = has_referers = False
        for hit in hits:
            has_agents |= bool(hit.agent)
            has_referers |= bool(hit.referer)
            route, request = self._covering(hit.method, hit.path, hit.status in (301, 302))
            if route.rules:
                self._clock.now = hit.at
                self._decide(hit, route, request)
        if not has_agents:
            self._drop_rules_that_read("User-Agent")
        if not has_referers:
            self._drop_rules_that_read("Referer")
        by_address = any({*BY_ADDRESS, USER} & {*each.rule.key} for each in self.results.values())
        if by_address and (problem := self._senders.problem()):
            raise ValueError(problem)
        return {
            "rules": {n: {f: r.figures[f] for f in FIGURES} for n, r in self.results.items()},
            "details": {name: result.as_data() for name, result in self.results.items()},
            "unjudged": self.unjudged,
            "without_address": self._senders.without_address,
        }

    def _drop_rules_that_read(self, header: str) -> None:
        for name, result in list(self.results.items()):
            if f"header:{header}".lower() in (p.plain.lower() for p in result.rule.needed_parts):
                self.unjudged[name] = f"No line of this log has a {header}."
                del self.results[name]

    def _cover(self, method: str, path: str, was_redirected: bool) -> tuple[Route, HttpRequest]:
        """The route that covers this method and path, and a request that has only those."""
        request = HttpRequest()
        request.method = method
        request.path_info = path.removeprefix((settings.FORCE_SCRIPT_NAME or "").rstrip("/"))
        prefix = path[1:].partition("/")[0]
        language = prefix if prefix in self._rulebook.languages else None
        vars(request)["LANGUAGE_CODE"] = language
        with translation.override(language) if language else nullcontext():
            if was_redirected and routing.will_be_redirected(request):
                return self._engine.routes.of(()), request  # The redirected request pays.
            match = routing.resolved(request) if self._rulebook.covers_views else None
            route = Target(request, self._engine.routes, "").route_of(match)
            if route.steps[Need.VIEW]:  # They read the key's values.
                request.resolver_match = routing.resolved(request)
        return route, request

    def _decide(self, hit: Hit, route: Route, request: HttpRequest) -> None:
        engine = self._engine
        # nginx logs whatever name was sent, so it counts only where the site accepted it.
        user = "" if hit.status in (401, 403, 429) else hit.user
        tier = AUTHENTICATED if user else ANONYMOUS
        caller = Caller(self._senders.origin(hit), user or None, user, tier)
        ticket = Ticket(engine, caller)
        source = RequestValues(_filled(request, hit) if route.steps[Need.VIEW] else request)
        engine.drive(decide(ticket, route, source, ASYNC))
        decision = ticket.decision
        if hit.status >= ticket.lowest_counted_status:
            engine.drive(ticket.count(source, hit.status))
        for rule in ticket.rules:  # Without those that `only_with` has skipped.
            result = self.results[rule.name]
            if rule.name in decision.blocked_by or rule.name in decision.shadowed_by:
                result.figures["would_block" if rule.mode is Mode.SHADOW else "blocked"] += 1
                result.refused[caller.describe(rule.key)] += 1
            elif decision.allowed:
                result.figures["allowed"] += 1
            if result.sizing and (not rule.statuses or rule.counts_status(hit.status)):
                result.sizing.add(caller.client(rule.key), hit.at)


def _filled(bare: HttpRequest, hit: Hit) -> HttpRequest:
    request = copy(bare)
    request.META = {"HTTP_USER_AGENT": hit.agent, "HTTP_REFERER": hit.referer}
    with suppress(SuspiciousOperation):  # Too many parameters.
        request.GET = QueryDict(hit.query) if hit.query else bare.GET
    return request


def _obstacle(rule: Rule) -> str | None:
    """Why the rule cannot be judged from a log, if it cannot."""
    absent = [part.plain for part in rule.needed_parts if not part.is_in_logs]
    if not rule.covers_requests:
        return "It applies only where code names it."
    if not rule.limits:
        return "A log does not say when the site was overloaded."
    if absent:
        return f"A log does not have {absent[0]}."
    if rule.unit != REQUESTS:
        return f"A log does not say how many {rule.unit} a request has cost."
    if rule.hosts:
        return "A log does not say which host was asked."
    if rule.count == FAILED_LOGINS:
        return "A log does not say which logins failed."
    if any(limit.concurrent for limit in rule.limits):
        return "A log does not say how long requests were in flight."
    if USER in rule.only_with or rule.is_unlimited_for(ANONYMOUS):
        return "It limits only signed-in callers, and a log does not say who they are."
    return None


def _caveats(rule: Rule) -> Iterable[str]:
    if USER in rule.key or any(limit.tier for limit in rule.limits):
        yield (
            "A log cannot tell tiers, and names only Basic users: "
            "all other callers were judged as anonymous, by address."
        )
    if rule.adaptive:
        yield "A log does not have the load, so the limits were not tightened."
    if rule.shed_load:
        yield "A log does not have the load, so nothing was shed."


def _sizing(rule: Rule) -> Sizing | None:
    periods = [limit.rate.period for limit in rule.limits if limit.rate]
    return Sizing(min(periods, key=lambda period: period.seconds), rule.cost) if periods else None
