"""API keys and access tokens that have been verified, so that a repeat caller costs no SQL."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ratelimit_app.callers import tenants
from ratelimit_app.models.database import alias_for, as_the_sites
from ratelimit_app.rules.text import digest
from ratelimit_app.stores.cache import Cache

_MAX_REMEMBERED = 20_000
_IDLE_SECONDS = 30  # Each is read again about once a second, so idle ones are dropped.
_BATCH = 500

StillValid = Callable[[Any, Collection[Any], str], list[Any]]  # Given a model, keys and an alias.
Key = tuple[str, Any, str]  # The tenant, the model, and a digest of the secret.


@dataclass(slots=True)
class _Credential:
    """A row that a secret has proved."""

    row: Any
    still_valid: StillValid
    used_at: float


class Verified:
    """A cache of credentials. A job drops those that have been revoked or have expired."""

    def __init__(self) -> None:
        self._credentials: Cache[Key, _Credential] = Cache(_MAX_REMEMBERED)

    def get(self, model: Any, secret: str, verify: Callable[[], Any], check: StillValid) -> Any:
        """The row that this secret proves, or None."""
        key = (tenants.owning(model), model, digest(secret, size=24))
        if (known := self._credentials.get(key)) is None:
            if (row := verify()) is None:
                return None
            self._credentials[key] = known = _Credential(row, check, time.monotonic())
        known.used_at = time.monotonic()
        return copy.copy(known.row)  # Hooks cache related rows on it.

    def recheck(self) -> None:
        groups: defaultdict[tuple[str, Any, StillValid], list[Key]] = defaultdict(list)
        credentials = dict(self._credentials.items())  # Requests add and drop some meanwhile.
        for key, known in credentials.items():
            if time.monotonic() - known.used_at > _IDLE_SECONDS:
                self._credentials.pop(key, None)
            else:
                groups[key[0], key[1], known.still_valid].append(key)
        for (tenant, model, still_valid), keys in groups.items():
            alias = alias_for(model)
            for start in range(0, len(keys), _BATCH):
                pks = {key: credentials[key].row.pk for key in keys[start : start + _BATCH]}
                with tenants.entered(tenant, alias):
                    rows = {row.pk: row for row in still_valid(model, list(pks.values()), alias)}
                for key, pk in pks.items():
                    if pk in rows:
                        credentials[key].row = as_the_sites(rows[pk])
                    else:
                        self._credentials.pop(key, None)

    def forget(self) -> None:
        self._credentials.clear()
