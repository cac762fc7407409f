"""The path of one request, from top to bottom.

Its rules are decided once, at the first of four points where all that they need is known:
`arrive`, `reach_view`, `throttle` or `leave`. Only guards, the rules that count failures, go
ahead of the rest. Code can add steps of its own through `apply`.
"""

from collections.abc import Mapping
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app.core.access import Verdict
from ratelimit_app.core.callers import Caller
from ratelimit_app.core.decision import Decision
from ratelimit_app.core.meters import Kind
from ratelimit_app.core.policy import Plan
from ratelimit_app.core.rules import FAILED_LOGINS, MAX_QUEUE_SECONDS, Need, Rule
from ratelimit_app.engine.ticket import Ticket
from ratelimit_app.services import drf, fields, identity, responses, routing
from ratelimit_app.services.logins import Attempt
from ratelimit_app.services.process import Runtime
from ratelimit_app.services.refusals import refuse
from ratelimit_app.services.runtime import current
from ratelimit_app.stores.steps import Steps

_READS = ("GET", "HEAD", "OPTIONS")


class Visit:
    plan: Plan  # The rules that the path alone matches.
    api_view: Any = None  # Set by the throttle.
    attempt: Attempt | None = None
    exempt = False

    def __init__(self, request: HttpRequest, runtime: Runtime, in_middleware: bool) -> None:
        self.request = request
        self.runtime = runtime
        self.in_middleware = in_middleware
        self.watched = in_middleware  # Whether anything will call `settle` with the response.
        self.ticket = Ticket(runtime.engine, Caller(identity.origin_for(request, runtime)))
        self.undecided = True
        request.ratelimit_visit = self  # type: ignore[attr-defined]

    @classmethod
    def of(cls, request: Any) -> "Visit":
        """The visit of a Django or DRF request."""
        request = getattr(request, "_request", request)
        return getattr(request, "ratelimit_visit", None) or cls(request, current(), False)

    def arrive(self, is_async: bool) -> Steps[HttpResponse | None]:
        """At the middleware's entry: decide if the path and the address are enough."""
        request, snapshot = self.request, self.runtime.snapshot
        if not self.runtime.ready:
            yield self.runtime.get_ready
        self._check_address()
        self.plan = plan = snapshot.policy.match(request.method or "", routing.spellings(request))
        if not plan.rules and not snapshot.policy.covers_views:
            self.undecided = False
        elif not routing.may_be_own_admin(request.path_info):
            knows_all = not snapshot.policy.covers_views and self._need(plan) is Need.ADDRESS
            self.undecided = not knows_all
            yield from self.apply(plan.rules if knows_all else plan.guards(Need.ADDRESS), is_async)
        return (yield from self._refusal())

    def reach_view(self, is_async: bool) -> Steps[HttpResponse | None]:
        """Just before the view: decide, unless DRF will authenticate and then ask us."""
        match = self.request.resolver_match
        self.ticket.label(routing.route_of(match))
        if not self.undecided or not match:
            return None
        plan, leave_to_throttle = self._match(), drf.will_run_throttle(match.func)
        if leave_to_throttle or self._need(plan) is Need.USER:
            yield from self.apply(plan.guards(Need.VIEW), is_async)
        if not leave_to_throttle and self.ticket.decision.allowed:
            self.undecided = False
            yield from self.apply(plan.rules, is_async)
        return (yield from self._refusal())

    def throttle(self, view: Any, with_rules: bool, own: Mapping[Rule, str]) -> Steps[Decision]:
        """Inside a DRF view. `own` holds its DRF-style throttles, each with its cache key."""
        ticket, rules = self.ticket, tuple(own)
        yield from self.get_ready()
        if ticket.caller.tier and not ticket.caller.username and identity.signed_in(self.request):
            # A plain view has called this one, whose authentication classes we could not ask.
            rules += ticket.rules
            ticket.caller.tier = ""
            yield from ticket.void()
        if with_rules or self.in_middleware:
            rules += self._match(view).rules
            self.undecided = False
        ticket.caller.values |= {rule.key[0]: cache_key for rule, cache_key in own.items()}
        return (yield from self.apply(tuple(dict.fromkeys(rules)), False))

    def leave(self, response: HttpResponseBase, is_async: bool) -> Steps[HttpResponseBase]:
        """On the way out: decide if nothing has."""
        request, ticket = self.request, self.ticket
        if not ticket.decision.allowed:
            return (yield from self.settle(response))
        if response.status_code > 300 and routing.is_respelling(request, response):
            yield from ticket.void()  # It pays when it comes back.
        elif self.undecided:
            yield from self._learn_from(response)  # First: a guess counts even if refused now.
            decision = yield from self.apply(self._match().rules, is_async)
            if not decision.allowed and request.method not in _READS and _took_effect(response):
                ticket.overrule()  # The client must hear that its write was carried out.
            elif not decision.allowed:
                response = responses.in_place_of(response, (yield from refuse(request, decision)))
        return (yield from self.settle(response))

    def settle(self, response: HttpResponseBase) -> Steps[HttpResponseBase]:
        """Count the outcome, tell the client where it stands, and give back what it held."""
        ticket = self.ticket
        yield from self._learn_from(response)
        responses.stamp(response, ticket)
        if ticket.holder and response.streaming:
            responses.release_after(response, ticket)
        elif ticket.holder:
            yield from ticket.release()
        if blocks := responses.report(self.request, ticket):
            yield lambda: responses.announce(self.request, blocks)
        return response

    def apply(self, rules: tuple[Rule, ...], is_async: bool) -> Steps[Decision]:
        """Charge the request by these rules, except for those that it has paid."""
        request, runtime, ticket = self.request, self.runtime, self.ticket
        if ticket.rules:
            paid = {rule.identity for rule in ticket.rules}
            rules = tuple(rule for rule in rules if rule.identity not in paid)
        if not self.watched:
            rules = tuple(rule for rule in rules if not rule.is_guard)
        if not rules or ticket.is_denied or not runtime.config.enabled:
            return ticket.decision
        plan = runtime.snapshot.policy.plan(rules)
        ticket.route = routing.route_of(request.resolver_match)
        yield from self._identify(plan)
        if self.exempt or ticket.is_denied:
            return ticket.decision
        charges = runtime.engine.charges(plan, ticket.caller)
        if not self.watched:
            charges = [charge for charge in charges if charge[0].kind is not Kind.SLOTS]
        if not self.attempt and any(rule.count == FAILED_LOGINS for rule in rules):
            self.attempt = Attempt()
        yield from ticket.spend(rules, charges, MAX_QUEUE_SECONDS if is_async else None)
        if runtime.before_responding:
            yield runtime.before_responding
        return ticket.decision

    def get_ready(self) -> Steps[None]:
        """For entry points that the middleware may not have gone before."""
        if not self.in_middleware:
            if not self.runtime.ready:
                yield self.runtime.get_ready
            self._check_address()

    def enter_api_view(self, view: Any) -> None:
        """Without the middleware, the DRF view is our only way to the response."""
        if view is not self.api_view and not self.in_middleware and hasattr(view, "headers"):
            finalize = view.finalize_response
            view.finalize_response = lambda *args, **kwargs: self._finish(finalize(*args, **kwargs))
        self.api_view = view

    def _finish(self, response: Any) -> Any:
        responses.stamp(response, self.ticket)
        blocks = responses.report(self.request, self.ticket)
        # On closing, because under ATOMIC_REQUESTS this transaction is about to be rolled back.
        response._resource_closers.append(lambda: responses.announce(self.request, blocks))
        return response

    def _match(self, api_view: Any = None) -> Plan:
        request, policy = self.request, self.runtime.snapshot.policy
        if self.in_middleware and not policy.covers_views:
            return self.plan
        method = request.method or ""
        view = routing.view_of(routing.resolved(request), method) if policy.covers_views else None
        if view and api_view:
            view = view._replace(scopes=view.scopes + drf.live_scopes_of(api_view))
        return policy.match(method, routing.spellings(request), view)

    def _need(self, plan: Plan) -> Need:
        """Also the user, if a list entry or an override may be about them."""
        snapshot = self.runtime.snapshot
        if snapshot.access.users or not snapshot.overrides.rules_that_need_user.isdisjoint(
            plan.names
        ):
            return Need.USER
        return plan.need

    def _check_address(self) -> None:
        access, ticket = self.runtime.snapshot.access, self.ticket
        if access.networks:
            verdict = access.of_address(ticket.caller.origin.address, ticket.engine.clock.time())
            if verdict is Verdict.DENY:
                ticket.deny()
            self.exempt |= verdict is Verdict.ALLOW

    def _identify(self, plan: Plan) -> Steps[None]:
        """Learn as much of the caller as the plan needs, and what the list says of them."""
        request, runtime, ticket = self.request, self.runtime, self.ticket
        caller = ticket.caller
        if plan.request_parts:
            caller.values |= yield from fields.read(request, plan.request_parts)
        own_admin = routing.is_own_admin(request.resolver_match)
        is_early = self.undecided and plan.need < Need.USER and all(r.is_guard for r in plan.rules)
        if own_admin or (self._need(plan) is Need.USER and not is_early):
            user = yield lambda: identity.identify(request, runtime, plan.key_parts, caller)
            verdict = runtime.snapshot.access.of_user(caller.user, ticket.engine.clock.time())
            if own_admin and getattr(user, "is_staff", False):
                verdict = Verdict.ALLOW
            if verdict:
                yield from ticket.void()
            if verdict is Verdict.DENY:
                ticket.deny()
            self.exempt |= verdict is Verdict.ALLOW

    def _learn_from(self, response: HttpResponseBase) -> Steps[None]:
        ticket = self.ticket
        if self.attempt:
            yield from self.attempt.settle(ticket)
        if ticket.decision.allowed and any(rule.statuses for rule in ticket.rules):
            bad_credentials = (401,) if drf.failed_authentication(response) else ()
            yield from ticket.count_status((response.status_code, *bad_credentials))

    def _refusal(self) -> Steps[HttpResponse | None]:
        if self.ticket.decision.allowed:
            return None
        self.ticket.label(routing.route_of(routing.resolved(self.request)))
        return (yield from refuse(self.request, self.ticket.decision))


def _took_effect(response: HttpResponseBase) -> bool:
    return not 400 <= response.status_code < 500
