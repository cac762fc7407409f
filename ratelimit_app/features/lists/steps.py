"""What the allow and deny list and the overrides do to a request."""

from functools import partial

from ratelimit_app.features.address_lists.following import AddressLists, AddressMatch
from ratelimit_app.features.lists.entries import AccessList, ListAction
from ratelimit_app.features.lists.overrides import ActiveOverride, Overrides
from ratelimit_app.process.base import Process
from ratelimit_app.process.feature import Feature
from ratelimit_app.request.by_address import reject_caller
from ratelimit_app.request.caller import Address, Caller
from ratelimit_app.request.decision import Denial
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.base import Charge
from ratelimit_app.stores.steps import Steps


class Lists(Feature):
    """Applies the entries and overrides. A route gets its steps only if some could concern it."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.access = AccessList()
        self.overrides = Overrides()
        self._entries: object = None  # What `access` was made from.
        self._now = process.engine.clock.time

    def follow(self, rulebook: Rulebook) -> None:
        if (entries := rulebook.lists.get("access", ())) is not self._entries:
            self._entries = entries
            self.access = AccessList(entries, self.process.feature(AddressLists))
        rulebook.tier_by_address = self._tier_by_address if rulebook.address_lists else None
        # A keeper of release 0.3 also publishes top-ups here, as overrides with `extra` units.
        published = map(dict, rulebook.lists.get("overrides", ()))
        self.overrides = Overrides(ActiveOverride(**o) for o in published if not o.pop("extra", 0))

    def attach(self, route: Route) -> None:
        if self.overrides.may_concern(route.rules):
            route.key_parts |= self.overrides.kinds
            route.changes.append(partial(self._apply_overrides, route))
            until = self.overrides.need_caller_until
            if named := [r for r in route.rules if r.name in until and not r.is_guard]:
                route.postponers.append(lambda _: [r for r in named if until[r.name] > self._now()])
        if route.is_request and self.access.has_addresses:
            route.add_step(self._check_address)
        if route.is_request and self.access.users:
            route.key_parts |= self.access.kinds
            route.after_identifying.append(self._check_clients)
            # An allowed client must be recognised before any rule refuses it. A denied one need
            # not be, so a ban never gets a request authenticated that the rules would refuse.
            if self._lists_clients(ListAction.ALLOW):
                limits = [rule for rule in route.rules if not rule.is_guard]
                route.postponers.append(
                    lambda _: limits if self._lists_clients(ListAction.ALLOW) else ()
                )
            if route.rules or self._lists_clients(ListAction.DENY):
                route.caller_checks.append(partial(self._may_be_listed, route))

    def deciding(self, address: Address | None) -> AddressMatch | None:
        """The entry or named list that decides an address now, if any does."""
        return self.access.deciding(address, self._now())

    def tier_under(self, route: Route, rule: Rule, caller: Caller) -> str:
        """The caller's tier under one of the route's rules, which an override may have changed."""
        found = self.overrides.of(route, caller, self._now()) if self.overrides.all else {}
        return _tier_of(route, found.get(rule)) or caller.tier_under(rule.key)

    def _tier_by_address(self, caller: Caller) -> str:
        return _tier_in(self.deciding(caller.origin.address))

    def _lists_clients(self, verdict: ListAction) -> bool:
        return self.access.clients_listed_until[verdict] > self._now()

    def _may_be_listed(self, route: Route, ticket: Ticket, request: Incoming) -> bool:
        if route.rules and self._lists_clients(ListAction.ALLOW):
            return True
        is_worth_asking = bool(route.enforced) or request.has_credentials()
        return is_worth_asking and self._lists_clients(ListAction.DENY)

    def _check_address(self, ticket: Ticket, route: Route, request: Incoming) -> Steps[None] | None:
        match = self.access.deciding(ticket.caller.origin.address, self._now())
        ticket.caller.address_tier = _tier_in(match)
        if match and match.action == ListAction.DENY:
            return ticket.reject(Denial())
        return ticket.exempt() if match and match.action == ListAction.ALLOW else None

    def _check_clients(self, ticket: Ticket, route: Route, request: Incoming) -> Steps[None] | None:
        verdict = self.access.of_clients(ticket.caller.listed_as(), self._now())
        if verdict is ListAction.DENY and not request.signs_out():
            return reject_caller(ticket, route, request, Denial(is_of_client=True))
        return ticket.exempt() if verdict is ListAction.ALLOW else None

    def _apply_overrides(self, route: Route, caller: Caller, charges: list[Charge]) -> list[Charge]:
        if not (found := self.overrides.of(route, caller, self._now())):
            return charges
        changed = []
        for rule in route.rules:
            override = found.get(rule)
            client = caller.client(rule.key)
            meters = route.meters(rule, _tier_of(route, override) or caller.rows_under(rule))
            changed += [(m.scaled(override.multiplier) if override else m, client) for m in meters]
        return changed


def _tier_in(match: AddressMatch | None) -> str:
    return match.tier if match and match.action == "tier" else ""


def _tier_of(route: Route, override: ActiveOverride | None) -> str | None:
    # An override's tier may have been deleted.
    return route.rulebook.tier_named(override.tier) if override else None
