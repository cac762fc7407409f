"""Known browsers. A login sets a cookie, which gives that browser its own counter for the account.

The cookie is a random id, and then marks: signatures over that id and an account, or one of its
names. Nobody can read from it whose they are.
"""

import secrets
from functools import partial
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from django.utils.crypto import salted_hmac

from ratelimit_app.features.logins.accounts import only_account_named, owner_of_issued_token
from ratelimit_app.frameworks.django.visit import Visit
from ratelimit_app.request.caller import Caller, value_client
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.state import RequestState
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import field_text
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import Charge
from ratelimit_app.stores.steps import Steps

COOKIE = "ratelimit_browser"
_LENGTH = 20  # Of the id, and of a mark.
_MAX_MARKS = 30  # Enough for ten accounts.


class Cookie:
    """The cookie that a request has sent, or else a new one."""

    def __init__(self, request: HttpRequest, tenant: str) -> None:
        browser, *marks = request.COOKIES.get(COOKIE, "").split(".")[: _MAX_MARKS + 1]
        self.browser = browser if _is_well_formed(browser) else secrets.token_hex(_LENGTH // 2)
        self._marks = list(filter(_is_well_formed, marks))
        self._tenant = tenant

    def has(self, kind: str, value: object) -> bool:
        keys = (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)
        return any(self._mark(kind, value, key) in self._marks for key in keys)

    def with_account(self, pk: object, names: list[str]) -> str:
        """The cookie's next value. The accounts that were used longest ago drop out."""
        new = [self._mark("account", pk), *(self._mark("name", name) for name in names)]
        return ".".join([self.browser, *list(dict.fromkeys(new + self._marks))[:_MAX_MARKS]])

    def _mark(self, kind: str, value: object, key: str | bytes | None = None) -> str:
        text = ascii((self.browser, self._tenant, kind, str(value)))
        return salted_hmac(COOKIE, text, key, algorithm="sha256").hexdigest()[:_LENGTH]


class BrowserLogin(RequestState):
    """Sets the cookie, if the request has signed someone in."""

    user: Any = None

    def count(self, ticket: Ticket, request: Incoming, status: int | None) -> Steps[None]:
        if not isinstance(request, Visit) or request.response is None:
            return
        if self.user is None and status == 200 and hasattr(request.response, "data"):
            self.user = yield partial(owner_of_issued_token, request.response.data)
        if self.user is not None:
            yield partial(_remember, self.user, ticket, request.request, request.response)


def recognise(ticket: Ticket, route: Route, request: Incoming) -> Steps[None]:
    """Note the rules under which this browser is known for the account that it names."""
    caller = ticket.caller
    # If the body can be read in two ways, it is not known which name the view will use.
    if not isinstance(request, Visit) or caller.calls or caller.other_readings:
        return
    ticket.state(BrowserLogin)
    cookie = Cookie(request.request, caller.tenant)
    for rule in (rule for rule in route.rules if rule.known_browsers):
        for name in submitted_names(caller, rule):
            # A name can pass to another account, so its owner is looked up each time.
            pk = (yield partial(only_account_named, name)) if cookie.has("name", name) else None
            if pk is not None and cookie.has("account", pk):
                caller.values[_note(rule)] = cookie.browser


def own_counters(caller: Caller, charges: list[Charge]) -> list[Charge]:
    """The charges, moved to the browser's own counter under the rules that know it."""
    changed = []
    for meter, client in charges:
        browser = caller.values.get(_note(meter.rule))
        changed.append((meter, value_client(browser, client) if browser else client))
    return changed


def _remember(user: Any, ticket: Ticket, request: HttpRequest, response: HttpResponseBase) -> None:
    own = (str(user.get_username()), getattr(user, user.get_email_field_name(), None))
    names = [name for name in map(field_text, own) if name]
    for rule in ticket.rules:
        if rule.known_browsers:
            names += submitted_names(ticket.caller, rule)
    response.set_cookie(
        COOKIE,
        Cookie(request, ticket.caller.tenant).with_account(user.pk, names),
        max_age=365 * DAY,
        domain=settings.SESSION_COOKIE_DOMAIN,
        secure=settings.SESSION_COOKIE_SECURE or request.is_secure(),
        httponly=True,
        samesite=settings.SESSION_COOKIE_SAMESITE or None,
    )


def submitted_names(caller: Caller, rule: Rule) -> list[str]:
    return [name for part in rule.body_parts if (name := caller.values.get(part.text))]


def _note(rule: Rule) -> str:
    """The key in `Caller.values` under which a known browser is noted for this rule."""
    return f"browser:{rule.name}"


def _is_well_formed(text: str) -> bool:
    return len(text) == _LENGTH and text.isascii() and text.isalnum()
