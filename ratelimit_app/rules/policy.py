"""An immutable set of rules, indexed for matching."""

from collections.abc import Collection, Iterable
from datetime import UTC, tzinfo
from functools import lru_cache
from typing import NamedTuple, TypeVar

from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.meters import Meter, meters_of
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.paths import PathTree, pattern_segments, readings_of, segments_of
from ratelimit_app.rules.rule import (
    ANONYMOUS,
    AUTHENTICATED,
    BUILT_IN_TIERS,
    FAILED_LOGINS,
    Mode,
    Rule,
    Tier,
)

T = TypeVar("T")
_MAX_CACHED_PATH = 200
_MAX_CACHED_PLANS = 4096


class View(NamedTuple):
    """The names under which a rule can cover a view."""

    names: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()


class Book(NamedTuple):
    """How the ledger keeps one rule's usage."""

    name: str
    counters: frozenset[str]  # Those of the rule's calendar quotas, in any tier.


class Plan:
    """The rules that apply to a request, and facts about them that are worked out once."""

    def __init__(
        self, rules: tuple[Rule, ...], zone: tzinfo = UTC, naming: Naming | None = None
    ) -> None:
        self.rules = rules
        self.names = tuple(rule.name for rule in rules)
        self.need = max((rule.need for rule in rules), default=Need.ADDRESS)
        parts = {part for rule in rules for part in rule.needed_parts}
        self.key_parts = frozenset(part.text for part in parts)
        self.request_parts = tuple(part for part in parts if part.kind.read)
        self.body_fields = tuple(part.name for part in parts if part.kind.reads_body)
        self.is_conditional = any(rule.only_with for rule in rules)
        self.needs_response = any(rule.needs_response for rule in rules)
        self.counts_logins = any(rule.count == FAILED_LOGINS for rule in rules)
        self.refusing_large_bodies = tuple(r.name for r in rules if r.refuses_large_bodies)
        self.holds_slots = any(limit.concurrent for rule in rules for limit in rule.limits)
        self.queues = any(limit.queues for rule in rules for limit in rule.limits)
        self.shedding = tuple(rule for rule in rules if rule.shed_load)
        self._guards = tuple(rule for rule in rules if rule.is_guard)
        self._zone = zone
        self._naming = naming or Naming()
        self._meters: dict[tuple[Rule, str, bool, int | None], tuple[Meter, ...]] = {}
        names = {rule: self._naming.in_ledger(rule) for rule in rules}
        self.books = {rule: self._book(rule, name) for rule, name in names.items() if name}

    def guards(self, known: Need) -> tuple[Rule, ...]:
        """The guards that can be decided when this much is known."""
        return tuple(rule for rule in self._guards if rule.need <= known)

    def meters(
        self, rule: Rule, tier: str, is_billed: bool = False, billing_day: int | None = None
    ) -> tuple[Meter, ...]:
        if (meters := self._meters.get(key := (rule, tier, is_billed, billing_day))) is None:
            meters = tuple(meters_of(rule, tier, self._zone, self._naming))
            if is_billed or billing_day:
                ledger = self.books[rule].name if is_billed else ""
                meters = tuple(meter.for_client(ledger, billing_day) for meter in meters)
            self._meters[key] = meters
        return meters

    def _book(self, rule: Rule, name: str) -> Book:
        meters = (m for tier in {row.tier for row in rule.limits} for m in self.meters(rule, tier))
        return Book(name, frozenset(meter.counter for meter in meters if meter.follows_calendar))


NO_RULES = Plan(())


