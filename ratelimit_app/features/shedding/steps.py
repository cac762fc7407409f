"""The steps that shed a request under overload, and that shrink adaptive limits under load."""

import random
from collections.abc import Collection, Hashable
from dataclasses import replace
from datetime import UTC
from functools import cached_property, lru_cache, partial

from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.features.shedding.load import Load
from ratelimit_app.features.shedding.machine import Machine
from ratelimit_app.features.shedding.queue_time import QueueTimer
from ratelimit_app.features.shedding.shedder import RequestInFlight, Shedder
from ratelimit_app.process.base import Process
from ratelimit_app.process.feature import Feature
from ratelimit_app.request.by_address import reject_caller
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.state import RequestState
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind, Phase
from ratelimit_app.rules.rates import Period
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.thresholds import Thresholds
from ratelimit_app.stores.base import Charge, Op, Reading
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.steps import Steps

_RETRY_SECONDS = (3, 15)  # Spread, so that refused clients do not all return together.
_REMEMBERED_SECONDS = 10
_MAX_REMEMBERED = 10_000
APPROACH = "ratelimit_app.approach"  # In a scope: the request's key in `Shedding.approaching`.

Rules = tuple[Rule, ...]
Names = tuple[str, ...]


class Admission(RequestState):
    """One request's state: whether it met an overload, how long it waited, and its admission."""

    shedder: Shedder | None = None
    met_overload = False
    waited = 0.0  # Seconds in the server's queue.
    in_flight: RequestInFlight | None = None

    def count(self, ticket: Ticket, request: Incoming, status: int | None) -> None:
        if self.in_flight:
            self._leave(is_served=ticket.decision.allowed and status is not None and status < 500)

    def queued(self) -> None:
        self._leave()  # A wait that a rule has asked for is no sign of overload.

    def cancelled(self) -> None:
        self._leave()

    def recorded(self, ticket: Ticket) -> None:
        if self.in_flight:
            self._leave()

    def _leave(self, is_served: bool = False) -> None:
        in_flight, self.in_flight = self.in_flight, None
        if self.shedder and in_flight:
            self.shedder.leave(in_flight, is_served)


