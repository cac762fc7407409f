"""One Django request, and the points at which its rules are applied."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import ResolverMatch

from ratelimit_app.callers import credentials, identity
from ratelimit_app.callers.drf import (
    could_tell_more,
    failed_authentication,
    has_only_known,
)
from ratelimit_app.callers.traces import BeforeAuthentication
from ratelimit_app.frameworks import drf, ninja
from ratelimit_app.frameworks.django import csrf, responses, routing, stages
from ratelimit_app.frameworks.django.incoming import DjangoRequest
from ratelimit_app.frameworks.django.refusals import refuse
from ratelimit_app.frameworks.django.target import Destination, Target, target_of
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.decide import ASYNC, SYNC, Terms, decide, run_steps
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import ROUTE, Need
from ratelimit_app.rules.meters import MeterKind
from ratelimit_app.rules.rule import ANONYMOUS, FAILED_LOGINS, Rule
from ratelimit_app.stores.base import Charge
from ratelimit_app.stores.steps import Steps

_METHOD_HEADERS = {"HTTP_X_HTTP_METHOD_OVERRIDE", "HTTP_X_HTTP_METHOD", "HTTP_X_METHOD_OVERRIDE"}
_READS = ("GET", "HEAD", "OPTIONS")
_DECIDED = (stages.PATH_DECIDED, stages.DECIDED, stages.ADDRESS_REFUSED)
VISIT = "ratelimit_visit"  # The request's attribute for its visit.


class Visit(DjangoRequest):
    """A request, its ticket and its stage. The entry point that makes a visit must `end` it.

    The rules are applied at the first point where all that they need is known: in `arrive`, in
    `reach_view`, after authentication in `throttle` or `_after_ninja`, or else in `leave`.
    """

    ticket: Ticket  # An idle visit has none.

    def __init__(
        self, request: HttpRequest, runtime: Runtime, target: Target | None = None
    ) -> None:
        """Only the middleware gives a `target`. Without it, one is found when rules are applied."""
        self.request, self.runtime, self.target = request, runtime, target
        self.method, self.path = request.method or "", request.path_info
        self.in_middleware = target is not None
        self.stage = stages.IDLE
        self.destination: Destination | None = None
        self.response: HttpResponseBase | None = None  # Only while its status is counted.
        self.before_authentication: BeforeAuthentication | None = None
        self._applied: Route | None = None  # The route that was last decided.
        if target is None or not target.route.is_idle:
            self.begin()

    def begin(self) -> None:
        """Give the visit its ticket, now that a rule may concern it."""
        request = self.request
        self.method, self.path = request.method or "", request.path_info  # They may have changed.
        self.ticket = Ticket(self.runtime.engine, identity.unidentified(request, self.runtime))
        self.stage = stages.WAITING

    # The points at which rules are applied, in their order.

    def arrive(self, target: Target, route: Route, terms: Terms) -> Steps[None]:
        """As the request enters the middleware: apply the rules that need only its address."""
        ticket, meta = self.ticket, self.request.META
        may_change_method = self.method == "POST" and not _METHOD_HEADERS.isdisjoint(meta)
        if may_change_method or target.may_be_own_admin:
            yield from run_steps(ticket, target.routes.of(()), self, Need.ADDRESS)  # The lists.
            return
        ticket.earliest = target.earliest
        later = yield from decide(ticket, route, self, terms, Need.ADDRESS)
        if later and not later.rules and not route.caller_checks:
            self.stage, self._applied = stages.PATH_DECIDED, route

    def resolve(self, match: ResolverMatch | None) -> Destination:
        """The view is known, and so are all the rules. Find out whether any of them waits."""
        request, target = self.request, self.target
        if target is None or request.method != target.method or request.path_info != target.path:
            # A middleware has changed the request.
            routes = target.routes if target else self.runtime.engine.routes
            self.target = target = target_of(request, routes)
        self.destination = destination = target.destination_of(match)
        if self.stage is stages.IDLE:
            if not destination.route.is_idle:
                self.begin()
        elif self.stage in _DECIDED:
            is_same = destination.route is self._applied and request.method == self.method
            self.stage = stages.DECIDED if is_same else stages.WAITING
        return destination

    def reach_view(self, route: Route, terms: Terms) -> Steps[HttpResponse | None]:
        """Just before the view: decide, unless DRF or Ninja will authenticate and then call us."""
        if self.method != self.request.method:
            yield from self._follow_method()
        later = yield from self.decide_without_caller(route, terms)
        if later and not self._will_be_called():
            # Shadow rules can wait until DRF has authenticated, so they never make it do so twice.
            is_needed = later.enforced or route.checks_caller(self.ticket, self)
            if is_needed or not could_tell_more(self.request):
                yield from self.decide_with_caller(route, terms)
        if self.ticket.decision.allowed:
            return None
        return (yield from refuse(self.request, self.ticket.decision))

    def throttle(
        self, with_admin_rules: bool, own: Mapping[Rule, str], terms: Terms = SYNC
    ) -> None:
        """Inside a DRF view. `own` holds its DRF-style throttles, each with its cache key."""
        ticket, more, drive = self.ticket, tuple(own), self.runtime.engine.drive
        if not self.in_middleware and not self.runtime.ready:
            self.runtime.get_ready()
        if self.method != self.request.method:
            drive(self._follow_method())
        was_anonymous = ticket.caller.tier == ANONYMOUS and ticket.caller.user is None
        if was_anonymous and credentials.signed_in(self.request):
            # A plain view has called this DRF view, so the request was charged as anonymous.
            more += ticket.rules
            drive(ticket.cancel())
            self.stage = stages.WAITING
        is_whole = with_admin_rules or self.in_middleware
        route = self.whole_route() if is_whole else self.runtime.engine.routes.of(())
        if self.stage in _DECIDED and route is self._applied and not more:
            return
        rules = route.rules
        if not self.in_middleware and route.needs_response:
            # Guards and slots need the middleware, which sees every response.
            rules = tuple(rule for rule in rules if not rule.is_guard)
            terms = terms._replace(adjust=_without_slots)
        for rule, cache_key in own.items():
            ticket.caller.values[rule.key[0]] = cache_key
        if more or rules is not route.rules:
            route = self.runtime.engine.routes.of(tuple(dict.fromkeys(more + rules)))
        self.is_in_throttle = True
        drive(self.decide_with_caller(route, terms))
        self.is_in_throttle = False

    def leave(self, response: HttpResponseBase, terms: Terms) -> Steps[HttpResponseBase]:
        """As the response leaves the middleware: decide, if nothing has. It may be replaced."""
        request, ticket, must_replace = self.request, self.ticket, False
        if self.stage is stages.PATH_DECIDED and self.whole_route() is not self._applied:
            self.stage = stages.WAITING  # The view was not reached, but it has rules.
        if ticket.decision.allowed:
            if routing.redirects_to_same_view(request, response):
                yield from self._let_redirect_pass(terms)
            elif self.stage is stages.WAITING:
                yield from self._decide_late(response, terms)
            must_replace = not ticket.decision.allowed
        must_hide_caller = self.stage is stages.ADDRESS_REFUSED
        if must_replace and request.method not in _READS and not 400 <= response.status_code < 500:
            ticket.mark_served()  # The client must hear that its write was carried out.
        elif must_replace or must_hide_caller:
            if must_hide_caller and self.before_authentication:
                self.before_authentication.restore()
            return responses.in_place_of(response, (yield from refuse(request, ticket.decision)))
        return response

    # What those points share.

    def whole_route(self) -> Route:
        """All the rules that cover the request: by its path, its view's name and its DRF scopes."""
        request, target = self.request, self.target
        if target is None or target.method != request.method:
            self.target = target = target_of(request, self.runtime.engine.routes)
            self.destination = None
        match = request.resolver_match or routing.resolved(request)
        self.destination = self.destination or target.destination_of(match)
        if self.api_view and target.routes.rulebook.covers_scopes:
            live_scopes = drf.live_scopes_of(self.api_view)
            if live_scopes != self.destination.scopes:  # The view has worked out its own.
                return target.route_of(match, live_scopes)
        return self.destination.route

    def decide_without_caller(self, route: Route, terms: Terms) -> Steps[Route | None]:
        """Apply the rules that need no user. Returns the others, if the caller is still needed."""
        ticket = self.ticket
        self.stage, self._applied = stages.DECIDED, route
        if self.destination and self.destination.is_own_admin:
            yield from self.identify(route.key_parts, ticket.caller) or ()
            if self.is_staff_in_admin:  # They must always reach the page that switches a rule off.
                yield from ticket.exempt()
                yield from decide(ticket, self.runtime.engine.routes.of(()), self, terms)
                return None
        later = yield from decide(ticket, route, self, terms, Need.VIEW)
        if not later or not ticket.decision.allowed:
            return None
        if not later.rules and not route.checks_caller(ticket, self):
            return None
        self.stage = stages.WAITING
        if later.has_rules_without_user and not self.before_authentication:
            self.before_authentication = BeforeAuthentication(self.request)
        return later

    def decide_with_caller(self, route: Route, terms: Terms) -> Steps[Any]:
        """Identify the caller, and apply all that is left of the route."""
        self.stage, self._applied = stages.DECIDED, route
        work = decide(self.ticket, route, self, terms)
        return self._checking_for_address_refusal(work) if self.before_authentication else work

    def apply_shadow_rules(self, terms: Terms) -> Steps[None]:
        """For a view that charges a cost, which shadow rules that are still waiting must see."""
        if self.in_middleware and self.stage is stages.WAITING:
            route = self.whole_route()
            if not route.stage(self.ticket, Need.USER).due.enforced:
                yield from self.decide_with_caller(route, terms)

    def statuses(self, status: int, rules: Collection[Rule]) -> Steps[list[int]]:
        """Bad credentials count as 401, also where they are answered with 403."""
        if status == 403 and any(rule.counts_status(401) for rule in rules):
            are_bad = partial(credentials.are_bad, self.request, self.runtime)
            if failed_authentication(self.response) or (yield are_bad):
                return [403, 401]
        return [status]

    def refund_values(self) -> Steps[None]:
        """For a post that has failed the CSRF check. Another site may have chosen its values."""
        ticket = self.ticket
        yield from ticket.refund([rule for rule in ticket.rules if self._is_by_value(rule)])
        # Without their readings, rules that count statuses have nothing to spend from.
        ticket.readings = [r for r in ticket.readings if not self._is_by_value(r.meter.rule)]

    def _without_values(self, charges: list[Charge]) -> list[Charge]:
        return [charge for charge in charges if not self._is_by_value(charge[0].rule)]

    def _is_by_value(self, rule: Rule) -> bool:
        if rule.count == FAILED_LOGINS:  # It is refunded anyway, unless a password was checked.
            return False
        values = self.ticket.caller.values
        return any(p.is_value and p.text != ROUTE and values.get(p.text) for p in rule.parts)

    def _checking_for_address_refusal(self, work: Steps[Any]) -> Steps[None]:
        """Such a refusal must be answered as it would have been on arrival."""
        yield from work
        ticket = self.ticket
        if ticket.decision.refusing and not ticket.decision.is_shed:
            depends_on_user = any(r.is_enforced and r.need is Need.USER for r in ticket.rules)
            if ticket.is_rejected or not depends_on_user:
                self.stage = stages.ADDRESS_REFUSED

    def _will_be_called(self) -> bool:
        """Whether DRF's throttle or Ninja will pass the request to us after authentication."""
        match = self.request.resolver_match
        if match and self.destination and self.destination.has_throttle:
            # A request that plainly has no credentials need not wait, nor open a transaction.
            is_anonymous = self.is_hurried and not self.has_credentials()
            # Another class may read credentials that we do not see, and accept them only once.
            return not (is_anonymous and has_only_known(match.func, "authentication_classes"))
        return ninja.after_authentication(self.request, self._after_ninja)

    def _after_ninja(self, is_async: bool) -> Steps[HttpResponse | None]:
        yield from self.decide_with_caller(self.whole_route(), ASYNC if is_async else SYNC)
        if self.ticket.decision.allowed:
            return None
        return (yield from refuse(self.request, self.ticket.decision))

    def _let_redirect_pass(self, terms: Terms) -> Steps[None]:
        """The client pays when it follows the redirect."""
        ticket, route, self.is_answered = self.ticket, self.whole_route(), True
        if self._has_only_postponed_rules(route):
            yield from self.decide_with_caller(route, terms)
        if ticket.decision.allowed:
            yield from ticket.cancel()

    def _decide_late(self, response: HttpResponseBase, terms: Terms) -> Steps[None]:
        ticket, route = self.ticket, self.whole_route()
        self.is_answered, self.response = True, response
        if csrf.has_failed(self.request, response):
            yield from self.refund_values()
            terms = terms._replace(adjust=self._without_values)
        if ticket.rules and not self._has_only_postponed_rules(route):
            # Guards count the outcome before a refusal here could refund it. They count nothing
            # of a caller who turns out to be on the allow list.
            if not route.stage(ticket, Need.VIEW).due.enforced:
                yield from run_steps(ticket, route, self, Need.USER)
            yield from ticket.count(self, response.status_code)
        if (yield from self.decide_without_caller(route, terms)):
            yield from self.decide_with_caller(route, terms)

    def _has_only_postponed_rules(self, route: Route) -> bool:
        """Whether the enforced rules that still wait would usually have been applied on arrival."""
        waiting = route.stage(self.ticket, Need.USER).due.enforced
        return bool(waiting) and all(rule.need is Need.ADDRESS for rule in waiting)

    def _follow_method(self) -> Steps[None]:
        """Rules are about the method that the view sees, which the site has changed."""
        self.method = self.request.method or ""
        self.stage = stages.WAITING
        if not all(rule.covers_method(self.method) for rule in self.ticket.rules):
            yield from self.ticket.cancel()

    def route(self) -> str:
        if self.destination is None:
            self.whole_route()
        return self.destination.name if self.destination else ""


def _without_slots(charges: list[Charge]) -> list[Charge]:
    return [charge for charge in charges if charge[0].kind is not MeterKind.SLOTS]