class Policy:
    """A site's rules and tiers. It finds the rules that cover a request."""

    def __init__(
        self,
        rules: Iterable[Rule] = (),
        tiers: Iterable[Tier] = (),
        zone: tzinfo = UTC,
        languages: Collection[str] = (),
        naming: Naming | None = None,
    ) -> None:
        self.rules = {rule.name: rule for rule in rules}
        self.tiers = {tier.name: tier for tier in tiers}
        ranks = sorted({tier.rank for tier in self.tiers.values()})
        self._levels = {name: 2 + ranks.index(tier.rank) for name, tier in self.tiers.items()}
        self._levels |= {"": 0, ANONYMOUS: 0, AUTHENTICATED: 1}
        self.zone = zone
        self.languages = frozenset(languages)
        self.naming = naming = naming or Naming()
        self._paths: PathTree[Rule] = PathTree()
        self._excluded: PathTree[Rule] = PathTree()
        self._views: dict[str, list[Rule]] = {}
        self._scopes: dict[str, list[Rule]] = {}
        active = [rule for rule in self.rules.values() if rule.mode is not Mode.OFF]
        for rule in active:
            self._index(rule)
        self.adaptive = any(rule.adaptive for rule in active)
        self.sheds = any(rule.shed_load for rule in active)
        self.names_hosts = any(rule.hosts for rule in active)
        self.covers_views = bool(self._views or self._scopes)
        # These caches are dropped with the policy, when an edit replaces it.
        self.plan = lru_cache(maxsize=4096)(lambda rules: Plan(rules, zone, naming))
        self.plans_by_path: dict[tuple[str, str, str], Plan] = {}

    def _index(self, rule: Rule) -> None:
        for tree, patterns in ((self._paths, rule.paths), (self._excluded, rule.exclude)):
            for pattern in patterns:
                tree.add(pattern_segments(pattern, self.languages), rule)
        for index, names in ((self._views, rule.views), (self._scopes, rule.scopes)):
            for name in names:
                index.setdefault(name, []).append(rule)

    def match(
        self,
        method: str,
        spellings: Collection[str],
        view: View | None = None,
        host: str = "",
        at_edge: bool = False,
    ) -> Plan:
        """The rules of one layer that cover a request, given each way to spell its path."""
        covering = self.find(self._paths, spellings)
        if view:
            covering += [rule for name in view.names for rule in self._views.get(name, ())]
            covering += [rule for name in view.scopes for rule in self._scopes.get(name, ())]
        if not covering:
            return self.plan(())
        excluding = self.find(self._excluded, spellings)
        rules = {
            r.name: r
            for r in covering
            if r.edge == at_edge
            and r.covers_method(method)
            and r.covers_host(host)
            and r not in excluding
        }
        return self.plan(tuple([rules[name] for name in sorted(rules)]))

    def match_at_edge(self, method: str, raw_path: str, host: str) -> Plan:
        """The edge cannot know how the upstream reads a path, so each reading's rules apply."""
        plans = (self.match(method, (path,), None, host, True) for path in readings_of(raw_path))
        rules = {rule.name: rule for plan in plans for rule in plan.rules}
        return self.plan(tuple(rules[name] for name in sorted(rules)))

    def remember(self, request: tuple[str, str, str], plan: Plan) -> None:
        """Cache the plan of a method, path and host in `plans_by_path`."""
        if sum(map(len, request)) <= _MAX_CACHED_PATH:
            if len(self.plans_by_path) >= _MAX_CACHED_PLANS:
                self.plans_by_path.clear()
            self.plans_by_path[request] = plan

    def tier_named(self, name: str) -> str | None:
        """For a name that code gives. Code may still use the first name of a renamed tier."""
        if name in self.tiers or name in BUILT_IN_TIERS:
            return name
        return next((now for now, first in self.naming.tiers.items() if first == name), None)

    def level_of(self, tier: str) -> int:
        """Lower levels are shed first: anonymous, authenticated, then the site's tiers by rank."""
        return self._levels.get(tier, 1)

    def find(self, tree: PathTree[T], spellings: Iterable[str]) -> list[T]:
        found = []
        for path in spellings:
            segments = segments_of(path)
            found += tree.find(segments)
            if segments and segments[0] in self.languages:
                found += tree.find(segments, 1)
        return found
