"""Calls the site's own functions and kinds. None of their faults may break a request."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, datetime
from functools import lru_cache
from typing import Any
from uuid import UUID

from django import db
from django.contrib.auth.models import AnonymousUser
from django.db.models import Model
from django.http import HttpRequest
from django.utils import timezone

from ratelimit_app.callers import tenants
from ratelimit_app.clients import ClientKind, Users
from ratelimit_app.request.caller import Caller
from ratelimit_app.rules.calendar import THE_FIRST, UNKNOWN_ANCHOR
from ratelimit_app.rules.rulebook import Rulebook

logger = logging.getLogger("ratelimit_app")

FAILED: Any = object()  # In place of the answer of a hook that has raised.


def text_from(hook: Callable[[Any], object], argument: Any) -> Any:
    """The hook's answer: text, None or `FAILED`."""
    try:
        return _text(hook(argument))
    except Exception as error:
        return _failed(hook, error)


def _text(value: object) -> str | None:
    value = value.pk if isinstance(value, Model) else value
    if not isinstance(value, str | int | UUID | None):  # Other objects have no stable text.
        raise TypeError(f"It returned {type(value).__name__}, where text was expected.")
    return None if value is None else str(value)


def client_from(kind: ClientKind, request: HttpRequest) -> Any:
    """An instance of the kind's model, None or `FAILED`."""
    try:
        client = kind.from_request(request)
        # A stateless token's user is not a row.
        is_user = isinstance(kind, Users) and getattr(client, "is_authenticated", False)
        if client is not None and not is_user and not isinstance(client, kind.model):
            raise TypeError(f"It returned {type(client).__name__}, not {kind.model.__name__}.")
    except Exception as error:
        return _failed(kind.from_request, error)
    return client


def tier_from(
    hook: Callable[[Any], object], argument: Any, rulebook: Rulebook, caller: Caller | None = None
) -> str | None:
    try:
        name = _text(hook(argument))
    except Exception as error:
        if caller and isinstance(error, db.Error | OSError):  # An outage, and not a bug.
            caller.is_tier_unknown = True
        _failed(hook, error)
        return None
    if not name:
        return None
    if tier := rulebook.tier_named(name):
        return tier
    warn_once(f"{_name(hook)} returned {name[:64]!r}, which is not a tier in the admin.")
    return None


def has_billing_days(kind: ClientKind) -> bool:
    return type(kind).billing_anchor is not ClientKind.billing_anchor


def anchor_from(kind: ClientKind, client: Any) -> date | None:
    """The client's billing anchor. None if its kind has none; `UNKNOWN_ANCHOR` on an error."""
    if not has_billing_days(kind):
        return None
    try:
        anchor = kind.billing_anchor(client) or THE_FIRST
        if isinstance(anchor, datetime) and timezone.is_aware(anchor):
            anchor = anchor.astimezone(timezone.get_default_timezone())
        return date(anchor.year, anchor.month, anchor.day)
    except Exception as error:
        _failed(kind.billing_anchor, error)
        return UNKNOWN_ANCHOR


@contextmanager
def showing(request: HttpRequest, user: Any, credential: Any) -> Iterator[None]:
    """Inside the block, `request.user` and `request.auth` are who the caller is."""
    state = vars(request)
    before: dict[str, Any] = {name: state[name] for name in ("user", "auth") if name in state}
    state.update(user=user or AnonymousUser(), auth=credential)
    try:
        yield
    finally:
        del state["user"], state["auth"]
        state.update(before)


def bare_request(owner: Any = None) -> HttpRequest:
    """A request that holds nothing but a user, or a credential such as an API key."""
    request = HttpRequest()
    if getattr(owner, "is_authenticated", False):
        vars(request).update(user=owner, auth=None)
    else:
        vars(request).update(user=AnonymousUser(), auth=owner)
    tenants.stamp(request)
    return request


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logger.warning("%s", message, exc_info=sys.exception())


def _failed(hook: object, error: Exception) -> Any:
    warn_once(f"{_name(hook)} raised {type(error).__name__}, which counts as returning None.")
    return FAILED


def _name(hook: object) -> object:
    return getattr(hook, "__qualname__", hook)
