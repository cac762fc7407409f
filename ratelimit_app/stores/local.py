"""The counters that a process uses while Redis is down."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ratelimit_app.stores.algorithms import COUNTERS, KnownSpent
from ratelimit_app.stores.base import NEEDS_RESTORE, Call, Charge, Key, Op, Reading, Reply
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.memory import MemoryStore

_MAX_REMEMBERED = 20_000


class LocalCounters(MemoryStore):
    """A memory store that also remembers which counters Redis has reported as used up or locked.

    In an outage, such a counter starts as a copy of Redis's, and so goes on refusing.
    """

    def __init__(self, clock: Callable[[], int]) -> None:
        super().__init__(clock)
        self._spent: Cache[Key, KnownSpent] = Cache(_MAX_REMEMBERED)

    def note(self, call: Call, reply: Reply) -> None:
        """Remember the counters that Redis's reply shows as used up, and forget the others."""
        if reply.local:
            return
        for reading in reply.readings:
            meter = reading.meter
            if self._spent and call.op is not Op.FORESEE:
                self._spent.pop((reading.client, meter.counter), None)
            if reading.remaining < meter.cost and _has_real_wait(call, reading):
                wanted = meter.cost if reading.short else reading.remaining + 1
                spent = KnownSpent(meter, reading.remaining, wanted, self.clock(), reading.wait)
                self._spent[reading.client, meter.counter] = spent

    def copy_spent(self, charges: Sequence[Charge]) -> None:
        """Start the counters of these charges where Redis's were last seen."""
        with self._lock:  # A second request must not find the counter before it has arrived.
            for meter, client in charges:
                key = client, meter.counter
                if (spent := self._spent.get(key)) and not spent.is_copied:
                    self._save(key, COUNTERS[spent.meter.kind].entry_for(spent))
                    spent.is_copied = True

    def refund_shared(self, call: Call) -> None:
        """Apply a refund that is meant for Redis to the local counters that hold its spend."""
        self.copy_spent(call.charges)
        # A spend that Redis has made is in a local counter only if that is a copy of Redis's.
        with_spend = self._spent if call.receipt else self._states
        own = [(m, client) for m, client in call.charges if (client, m.counter) in with_spend]
        self.ask(replace(call, charges=own, receipt=None))

    def forget(self, keys: Iterable[Key]) -> None:
        """Drop counters that have been reset, and what Redis has reported of them."""
        with self._lock:
            for key in keys:
                self._spent.pop(key, None)
                self._states.pop(key, None)

    def drop(self, is_due: Callable[[str], bool]) -> None:
        """Drop the counters of the clients that pass the test. An outage copies them again."""
        with self._lock:
            keys = list(self._states)
        for key in keys:
            if is_due(key[0]):
                with self._lock:
                    self._states.pop(key, None)
                    if spent := self._spent.get(key):
                        spent.is_copied = False

    def close(self) -> None:
        super().close()
        self._spent.clear()


def _has_real_wait(call: Call, reading: Reading) -> bool:
    """Whether the reading's wait says how long the counter will refuse, in real time."""
    if call.op in (Op.REFUND, Op.MARK, Op.FORESEE) or call.now is not None:
        return False
    return reading.short != NEEDS_RESTORE and not reading.meter.can_never_fit
