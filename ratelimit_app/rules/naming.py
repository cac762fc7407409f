"""The names of counters. Quotas in progress are stored under them, so they must never change."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.limits import Limit
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.rule import REQUESTS, Mode, Rule
from ratelimit_app.rules.text import digest


@dataclass(frozen=True)
class Naming:
    """What the names of a site's counters depend on, besides the rule itself."""

    kinds: Collection[str] = ()  # The names in `KEYS` that are kinds of client.
    # Renamed rules and tiers go on counting under their first names.
    rules: Mapping[str, str] = field(default_factory=dict)
    tiers: Mapping[str, str] = field(default_factory=dict)

    def counter(self, rule: Rule, limit: Limit) -> str:
        tier = "" if self._follows_client(rule) else limit.tier
        return self._name(rule, rule.source, tier, limit)

    def lock(self, rule: Rule) -> str:
        # The mode is in the name, so that enforcing a shadow rule does not make its locks real.
        return digest(f"{rule.source} {self.of_rule(rule)} lock {rule.mode}", size=6)

    def line(self, rule: Rule) -> str:
        return _line(rule.source, self.of_rule(rule))

    def sharing_rows(self, rule: Rule, limit: Limit) -> list[Limit]:
        """The rows that use this row's counter, itself included."""
        if not self._follows_client(rule):
            return [limit]
        return [row for row in rule.limits if row.counter == limit.counter]

    def former_counter(self, rule: Rule, limit: Limit) -> str | None:
        """The counter under which this row's usage may have been kept before.

        Release 0.1 kept a counter for each tier, and so does a function in `KEYS` until it becomes
        a kind. Periods under a day are carried over only in the second case.
        """
        if limit.rate is None or (limit.rate.period.seconds < DAY and not self._has_kind(rule)):
            return None
        if rule.former_source:
            return self._name(rule, rule.former_source, "", limit)
        has_tier = limit.tier and self._follows_client(rule)
        return self._name(rule, rule.source, limit.tier, limit) if has_tier else None

    def in_ledger(self, rule: Rule) -> str | None:
        """The name under which the ledger keeps the rule's usage, or None if it keeps none."""
        if rule.mode is not Mode.ENFORCE or self.left_out_of_ledger(rule):
            return None
        # Rules in code may share a name. What follows "~" is not shown.
        return f"{rule.name}~{digest(str(rule.identity), 6)}" if rule.source else self.of_rule(rule)

    def left_out_of_ledger(self, rule: Rule) -> str | None:
        """The name of a field that keeps the rule out of the ledger, whatever its mode."""
        is_quota = any(row.rate and row.rate.period.seconds >= DAY for row in rule.limits)
        reasons = {
            "key": len(rule.key) != 1 or not self._follows_client(rule),
            "count": rule.counts_only_failures,
            "edge": rule.edge,
            "limits": not is_quota and rule.unit == REQUESTS,
        }
        return next((field for field, holds in reasons.items() if holds), None)

    def series(self, rule: Rule) -> str:
        """The name of what is learnt of a rule. It changes with what is counted, and for whom."""
        return digest(f"{self.of_rule(rule)} {rule.key} {rule.unit} {rule.count} {rule.cost}")

    def of_rule(self, rule: Rule) -> str:
        return rule.name if rule.source else self.rules.get(rule.name, rule.name)

    def _name(self, rule: Rule, source: str, tier: str, limit: Limit) -> str:
        tier = self.tiers.get(tier, tier)
        unit = "" if rule.unit == REQUESTS else f" {rule.unit}"
        return digest(f"{source} {self.of_rule(rule)} {tier} {limit.counter}{unit}", size=6)

    def _follows_client(self, rule: Rule) -> bool:
        """Whether usage belongs to the client, whatever its tier is."""
        return USER in rule.key or self._has_kind(rule)

    def _has_kind(self, rule: Rule) -> bool:
        return any(part in self.kinds for part in rule.key)


@lru_cache(maxsize=1024)
def _line(source: str, name: str) -> str:
    return digest(f"{source} {name} line", size=6)
