"""One Django request, from its arrival to the close of its response.

The admin's rules are applied once, at the first of five points where all that they need is known:
`arrive`, `reach_view`, `throttle`, `authenticated` or `leave`. Only guards, the rules that count
failures, go ahead of the rest. A decorator adds its rule through `apply`. Each of these calls
`pipeline.decide`.
"""

import sys
from asyncio import CancelledError
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app.callers import credentials, identity
from ratelimit_app.features.logins.steps import LoginAttempt
from ratelimit_app.features.shedding import shed_callers
from ratelimit_app.frameworks import drf, ninja
from ratelimit_app.frameworks.django import (
    headers,
    outcomes,
    responses,
    routing,
    timing,
    unknown_callers,
)
from ratelimit_app.frameworks.django.incoming import RequestSource
from ratelimit_app.frameworks.django.refusals import refuse
from ratelimit_app.process.runtime import current
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.decide import Terms, decide, may_be_shed
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.meters import Kind
from ratelimit_app.rules.policy import NO_RULES, Plan
from ratelimit_app.rules.rule import ANONYMOUS, MAX_QUEUE_SECONDS, Rule
from ratelimit_app.stores.base import Charge
from ratelimit_app.stores.steps import Steps

SYNC, ASYNC = Terms(), Terms(max_wait=MAX_QUEUE_SECONDS)
_READS = ("GET", "HEAD", "OPTIONS")
_VISIT = "ratelimit_visit"  # The request's attribute for its visit.
# In place of a visit: the request is inside the middleware, but no rule has concerned it yet.
_NOT_NEEDED_YET = False
_ENDED = "ratelimit_ended"  # Its attribute for the ticket, once the visit has closed.
_METHOD = "ratelimit_method"  # The request's attribute for the method with which it arrived.


class Stage(Enum):
    """How far a visit has come. Only a change of the request's method moves it back."""

    UNDECIDED = auto()  # The admin's rules wait for the view or the user to be known.
    DECIDED = auto()  # They have been applied. Decorators and `api.charge` may still add to them.
    ANSWERED = auto()  # The outcome is counted, and the response is on its way to the client.
    CLOSED = auto()


