"""A short memory of refusals, so that a flood costs Redis about one call a second."""

import time
from collections.abc import Sequence

from ratelimit_app.core.decision import Decision
from ratelimit_app.core.meters import MICROSECONDS, Kind, Meter
from ratelimit_app.core.rules import FAILED_LOGINS
from ratelimit_app.stores.base import Charge, Reply

_MAX_CLIENTS = 5000
_WARY_SECONDS = 10


class Refusals:
    """It never admits anything, and its `Retry-After` is the one that Redis would give."""

    def __init__(self) -> None:
        # An edit makes new meters, so it finds nothing here.
        self.known: dict[tuple[Charge, ...], tuple[float, Decision]] = {}
        self._wary_until: dict[str, float] = {}

    def recall(self, charges: Sequence[Charge]) -> Decision | None:
        key = tuple(charges)
        if (known := self.known.get(key)) is None:
            return None
        now = time.monotonic()
        if now < known[0] and not (self._wary_until and self._is_wary(charges, now)):
            return known[1]
        self.known.pop(key, None)
        return None

    def remember(self, charges: Sequence[Charge], reply: Reply, decision: Decision) -> None:
        now = time.monotonic()
        if (
            reply.local
            or len(reply.parts) > 1  # Across Cluster slots, refusals hand back.
            or any(lock.offence for lock in decision.locks)
            or any(_frees_early(meter) for meter, _ in charges)
        ):
            return
        # Until `Retry-After` counts down, or any of the limits has room.
        longest = max(reading.wait for reading in decision.refusing)
        waits = [reading.wait for reading in decision.refusing + decision.shadowed]
        lasts = min((longest - 1) % MICROSECONDS + 1, *waits)
        if len(self.known) >= _MAX_CLIENTS:
            self.known = {}
        self.known[tuple(charges)] = now + lasts / MICROSECONDS, decision

    def distrust(self, charges: Sequence[Charge]) -> None:
        """These clients have had something handed back or reset, and may again."""
        if len(self._wary_until) >= _MAX_CLIENTS:
            self._wary_until, self.known = {}, {}
        clients = {client for _, client in charges}
        self._wary_until |= dict.fromkeys(clients, time.monotonic() + _WARY_SECONDS)

    def _is_wary(self, charges: Sequence[Charge], now: float) -> bool:
        return any(self._wary_until.get(client, 0) > now for _, client in charges)


def _frees_early(meter: Meter) -> bool:
    return meter.kind is Kind.SLOTS or meter.queues or meter.rule.count == FAILED_LOGINS
