"""One Django request, and the points at which its rules are applied."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import ResolverMatch

from ratelimit_app.callers import credentials, identity
from ratelimit_app.callers.drf import could_tell_more, failed_authentication, has_only_known
from ratelimit_app.callers.traces import BeforeAuthentication
from ratelimit_app.frameworks import drf, ninja
from ratelimit_app.frameworks.django import routing, stages
from ratelimit_app.frameworks.django.incoming import DjangoRequest
from ratelimit_app.frameworks.django.refusals import refuse
from ratelimit_app.frameworks.django.target import Destination, Target, target_of
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.decide import SYNC, Terms, decide, run_steps
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.meters import MeterKind
from ratelimit_app.rules.rule import ANONYMOUS, Rule
from ratelimit_app.stores.base import Charge
from ratelimit_app.stores.steps import Steps

_METHOD_HEADERS = {"HTTP_X_HTTP_METHOD_OVERRIDE", "HTTP_X_HTTP_METHOD", "HTTP_X_METHOD_OVERRIDE"}
_DECIDED = (stages.PATH_DECIDED, stages.DECIDED, stages.ADDRESS_REFUSED)
VISIT = "ratelimit_visit"  # The request's attribute for its visit.


class Visit(DjangoRequest):
    """A request, its ticket and its stage. The entry point that makes a visit must `end` it.

    The rules are applied at the first point where all that they need is known: in `arrive`, in
    `reach_view`, after authentication in `throttle` or `_after_ninja`, or else in `serve.leave`.
    """

    ticket: Ticket  # An idle visit has none.

    def __init__(
        self, request: HttpRequest, runtime: Runtime, target: Target | None = None
    ) -> None:
        """Only the middleware gives a `target`. Without it, one is found when rules are applied."""
        self.request = request
        self.runtime = runtime
        self.target = target
        self.method = request.method or ""
        self.path = request.path_info
        self.in_middleware = target is not None
        self.stage = stages.IDLE
        self.destination: Destination | None = None
        self.response: HttpResponseBase | None = None  # Only while its status is counted.
        self.before_authentication: BeforeAuthentication | None = None
        self.applied: Route | None = None  # The route that was last decided.
        self._left_on_arrival: Route | None = None  # The part of it that waits for the caller.
        if target is None or not target.route.is_idle:
            self.begin()

    def begin(self) -> None:
        """Give the visit its ticket, now that a rule may concern it."""
        request = self.request
        # A middleware may have changed these.
        self.method = request.method or ""
        self.path = request.path_info
        self.ticket = Ticket(self.runtime.engine, identity.unidentified(request, self.runtime))
        self.stage = stages.WAITING

    # The points at which rules are applied, in their order.

    def arrive(self, target: Target, route: Route, terms: Terms) -> Steps[None]:
        """As the request enters the middleware: apply the rules that need only its address."""
        ticket = self.ticket
        meta = self.request.META
        may_change_method = self.method == "POST" and not _METHOD_HEADERS.isdisjoint(meta)
        if may_change_method or target.may_be_own_admin:
            yield from run_steps(ticket, target.routes.of(()), self, Need.ADDRESS)  # The lists.
            return
        ticket.earliest = target.earliest
        later = yield from decide(ticket, route, self, terms, Need.ADDRESS)
        if later and not later.rules and not route.caller_checks:
            self.stage = stages.PATH_DECIDED
            self.applied = route
        elif not route.needs_view and target.earliest is Need.ADDRESS:
            self.applied = route
            self._left_on_arrival = later

    def resolve(self, match: ResolverMatch | None) -> Destination:
        """Find all the rules, now that the view is known, and note whether any of them waits."""
        request = self.request
        target = self.target
        if target is None or request.method != target.method or request.path_info != target.path:
            # A middleware has changed the request.
            routes = target.routes if target else self.runtime.engine.routes
            self.target = target = target_of(request, routes)
        self.destination = destination = target.destination_of(match)
        if self.stage is stages.IDLE:
            if not destination.route.is_idle:
                self.begin()
        elif self.stage in _DECIDED:
            is_same = destination.route is self.applied and request.method == self.method
            self.stage = stages.DECIDED if is_same else stages.WAITING
        return destination

    def reach_view(self, route: Route, terms: Terms) -> Steps[HttpResponse | None]:
        """Just before the view: decide, unless DRF or Ninja will authenticate and then call us."""
        if self.method != self.request.method:
            yield from self._follow_method()
        is_own_admin = self.destination and self.destination.is_own_admin
        if self._left_on_arrival and route is self.applied and not is_own_admin:
            later = self._wait_for_caller(route, self._left_on_arrival)  # The view adds nothing.
        else:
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
        """Inside a DRF view: decide. `own` has its DRF-style throttles, and their cache keys."""
        ticket = self.ticket
        engine = self.runtime.engine
        if not self.in_middleware and not self.runtime.ready:
            self.runtime.get_ready()
        if self.method != self.request.method:
            engine.drive(self._follow_method())
        more = tuple(own)
        was_anonymous = ticket.caller.tier == ANONYMOUS and ticket.caller.user is None
        if was_anonymous and credentials.signed_in(self.request):
            # A plain view has called this DRF view, so the request was charged as anonymous.
            more += ticket.rules
            engine.drive(ticket.cancel())
            self.stage = stages.WAITING
        is_whole = with_admin_rules or self.in_middleware
        route = self.whole_route() if is_whole else engine.routes.of(())
        if self.stage in _DECIDED and route is self.applied and not more:
            return
        rules = route.rules
        if not self.in_middleware and route.needs_response:
            # Guards and slots need the middleware, which sees every response.
            rules = tuple(rule for rule in rules if not rule.is_guard)
            terms = terms._replace(adjust=_without_slots)
        for rule, cache_key in own.items():
            ticket.caller.values[rule.key[0]] = cache_key
        if more or rules is not route.rules:
            route = engine.routes.of(tuple(dict.fromkeys(more + rules)))
        self.is_in_throttle = True
        engine.drive(self.decide_with_caller(route, terms))
        self.is_in_throttle = False

    # What those points share.

    def whole_route(self) -> Route:
        """All the rules that cover the request: by its path, its view's name and its DRF scopes."""
        request = self.request
        target = self.target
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
        self.stage = stages.DECIDED
        self.applied = route
        if self.destination and self.destination.is_own_admin:
            yield from self.identify(route.key_parts, ticket.caller) or ()
            if self.is_staff_in_admin:  # They must always reach the page that switches a rule off.
                yield from ticket.exempt()
                yield from decide(ticket, self.runtime.engine.routes.of(()), self, terms)
                return None
        later = yield from decide(ticket, route, self, terms, Need.VIEW)
        return self._wait_for_caller(route, later) if later else None

    def _wait_for_caller(self, route: Route, later: Route) -> Route | None:
        """Returns `later` if the caller is still needed. Otherwise the visit is decided."""
        ticket = self.ticket
        if not ticket.decision.allowed or not (later.rules or route.checks_caller(ticket, self)):
            self.stage = stages.DECIDED
            return None
        self.stage = stages.WAITING
        if later.has_rules_without_user and not self.before_authentication:
            self.before_authentication = BeforeAuthentication(self.request)
        return later

    def decide_with_caller(self, route: Route, terms: Terms) -> Steps[Any]:
        """Identify the caller, and apply all that is left of the route."""
        self.stage = stages.DECIDED
        self.applied = route
        work = decide(self.ticket, route, self, terms)
        return self._checking_for_address_refusal(work) if self.before_authentication else work

    def apply_shadow_rules(self, terms: Terms) -> Steps[None]:
        """Apply the shadow rules that still wait, so that they see a cost that the view charges."""
        if self.in_middleware and self.stage is stages.WAITING:
            route = self.whole_route()
            if not route.stage(self.ticket, Need.USER).due.enforced:
                yield from self.decide_with_caller(route, terms)

    def statuses(self, status: int, rules: Collection[Rule]) -> Steps[list[int]]:
        """The statuses to count. Bad credentials count as 401, even if the answer is 403."""
        if status == 403 and any(rule.counts_status(401) for rule in rules):
            are_bad = partial(credentials.are_bad, self.request, self.runtime)
            if failed_authentication(self.response) or (yield are_bad):
                return [403, 401]
        return [status]

    def _checking_for_address_refusal(self, work: Steps[Any]) -> Steps[None]:
        """Do the work, and note a refusal by address. It is then answered as on arrival."""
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

    def _after_ninja(self, terms: Terms) -> Steps[HttpResponse | None]:
        yield from self.decide_with_caller(self.whole_route(), terms)
        if self.ticket.decision.allowed:
            return None
        return (yield from refuse(self.request, self.ticket.decision))

    def _follow_method(self) -> Steps[None]:
        """Start again if the site has changed the method. Rules go by the one the view sees."""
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