class Visit:
    """A request's ticket and stage. The entry point that begins a visit must call `answer`."""

    def __init__(self, request: HttpRequest, runtime: Runtime, in_middleware: bool) -> None:
        self.request = request
        self.runtime = runtime
        self.in_middleware = in_middleware
        self.stage = Stage.UNDECIDED
        self.ticket = Ticket(runtime.engine, identity.unidentified(request, runtime))
        self._source = RequestSource(request, runtime)
        self._login: LoginAttempt | None = None

    # Finding or beginning a request's visit.

    @classmethod
    def begin_in_middleware(cls, request: HttpRequest) -> "Visit | None":
        """None, at almost no cost, for a request that no rule concerns so far."""
        runtime = current()
        runtime.proxy_watch.sample(request)
        rulebook = runtime.snapshot
        is_concerned = not runtime.ready or rulebook.concerns_every_path
        is_concerned = is_concerned or bool(routing.plan_for_path(request, rulebook.policy).rules)
        visit = cls(request, runtime, in_middleware=True) if is_concerned else None
        vars(request).update({_VISIT: visit or _NOT_NEEDED_YET, _METHOD: request.method})
        return visit

    @classmethod
    def waiting_for_view(cls, request: HttpRequest) -> "Visit | None":
        if request.method != vars(request).get(_METHOD, request.method):
            return cls.of(request)  # A middleware has changed it, so other rules may apply.
        visit = open_visit(request)
        return visit if visit and visit.stage is Stage.UNDECIDED else None

    @classmethod
    def join_or_begin(cls, request: Any) -> tuple["Visit", bool]:
        """For a decorator or a throttle: the visit, and whether it begins here."""
        request = drf.django_request(request)
        begins_here = not is_being_visited(request)
        vars(request)[_VISIT] = visit = cls.of(request)
        if begins_here:
            visit.runtime.proxy_watch.sample(request)
        return visit, begins_here

    @classmethod
    def of(cls, request: Any) -> "Visit":
        """The visit of a Django or DRF request. Outside any entry point, an empty one."""
        request = drf.django_request(request)
        if visit := open_visit(request):
            return visit
        visit = cls(request, current(), in_middleware=is_being_visited(request))
        if visit.in_middleware:
            vars(request)[_VISIT] = visit
        return visit

    # The five points at which the admin's rules can be decided.

    def arrive(self, terms: Terms) -> Steps[HttpResponse | None]:
        """As the request enters the middleware: decide, if the path and the address are enough."""
        if not self.runtime.ready:
            yield self.runtime.get_ready
        plan = routing.plan_for_path(self.request, self.runtime.snapshot.policy)
        if timing.all_must_wait(self.request):
            yield from self._apply_guards((), terms)  # Only the lists of addresses apply now.
        elif timing.waits_for_view(plan, self.runtime.engine, self._source):
            yield from self._apply_guards(plan.guards(Need.ADDRESS), terms)
        else:
            self.stage = Stage.DECIDED
            yield from self._apply(plan, terms)
        return None if self.ticket.decision.allowed else (yield from self._refusal())

    def reach_view(self, terms: Terms) -> Steps[HttpResponse | None]:
        """Just before the view: decide, unless DRF or Ninja will authenticate and then call us."""
        yield from self._follow_method()
        plan = self._plan()
        if may_be_shed(plan, self._source):
            yield from shed_callers.shed_again(plan, self._source, self.ticket, self.runtime)
            if not self.ticket.decision.allowed:
                return (yield from self._refusal())
        needs_user = timing.needs_user(plan, self.runtime.engine, self._source)
        if not plan.rules and not needs_user:
            return None
        waits = timing.waits_for_throttle(plan, self._source) or (
            needs_user and ninja.after_authentication(self.request, self.authenticated)
        )
        if waits or needs_user:
            yield from self._apply_guards(plan.guards(Need.VIEW), terms)
        if not waits and self.ticket.decision.allowed:
            self.stage = Stage.DECIDED
            yield from self._apply(plan, terms)
        return None if self.ticket.decision.allowed else (yield from self._refusal())

    def authenticated(self, is_async: bool) -> Steps[HttpResponse | None]:
        """Inside a Ninja operation, once its authentication has succeeded."""
        self.stage = Stage.DECIDED
        yield from self._apply(self._plan(), ASYNC if is_async else SYNC)
        return None if self.ticket.decision.allowed else (yield from self._refusal())

    def throttle(
        self, with_admin_rules: bool, own: Mapping[Rule, str], terms: Terms = SYNC
    ) -> Steps[None]:
        """Inside a DRF view. `own` holds its DRF-style throttles, each with its cache key."""
        yield from self.wait_for_rules()
        yield from self._follow_method()
        ticket, rules = self.ticket, tuple(own)
        was_anonymous = ticket.caller.tier == ANONYMOUS and ticket.caller.user is None
        if was_anonymous and credentials.signed_in(self.request):
            # A plain view has called this DRF view, so the request was charged as anonymous.
            rules += ticket.rules
            yield from ticket.cancel()
        if with_admin_rules or self.in_middleware:
            self.stage = Stage.DECIDED
            rules += self._plan().rules
        if not self.in_middleware and any(rule.needs_response for rule in rules):
            # Guards and slots need the middleware, which sees every response.
            rules = tuple(rule for rule in rules if not rule.is_guard)
            terms = replace(terms, adjust=_without_slots)
        ticket.caller.values |= {rule.key[0]: cache_key for rule, cache_key in own.items()}
        yield from self.apply(tuple(dict.fromkeys(rules)), terms)

    def leave(self, response: HttpResponseBase, terms: Terms) -> Steps[HttpResponseBase]:
        """As the response leaves the middleware: decide, if nothing has. Then answer."""
        request, ticket = self.request, self.ticket
        if ticket.decision.allowed and routing.redirects_to_same_view(request, response):
            yield from ticket.cancel()  # The client pays when it follows the redirect.
        elif ticket.decision.allowed and self.stage is Stage.UNDECIDED:
            if ticket.rules:  # Guards count nothing of a caller who turns out to be allowed.
                yield from self._apply(NO_RULES, terms)
            # A failed login must be counted before a refusal here could refund it.
            yield from self._count_outcome(response)
            self.stage = Stage.DECIDED
            yield from self._apply(self._plan(), replace(terms, sheds=False))
            if not ticket.decision.allowed:
                if request.method in _READS or 400 <= response.status_code < 500:
                    response = responses.in_place_of(response, (yield from self._refusal()))
                else:
                    ticket.mark_served()  # The client must hear that its write was carried out.
        yield from self.answer(response)
        return response

    # What other entry points add.

    def wait_for_rules(self) -> Steps[None]:
        """For entry points that `arrive` may not have gone before."""
        if not self.in_middleware and not self.runtime.ready:
            yield self.runtime.get_ready

    def apply(self, rules: tuple[Rule, ...], terms: Terms) -> Steps[Decision]:
        return self._apply(self.runtime.snapshot.policy.plan(rules), terms)

    def enter_api_view(self, view: Any) -> bool:
        """Note the DRF view that is running. Returns whether it is new to this visit."""
        is_new, self._source.api_view = view is not self._source.api_view, view
        return is_new

    @property
    def is_in_api_view(self) -> bool:
        match = self.request.resolver_match
        return bool(self._source.api_view or (match and drf.is_api_view(match.func)))

    def login_attempt(self) -> LoginAttempt:
        self._login = self._login or LoginAttempt()
        return self._login

    # The end.

    def answer(
        self, response: HttpResponseBase | None, signals_on_close: bool = False
    ) -> Steps[None]:
        """Count the outcome, add the headers, release the slots and send the signals.

        There is no response if the view has raised, or has returned plain data.
        """
        ticket, route = self.ticket, self._source.route
        if ticket.passage:
            is_served = response is not None and response.status_code < 500
            ticket.leave(f"{self._source.method} {route()}" if is_served else None)
        elif self._source.met_overload and ticket.decision.is_shed:
            shed_callers.remember(self._plan(), self._source, ticket, self.runtime)
        try:
            yield from self._count_outcome(response)
            if not ticket.decision.allowed and not ticket.caller.tier:
                yield from unknown_callers.name(self._source, ticket, self.runtime)
        finally:
            self.stage = Stage.ANSWERED
            if ticket.rules or ticket.is_rejected or ticket.bill:
                ticket.record(self._source.method, route())
        # A streamed body keeps its slots, and can still settle. Others end now, before the client
        # can ask again.
        if response is None or not response.streaming:
            ticket.close_bill()
            if ticket.may_hold_slots:
                yield from ticket.release()
        if response is None:
            self._close(was_answered=False)
        else:
            if ticket.caller.tier or ticket.caller.values:
                outcomes.watch_setup(self.request, response, ticket, self.runtime)
            headers.add_to(response, ticket.decision)
            responses.finish(response, ticket, self._close)
        if responses.has_signals(ticket):
            send = partial(responses.send_signals, self.request, ticket, route())
            if signals_on_close and response is not None:
                responses.on_close(response, send)
            else:
                yield send
        yield from self.runtime.save_if_need_be()

    def answer_after(self, api_view: Any) -> None:
        """Without the middleware, only the DRF view can tell us of the response."""

        def answer(response: HttpResponseBase | None) -> None:
            # Signals wait, because under ATOMIC_REQUESTS a refusal's transaction is rolled back.
            self.runtime.engine.drive(self.answer(response, signals_on_close=True))

        drf.after_view(api_view, answer)

    def _close(self, was_answered: bool = True) -> None:
        self.stage = Stage.CLOSED
        self.ticket.close_bill()
        # The request and the visit refer to each other, which would delay freeing both.
        if vars(self.request).get(_VISIT) is self:
            del vars(self.request)[_VISIT]
            vars(self.request)[_ENDED] = (self.ticket, was_answered)
        if self.ticket.may_hold_slots:
            self.runtime.engine.drive(self.ticket.release())
        if was_answered and self.ticket.bill and self.runtime.saves_at_once:
            self.runtime.save_now()

    def _follow_method(self) -> Steps[None]:
        """Rules are about the method that the view sees, which the site may have changed."""
        if (method := self.request.method or "") != self._source.method:
            self._source.method, self.stage = method, Stage.UNDECIDED
            if not all(rule.covers_method(method) for rule in self.ticket.rules):
                yield from self.ticket.cancel()

    def _plan(self) -> Plan:
        policy = self.runtime.snapshot.policy
        return routing.plan_for_view(self.request, policy, self._source.api_view)

    def _apply(self, plan: Plan, terms: Terms) -> Steps[Decision]:
        if not self.runtime.config.enabled:
            plan, terms = NO_RULES, replace(terms, uses_lists=False)
        if plan.counts_logins:
            self.login_attempt()
        return decide(self.ticket, plan, self._source, terms)

    def _apply_guards(self, guards: tuple[Rule, ...], terms: Terms) -> Steps[Decision]:
        return self.apply(guards, _before_authentication(terms))

    def _refusal(self) -> Steps[HttpResponse]:
        return refuse(self.request, self.ticket.decision)

    def _count_outcome(self, response: HttpResponseBase | None) -> Steps[None]:
        """Settle with the rules that count failed logins or statuses."""
        ticket = self.ticket
        if self._login:
            yield from self._login.settle(ticket)
        rules = ticket.bill.lines if ticket.is_exempt and ticket.bill else ticket.rules
        if response is not None and ticket.decision.allowed and any(r.statuses for r in rules):
            yield from outcomes.count_status(self.request, response, ticket, self.runtime)


