"""Rules that count failed logins. An attempt pays first, so parallel guesses cannot outrun them."""

from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from django.contrib.auth import get_user_model
from django.contrib.auth.signals import user_logged_in, user_login_failed
from django.db import Error

from ratelimit_app.core.callers import field_text
from ratelimit_app.core.rules import FAILED_LOGINS
from ratelimit_app.engine import later
from ratelimit_app.engine.ticket import Ticket
from ratelimit_app.stores.base import Op
from ratelimit_app.stores.steps import Steps

# `authenticate()` need not be given the request, so its signal may come without one.
_current: ContextVar["Attempt | None"] = ContextVar("ratelimit_attempt", default=None)


class Attempt:
    """What Django said of logins during one request."""

    def __init__(self) -> None:
        self.failed = False
        self.user: Any = None
        _current.set(self)

    def settle(self, ticket: Ticket) -> Steps[None]:
        _current.set(None)
        rules = [rule for rule in ticket.rules if rule.count == FAILED_LOGINS]
        if self.failed:
            ticket.keep(rules)
            if ticket.decision.allowed and not ticket.aftermath:
                yield from later.lock_if_run_out(ticket, rules)
            return
        name = self.user and field_text(self.user.get_username())
        submitted = {part for part, value in ticket.caller.values.items() if value == name}
        earlier = [
            charge
            for rule in rules
            if name and any(part.startswith("field:") for part in submitted.intersection(rule.key))
            for charge in later.used_before(ticket, rule)
        ]
        yield from ticket.hand_back(rules)
        if earlier and (yield self._owns_its_name):
            yield from ticket.engine.look(earlier, Op.RESET)
        self.user = None

    def _owns_its_name(self) -> bool:
        """Counters ignore case, so `ADA` must not be able to clear the guesses at `ada`."""
        model = get_user_model()
        alike = {f"{model.USERNAME_FIELD}__iexact": field_text(self.user.get_username())}
        with suppress(Error):
            return not model._default_manager.filter(**alike).exclude(pk=self.user.pk).exists()
        return False


def watch() -> None:
    user_login_failed.connect(_failed)
    user_logged_in.connect(_succeeded)


def _attempt_of(request: Any) -> Attempt | None:
    visit = getattr(request, "ratelimit_visit", None)
    if visit is None:
        return _current.get()
    # A rule that needs the user can be applied after authentication has failed.
    visit.attempt, visit.awaits_response = visit.attempt or Attempt(), True
    return visit.attempt  # type: ignore[no-any-return]


def _failed(request: Any = None, **kwargs: Any) -> None:
    if attempt := _attempt_of(request):
        attempt.failed = True


def _succeeded(user: Any, request: Any = None, **kwargs: Any) -> None:
    if attempt := _attempt_of(request):
        attempt.user = user
