"""Compiled routes. All that depends only on a request's rules is worked out here, once."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ratelimit_app.request import body_calls
from ratelimit_app.request.caller import Caller, value_client
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.rules.keys import IP, KeyPart, Need, key_part
from ratelimit_app.rules.meters import Meter, meters_of
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.base import Charge
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.steps import Steps

if TYPE_CHECKING:
    from ratelimit_app.request.ticket import Ticket

# A step that has nothing to wait for can be a plain function.
Step = Callable[["Ticket", "Route", Incoming], Steps[None] | tuple[()] | None]
Attach = Callable[["Route"], None]

_BY_ADDRESS = (IP,)
_MAX_ROUTES = 4096
_MAX_STAGES = 256  # Of one route. Clients choose which of its conditions they meet.
_MAX_PATHS = 4096
_MAX_PATH_LENGTH = 200


class Stage(NamedTuple):
    """A route's unpaid rules at one point of a request: those due now, and those that wait."""

    due: "Route"
    later: "Route"
    needs_caller: bool


class Route:
    """Some rules that apply together, and the steps that features have attached to them."""

    is_idle = True  # Its requests need no work at all.

    def __init__(self, rules: tuple[Rule, ...], routes: "Routes", is_request: bool) -> None:
        """`is_request` is False where code asks about a key. Lists and shedding then stay out."""
        self.rules = rules
        self.rulebook = routes.rulebook
        self.is_request = is_request
        self.enforced = tuple(rule for rule in rules if rule.is_enforced)
        self.key_parts = {part.text for rule in rules for part in rule.needed_parts}
        self.holds_slots = any(limit.concurrent for rule in rules for limit in rule.limits)
        self.always_needs_caller = any(r.need is Need.USER and not r.only_with for r in rules)
        self.has_rules_without_user = any(r.limits and r.need < Need.USER for r in self.enforced)
        self.mixes_address_and_user = (
            is_request
            and any(rule.is_by_address for rule in self.enforced)
            and any(rule.need is Need.USER for rule in self.enforced)
        )
        self.needs_response = any(rule.needs_response for rule in rules)
        self.tests_only_suspects = is_request and any(r.tests_only_suspects for r in rules)
        self.queues = any(limit.queues for rule in rules for limit in rule.limits)
        # Whether anything can be done once the view is known that could not be done on arrival.
        self.needs_view = any(p.kind.need is Need.VIEW for r in rules for p in r.needed_parts)

        # Features add to these lists, which are given here in the order of their use.
        # 1. The steps of each point: those from `add_step`, and then reading the key's values and
        #    `after_reading`. At the last point, identifying the caller and `after_identifying`.
        self.steps: dict[Need, list[Step]] = {point: [] for point in Need}
        self.after_reading: list[Step] = []
        # Each says whether to identify the caller, though no rule depends on who that is.
        self.caller_checks: list[Callable[[Ticket, Incoming], bool]] = []
        self.after_identifying: list[Step] = []
        # 2. Each gives rules that must wait for the caller just now, though their keys do not.
        self.postponers: list[Callable[[Ticket], Collection[Rule]]] = []
        # 3. The rules that are due are paid for.
        self.before_spending: list[Step] = []
        self.changes: list[Callable[[Caller, list[Charge]], list[Charge]]] = []
        self.after_spending: list[Step] = []

        self._routes = routes
        self._with_limits = tuple(rule for rule in rules if rule.limits)
        self._meters: dict[tuple[Rule, str], tuple[Meter, ...]] = {}
        self._stages: Cache[Hashable, Stage] = Cache(_MAX_STAGES)

    def add_step(self, step: Step, since: Need = Need.ADDRESS) -> None:
        """Run a step before the caller is identified, at each point from `since` on."""
        self.needs_view |= since is Need.VIEW
        for point in Need:
            if point >= since:
                self.steps[point].append(step)

    def stage(self, ticket: "Ticket", known: Need) -> Stage:
        """Which rules to apply when this much of the request is known, and which wait."""
        postponed: tuple[Rule, ...] = ()
        if ticket.may_postpone:
            for postpone in self.postponers:
                postponed += tuple(postpone(ticket))
        key = (known, ticket.earliest, postponed, ticket.rules, ticket.caller.lacks)
        if (stage := self._stages.get(key)) is None:
            self._stages[key] = stage = self._divide(*key)
        return stage

    @cached_property
    def first_point(self) -> Need:
        """How much of a request must be known before `decide` can do anything for it."""
        for known in (Need.ADDRESS, Need.VIEW):
            if self.steps[known] or self._divide(known).due.rules:
                return known
        return Need.USER

    @cached_property
    def without_user(self) -> "Route":
        """The enforced rules that do not depend on who is calling."""
        rules = tuple(rule for rule in self.enforced if rule.need < Need.USER)
        return self._routes.of(rules, self.is_request)

    def postpones(self, ticket: "Ticket") -> bool:
        return ticket.may_postpone and any(postpone(ticket) for postpone in self.postponers)

    def checks_caller(self, ticket: "Ticket", request: Incoming) -> bool:
        checks = self.caller_checks
        return bool(checks) and any(check(ticket, request) for check in checks)

    def charges(self, caller: Caller) -> list[Charge]:
        """The meters that limit this caller now, each with the client whose counter it reads."""
        charges = []
        for rule in self._with_limits:
            client = caller.origin.name if rule.key == _BY_ADDRESS else caller.client(rule.key)
            tier = caller.rows_under(rule) if rule.has_tiers else ""
            for meter in self._meters.get((rule, tier)) or self.meters(rule, tier):
                charges.append((meter, client))
        for change in self.changes:
            charges = change(caller, charges)
        if caller.calls or caller.other_readings:
            charges = body_calls.spread(charges, caller)
        if caller.pass_id:
            own = value_client("pass", caller.pass_id)
            charges = [(m, own if caller.uses_pass(m.rule) else client) for m, client in charges]
        return charges

    def meters(self, rule: Rule, tier: str) -> tuple[Meter, ...]:
        if (meters := self._meters.get((rule, tier))) is None:
            meters = tuple(meters_of(rule, tier, self.rulebook.zone, self.rulebook.naming))
            self._meters[rule, tier] = meters
        return meters

    def _divide(
        self,
        known: Need,
        earliest: Need = Need.ADDRESS,
        postponed: tuple[Rule, ...] = (),
        paid: tuple[Rule, ...] = (),
        lacks: frozenset[str] = frozenset(),
    ) -> Stage:
        identities = {rule.identity for rule in paid}
        unpaid = [rule for rule in self.rules if rule.identity not in identities]
        needs = {rule: Need.USER if rule in postponed else rule.need for rule in unpaid}
        rules = [rule for rule in unpaid if lacks.isdisjoint(rule.conditions)]
        # The enforced rules are decided together, when all that they need is known. Only guards go
        # ahead of them. A shadow rule never holds them up: if it needs more, it follows later.
        point = max([earliest, *(needs[rule] for rule in rules if rule.is_enforced)])
        due = [r for r in rules if (r.need if r.is_guard else max(point, needs[r])) <= known]
        later = [rule for rule in rules if rule not in due]
        # A part that needs the user may still be found, when the caller is identified again.
        unread = {part for part in lacks if key_part(part).kind.need < Need.USER}
        needs_caller = any(
            needs[r] is Need.USER and unread.isdisjoint(r.conditions) for r in unpaid
        )
        compiled = partial(self._routes.of, is_request=self.is_request)
        return Stage(compiled(tuple(due)), compiled(tuple(later)), needs_caller)


