"""What overload and load do to a request."""

from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import cached_property, partial

from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.features.shedding.load import Load
from ratelimit_app.features.shedding.machine import Machine
from ratelimit_app.features.shedding.overload import RequestInFlight
from ratelimit_app.features.shedding.queue_time import QueueTimer
from ratelimit_app.features.shedding.shedder import Shedder
from ratelimit_app.process.base import Process
from ratelimit_app.process.feature import Feature
from ratelimit_app.request.by_address import reject_caller
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.state import RequestState
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.thresholds import Thresholds
from ratelimit_app.stores.base import Charge, Op
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.steps import Steps

_REMEMBERED_SECONDS = 10
_MAX_REMEMBERED = 10_000


class Admission(RequestState):
    """How a request found the process, and its time in flight once it is admitted."""

    def __init__(self) -> None:
        self.shedder: Shedder | None = None
        self.met_overload = False
        self.waited = 0.0  # Seconds in the server's queue.
        self.in_flight: RequestInFlight | None = None

    def count(self, ticket: Ticket, request: Incoming, status: int | None) -> None:
        if self.in_flight:
            self._leave(is_served=ticket.decision.allowed and status is not None and status < 500)

    def queued(self) -> None:
        self._leave()  # A wait that a rule has asked for is no sign of overload.

    def cancelled(self) -> None:
        self._leave()

    def recorded(self, ticket: Ticket) -> None:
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
        # Callers who were shed a moment ago, and until when that is remembered.
        self._just_shed: Cache[Hashable, tuple[float, Caller]] = Cache(_MAX_REMEMBERED)

    def follow(self, rulebook: Rulebook) -> None:
        self._just_shed.clear()
        self._has_adaptive_rules = rulebook.adaptive
        if rulebook.sheds:
            self.watch_server()
        if rulebook.adaptive:
            self.watch_load()

    def attach(self, route: Route) -> None:
        if any(rule.adaptive for rule in route.rules):
            route.changes.append(self._shrink)
        rules = tuple(rule for rule in route.rules if rule.shed_load)
        if rules and route.is_request:
            self.watch_server()  # The rule may be a decorator's.
            route.add_step(partial(self._arrive, rules))
            route.postponers.append(partial(_if_overloaded, rules))
            route.before_spending.append(partial(self._shed_or_enter, rules))

    def watch_server(self) -> None:
        self.process.server_watch = self.timer

    def watch_load(self) -> None:
        self.process.regular_jobs.add(self.load_job)
        if self.process.is_awake:
            self.load_job.start()

    def level(self, rules: Collection[Rule], route: Route, caller: Caller) -> int:
        """The caller's place in the order of shedding. Of several rules', the highest counts."""
        rules = [rule for rule in rules if rule.is_enforced] or rules
        tiers = (self._lists.tier_under(route, rule, caller) for rule in rules)
        return max(map(route.rulebook.level_of, tiers))

    def read_load(self) -> dict[str, float]:
        return self._machine.read() | {"redis": (self.process.engine.store.latency() or 0) * 1000}

    @cached_property
    def _lists(self) -> Lists:
        return self.process.feature(Lists)

    @cached_property
    def _machine(self) -> Machine:
        return Machine()

    def _sample_load(self) -> None:
        if self._has_adaptive_rules:
            self.load.sample()

    def _shrink(self, caller: Caller, charges: list[Charge]) -> list[Charge]:
        share = self.load.share
        return [(m.scaled(share) if m.rule.adaptive else m, client) for m, client in charges]

    def _arrive(
        self, rules: tuple[Rule, ...], ticket: Ticket, route: Route, request: Incoming
    ) -> Steps[None] | None:
        if ticket.op is not Op.SPEND:
            return None
        admission = ticket.state(Admission)
        if admission.shedder is None:
            admission.shedder, admission.met_overload = self.shedder, self.shedder.is_overloaded
            admission.waited = self.timer.waited(request.raw)
        if not admission.met_overload or not any(rule.is_enforced for rule in rules):
            return None
        request.is_hurried = True
        return self._shed_again(rules, ticket, route, request)

    def _shed_again(
        self, rules: tuple[Rule, ...], ticket: Ticket, route: Route, request: Incoming
    ) -> Steps[None]:
        """Spare a caller who was just shed the queries that check its credentials.

        What is remembered only ever refuses a request. One that is admitted is identified as usual.
        """
        until, caller = self._just_shed.get(_key(rules, request), (0, None))
        if caller and until > self.process.engine.clock.monotonic():
            unknown, ticket.caller = ticket.caller, replace(caller, origin=ticket.caller.origin)
            yield from self._shed_or_enter(rules, ticket, route, request)
            if ticket.decision.allowed:
                ticket.caller = unknown

    def _shed_or_enter(
        self, rules: tuple[Rule, ...], ticket: Ticket, route: Route, request: Incoming
    ) -> Steps[None]:
        """Refuse the request if there is no room for its tier. Otherwise it is now in flight."""
        admission, caller = ticket.states.get(Admission), ticket.caller
        if not admission or admission.in_flight or request.is_answered:
            return
        if ticket.is_exempt or not (ticket.decision.allowed and ticket.may_postpone):
            return
        level = self.level(rules, route, caller)
        names = tuple(rule.name for rule in rules if rule.is_enforced)  # They outlast an edit.
        may_shed = admission.met_overload and not request.is_staff_in_admin
        if symptom := self.shedder.arrive(admission.waited, level, may_shed, names):
            refusals = [self.shedder.refusal(r, caller.client(r.key), symptom) for r in rules]
            if not (refusal := Decision(refusals)).allowed:
                yield from reject_caller(ticket, route, request, refusal)
                if ticket.decision is refusal:
                    self._remember(rules, request, caller)
                return
            ticket.take_up(refusals, ticket.decision.now)
        admission.in_flight = self.shedder.enter(level, request.kind_of_work(), names)

    def _remember(self, rules: tuple[Rule, ...], request: Incoming, caller: Caller) -> None:
        if caller.user is None or any(rule.only_with for rule in rules):
            return
        key, now = _key(rules, request), self.process.engine.clock.monotonic()
        if key and self._just_shed.get(key, (0,))[0] <= now:
            self._just_shed[key] = now + _REMEMBERED_SECONDS, caller


def _if_overloaded(rules: tuple[Rule, ...], ticket: Ticket) -> tuple[Rule, ...]:
    """Only under overload does shedding need the caller's tier."""
    admission = ticket.states.get(Admission)
    return rules if admission and admission.met_overload else ()


def _key(rules: tuple[Rule, ...], request: Incoming) -> Hashable:
    credentials = request.credentials_key()
    return credentials and (credentials, request.route(), rules)
