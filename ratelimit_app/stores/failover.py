"""Redis while it answers, and each rule's `on_outage` while it does not."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC

from msgspec.structs import replace
from redis.exceptions import TryAgainError

from ratelimit_app.core.decision import Reading
from ratelimit_app.core.meters import MICROSECONDS, Kind, Meter, Phase
from ratelimit_app.core.rates import MAX_AMOUNT, Period
from ratelimit_app.core.rules import OnOutage, Rule
from ratelimit_app.stores.base import Call, Op, Reply, wall_clock
from ratelimit_app.stores.memory import MemoryStore
from ratelimit_app.stores.redis import RedisStore

logger = logging.getLogger("ratelimit_app")

_PROBE_SECONDS = 0.2
_OUTAGE_WAIT = 5 * MICROSECONDS  # A guess, for `Retry-After`.
_MAX_OWED = 10_000
_MAX_PIPELINE = 1000  # A longer one could take Redis more than the timeout to read.
# It writes, because a full or read-only Redis still answers PING.
PROBE = Meter(
    Rule(""), "", "probe", Kind.FIXED_WINDOW, MAX_AMOUNT, MAX_AMOUNT, Period(1, "second"), UTC
)


class Failover:
    """A circuit breaker for each node. A thread tries a failed one again, so no request has to.

    `on_change` is told, on that thread, the reason when Redis fails and None when it is back.
    """

    def __init__(
        self, redis: RedisStore, on_change: Callable[[str | None], None] = lambda fault: None
    ) -> None:
        self.redis = redis
        self.local = MemoryStore()
        self.faults: dict[str, str] = {}  # By node.
        self._on_change = on_change
        self._owed: deque[Call] = deque(maxlen=_MAX_OWED)  # Give-backs that Redis has yet to hear.
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def ask(self, call: Call) -> Reply:
        if self.faults or call.receipt:
            return self.run([call])[0]
        return self.redis.ask(call, self._failed)

    def run(self, calls: Sequence[Call]) -> list[Reply]:
        replies: dict[int, Reply] = {}
        by_node = defaultdict(list)
        for index, call in enumerate(calls):
            if call.receipt and call.receipt.local:
                replies[index] = self.local.ask(call)
            elif (node := self._node_of(call)) not in self.faults:
                by_node[node].append(index)
            else:
                replies[index] = self._without_redis(call)
                if call.op is Op.GIVE_BACK:
                    self._owed.append(call)
        for node, indexes in by_node.items():
            for start in range(0, len(indexes), _MAX_PIPELINE):
                own = {index: calls[index] for index in indexes[start : start + _MAX_PIPELINE]}
                if node in self.faults:  # Since the last pipeline.
                    replies |= {index: self._without_redis(call) for index, call in own.items()}
                else:
                    answers = self.redis.run(list(own.values()), self._failed)
                    replies |= zip(own, answers, strict=True)
        return [replies[index] for index in range(len(calls))]

    def close(self) -> None:
        self._closed.set()
        self.redis.connections.close()

    def _node_of(self, call: Call) -> str:
        return self.redis.connections.node_of(call.charges[0][1])

    def _failed(self, call: Call, error: Exception) -> Reply:
        if isinstance(error, TryAgainError):
            return Reply(0, [], moving=True)
        # Redis may have run it, or may yet. Only slots are safe to give back on the off chance.
        slots = [c for c in call.charges if c[0].kind is Kind.SLOTS and c[0].phase is Phase.BOTH]
        if slots and call.holder:
            self._owed.append(Call(Op.GIVE_BACK, slots, holder=call.holder))
        node, fault = self._node_of(call), f"{type(error).__name__}: {error}"
        with self._lock:
            if node not in self.faults:
                self.faults[node] = fault
                arguments = (node, call.charges[0][1], len(self.faults) == 1)
                name = "ratelimit-probe"
                threading.Thread(
                    target=self._recover, name=name, args=arguments, daemon=True
                ).start()
        return self._without_redis(call)

    def _without_redis(self, call: Call) -> Reply:
        if call.receipt:  # It concerns what Redis holds, not what we do.
            return Reply(wall_clock(), [], local=True)
        denied = [
            Reading(meter, client, True, 0, _OUTAGE_WAIT, outage=True)
            for meter, client in call.charges
            if meter.rule.on_outage is OnOutage.DENY and meter.phase is not Phase.SPEND
        ]
        if call.op is Op.SPEND and any(not reading.meter.shadow for reading in denied):
            return Reply(wall_clock(), denied, local=True)
        own = [charge for charge in call.charges if charge[0].rule.on_outage is OnOutage.LOCAL]
        reply = self.local.ask(replace(call, charges=own))
        reply.readings += denied
        return reply

    def _recover(self, node: str, client: str, is_first: bool) -> None:
        if is_first:
            logger.error("Redis failed, so rules follow their on_outage: %s", self.faults[node])
            self._on_change(self.faults[node])
        while not self._closed.wait(_PROBE_SECONDS):
            self.redis.connections.start_over()
            with suppress(Exception):
                self.redis.ask(Call(Op.SPEND, [(PROBE, client)]))
                break
        else:
            return
        with self._lock:
            del self.faults[node]
            is_last, owed = not self.faults, list(self._owed)
            self._owed.clear()
        self.run(owed)
        if is_last:
            logger.warning("Redis is back, and limits are shared again.")
            self._on_change(None)
