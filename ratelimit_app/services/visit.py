"""The path of one request, from top to bottom.

It is decided once, at the first of four points where all that its rules need is known:
`arrive`, `reach_view`, `throttle` or `leave`.
"""

from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ratelimit_app.core.callers import Caller
from ratelimit_app.core.decision import Decision
from ratelimit_app.core.policy import Plan
from ratelimit_app.core.rules import Need
from ratelimit_app.engine.steps import Steps
from ratelimit_app.engine.ticket import Ticket
from ratelimit_app.services import drf, identity, routing
from ratelimit_app.services.refusals import refuse
from ratelimit_app.services.runtime import Runtime, current

_READS = ("GET", "HEAD", "OPTIONS")


class Visit:
    __slots__ = ("in_middleware", "plan", "request", "runtime", "ticket", "undecided")
    plan: Plan

    def __init__(self, request: HttpRequest, runtime: Runtime, in_middleware: bool) -> None:
        self.request = request
        self.runtime = runtime
        self.in_middleware = in_middleware
        self.ticket = Ticket(runtime.tally)
        self.undecided = runtime.config.enabled
        request.ratelimit_visit = self  # type: ignore[attr-defined]

    @classmethod
    def of(cls, request: HttpRequest) -> "Visit":
        return getattr(request, "ratelimit_visit", None) or cls(request, current(), False)

    def arrive(self) -> Steps[HttpResponse | None]:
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
        elif plan.need is Need.ADDRESS and routing.OWN_ADMIN_PATH not in request.path_info:
            return (yield from self._answer(plan))
        return None

    def reach_view(self) -> Steps[HttpResponse | None]:
        """Just before the view: decide, unless DRF will authenticate and then ask us."""
        match = self.request.resolver_match
        if not self.undecided:
            self.ticket.label(routing.route_of(match))
        elif match and not drf.will_run_throttle(match.func):
            return (yield from self._answer(self._match()))
        return None

    def throttle(self, view: Any) -> Steps[Decision | None]:
        """Inside a DRF view, which has authenticated the caller."""
        if not self.undecided:
            return None
        if not self.in_middleware and not self.runtime.ready:
            yield self.runtime.get_ready
        return (yield from self._decide(self._match(view)))

    def leave(self, response: HttpResponseBase) -> Steps[HttpResponseBase]:
        """On the way out: decide if nothing has, and tell the client where it stands."""
        request = self.request
        if response.status_code > 300 and routing.is_respelling(request, response):
            yield from self.ticket.void()  # It pays when it comes back.
        elif self.undecided:
            decision = yield from self._decide(self._match())
            if decision is not None and not decision.allowed:
                if request.method not in _READS and not 400 <= response.status_code < 500:
                    self.ticket.overrule()  # The write was carried out; the client must hear so.
                else:
                    response = _in_place_of(response, (yield from refuse(request, decision)))
        if (decision := self.ticket.decision) is not None:
            for name, value in decision.headers().items():
                response.headers[name] = value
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

    def _answer(self, plan: Plan) -> Steps[HttpResponse | None]:
        decision = yield from self._decide(plan)
        if decision is None or decision.allowed:
            return None
        self.ticket.label(routing.route_of(routing.resolved(self.request)))
        return (yield from refuse(self.request, decision))

    def _decide(self, plan: Plan) -> Steps[Decision | None]:
        request, runtime = self.request, self.runtime
        self.undecided = False
        if not plan.rules:
            return None
        caller = Caller(identity.origin_for(request, runtime))
        own_admin = routing.is_own_admin(request.resolver_match)
        if plan.need is Need.USER or own_admin:
            user = yield lambda: identity.identify(request, runtime, plan, caller)
            if own_admin and getattr(user, "is_staff", False):
                return None
        route = routing.route_of(request.resolver_match)
        return (yield from self.ticket.spend(plan, caller, route))


def _in_place_of(old: HttpResponseBase, new: HttpResponse) -> HttpResponse:
    new._resource_closers += old._resource_closers  # type: ignore[attr-defined]
    return new
