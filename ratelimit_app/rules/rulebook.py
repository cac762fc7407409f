"""All that a site enforces, indexed for matching."""

from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from datetime import UTC, tzinfo
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.paths import PathTree, pattern_segments, readings_of, segments_of
from ratelimit_app.rules.rule import (
    ANONYMOUS,
    AUTHENTICATED,
    BUILT_IN_TIERS,
    Mode,
    Rule,
    Tier,
)

T = TypeVar("T")


class View(NamedTuple):
    """The names under which a rule can cover a view."""

    names: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()


class Rulebook:
    """A site's rules, tiers and lists. It never changes: an edit makes a new one."""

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
        self.naming = naming or Naming()
        self.lists: Mapping[str, list[Any]] = {}  # Plain data, by name. A feature reads each.
        self.address_lists: Mapping[str, Any] = {}  # The named lists, without their networks.
        self.tier_by_address: Callable[[Any], str] | None = None  # For a caller. A feature sets it.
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
        self.covers_scopes = bool(self._scopes)

    def with_lists(self, lists: Mapping[str, list[Any]]) -> "Rulebook":
        other = copy(self)
        other.lists = lists
        return other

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
    ) -> tuple[Rule, ...]:
        """The rules that cover a request, given each way to spell its path."""
        return _in_order(
            rule
            for rule in self.covering(spellings, view)
            if rule.edge == at_edge and rule.covers_method(method) and rule.covers_host(host)
        )

    def covering(self, spellings: Collection[str], view: View | None) -> list[Rule]:
        """The rules for a path or its view, whatever their methods, hosts and `edge`."""
        found = self.find(self._paths, spellings)
        if view:
            found += [rule for name in view.names for rule in self._views.get(name, ())]
            found += [rule for name in view.scopes for rule in self._scopes.get(name, ())]
        excluding = self.find(self._excluded, spellings) if found else ()
        return [rule for rule in found if rule not in excluding] if excluding else found

    def match_at_edge(self, method: str, raw_path: str, host: str) -> tuple[Rule, ...]:
        """The edge's rules for every reading of a path, since the upstream's is not known."""
        found = (self.match(method, (path,), None, host, True) for path in readings_of(raw_path))
        return _in_order(rule for each in found for rule in each)

    def tier_named(self, name: str) -> str | None:
        """The tier that code means by a name, which may be the first name of a renamed tier."""
        if name in self.tiers or name in BUILT_IN_TIERS:
            return name
        return next((now for now, first in self.naming.tiers.items() if first == name), None)

    def level_of(self, tier: str) -> int:
        """A tier's place in the order of shedding: anonymous, authenticated, then by rank."""
        return self._levels.get(tier, 1)

    def find(self, tree: PathTree[T], spellings: Iterable[str]) -> list[T]:
        found = []
        for path in spellings:
            segments = segments_of(path)
            found += tree.find(segments)
            if segments and segments[0] in self.languages:
                found += tree.find(segments, 1)
        return found


def _in_order(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    """The rules by name, without repeats."""
    return tuple(sorted(set(rules), key=attrgetter("name")))
