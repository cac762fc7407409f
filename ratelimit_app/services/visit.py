"""The path of one request, from top to bottom.

Its rules are decided once, at the first of four points where all that they need is known:
`arrive`, `reach_view`, `throttle` or `leave`. Code can add steps of its own through `apply`.
"""

import asyncio
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app.core.callers import Caller
from ratelimit_app.core.decision import Decision
from ratelimit_app.core.meters import Kind
from ratelimit_app.core.policy import Plan
from ratelimit_app.core.rules import ANONYMOUS, MAX_QUEUE_SECONDS, Need, Rule
from ratelimit_app.engine.ticket import Ticket
from ratelimit_app.services import drf, fields, identity, routing
from ratelimit_app.services.process import Runtime
from ratelimit_app.services.refusals import refuse
from ratelimit_app.services.runtime import current
from ratelimit_app.stores.steps import Steps

_READS = ("GET", "HEAD", "OPTIONS")


class Visit:
    __slots__ = (
        "api_view",
        "in_middleware",
        "plan",
        "request",
        "runtime",
        "ticket",
        "undecided",
        "watched",
    )
    plan: Plan

    def __init__(self, request: HttpRequest, runtime: Runtime, in_middleware: bool) -> None:
        self.request = request
        self.runtime = runtime
        self.in_middleware = in_middleware
        self.watched = in_middleware  # Whether anything will call `settle` with the response.
        self.api_view: Any = None  # Set by the throttle.
        self.ticket = Ticket(runtime.engine)
        self.undecided = runtime.config.enabled
        request.ratelimit_visit = self  # type: ignore[attr-defined]

    @classmethod
    def of(cls, request: Any) -> "Visit":
        """The visit of a Django or DRF request."""
        request = getattr(request, "_request", request)
        return getattr(request, "ratelimit_visit", None) or cls(request, current(), False)

    def arrive(self, is_async: bool) -> Steps[HttpResponse | None]:
        """At the middleware's entry: decide if the path and the address are enough."""
        request, runtime = self.request, self.runtime
        if not runtime.ready:
            yield runtime.get_ready
        policy = runtime.snapshot.policy
        self.plan = plan = policy.match(request.method or "", routing.spellings(request))
        if policy.covers_views:
            return None
        if not plan.rules:
            self.undecided = False
        elif plan.need is Need.ADDRESS and not routing.may_be_own_admin(request.path_info):
            return (yield from self._answer(plan, is_async))
        return None

    def reach_view(self, is_async: bool) -> Steps[HttpResponse | None]:
        """Just before the view: decide, unless DRF will authenticate and then ask us."""
        match = self.request.resolver_match
        self.ticket.label(routing.route_of(match))
        if self.undecided and match and not drf.will_run_throttle(match.func):
            return (yield from self._answer(self._match(), is_async))
        return None

    def throttle(self, view: Any, with_rules: bool, own: Mapping[Rule, str]) -> Steps[Decision]:
        """Inside a DRF view. `own` holds its DRF-style throttles, each with its cache key."""
        rules = tuple(own)
        yield from self.get_ready()
        if self.ticket.tier == ANONYMOUS and identity.signed_in(self.request):
            # A plain view has called this one, whose authentication classes we could not ask.
            rules += self.ticket.rules
            yield from self.ticket.void()
        if with_rules or self.in_middleware:
            rules = tuple(dict.fromkeys(rules + self._match(view).rules))
            self.undecided = False
        values = {rule.key[0]: cache_key for rule, cache_key in own.items()}
        plan = self.runtime.snapshot.policy.plan(rules)
        return (yield from self.apply(plan, False, values))

    def leave(self, response: HttpResponseBase, is_async: bool) -> Steps[HttpResponseBase]:
        """On the way out: decide if nothing has."""
        request = self.request
        if response.status_code > 300 and routing.is_respelling(request, response):
            yield from self.ticket.void()  # It pays when it comes back.
        elif self.undecided and self.ticket.decision.allowed:
            decision = yield from self.apply(self._match(), is_async)
            if not decision.allowed:
                if request.method not in _READS and not 400 <= response.status_code < 500:
                    self.ticket.overrule()  # The write was carried out; the client must hear so.
                else:
                    response = _in_place_of(response, (yield from refuse(request, decision)))
        return (yield from self.settle(response))

    def settle(self, response: HttpResponseBase) -> Steps[HttpResponseBase]:
        """Tell the client where it stands, and give back what it held."""
        ticket = self.ticket
        self.stamp(response)
        if ticket.holder and response.streaming:
            _release_after(response, ticket)
        elif ticket.holder:
            yield from ticket.release()
        return response

    def apply(
        self, plan: Plan, is_async: bool, values: Mapping[str, str] | None = None
    ) -> Steps[Decision]:
        """Charge the request by the plan's rules, except for those that it has paid."""
        request, runtime, ticket = self.request, self.runtime, self.ticket
        if ticket.rules:
            paid = {rule.identity for rule in ticket.rules}
            unpaid = tuple(rule for rule in plan.rules if rule.identity not in paid)
            plan = runtime.snapshot.policy.plan(unpaid)
        if not plan.rules or not runtime.config.enabled:
            return ticket.decision
        caller = Caller(identity.origin_for(request, runtime))
        if values:
            caller.values.update(values)
        if plan.request_parts:
            caller.values |= yield from fields.read(request, plan.request_parts)
        own_admin = routing.is_own_admin(request.resolver_match)
        if plan.need is Need.USER or own_admin:
            user = yield lambda: identity.identify(request, runtime, plan, caller)
            if own_admin and getattr(user, "is_staff", False):
                return ticket.decision
            ticket.tier = caller.tier
        ticket.route = routing.route_of(request.resolver_match)
        charges = runtime.engine.charges(plan, caller)
        if not self.watched:
            charges = [charge for charge in charges if charge[0].kind is not Kind.SLOTS]
        yield from ticket.spend(plan.rules, charges, MAX_QUEUE_SECONDS if is_async else None)
        if runtime.before_responding:
            yield runtime.before_responding
        return ticket.decision

    def stamp(self, response: HttpResponseBase) -> HttpResponseBase:
        decision = self.ticket.decision
        for name, value in decision.headers().items():
            response.headers[name] = value
        if response.status_code == 503 == decision.status:
            response._has_been_logged = True  # type: ignore[attr-defined]  # Or Django mails each.
        return response

    def enter_api_view(self, view: Any) -> None:
        """Without the middleware, the DRF view is our only way to the response."""
        if view is not self.api_view and not self.in_middleware and hasattr(view, "headers"):
            finalize = view.finalize_response
            view.finalize_response = lambda *args, **kwargs: self.stamp(finalize(*args, **kwargs))
        self.api_view = view

    def get_ready(self) -> Steps[None]:
        """For entry points that the middleware may not have gone before."""
        if not self.in_middleware and not self.runtime.ready:
            yield self.runtime.get_ready

    def _match(self, api_view: Any = None) -> Plan:
        request, policy = self.request, self.runtime.snapshot.policy
        if self.in_middleware and not policy.covers_views:
            return self.plan
        method = request.method or ""
        view = routing.view_of(routing.resolved(request), method) if policy.covers_views else None
        if view and api_view:
            view = view._replace(scopes=view.scopes + drf.live_scopes_of(api_view))
        return policy.match(method, routing.spellings(request), view)

    def _answer(self, plan: Plan, is_async: bool) -> Steps[HttpResponse | None]:
        self.undecided = False
        decision = yield from self.apply(plan, is_async)
        if decision.allowed:
            return None
        self.ticket.label(routing.route_of(routing.resolved(self.request)))
        return (yield from refuse(self.request, decision))


def _in_place_of(old: HttpResponseBase, new: HttpResponse) -> HttpResponse:
    new._resource_closers += old._resource_closers  # type: ignore[attr-defined]
    return new


def _release_after(response: Any, ticket: Ticket) -> None:
    """Hold the slots until a streamed body has ended, in whatever way."""
    leases, holder = ticket.engine.leases, ticket.holder
    response._resource_closers.append(lambda: ticket.engine.drive(ticket.release()))
    # Under ASGI, Django does not close a response whose client has gone.
    weakref.finalize(response, leases.abandon, holder)
    with suppress(RuntimeError):  # No loop runs in this thread.
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: leases.abandon(holder))