def open_visit(request: Any) -> Visit | None:
    """The request's visit, if it has one that has not been answered."""
    visit: Visit | None = getattr(request, _VISIT, None)
    return visit if visit and visit.stage in (Stage.UNDECIDED, Stage.DECIDED) else None


def ticket_to_pay(request: HttpRequest) -> tuple[Ticket | None, bool]:
    """The ticket on which a view can charge and settle, and whether it is too late for that."""
    if visit := vars(request).get(_VISIT):
        return visit.ticket, False
    if _VISIT in vars(request):
        return None, False
    ticket, was_answered = vars(request).get(_ENDED, (None, False))
    # A view may outlive a client that has gone, and Python may close a stream after its response.
    is_ending = isinstance(sys.exception(), GeneratorExit | CancelledError)
    return ticket, was_answered and not is_ending


def is_being_visited(request: HttpRequest) -> bool:
    """Whether an entry point further out is going to answer for this request."""
    return vars(request).get(_VISIT) is _NOT_NEEDED_YET or open_visit(request) is not None


def leave_middleware(request: HttpRequest) -> Visit | None:
    """Returns the visit if an exception has kept it from being answered."""
    if vars(request).get(_VISIT) is _NOT_NEEDED_YET:
        del vars(request)[_VISIT]
    return open_visit(request)


def _without_slots(charges: list[Charge]) -> list[Charge]:
    return [charge for charge in charges if charge[0].kind is not Kind.SLOTS]


@lru_cache(maxsize=16)
def _before_authentication(terms: Terms) -> Terms:
    return replace(terms, may_identify=False)
