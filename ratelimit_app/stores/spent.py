"""What a process carries into a Redis outage."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

from ratelimit_app.request.decision import DOUBTFUL
from ratelimit_app.stores.algorithms import COUNTERS, Spent
from ratelimit_app.stores.base import Call, Charge, Key, Op, Reply
from ratelimit_app.stores.memory import MemoryStore

MAX_REMEMBERED = 20_000


class SpentCounters:
    """The counters that Redis last reported as used up or locked, so that they stay so."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._seen: OrderedDict[Key, Spent] = OrderedDict()
        self._moving = threading.Lock()

    def note(self, call: Call, reply: Reply) -> None:
        for reading in () if reply.local else reply.readings:
            meter = reading.meter
            if self._seen and call.op is not Op.FORESEE:
                self._seen.pop((reading.client, meter.counter), None)
            is_current = (
                call.op not in (Op.REFUND, Op.DOUBT, Op.FORESEE) and reading.short != DOUBTFUL
            )
            if reading.remaining < meter.cost and is_current:
                if meter.can_never_fit or call.now is not None:
                    continue  # Its wait says nothing of real time.
                wanted = meter.cost if reading.short else reading.remaining + 1
                spent = Spent(meter, reading.remaining, wanted, self._clock(), reading.wait)
                self._seen[reading.client, meter.counter] = spent
                if len(self._seen) > MAX_REMEMBERED:
                    self._seen.popitem(last=False)

    def move_to(self, store: MemoryStore, charges: Sequence[Charge]) -> None:
        """Start the store's counters for these charges where Redis's were last seen."""
        with self._moving:  # A second request must not find the counter before it has arrived.
            for meter, client in charges:
                if spent := self._seen.pop(key := (client, meter.counter), None):
                    store.put(key, COUNTERS[spent.meter.kind].entry_for(spent))
