"""Lets a flood from a blocked client cost Redis about one call a second."""

from collections.abc import Callable, Sequence

from ratelimit_app.request.decision import Decision
from ratelimit_app.rules.meters import MICROSECONDS, Kind, Meter
from ratelimit_app.rules.rule import FAILED_LOGINS, REQUESTS
from ratelimit_app.stores.base import Charge, Reply
from ratelimit_app.stores.cache import Cache

_MAX_CLIENTS = 5000
_BYPASS_SECONDS = 10


class RefusalCache:
    """Caches refusals for up to a second, so that a blocked client's retries skip Redis.

    A cached refusal has the `Retry-After` that Redis would give.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # An edit makes new meters, so refusals from before it are not found.
        self.refusals: Cache[tuple[Charge, ...], tuple[float, Decision]] = Cache(_MAX_CLIENTS)
        self._bypassed_until: Cache[str, float] = Cache(_MAX_CLIENTS)  # By client.

    def get(self, charges: Sequence[Charge]) -> Decision | None:
        if (cached := self.refusals.get(key := tuple(charges))) is None:
            return None
        (expires, decision), now = cached, self._clock()
        for _, client in charges:
            if self._bypassed_until.get(client, 0) > now:
                expires = now
        if now < expires:
            return decision
        self.refusals.pop(key, None)
        return None

    def put(self, charges: Sequence[Charge], reply: Reply, decision: Decision) -> None:
        if (
            reply.local
            or len(reply.parts) > 1  # Across Cluster slots, other refusals cause refunds.
            or any(lock.starts_lock for lock in decision.locks)
            or any(_is_often_refunded(meter) for meter, _ in charges if not meter.shadow)
        ):
            return
        # It expires when `Retry-After` would count down, or when any of the limits has room.
        longest = max(reading.wait for reading in decision.refusing)
        waits = [reading.wait for reading in decision.refusing + decision.shadowed]
        lasts = min((longest - 1) % MICROSECONDS + 1, *waits)
        self.refusals[tuple(charges)] = self._clock() + lasts / MICROSECONDS, decision

    def bypass_for(self, charges: Sequence[Charge]) -> None:
        """These clients have had a refund or a reset, and another could end a refusal early."""
        for client in {client for meter, client in charges if not meter.shadow}:
            self._bypassed_until[client] = self._clock() + _BYPASS_SECONDS

    def clear(self) -> None:
        self.refusals.clear()


def _is_often_refunded(meter: Meter) -> bool:
    rule = meter.rule
    return (
        meter.kind is Kind.SLOTS
        or meter.queues
        or rule.count == FAILED_LOGINS
        or rule.unit != REQUESTS
    )
