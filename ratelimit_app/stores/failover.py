"""Redis while it answers, and this process's memory while it does not."""

import logging
import threading
from collections.abc import Sequence
from datetime import UTC

from ratelimit_app.core.meters import Kind, Meter
from ratelimit_app.core.rates import MAX_AMOUNT, Period
from ratelimit_app.core.rules import Rule
from ratelimit_app.stores.base import Call, Op, Reply
from ratelimit_app.stores.courier import Courier
from ratelimit_app.stores.memory import MemoryStore
from ratelimit_app.stores.redis import RedisStore

logger = logging.getLogger("ratelimit_app")

_PROBE_SECONDS = 0.2
# It writes, because a full or read-only Redis still answers PING.
_PROBE = Meter(
    Rule(""), "", "probe", Kind.FIXED_WINDOW, MAX_AMOUNT, MAX_AMOUNT, Period(1, "second"), UTC
)


class Failover:
    """A circuit breaker. A thread of its own tries Redis again, so that no request has to."""

    def __init__(self, redis: RedisStore) -> None:
        self.redis = redis
        self.local = MemoryStore()
        self.fault: str | None = None
        self._prefix = redis.prefix
        self._courier = Courier(self.run)
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def run(self, calls: Sequence[Call]) -> list[Reply]:
        if len(calls) == 1 and calls[0].receipt and calls[0].receipt.local:
            return self.local.run(calls)
        if self.fault is None:
            try:
                return self.redis.run(calls)
            except Exception as error:  # Not only RedisError: TLS and credential code raise too.
                self._trip(error)
        return self.local.run(calls)

    async def arun(self, calls: Sequence[Call]) -> list[Reply]:
        return await self._courier.carry(calls) if self.fault is None else self.local.run(calls)

    def start_afresh(self, label: str) -> None:
        self.redis.prefix = f"{self._prefix}{label}:"
        self.local.start_afresh(label)

    def close(self) -> None:
        self._closed.set()
        self._courier.close()
        self.redis.connections.close()

    def _trip(self, error: Exception) -> None:
        with self._lock:
            if self.fault is not None:
                return
            self.fault = f"{type(error).__name__}: {error}"
        logger.error("Redis failed, so each process now limits by itself: %s", self.fault)
        threading.Thread(target=self._recover, name="ratelimit-probe", daemon=True).start()

    def _recover(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            self.redis.connections.close()
            try:
                self.redis.run([Call(Op.SPEND, [(_PROBE, "probe")])])
            except Exception as error:
                logger.debug("Redis is still failing: %s", error)
            else:
                self.fault = None
                logger.warning("Redis is back, and limits are shared again.")
                return