class Shedding(Feature):
    """Sheds the lowest tiers under `shed_load` rules, and shrinks `adaptive` ones."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.shedder = Shedder(process.engine.clock.monotonic)
        self.timer = QueueTimer(process.proxies)
        self.load = Load(Thresholds(), self.read_load)
        self.load_job = process.add_job("load", self._sample_load, 1)
        self._random = random.Random()
        # Callers who were shed a moment ago, and until when that is remembered.
        self._just_shed: Cache[Hashable, tuple[float, Caller]] = Cache(_MAX_REMEMBERED)
        self._kinds_of_work: Cache[int, str] = Cache(_MAX_REMEMBERED)
        # Requests that `EarlyRefusals` has passed on and that have not reached us, and since when.
        self.approaching: dict[object, float] = {}

    def follow(self, rulebook: Rulebook) -> None:
        self._just_shed.clear()
        self._has_adaptive_rules = rulebook.adaptive
        if rulebook.sheds:
            self.watch_server()
        if rulebook.adaptive:
            self.process.regular_jobs.add(self.load_job)
            if self.process.is_awake:
                self.load_job.start()

    def attach(self, route: Route) -> None:
        if any(rule.adaptive for rule in route.rules):
            route.changes.append(self._shrink)
        rules = tuple(rule for rule in route.rules if rule.shed_load)
        if rules and route.is_request:
            self.watch_server()  # The rule may be a decorator's.
            names = enforced_names(rules)
            route.add_step(partial(self._arrive, rules, names))
            route.postponers.append(partial(_if_overloaded, rules))
            route.before_spending.append(partial(self._admit, rules, names))

    def watch_server(self) -> None:
        self.process.server_watch = self.timer

    def level(self, rules: Collection[Rule], route: Route, caller: Caller) -> int:
        """The caller's place in the order of shedding. If rules differ, the highest counts."""
        rules = [rule for rule in rules if rule.is_enforced] or rules
        tiers = (self._lists.tier_under(route, rule, caller) for rule in rules)
        return max(map(route.rulebook.level_of, tiers))

    def refusal(self, rules: Rules, caller: Caller, symptom: str) -> Decision:
        """The decision to shed. It allows the request if all the rules are shadow rules."""
        return Decision([self._reading(rule, caller.client(rule.key), symptom) for rule in rules])

    def read_load(self) -> dict[str, float]:
        return self._machine.read() | {"redis": (self.process.engine.store.latency() or 0) * 1000}

    @cached_property
    def _lists(self) -> Lists:
        return self.process.feature(Lists)

    @cached_property
    def _machine(self) -> Machine:
        return Machine()

    def _reading(self, rule: Rule, client: str, symptom: str) -> Reading:
        wait = self._random.randint(*_RETRY_SECONDS) * MICROSECONDS
        return Reading(_meter(rule), client, short=1, remaining=0, wait=wait, overload=symptom)

    def _sample_load(self) -> None:
        if self._has_adaptive_rules:
            self.load.sample()

    def _shrink(self, caller: Caller, charges: list[Charge]) -> list[Charge]:
        share = self.load.share
        return [(m.scaled(share) if m.rule.adaptive else m, client) for m, client in charges]

    def _arrive(
        self, rules: Rules, names: Names, ticket: Ticket, route: Route, request: Incoming
    ) -> Steps[None] | None:
        if ticket.op is not Op.SPEND:
            return None
        if (admission := ticket.states.get(Admission)) is None:
            ticket.states[Admission] = admission = Admission()
            admission.shedder = self.shedder
            admission.met_overload = self.shedder.symptom is not None
            admission.waited = self.timer.waited(request.raw)
        if not (admission.met_overload and names):
            return None
        request.is_hurried = True
        return self._shed_again(rules, names, ticket, route, request)

    def _shed_again(
        self, rules: Rules, names: Names, ticket: Ticket, route: Route, request: Incoming
    ) -> Steps[None]:
        """Spare a caller who was just shed the queries that check its credentials.

        What is remembered only ever refuses a request. One that is admitted is identified as usual.
        """
        until, caller = self._just_shed.get(_key(rules, request), (0, None))
        if caller and until > self.process.engine.clock.monotonic():
            unknown = ticket.caller
            ticket.caller = replace(caller, origin=unknown.origin)
            yield from self._admit(rules, names, ticket, route, request) or ()
            if ticket.decision.allowed:
                ticket.caller = unknown

    def _admit(
        self, rules: Rules, names: Names, ticket: Ticket, route: Route, request: Incoming
    ) -> Steps[None] | None:
        """Refuse the request if there is no room for its tier. Otherwise it is now in flight."""
        admission = ticket.states.get(Admission)
        caller = ticket.caller
        if not admission or admission.in_flight or request.is_answered:
            return None
        if self.approaching:
            self.approaching.pop(request.raw.get(APPROACH), None)
        if ticket.is_exempt or not (ticket.decision.allowed and ticket.may_postpone):
            return None
        if caller.tier or caller.address_tier or admission.met_overload:
            level = self.level(rules, route, caller)
        else:  # Nothing has needed to know who is calling.
            level = route.rulebook.level_of("")
        may_shed = admission.met_overload and not request.is_staff_in_admin
        if symptom := self.shedder.arrive(admission.waited, level, may_shed, names):
            if not (refusal := self.refusal(rules, caller, symptom)).allowed:
                return self._shed(rules, refusal, ticket, route, request)
            ticket.take_up(refusal.everything, ticket.decision.now)
        admission.in_flight = self.shedder.enter(level, self._kind_of_work(request), names)
        return None

    def _shed(
        self, rules: Rules, refusal: Decision, ticket: Ticket, route: Route, request: Incoming
    ) -> Steps[None]:
        caller = ticket.caller
        yield from reject_caller(ticket, route, request, refusal)
        if ticket.decision is refusal:
            self._remember(rules, request, caller)

    def _kind_of_work(self, request: Incoming) -> str:
        key = hash((request.method, request.path))  # A path can be long.
        if (kind := self._kinds_of_work.get(key)) is None:
            self._kinds_of_work[key] = kind = request.kind_of_work()
        return kind

    def _remember(self, rules: Rules, request: Incoming, caller: Caller) -> None:
        if caller.user is None or any(rule.only_with for rule in rules):
            return
        key = _key(rules, request)
        now = self.process.engine.clock.monotonic()
        if key and self._just_shed.get(key, (0,))[0] <= now:
            self._just_shed[key] = now + _REMEMBERED_SECONDS, caller


def enforced_names(rules: Rules) -> Names:
    """The names of the enforced rules. The shedder uses names, because those outlast an edit."""
    return tuple(rule.name for rule in rules if rule.is_enforced)


def _if_overloaded(rules: Rules, ticket: Ticket) -> Rules:
    """The rules that wait for the user. Shedding needs the caller's tier only under overload."""
    admission = ticket.states.get(Admission)
    return rules if admission and admission.met_overload else ()


@lru_cache(maxsize=1024)
def _meter(rule: Rule) -> Meter:
    """The meter that a shed request's reading names. No store ever sees it."""
    counter = f"shed {rule.name}"
    period = Period(1, "second")
    return Meter(rule, rule.name, counter, MeterKind.CLOSED, 1, 1, period, UTC, phase=Phase.TEST)


def _key(rules: Rules, request: Incoming) -> Hashable:
    credentials = request.credentials_key()
    return credentials and (credentials, request.route(), rules)
