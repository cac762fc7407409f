"""What a process carries into a Redis outage."""

import threading
from collections.abc import Callable, Iterable, Sequence

from ratelimit_app.stores.algorithms import COUNTERS, KnownSpent
from ratelimit_app.stores.base import NEEDS_RESTORE, Call, Charge, Key, Op, Reading, Reply
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.memory import MemoryStore

MAX_REMEMBERED = 20_000


class SpentCounters:
    """The counters that Redis last reported as used up or locked, so that they stay so."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._seen: Cache[Key, KnownSpent] = Cache(MAX_REMEMBERED)
        self._copied: Cache[Key, bool] = Cache(MAX_REMEMBERED)  # To the store of an outage.
        self._copying = threading.RLock()  # The garbage collector may cause a refund.

    def note(self, call: Call, reply: Reply) -> None:
        for reading in () if reply.local else reply.readings:
            meter = reading.meter
            if self._seen and call.op is not Op.FORESEE:
                key = reading.client, meter.counter
                if self._seen.pop(key, None):
                    self._copied.pop(key, None)
            if reading.remaining < meter.cost and _is_current(call, reading):
                if meter.can_never_fit or call.now is not None:
                    continue  # Its wait says nothing of real time.
                wanted = meter.cost if reading.short else reading.remaining + 1
                spent = KnownSpent(meter, reading.remaining, wanted, self._clock(), reading.wait)
                self._seen[reading.client, meter.counter] = spent

    def copy_to(self, store: MemoryStore, charges: Sequence[Charge]) -> None:
        """Start the store's counters for these charges where Redis's were last seen."""
        with self._copying:  # A second request must not find the counter before it has arrived.
            for meter, client in charges:
                key = client, meter.counter
                if (spent := self._seen.get(key)) and key not in self._copied:
                    store.put(key, COUNTERS[spent.meter.kind].entry_for(spent))
                    self._copied[key] = True

    def is_copied(self, key: Key) -> bool:
        return key in self._copied

    def note_dropped(self, keys: Iterable[Key]) -> None:
        """The store no longer has these, so the next outage copies them again."""
        for key in keys:
            self._copied.pop(key, None)

    def forget(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._seen.pop(key, None)
            self._copied.pop(key, None)


def _is_current(call: Call, reading: Reading) -> bool:
    return call.op not in (Op.REFUND, Op.MARK, Op.FORESEE) and reading.short != NEEDS_RESTORE
