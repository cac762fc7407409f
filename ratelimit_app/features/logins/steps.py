"""Rules that count failed logins. An attempt pays first, so parallel guesses cannot outrun them."""

import math
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.contrib.auth import get_user_model
from django.contrib.auth.signals import user_logged_in, user_login_failed
from django.dispatch import receiver

from ratelimit_app.callers.drf import is_authenticating_early
from ratelimit_app.features.history import alerts
from ratelimit_app.features.logins import browsers, crowds
from ratelimit_app.features.logins.accounts import only_account_named
from ratelimit_app.frameworks.django.joining import open_visit, visit_of
from ratelimit_app.frameworks.django.visit import VISIT, Visit
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.request.decision import Decision, Rejection
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.state import RequestState
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import Need, Owner, field_text, note_account_fields
from ratelimit_app.rules.meters import Meter, MeterKind, Phase
from ratelimit_app.rules.rates import MAX_AMOUNT
from ratelimit_app.rules.rule import FAILED_LOGINS, Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.base import Call, Charge, Op, Reading
from ratelimit_app.stores.steps import Steps

# `authenticate()` need not be given the request, so its signal may come without one.
_current: ContextVar["LoginAttempt | None"] = ContextVar("ratelimit_attempt", default=None)


class Logins(SiteFeature):
    """Follows Django's login signals, on the routes that count failed logins."""

    def follow(self, rulebook: Rulebook) -> None:
        by_account = (rule for rule in rulebook.rules.values() if rule.known_browsers)
        note_account_fields(part.name for rule in by_account for part in rule.body_parts)

    def attach(self, route: Route) -> None:
        if route.is_request and any(rule.count == FAILED_LOGINS for rule in route.rules):
            route.add_step(_begin_attempt)
            if any(rule.known_browsers for rule in route.rules):
                route.before_spending.append(browsers.recognise)
                route.changes.append(browsers.own_counters)
            route.changes.append(crowds.count_in_flight)
            route.after_spending.insert(0, crowds.wait_for_room)
            if any(rule.refuses_large_bodies for rule in route.rules):
                route.add_step(_refuse_large_body, since=Need.VIEW)
            for mode in (Mode.ENFORCE, Mode.SHADOW):
                own = [
                    rule for rule in route.rules if rule.mode is mode and _is_for_one_field(rule)
                ]
                if len({rule.conditions for rule in own}) > 1:
                    route.after_reading.append(partial(_need_one_field, own))

    def check(self) -> None:
        rules = self.process.rulebook.rules.values()
        if names := [r.name for r in rules if r.protects_account and Owner.CALLER not in r.owners]:
            alerts.check_accounts(names, self.process.config.alerts)


class LoginAttempt(RequestState):
    """What Django has said of logins during one request."""

    def __init__(self) -> None:
        self.failures = 0
        self._has_failed = False
        self._tried = ""
        self._counted: set[Rule] = set()
        self._user: Any = None

    def note_failure(self, credentials: Mapping[str, Any]) -> None:
        self._has_failed = True
        self.failures += not is_authenticating_early.get()
        names = (get_user_model().USERNAME_FIELD, "username", "email")
        self._tried = next(filter(None, map(field_text, map(credentials.get, names))), "")

    def note_login(self, user: Any) -> None:
        self._user = user

    def count(self, ticket: Ticket, request: Incoming, status: int | None) -> Steps[None]:
        _current.set(None)
        rules = [rule for rule in ticket.rules if rule.count == FAILED_LOGINS]
        if not self._has_failed:
            yield from self._refund(ticket, rules)
            return
        if not request.header("Authorization"):  # A Basic username may be a secret key.
            ticket.caller.submitted_name = self._tried
            is_unread = self._tried and self._tried not in ticket.caller.values.values()
            if is_unread and any(rule.body_parts for rule in rules):
                ticket.caller.submitted_in = yield partial(request.field_holding, self._tried)
        rules = [rule for rule in rules if rule not in self._counted]
        self._counted.update(rules)
        if ticket.decision.allowed and self.failures > 1:  # The request has paid for the first.
            yield from _count_again(ticket, rules, self.failures - 1)
        ticket.keep(rules)
        yield from _end_failed_attempt(ticket, rules)

    def _refund(self, ticket: Ticket, rules: list[Rule]) -> Steps[None]:
        """Refund an attempt that has not failed. A login also clears its account's failures."""
        user = self._user
        self._user = None
        # If the body can be read in two ways, it is not known which name the view has used.
        clears = user is not None and not (ticket.caller.other_readings or ticket.caller.calls)
        # Guessers share a counter that has no address in its key, and must get no new allowance.
        own = [rule for rule in rules if not rule.known_browsers or Owner.CALLER in rule.owners]
        earlier = {rule: _used_before(ticket, rule) for rule in own if clears}
        yield from ticket.refund(rules)
        for rule, charges in earlier.items():
            for name in browsers.submitted_names(ticket.caller, rule):
                if charges and (yield partial(only_account_named, name)) == user.pk:
                    yield from ticket.engine.look(charges, Op.RESET)


