"""API keys and access tokens that have been verified, so that a repeat caller costs no SQL."""

import copy
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.db import Error

from ratelimit_app.callers import tenants
from ratelimit_app.callers.members import CACHE_SECONDS
from ratelimit_app.models.database import alias_for, in_request
from ratelimit_app.rules.text import digest
from ratelimit_app.stores.cache import Cache

_MAX_REMEMBERED = 20_000

# Given a model, a primary key and an alias, it returns the row if that is still valid.
Reread = Callable[[Any, Any, str], Any]
Key = tuple[str, Any, str]  # The tenant, the model, and a digest of the secret.


def has_expired(row: Any) -> bool:
    """Whether an access token or an API key has expired."""
    return bool(row.is_expired() if hasattr(row, "is_expired") else row.has_expired)


class Verified:
    """A cache of the rows that secrets have proved. An old row is read again, but not verified."""

    def __init__(self) -> None:
        self._rows: Cache[Key, tuple[Any, float]] = Cache(_MAX_REMEMBERED)  # With its time.
        self._expired_at = 0.0

    def get(
        self, model: Any, secret: str, verify: Callable[[], Any], reread: Reread, may_ask: bool
    ) -> Any:
        """The row that this secret proves, or None. Without the database, the last known row."""
        key = (tenants.owning(model), model, digest(secret, size=24))
        now = time.time()
        row, at = self._rows.get(key) or (None, 0)
        if may_ask and not (at > self._expired_at and 0 <= now - at < CACHE_SECONDS):
            with suppress(Error), in_request():
                row = verify() if row is None else reread(model, row.pk, alias_for(model))
                if row is None:
                    self._rows.pop(key, None)
                else:
                    self._rows[key] = row, now
        if row is None or has_expired(row):
            return None
        return copy.copy(row)  # Hooks cache related rows on it.

    def expire(self) -> None:
        self._expired_at = time.time()

    def forget(self) -> None:
        self._rows.clear()
