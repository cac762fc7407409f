"""Lets a flood from a blocked client cost Redis about one call a second."""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

from ratelimit_app.request.decision import Decision
from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind
from ratelimit_app.rules.rule import FAILED_LOGINS, REQUESTS
from ratelimit_app.stores.base import Charge, Reading, Reply
from ratelimit_app.stores.cache import Cache

_MAX_COUNTERS = 10_000
_BYPASS_SECONDS = 10
_GRANT_SECONDS = 0.8  # A grant must reach a refused client within a second.


class _Seen(NamedTuple):
    """What the store said of one counter, in a call that it refused."""

    reading: Reading
    refusal: Decision
    fresh_until: float
    refuses_until: float


class RefusalCache:
    """Remembers each counter of a refusal for up to a second, so that retries skip Redis.

    It answers only if it has all of a call's counters, since any other might have a longer wait.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # By a meter's terms and a client. An edit makes a new rule, which has other terms.
        self.readings: Cache[tuple[Hashable, str], _Seen] = Cache(_MAX_COUNTERS)
        self._bypassed_until: Cache[str, float] = Cache(_MAX_COUNTERS)  # By client.

    def get(self, charges: Sequence[Charge]) -> Decision | None:
        """The refusal that the store would give, if that is known."""
        now = self._clock()
        found = []
        for meter, client in charges:
            seen = self.readings.get((meter.terms, client))
            if not seen or seen.fresh_until <= now or self._bypassed_until.get(client, 0) > now:
                return None
            found.append(seen)
        refusal = max(found, key=attrgetter("refuses_until")).refusal
        readings = [seen.reading for seen in found]
        if readings != refusal.everything:  # Otherwise its body and headers are made already.
            refusal = Decision(readings, refusal.now)
        return None if refusal.allowed else refusal

    def expects_refusal(self, charges: Sequence[Charge]) -> bool:
        """Whether a counter by address has refused, with a wait that has not ended yet."""
        now = self._clock()
        for meter, client in charges:
            seen = self.readings.get((meter.terms, client))
            if seen and seen.refuses_until > now and meter.rule.is_by_address:
                return self._bypassed_until.get(client, 0) <= now
        return False

    def put(self, charges: Sequence[Charge], reply: Reply, refusal: Decision) -> None:
        """Remember the reply that has led to this refusal, unless it could soon be wrong."""
        if refusal.everything is not reply.readings:  # Leave out the request's earlier calls.
            refusal = Decision(reply.readings, reply.now)
        if (
            reply.local
            or refusal.allowed
            or len(reply.parts) > 1  # Across Cluster slots, other refusals cause refunds.
            or any(lock.starts_lock for lock in refusal.locks)
            or any(_is_often_refunded(reading.meter) for reading in refusal.refusing)
        ):
            return
        now = self._clock()
        longest = max(reading.wait for reading in refusal.refusing)
        # A reading's meter may have been given the client's billing month, and so other terms.
        asked = {(meter.counter, client): meter for meter, client in charges}
        for reading in reply.readings:
            # It is fresh until its wait would count down a second, or else until the refusal's.
            wait = reading.wait if reading.short else longest
            fresh_until = now + ((wait - 1) % MICROSECONDS + 1) / MICROSECONDS
            if reading.meter.takes_grants:
                fresh_until = min(fresh_until, now + _GRANT_SECONDS)
            refuses = reading.short and not reading.meter.shadow
            refuses_until = now + wait / MICROSECONDS if refuses else 0
            seen = _Seen(reading, refusal, fresh_until, refuses_until)
            if meter := asked.get((reading.meter.counter, reading.client)):
                self.readings[meter.terms, reading.client] = seen

    def forget(self, charges: Sequence[Charge]) -> None:
        for meter, client in charges:
            self.readings.pop((meter.terms, client), None)

    def bypass_for(self, charges: Sequence[Charge]) -> None:
        """Do not answer for these clients for a while: a refund or a reset may end a refusal."""
        for client in {client for meter, client in charges if not meter.shadow}:
            self._bypassed_until[client] = self._clock() + _BYPASS_SECONDS

    def clear(self) -> None:
        self.readings.clear()


def _is_often_refunded(meter: Meter) -> bool:
    rule = meter.rule
    return (
        meter.kind is MeterKind.SLOTS
        or meter.queues
        or rule.count == FAILED_LOGINS
        or rule.unit != REQUESTS
    )