class Routes:
    """The routes of one rulebook. Each is compiled at its first use."""

    def __init__(
        self, rulebook: Rulebook, features: Sequence[Attach] = (), is_enabled: bool = True
    ) -> None:
        self.rulebook = rulebook
        # What an entry point has worked out for a method, host and path.
        self.by_path: Cache[Hashable, Any] = Cache(_MAX_PATHS)
        self._features = features
        self._is_enabled = is_enabled
        self._compiled: Cache[tuple[tuple[Rule, ...], bool], Route] = Cache(_MAX_ROUTES)

    def of(self, rules: tuple[Rule, ...], is_request: bool = True) -> Route:
        if (route := self._compiled.get((rules, is_request))) is None:
            self._compiled[rules, is_request] = route = self._compile(rules, is_request)
        return route

    def remember(self, key: Hashable, text: str, value: object) -> None:
        """Keep the value in `by_path`, unless the `text` that the client has chosen is long."""
        if len(text) <= _MAX_PATH_LENGTH:
            self.by_path[key] = value

    def _compile(self, rules: tuple[Rule, ...], is_request: bool) -> Route:
        if is_request and not self._is_enabled:
            return Route((), self, is_request)
        route = Route(rules, self, is_request)
        for attach in self._features:
            attach(route)
        if by_status := [rule for rule in rules if rule.statuses]:
            lowest = 400 if all(rule.counts_only_failures for rule in by_status) else 0
            route.after_spending.append(partial(_count_statuses_from, lowest))
        if is_request and any(rule.reads_body for rule in rules):
            route.after_spending.append(body_calls.note_cost)
            if any(rule.reads_body for rule in route.enforced):
                route.before_spending[:0] = [
                    body_calls.refuse_unreadable,
                    body_calls.refuse_mixed_costs,
                ]
        parts = [part for rule in rules for part in rule.needed_parts]
        if of_hooks := [part for part in parts if part.patterns and not part.kind.read]:
            route.after_identifying.append(lambda ticket, *_: ticket.caller.test(of_hooks))
        for point in Need:
            if readable := _readable_at(point, rules):
                route.steps[point] += [partial(_read_values, readable), *route.after_reading]
        route.steps[Need.USER] += [_identify, *route.after_identifying]
        route.is_idle = not (rules or route.steps[Need.VIEW] or route.caller_checks)
        return route


def _readable_at(known: Need, rules: tuple[Rule, ...]) -> list[tuple[KeyPart, Rule]]:
    """The parts that can be read when this much is known, each with a rule that needs it."""
    return [
        (part, rule)
        for rule in rules
        for part in rule.needed_parts
        if part.kind.read and part.kind.need <= known
    ]


def _read_values(
    readable: list[tuple[KeyPart, Rule]], ticket: "Ticket", route: Route, request: Incoming
) -> Steps[None] | tuple[()]:
    """Read each part once, unless only rules that skip this request need it."""
    caller = ticket.caller
    unread = {}
    for part, rule in readable:
        if part.text not in caller.values and caller.lacks.isdisjoint(rule.conditions):
            unread[part.text] = part
    return request.read(list(unread.values()), caller) if unread else ()


def _identify(ticket: "Ticket", route: Route, request: Incoming) -> Steps[None] | None:
    is_sure = route.always_needs_caller and not ticket.rules
    if (
        is_sure
        or route.stage(ticket, Need.USER).needs_caller
        or route.checks_caller(ticket, request)
    ):
        return request.identify(route.key_parts, ticket.caller)
    return None


def _count_statuses_from(lowest: int, ticket: "Ticket", route: Route, request: Incoming) -> None:
    ticket.lowest_counted_status = min(lowest, ticket.lowest_counted_status)
