"""Notes where logins fail. It adds no step to any route: Django's signal calls it."""

import inspect
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from django.contrib.auth.signals import user_login_failed
from django.http import HttpRequest

from ratelimit_app.features.coverage import logins
from ratelimit_app.features.history import alerts
from ratelimit_app.features.history.setup_watch import is_field_name
from ratelimit_app.frameworks import drf
from ratelimit_app.frameworks.django import bodies
from ratelimit_app.process.feature import Batch, SiteFeature
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.keys import field_text
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.text import digest
from ratelimit_app.stores.cache import Cache

_REPORT_SECONDS = 60


class Coverage(SiteFeature):
    """Reports the view and the field of each failed login, for the keeper to save."""

    def __init__(self, process: Runtime) -> None:
        super().__init__(process)
        self._sightings: deque[tuple[str, str]] = deque(maxlen=logins.MAX_SEEN)
        self._reported_at: Cache[tuple[str, str], float] = Cache(logins.MAX_SEEN)
        self._has_news = False
        if process.config.enabled:
            user_login_failed.connect(self._note_failure)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._sightings)

    def take(self, is_last: bool) -> Batch:
        return {"logins": [self._sightings.popleft() for _ in range(len(self._sightings))]}

    def savers(self) -> Mapping[str, Callable[[list[Any]], None]]:
        return {"logins": self._save}

    def after_saving(self) -> None:
        if self.process.is_last_chance and not self.process.in_tests:  # No chores will follow.
            self.watch()

    def watch(self) -> None:
        if not self._has_news:
            return
        self._has_news = False
        options = self.process.config.alerts
        for login, text in logins.unguarded_logins(self.process.rulebook.rules.values()):
            alerts.open_incident("login", f"unguarded {digest(login.path)}", text, DAY, options)

    def forget(self) -> None:
        self._sightings.clear()
        self._reported_at.clear()

    def close(self) -> None:
        user_login_failed.disconnect(self._note_failure)

    def _save(self, sightings: list[list[str]]) -> None:
        logins.save(sightings)
        self._has_news = True  # An alert is not sent from inside a transaction.

    def _note_failure(self, request: Any = None, credentials: Any = None, **kwargs: Any) -> None:
        sighting = _sighting(request or _running_request(), credentials or {})
        now = time.monotonic()
        if sighting and now >= self._reported_at.get(sighting, -math.inf) + _REPORT_SECONDS:
            self._reported_at[sighting] = now
            self._sightings.append(sighting)


def _sighting(given: Any, credentials: Mapping[str, Any]) -> tuple[str, str] | None:
    """The view's name, and that of the body's field which holds the account's name."""
    request = drf.django_request(given)
    if not isinstance(request, HttpRequest) or request.method != "POST":
        return None
    # Django puts asterisks in place of passwords and tokens.
    names = [text for text in map(field_text, credentials.values()) if text and text.strip("*")]
    if not names or not request.resolver_match:
        return None
    fields = (bodies.field_holding(request, name, drf.view_of(given)) for name in names)
    field = next(filter(is_field_name, fields), "")
    if not field and "HTTP_AUTHORIZATION" in request.META:  # Any API route takes Basic credentials.
        return None
    return request.resolver_match.view_name, field


def _running_request() -> HttpRequest | None:
    """Find the request on the call stack, for a view that did not give it to `authenticate()`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        has_one = "request" in frame.f_code.co_varnames
        if has_one and isinstance(request := frame.f_locals.get("request"), HttpRequest):
            return request
    return None
