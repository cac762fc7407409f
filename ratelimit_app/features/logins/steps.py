"""Rules that count failed logins. An attempt pays first, so parallel guesses cannot outrun them."""

import re
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from typing import Any

from django.contrib.auth import get_user_model
from django.db import Error
from django.db.models import Q

from ratelimit_app.callers import allauth
from ratelimit_app.frameworks import drf
from ratelimit_app.request import settlement
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import field_text
from ratelimit_app.rules.rule import FAILED_LOGINS, Rule
from ratelimit_app.stores.base import Op
from ratelimit_app.stores.steps import Steps

# `authenticate()` need not be given the request, so its signal may come without one.
_current: ContextVar["LoginAttempt | None"] = ContextVar("ratelimit_attempt", default=None)
_ALSO_FOLD_TO = {"s": "ßẞ", "\N{GREEK SMALL LETTER SIGMA}": "\N{GREEK SMALL LETTER FINAL SIGMA}"}


class LoginAttempt:
    """What Django said of logins during one request."""

    def __init__(self) -> None:
        self._failures = 0
        self._has_failed = False
        self._counted: set[Rule] = set()
        self._user: Any = None
        _current.set(self)

    def note_failure(self) -> None:
        self._has_failed = True
        self._failures += not drf.is_authenticating_early.get()

    def note_login(self, user: Any) -> None:
        self._user = user

    def settle(self, ticket: Ticket) -> Steps[None]:
        _current.set(None)
        rules = [rule for rule in ticket.rules if rule.count == FAILED_LOGINS]
        if self._has_failed:
            yield from self._count_failures(ticket, [r for r in rules if r not in self._counted])
            return
        # Which of two readings of the body the view has used is not known.
        clears = self._user is not None and not ticket.caller.other_readings
        earlier = {rule: settlement.used_before(ticket, rule) for rule in rules if clears}
        yield from ticket.refund(rules)
        for rule, charges in earlier.items():
            names = filter(None, (ticket.caller.values.get(p.text) for p in rule.body_parts))
            for name in names if charges else ():
                if (yield partial(_is_only_account_named, self._user, name)):
                    yield from ticket.engine.look(charges, Op.RESET)
        self._user = None

    def _count_failures(self, ticket: Ticket, rules: list[Rule]) -> Steps[None]:
        self._counted.update(rules)
        if ticket.decision.allowed and self._failures > 1:  # The request has paid for the first.
            yield from settlement.count_again(ticket, rules, self._failures - 1)
        ticket.keep(rules)
        if ticket.decision.allowed:
            yield from settlement.lock_if_run_out(ticket, rules)


def _is_only_account_named(user: Any, name: str) -> bool:
    """Whether this username or e-mail address is the user's, and nobody else's.

    Counters ignore case, so `ADA` must not be able to clear the guesses at `ada`.
    """
    model = get_user_model()
    fields = {field.name for field in model._meta.fields}
    own = fields & {model.USERNAME_FIELD, model.get_email_field_name()}
    places = [(model._default_manager.all(), "pk", field) for field in own]
    if (addresses := allauth.email_addresses()) is not None:
        places.append((addresses, "user", "email"))
    with suppress(Error, ValueError):  # A name may hold a character that the database refuses.
        accounts = {
            pk
            for rows, key, field in places
            for pk, spelt in rows.filter(_spelt_like(field, name)).values_list(key, field)
            if field_text(spelt) == name
        }
        return accounts == {user.pk}
    return False


def _spelt_like(field: str, folded: str) -> Q:
    """Names that may fold to this. Databases fold little beyond ASCII, and none `ß` to `ss`."""
    if folded.isascii() and "ss" not in folded:
        return Q(**{f"{field}__iexact": folded})
    pattern = ""
    for letter, run in groupby(folded):
        forms = {letter, letter.upper(), letter.lower(), *_ALSO_FOLD_TO.get(letter, "")}
        pattern += f"({'|'.join(map(re.escape, sorted(forms)))}){{1,{min(len([*run]), 255)}}}"
    return Q(**{f"{field}__regex": f"^{pattern}$"})


def current_attempt() -> LoginAttempt | None:
    return _current.get()
