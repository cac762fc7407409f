"""Sheds anonymous requests in front of Django's ASGI handler, where a refusal costs least."""

import time
from collections.abc import Awaitable, Callable, Collection, Container
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from io import BytesIO
from typing import Any

from django.conf import settings
from django.contrib.auth.models import AnonymousUser
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse
from django.utils import translation
from django.utils.module_loading import import_string

from ratelimit_app.callers import identity
from ratelimit_app.conf import MIDDLEWARE
from ratelimit_app.features.shedding import anonymity
from ratelimit_app.features.shedding.queue_time import BEGAN, WAITED
from ratelimit_app.features.shedding.steps import APPROACH, Shedding, enforced_names
from ratelimit_app.frameworks.django import headers, responses, routing
from ratelimit_app.frameworks.django.incoming import RequestValues
from ratelimit_app.frameworks.django.refusals import refuse
from ratelimit_app.frameworks.django.target import Destination, target_of
from ratelimit_app.process.runtime import running
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decide import run_steps
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import USER, Need
from ratelimit_app.rules.rule import ANONYMOUS
from ratelimit_app.stores.steps import Steps

IGNORING = "ratelimit_app.ignoring"  # In each scope that has come through `EarlyRefusals`.
_LONGEST_APPROACH_SECONDS = 2  # A request that takes longer was answered on its way in.
_LOCALE = "django.middleware.locale.LocaleMiddleware"


class EarlyShedder:
    """The ASGI application behind `EarlyRefusals`."""

    def __init__(
        self, application: Callable[..., Awaitable[None]], ignoring: Collection[str]
    ) -> None:
        self.application = application
        self.ignoring = (ignoring,) if isinstance(ignoring, str) else tuple(ignoring)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        scope[IGNORING] = self.ignoring
        runtime = running()
        if scope["type"] != "http" or not runtime or not runtime.rulebook.sheds or _has_body(scope):
            return await self.application(scope, receive, send)
        scope[BEGAN] = time.monotonic()  # A busy loop is late even with `request_started`.
        shedding = runtime.feature(Shedding)
        if shedding.shedder.symptom is None:
            return await self.application(scope, receive, send)
        if not runtime.ready:
            await runtime.engine.adrive(_get_ready(runtime))

        request = ASGIRequest(scope, BytesIO())
        target = target_of(request, runtime.engine.routes)
        destination = target.destination_of(routing.resolved(request))
        if not any(rule.shed_load for rule in destination.route.enforced):
            return await self.application(scope, receive, send)
        if self._is_sure_to_be_anonymous(request, destination, runtime):
            response = await runtime.engine.adrive(_shed(request, destination, runtime))
            if response is not None:
                return await _send(response, request, send)
            scope[WAITED] = 0.0  # It has room, so the time in other middleware must not count.

        # It is ahead of later requests from now on, and not only once it reaches the middleware.
        key = scope[APPROACH] = object()
        shedding.approaching[key] = scope[BEGAN]
        try:
            return await self.application(scope, receive, send)
        finally:
            shedding.approaching.pop(key, None)

    def _is_sure_to_be_anonymous(
        self, request: HttpRequest, destination: Destination, runtime: Runtime
    ) -> bool:
        if request.method not in ("GET", "HEAD") or destination.func is None:
            return False
        has_cors_package = anonymity.CORS in settings.MIDDLEWARE
        if self.ignoring and "HTTP_ORIGIN" in request.META and not has_cors_package:
            return False  # The site's own middleware may be what lets a script read the answer.
        return MIDDLEWARE in settings.MIDDLEWARE and not (
            anonymity.shows_credentials(request)
            or anonymity.unknown_code(runtime.config, self.ignoring)
            or not destination.route.key_parts.isdisjoint(runtime.config.keys)
            or anonymity.may_know_caller(destination.func)
            or anonymity.may_be_answered_first(request)
        )


class _AnonymousRequest(RequestValues):
    """A request that is known to have no user."""

    def identify(self, parts: Container[str], caller: Caller) -> None:
        caller.tier = ANONYMOUS
        caller.lacks |= {USER}


def _get_ready(runtime: Runtime) -> Steps[None]:
    yield runtime.get_ready


def _shed(
    request: HttpRequest, destination: Destination, runtime: Runtime
) -> Steps[HttpResponse | None]:
    """The refusal, if there is no room. The lists and conditions are read by their usual steps."""
    shedding = runtime.feature(Shedding)
    route = destination.route
    ticket = Ticket(runtime.engine, identity.unidentified(request, runtime))
    yield from run_steps(ticket, route, _AnonymousRequest(request), Need.USER)
    rules = tuple(rule for rule in route.stage(ticket, Need.USER).due.rules if rule.shed_load)
    names = enforced_names(rules)
    if not names or ticket.is_exempt or ticket.is_rejected:
        return None
    level = shedding.level(rules, route, ticket.caller)
    since = time.monotonic() - _LONGEST_APPROACH_SECONDS
    ahead = sum(began > since for began in list(shedding.approaching.values()))
    if shedding.shedder.has_room(level, names, ahead):
        return None
    if not (symptom := shedding.shedder.arrive(0, level, True, names, ahead)):
        return None  # The overload has just ended.
    yield from ticket.reject(shedding.refusal(rules, ticket.caller, symptom))
    ticket.record(request.method or "", destination.name, ticket.decision.status)
    return (yield from _answer(request, ticket, destination))


def _answer(request: HttpRequest, ticket: Ticket, destination: Destination) -> Steps[HttpResponse]:
    # The site's template and its receivers expect what middleware would have added.
    request.user = AnonymousUser()
    request.session = import_module(settings.SESSION_ENGINE).SessionStore()
    with _language_of(request):
        response = yield from refuse(request, ticket.decision)
    headers.add_to(response, ticket.decision)
    if anonymity.CORS in settings.MIDDLEWARE:
        import_string(anonymity.CORS)(lambda _: response)(request)
    if responses.has_receivers():
        yield partial(responses.send_signals, request, ticket, destination.name)
    return response


def _language_of(request: HttpRequest) -> Any:
    if _LOCALE not in settings.MIDDLEWARE:
        return nullcontext()
    return translation.override(translation.get_language_from_request(request, check_path=True))


def _has_body(scope: Any) -> bool:
    """Whether a body follows. An upload may be slow, and is no work until it is complete."""
    return any(
        name == b"transfer-encoding" or (name == b"content-length" and value != b"0")
        for name, value in scope.get("headers", ())
    )


async def _send(response: HttpResponse, request: HttpRequest, send: Any) -> None:
    response["Content-Length"] = len(response.content)
    fields = [(name.lower().encode(), value.encode("latin-1")) for name, value in response.items()]
    await send({"type": "http.response.start", "status": response.status_code, "headers": fields})
    body = b"" if request.method == "HEAD" else response.content
    await send({"type": "http.response.body", "body": body})