def _begin_attempt(ticket: Ticket, route: Route, request: Incoming) -> None:
    if ticket.op is Op.SPEND:
        _current.set(ticket.state(LoginAttempt))


def _is_for_one_field(rule: Rule) -> bool:
    fields = {part.text for part in rule.body_parts}
    return rule.count == FAILED_LOGINS and bool(rule.conditions) and fields >= set(rule.conditions)


def _need_one_field(rules: list[Rule], ticket: Ticket, route: Route, request: Incoming) -> None:
    """If a login has none of these rules' fields, let the first rule count it by its address."""
    caller = ticket.caller
    if all(not caller.lacks.isdisjoint(rule.conditions) for rule in rules):
        caller.lacks -= set(rules[0].conditions)


def _refuse_large_body(ticket: Ticket, route: Route, request: Incoming) -> Steps[None] | None:
    rules = (rule for rule in route.rules if ticket.caller.lacks.isdisjoint(rule.conditions))
    names = tuple(rule.name for rule in rules if rule.refuses_large_bodies)
    if not names or not (size := request.large_body()):
        return None
    return ticket.reject(Rejection(413, names, f"The body of a login may be {size} at most."))


def _count_again(ticket: Ticket, rules: Collection[Rule], times: int) -> Steps[None]:
    """Spend from these rules so many more times, even past their limits."""
    charges = [
        (
            meter.but(cost=meter.countable(min(meter.cost * times, MAX_AMOUNT)), phase=Phase.SPEND),
            reading.client,
        )
        for reading in ticket.readings
        if (meter := reading.meter).rule in rules and meter.spends and not reading.short
        if not isinstance(meter, crowds.InFlight)
    ]
    if charges:
        yield from ticket.charge(charges)


def _end_failed_attempt(ticket: Ticket, rules: Collection[Rule]) -> Steps[None]:
    """Stop counting the attempt as in flight, and start the lockouts of rules that are used up."""
    groups = [own for (rule, _), own in crowds.by_client(ticket).items() if rule in rules]
    flights = (r for own in groups for r in own if isinstance(r.meter, crowds.InFlight))
    ends = ticket.refund_calls({(r.client, r.meter.counter): math.inf for r in flights})
    may_lock = [own for own in groups if own[0].meter.rule.lockout and ticket.decision.allowed]
    looks = [Call(Op.LOOK, _tests(own)) for own in may_lock]
    replies = (yield ends + looks) if ends or looks else []
    for seen in replies[len(ends) :]:
        limits = [reading for reading in seen.readings if reading.meter.kind is not MeterKind.LOCK]
        # An attempt that is still in flight may be refunded. If it fails, it starts the lockout.
        if any(reading.short for reading in limits) and not crowds.has_in_flight(limits):
            reply = yield Call(Op.SPEND, _tests(seen.readings))
            ticket.lockouts += (Decision(reply.readings, reply.now),)


def _tests(readings: list[Reading]) -> list[Charge]:
    """Charges that ask whether one more attempt fits these counters, and spend nothing."""
    ordered = sorted(readings, key=lambda reading: reading.meter.kind is not MeterKind.LOCK)
    return [(r.meter.but(phase=Phase.TEST, cost=_one_use(r.meter)), r.client) for r in ordered]


def _one_use(meter: Meter) -> int:
    counts_attempts = meter.kind is MeterKind.LOCK or isinstance(meter, crowds.InFlight)
    return 1 if counts_attempts else meter.rule.cost


def _used_before(ticket: Ticket, rule: Rule) -> list[Charge]:
    """The rule's counters that held something before this request."""
    return [
        (meter, reading.client)
        for reading in ticket.readings
        if (meter := reading.meter).rule is rule and reading.remaining + meter.cost < meter.capacity
        if not isinstance(meter, crowds.InFlight)
    ]


def _attempt_of(request: Any) -> LoginAttempt | None:
    visit = open_visit(request)
    return visit.ticket.states.get(LoginAttempt) if visit else _current.get()


@receiver(user_login_failed)
def _failed(request: Any = None, credentials: Any = None, **kwargs: Any) -> None:
    if attempt := _attempt_of(request):
        attempt.note_failure(credentials or {})


@receiver(user_logged_in)
def _succeeded(user: Any, request: Any = None, **kwargs: Any) -> None:
    if attempt := _attempt_of(request):
        attempt.note_login(user)
    # On any route, since a second factor or a sign-up ends elsewhere than at the login form.
    if isinstance(visit := getattr(request, VISIT, None), Visit) and visit.in_middleware:
        rules = visit.runtime.rulebook.rules.values()
        if any(rule.known_browsers and rule.mode is not Mode.OFF for rule in rules):
            visit_of(request).ticket.state(browsers.BrowserLogin).user = user
