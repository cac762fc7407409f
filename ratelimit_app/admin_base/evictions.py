"""Whether Redis is evicting keys, which restarts the counters that the ledger cannot restore."""

import time
from contextlib import suppress

from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process.exchange import FAULTS, Exchange
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.rates import DAY
from ratelimit_app.stores.shared import SharedStore


def recent_evictions(runtime: Runtime) -> int:
    """How many keys Redis has evicted since it started; 0 if that has not changed for a day."""
    store, evicted = runtime.engine.store, 0
    if isinstance(store, SharedStore) and not store.fault:
        with suppress(*FAULTS):
            evicted = Exchange(store.redis).evicted_keys()
    if not evicted:
        return 0
    marker = Marker.objects.using(primary()).filter(name=Marker.EVICTIONS).first()
    before, seen_at = map(int, marker.value.split()) if marker else (0, 0)
    if evicted != before:
        Marker.put(Marker.EVICTIONS, f"{evicted} {int(time.time())}")
    return evicted if evicted != before or time.time() - seen_at < DAY else 0
