"""The store of a site that has Redis: failover, Cluster slots and async calls put together."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from ratelimit_app.stores.base import Call, Op, Reply
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.courier import Courier
from ratelimit_app.stores.failover import PROBE, Failover
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.spread import spread


class SharedStore:
    def __init__(
        self, redis: RedisStore, on_change: Callable[[str | None], None] = lambda fault: None
    ) -> None:
        self.redis = redis
        self.failover = Failover(redis, on_change)
        self._prefix = redis.prefix
        self.ask: Callable[[Call], Reply] = self.failover.ask
        self.run: Callable[[Sequence[Call]], list[Reply]] = self.failover.run
        if isinstance(redis.connections, ClusterConnections):
            self.ask = self._ask_cluster
            self.run = partial(spread, run=self.failover.run)
        self._courier = Courier(self.run)

    @property
    def fault(self) -> str | None:
        return next(iter(self.failover.faults.copy().values()), None)

    async def arun(self, calls: Sequence[Call]) -> list[Reply]:
        return await self._courier.carry(calls)

    def latency(self) -> float | None:
        """Seconds for a call, or None in an outage. The best of three: threads add their own."""
        times = []
        for _ in range(3):
            start = time.perf_counter()
            if self.ask(Call(Op.LOOK, [(PROBE, "probe")])).local:
                return None
            times.append(time.perf_counter() - start)
        return min(times)

    def start_afresh(self, label: str) -> None:
        self.redis.prefix = f"{self._prefix}{label}:"
        self.failover.local.start_afresh(label)

    def close(self) -> None:
        self._courier.close()
        self.failover.close()

    def _ask_cluster(self, call: Call) -> Reply:
        is_whole = not call.receipt and len({client for _, client in call.charges}) == 1
        if is_whole and not (reply := self.failover.ask(call)).moving:
            return reply
        return self.run([call])[0]
