"""A Django request, as the rules read it."""

from collections.abc import Container, Hashable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from django.core.exceptions import BadRequest, SuspiciousOperation
from django.http import HttpRequest
from django.utils.crypto import salted_hmac

from ratelimit_app.callers import identity, signs, tenants
from ratelimit_app.callers.addresses import meta_key
from ratelimit_app.callers.traces import BeforeAuthentication
from ratelimit_app.frameworks.django import bodies, routing
from ratelimit_app.frameworks.django.body_fields import Fields
from ratelimit_app.frameworks.django.large_bodies import PastBounds
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.rules.request_data import RequestData, Unclear
from ratelimit_app.rules.text import digest
from ratelimit_app.stores.steps import Steps

_UNPREFIXED = ("HTTP_CONTENT_TYPE", "HTTP_CONTENT_LENGTH")


@lru_cache(maxsize=1024)
def _key_in_meta(header: str) -> str:
    key = meta_key(header)
    return key.removeprefix("HTTP_") if key in _UNPREFIXED else key


class RequestValues(Incoming):
    """Reads key values from a Django request. It identifies nobody."""

    api_view: Any = None  # The DRF view that is running, once there is one.
    _fields = RequestData()

    def __init__(self, request: HttpRequest) -> None:
        self.request = request
        self.method = request.method or ""
        self.path = request.path_info

    @property
    def raw(self) -> Mapping[str, Any]:  # type: ignore[override]
        scope = getattr(self.request, "scope", None)
        return scope if isinstance(scope, dict) else self.request.META

    def header(self, name: str) -> str:
        # `request.headers` would copy them all.
        return str(self.request.META.get(_key_in_meta(name), ""))

    def query(self, name: str) -> str | Unclear:
        with suppress(SuspiciousOperation, BadRequest):
            *earlier, last = self.request.GET.getlist(name) or [""]
            return Unclear((last,) if last else (), tuple(earlier)) if any(earlier) else last
        return Unclear()

    def fingerprint(self, text: str) -> str:
        keyed = salted_hmac("ratelimit_app.fingerprint", digest(text), algorithm="sha256")
        return digest(keyed.hexdigest())

    def route(self) -> str:
        return routing.name_of_view(self.request.resolver_match or routing.resolved(self.request))

    def kwarg(self, name: str) -> object:
        match = routing.resolved(self.request)
        return match.kwargs.get(name) if match else None

    def field(self, name: str) -> object:
        return self._fields.field(name)

    def read_body(self, names: tuple[str, ...]) -> None:
        try:
            calls = bodies.calls(self.request, names, self.api_view)
        except PastBounds as error:
            calls = [Fields()]
            self.unreadable = str(error)
        self._fields = calls[0]
        self.calls = calls if len(calls) > 1 else ()

    def field_holding(self, value: str) -> str:
        return bodies.field_holding(self.request, value, self.api_view)

    def large_body(self) -> str:
        return f"{bodies.MAX_PARSED_BYTES // 1024} KiB" if bodies.is_large(self.request) else ""


class DjangoRequest(RequestValues):
    """Also finds the request's user, through the session, DRF and the site's hooks."""

    is_in_throttle = False  # DRF has just authenticated, and its thread may block.

    def __init__(self, request: HttpRequest, runtime: Runtime) -> None:
        super().__init__(request)
        self.runtime = runtime

    def identify(self, parts: Container[str], caller: Caller) -> Steps[None] | None:
        if not self.is_in_throttle:
            return self._identify_unseen(parts, caller)
        identity.identify(self.request, self.runtime, parts, caller)
        return None

    def name(self, caller: Caller) -> Steps[None]:
        is_known = (
            caller.user or caller.tier or identity.recall_name(self.request, self.runtime, caller)
        )
        if not is_known and self.has_credentials():
            found = Caller(caller.origin, tenant=caller.tenant)
            yield from self._identify_unseen((), found)
            caller.user = found.user
            caller.username = found.username

    def has_credentials(self) -> bool:
        request = self.request
        is_authenticated = vars(request).get("auth") is not None or "REMOTE_USER" in request.META
        return is_authenticated or self.credentials_key() is not None

    def signs_out(self) -> bool:
        return routing.is_logout(routing.resolved(self.request))

    def credentials_key(self) -> Hashable:
        return signs.key(self.request, tenants.of_request(self.request))

    def note_user(self, user: Any) -> None:
        match = self.request.resolver_match
        is_admin = "admin" in getattr(match, "app_names", ())
        self.is_staff_in_admin = is_admin and bool(getattr(user, "is_staff", False))

    def _identify_unseen(self, parts: Container[str], caller: Caller) -> Steps[None]:
        """Identify the caller, and leave no trace of that in the response."""

        def identify() -> None:
            before = BeforeAuthentication(self.request)
            self.note_user(identity.identify(self.request, self.runtime, parts, caller))
            before.hide_reading()

        yield identify
