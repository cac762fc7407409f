"""The store of a site that has Redis: failover, Cluster slots and async calls put together."""

import time
from collections.abc import Callable, Collection, Sequence

from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Key, Op, Reply
from ratelimit_app.stores.batcher import AsyncBatcher
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.cluster_split import run_split
from ratelimit_app.stores.failover import PROBE, Failover
from ratelimit_app.stores.redis import RedisStore

_UNDOING = (Op.REFUND, Op.RESET)  # These also concern the counters that an outage has left.


class SharedStore:
    """Counters that all processes share in Redis."""

    def __init__(
        self,
        redis: RedisStore,
        background: Background | None = None,
        on_change: Callable[[str | None], None] = lambda fault: None,
    ) -> None:
        background = background or Background()
        self.redis = redis
        self.failover = Failover(redis, background, on_change)
        self._prefix = redis.prefix
        self.has_slots = isinstance(redis.connections, ClusterConnections)
        self._batcher = AsyncBatcher(self.run, background)

    @property
    def fault(self) -> str | None:
        return self.failover.reason

    @property
    def unbroken_since(self) -> float:
        failover = self.failover
        return max(failover.changed_at, 0 if failover.faults else self.redis.connections.lost_at)

    def take_missed(self) -> Collection[Key]:
        return self.failover.take_missed()

    def ask(self, call: Call) -> Reply:
        failover = self.failover
        if self.has_slots or failover.faults or call.op in _UNDOING:
            return self.run([call])[0]
        reply = self.redis.ask(call, failover.failed)
        if reply.must_split:
            self.has_slots = True  # Redis Enterprise looks like one server, but has slots.
            return self.run([call])[0]
        failover.local.note(call, reply)
        return reply

    def run(self, calls: Sequence[Call]) -> list[Reply]:
        if self.has_slots:
            return run_split(calls, self.failover.run)
        replies = self.failover.run(calls)
        self.has_slots |= any(reply.must_split for reply in replies)
        pairs = zip(calls, replies, strict=True)
        return [self.ask(call) if reply.must_split else reply for call, reply in pairs]

    async def arun(self, calls: Sequence[Call]) -> list[Reply]:
        return await self._batcher.submit(calls)

    def latency(self) -> float | None:
        """Seconds for a call, or None in an outage. The best of three, as threads add noise."""
        times = []
        for _ in range(3):
            start = time.perf_counter()
            if self.ask(Call(Op.LOOK, [(PROBE, "probe")])).local:
                return None
            times.append(time.perf_counter() - start)
        return min(times)

    def start_afresh(self, label: str) -> None:
        self.redis.prefix = f"{self._prefix}{label}:"
        self.failover.local.close()

    def close(self) -> None:
        self._batcher.close()
        self.failover.close()
