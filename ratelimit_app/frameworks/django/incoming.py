"""A Django request, as the pipeline reads it."""

from contextlib import suppress
from typing import Any

from django.core.exceptions import BadRequest, SuspiciousOperation
from django.http import HttpRequest

from ratelimit_app.callers import identity, signs
from ratelimit_app.features.lists.entries import Verdict
from ratelimit_app.features.shedding import queueing
from ratelimit_app.frameworks.django import bodies, routing
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decide import Source
from ratelimit_app.request.decision import Rejection
from ratelimit_app.rules.keys import Unclear
from ratelimit_app.rules.policy import Plan
from ratelimit_app.stores.steps import Steps


class RequestValues(Source):
    """Reads key values from a Django request. It identifies nobody."""

    def __init__(self, request: HttpRequest) -> None:
        self.request = request
        self.method, self.path = request.method or "", request.path_info
        self.api_view: Any = None  # The DRF view that is running, once there is one.
        self._fields: dict[str, object] = {}

    def header(self, name: str) -> str:
        return self.request.headers.get(name, "")

    def query(self, name: str) -> str | Unclear:
        with suppress(SuspiciousOperation, BadRequest):
            values = self.request.GET.getlist(name) or [""]
            return values[-1] or (Unclear() if any(values) else "")
        return Unclear()

    def route(self) -> str:
        return routing.route_of(routing.resolved(self.request))

    def kwarg(self, name: str) -> object:
        match = routing.resolved(self.request)
        return match.kwargs.get(name) if match else None

    def field(self, name: str) -> object:
        return self._fields.get(name)

    def read_body(self, names: tuple[str, ...]) -> None:
        self._fields = bodies.fields(self.request, names, self.api_view)


class RequestSource(RequestValues):
    """Also finds the request's user, through the session, DRF and the site's hooks."""

    def __init__(self, request: HttpRequest, runtime: Runtime) -> None:
        super().__init__(request)
        self._runtime = runtime
        self.met_overload = runtime.engine.shedder.is_overloaded
        if runtime.snapshot.policy.sheds or runtime.engine.shedder.is_in_use:
            self.waited = queueing.waited(request)

    def identify(self, plan: Plan, caller: Caller) -> Steps[Verdict | None]:
        user = yield lambda: identity.identify(self.request, self._runtime, plan.key_parts, caller)
        if self.met_overload and self.is_never_shed(user):
            self.met_overload = False
        return self.verdict_on(user)

    def is_never_shed(self, user: Any) -> bool:
        match = self.request.resolver_match
        return bool(match and "admin" in match.app_names and getattr(user, "is_staff", False))

    def verdict_on(self, user: Any) -> Verdict | None:
        """Staff must always be able to reach the pages where a rule is switched off."""
        return Verdict.ALLOW if self._is_own_admin() and getattr(user, "is_staff", False) else None

    def has_credentials(self) -> bool:
        request = self.request
        is_authenticated = vars(request).get("auth") is not None or "REMOTE_USER" in request.META
        return is_authenticated or bool(signs.session(request) or signs.tokens(request))

    def always_identifies(self) -> bool:
        return self._is_own_admin()

    def rejection(self, plan: Plan) -> Rejection | None:
        if not plan.refusing_large_bodies or not bodies.is_large(self.request):
            return None
        detail = f"The body of a login may be {bodies.MAX_PARSED_BYTES // 1024} KiB at most."
        return Rejection(413, plan.refusing_large_bodies, detail)

    def _is_own_admin(self) -> bool:
        return routing.may_be_own_admin(self.path) and routing.is_own_admin(
            self.request.resolver_match
        )
