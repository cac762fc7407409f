"""Names a caller who was refused before authentication, so that support can find the cause.

This changes no decision and no response.
"""

import copy
from base64 import b64decode
from contextlib import suppress
from functools import partial

from django.contrib.auth import get_user_model
from django.http import HttpRequest

from ratelimit_app.callers import identity, signs
from ratelimit_app.frameworks.django import bodies, routing
from ratelimit_app.frameworks.django.incoming import RequestSource
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import field_text
from ratelimit_app.rules.rule import FAILED_LOGINS
from ratelimit_app.rules.text import digest
from ratelimit_app.stores.steps import Steps

_SUBMITTED = "field:username"  # Where `Caller.account` finds a name that nobody has verified.


def name(source: RequestSource, ticket: Ticket, runtime: Runtime) -> Steps[None]:
    request, caller, refused = source.request, ticket.caller, runtime.refused_callers
    if caller.account():
        return
    refused.renew()
    scheme, _, secret = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
    is_login = any(r.meter.rule.count == FAILED_LOGINS for r in ticket.decision.refusing)
    if scheme.lower() == "basic":  # Its password must not be checked: that is what is refused.
        if refused.may_look_up(caller.origin.name):
            caller.values[_SUBMITTED] = _basic_name(secret)
    elif is_login and request.method == "POST":
        if refused.may_look_up(caller.origin.name) and not bodies.is_large(request):
            caller.values[_SUBMITTED] = yield partial(_login_name, request)
    elif any(credentials := [signs.session(request), *signs.tokens(request)]):
        key = digest(f"{caller.tenant} {credentials}")
        if (known := refused.known.get(key)) is None and refused.may_look_up(caller.origin.name):
            known = refused.known[key] = yield partial(_holder, request, runtime)
        if known:
            caller.user, caller.username = known.user, known.username


def _holder(request: HttpRequest, runtime: Runtime) -> Caller:
    twin = copy.copy(request)  # Authentication leaves its marks on the request.
    twin.resolver_match = routing.resolved(request)
    caller = identity.unidentified(twin, runtime)
    identity.identify(twin, runtime, (), caller)
    return caller


def _login_name(request: HttpRequest) -> str | None:
    names = ("login", get_user_model().USERNAME_FIELD, "email", "username")
    return next(filter(None, map(field_text, bodies.fields(request, names).values())), None)


def _basic_name(secret: str) -> str | None:
    with suppress(ValueError):
        username, _, password = b64decode(secret[:1000]).decode().partition(":")
        return field_text(username) if password else None  # With none, the name is an API key.
    return None
