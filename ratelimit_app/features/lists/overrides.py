"""Temporary exceptions to the rules, for one client."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ratelimit_app.request.caller import Caller
from ratelimit_app.request.clients import ClientId
from ratelimit_app.request.route import Route
from ratelimit_app.rules.keys import IP, USER
from ratelimit_app.rules.rule import Rule


@dataclass(frozen=True)
class ActiveOverride:
    """Another tier or a multiplier for one client, until a given time."""

    clients: Collection[str]  # The names under which the client is counted, and its id if any.
    ends: float
    multiplier: float = 1
    tier: str = ""
    rules: Collection[str] = ()  # If empty, it applies to the client's own limits.
    for_user: bool = False  # Its client is a user, or another that needs authentication.

    def applies(self, rule: Rule, caller: Caller) -> bool:
        if self.rules:
            return rule.name in self.rules
        own = {caller.public_name(rule.key), *(caller.public_name((part,)) for part in rule.key)}
        return not rule.protects_login and not own.isdisjoint(self.clients)


class Overrides:
    """The overrides in force, indexed by client."""

    def __init__(self, overrides: Iterable[ActiveOverride] = ()) -> None:
        """The overrides come oldest first. Of several that apply to a rule, the newest wins."""
        self.all = list(overrides)
        self.by_client: dict[str, list[tuple[int, ActiveOverride]]] = {}
        # By rule name: until when an override for a signed-in client names that rule.
        self.need_caller_until: dict[str, float] = {}
        self.kinds: set[str] = set()  # The kinds of the clients whose overrides name rules.
        for order, override in enumerate(self.all):
            for client in override.clients:
                self.by_client.setdefault(client, []).append((order, override))
            if override.for_user and override.rules:
                for name in override.rules:
                    until = self.need_caller_until.get(name, 0)
                    self.need_caller_until[name] = max(until, override.ends)
                self.kinds.update(ClientId.parse(c).kind for c in override.clients if ":" in c)

    def may_concern(self, rules: Iterable[Rule]) -> bool:
        names = {rule.name for rule in rules}
        return bool(names) and any(not o.rules or not names.isdisjoint(o.rules) for o in self.all)

    def of(self, route: Route, caller: Caller, now: float) -> dict[Rule, ActiveOverride]:
        """The override that applies to this caller, for each rule that has one."""
        keys = {
            (USER,),
            (IP,),
            *((part,) for part in route.key_parts),
            *(r.key for r in route.rules),
        }
        names = [*map(caller.public_name, keys), *caller.client_ids()]
        found = dict(pair for name in names for pair in self.by_client.get(name, ()))
        return {
            rule: override
            for _, override in sorted(found.items())
            if override.ends > now
            for rule in route.rules
            if override.applies(rule, caller)
        }
