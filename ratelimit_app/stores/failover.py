"""Redis while it answers, and each rule's `on_outage` while it does not."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC

from redis.exceptions import ClusterCrossSlotError, TryAgainError

from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind, Phase
from ratelimit_app.rules.rates import MAX_AMOUNT, Period
from ratelimit_app.rules.rule import OnOutage, Rule
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Key, Op, Reading, Reply, wall_clock
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.memory import MemoryStore
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.resets import HASH_TAG, ResetLog
from ratelimit_app.stores.spent import SpentCounters

logger = logging.getLogger("ratelimit_app")

_PROBE_SECONDS = 0.2
_STEADY_SECONDS = 60
_OUTAGE_WAIT = 5 * MICROSECONDS  # A guess, for `Retry-After`.
_MAX_PENDING = 10_000
_MAX_MISSED = 100_000
_MAX_PIPELINE = 1000  # A longer one could take Redis more than the timeout to read.
# The probe writes, because a full or read-only Redis still answers PING.
PROBE = Meter(
    Rule(""), "", "probe", MeterKind.FIXED_WINDOW, MAX_AMOUNT, MAX_AMOUNT, Period(1, "second"), UTC
)


class Failover:
    """A circuit breaker for each node. A job tries a failed one again, so no request has to.

    The job tells `on_change` the reason when Redis fails, and None when it is back.

    The local counters stay until their node has been back for `_STEADY_SECONDS`, so that a Redis
    that comes and goes gives no fresh allowance. Until then, they follow every process's resets.
    """

    def __init__(
        self, redis: RedisStore, background: Background, on_change: Callable[[str | None], None]
    ) -> None:
        self.redis = redis
        self.local = MemoryStore(redis.clock or wall_clock)
        self.faults: dict[str, str] = {}  # By node.
        self.changed_at = float("-inf")  # When an outage last began or ended.
        self._missed: Cache[Key, bool] = Cache(_MAX_MISSED)
        self._probe_clients: dict[str, str] = {}  # By failed node: a client whose keys it holds.
        self.spent = SpentCounters(self.local.clock)
        self._back_at: dict[str, float] = {}  # By node, until it is steady.
        self._resets = ResetLog(redis)
        self.has_requests: Callable[[], bool] = lambda: True  # An idle site sends Redis nothing.
        self._on_change = on_change
        self._is_reported = False
        # Refunds, resets and marks, which are sent when Redis is back.
        self._pending: deque[Call] = deque(maxlen=_MAX_PENDING)
        self._lock = threading.RLock()  # The garbage collector may close a stream, which settles.
        self._job = background.add(
            "recovery", self._recover, _PROBE_SECONDS, is_needed=lambda: self._is_unsteady
        )

    @property
    def _is_unsteady(self) -> bool:
        return bool(self.faults or self._back_at)

    def run(self, calls: Sequence[Call]) -> list[Reply]:
        if self._is_unsteady:
            for call in calls:
                if call.op is Op.REFUND and not (call.receipt and call.receipt.local):
                    self._refund_locally(call)
        return self._route(calls)

    def _route(self, calls: Sequence[Call]) -> list[Reply]:
        replies: dict[int, Reply] = {}
        by_node = defaultdict(list)
        for index, call in enumerate(calls):
            if call.receipt and call.receipt.local:
                self._note_missed(call)
                replies[index] = self.local.ask(call)
            elif (node := self._node_of(call)) not in self.faults:
                by_node[node].append(index)
            else:
                replies[index] = self._without_redis(call)
                if call.op is Op.REFUND:
                    self._pending.append(call)
        for node, indexes in by_node.items():
            for start in range(0, len(indexes), _MAX_PIPELINE):
                own = {index: calls[index] for index in indexes[start : start + _MAX_PIPELINE]}
                if node in self.faults:  # It failed during the previous pipeline.
                    replies |= {index: self._without_redis(call) for index, call in own.items()}
                else:
                    replies |= zip(own, self._ask_redis(list(own.values())), strict=True)
        return [replies[index] for index in range(len(calls))]

    def forget_clients(self) -> None:
        self.local.close()
        self.spent = SpentCounters(self.local.clock)

    def close(self) -> None:
        self._job.stop()
        self.redis.connections.close()

    def _ask_redis(self, calls: Sequence[Call]) -> list[Reply]:
        replies = self.redis.run(calls, self.failed)
        for call, reply in zip(calls, replies, strict=True):
            self.spent.note(call, reply)
        if keys := [
            key
            for call, reply in zip(calls, replies, strict=True)
            if call.op is Op.RESET and not (reply.local or reply.must_split)
            for key in _keys_of(call)
        ]:
            self._forget(keys)
            if self._reaches_resets:
                self._resets.add(keys)
        return replies

    @property
    def _reaches_resets(self) -> bool:
        return self.redis.connections.node_of(HASH_TAG) not in self.faults

    def _forget(self, keys: Sequence[Key]) -> None:
        self.spent.forget(keys)
        self.local.drop(keys)

    def _refund_locally(self, call: Call) -> None:
        """A spend that Redis has made is in a local counter only if that is a copy of Redis's."""
        self.spent.copy_to(self.local, call.charges)
        has_spend = self.spent.is_copied if call.receipt else self.local.holds
        own = [(m, client) for m, client in call.charges if has_spend((client, m.counter))]
        self.local.ask(replace(call, charges=own, receipt=None))

    def _node_of(self, call: Call) -> str:
        return self.redis.connections.node_of(call.charges[0][1])

    def failed(self, call: Call, error: Exception) -> Reply:
        """Answer a call that Redis has not."""
        if isinstance(error, TryAgainError | ClusterCrossSlotError):
            return Reply(0, [], must_split=True)
        # Redis may have run the call. Releasing a slot is safe either way; a refund is not.
        slots = [
            c for c in call.charges if c[0].kind is MeterKind.SLOTS and c[0].phase is Phase.BOTH
        ]
        if slots and call.slot_id:
            self._pending.append(Call(Op.REFUND, slots, slot_id=call.slot_id))
        if call.op in (Op.SPEND, Op.REFUND):  # A quota may now hold these units wrongly.
            quotas = [(meter, client) for meter, client in call.charges if meter.ledger]
            self._pending.extend(Call(Op.MARK, [quota]) for quota in quotas)
        node = self._node_of(call)
        with self._lock:
            if not self._is_unsteady:
                self._resets.skip_to_now()
            if node not in self.faults:
                self.changed_at = time.monotonic()
            self.faults.setdefault(node, f"{type(error).__name__}: {error}")
            self._probe_clients[node] = call.charges[0][1]
        self._job.start()
        return self._without_redis(call)

    def take_missed(self) -> Collection[Key]:
        with self._lock:
            missed, self._missed = self._missed, Cache(_MAX_MISSED)
        return missed

    def _note_missed(self, call: Call) -> None:
        """A spend that has timed out may still be made, and a refund may never be."""
        with self._lock:
            for meter, client in call.charges if call.op in (Op.SPEND, Op.REFUND) else ():
                if meter.ledger:
                    self._missed[client, meter.counter] = True

    def _without_redis(self, call: Call) -> Reply:
        self._note_missed(call)
        if call.op in (Op.REFUND, Op.MARK):  # `run` has made a refund's local part.
            return Reply(self.local.clock(), [], local=True)
        if call.op is Op.RESET:
            self._forget(_keys_of(call))
            self._pending.append(call)
        denied = [
            Reading(meter, client, True, 0, _OUTAGE_WAIT, outage=True)
            for meter, client in call.charges
            if meter.rule.on_outage is OnOutage.DENY and meter.phase is not Phase.SPEND
        ]
        if call.op is Op.SPEND and any(not reading.meter.shadow for reading in denied):
            return Reply(self.local.clock(), denied, local=True)
        own = [charge for charge in call.charges if charge[0].rule.on_outage is OnOutage.LOCAL]
        self.spent.copy_to(self.local, own)
        reply = self.local.ask(replace(call, charges=own))
        reply.readings += denied
        return reply

    def _recover(self) -> None:
        with self._lock:
            faults, clients = list(self.faults.values()), dict(self._probe_clients)
        if faults and not self._is_reported:
            self._is_reported = True
            logger.error("Redis failed, so rules follow their on_outage: %s", faults[0])
            self._on_change(faults[0])
            return
        for node, client in clients.items():
            if self._answers(client):
                with self._lock:
                    self.changed_at = self._back_at[node] = time.monotonic()
                    del self.faults[node], self._probe_clients[node]
                self._route([self._pending.popleft() for _ in range(len(self._pending))])
        if self._is_reported and not self.faults:
            self._is_reported = False
            logger.warning("Redis is back, and limits are shared again.")
            self._on_change(None)
        if self._reaches_resets and self.has_requests():
            self._forget(self._resets.read_new())
        self._drop_counters_of_steady_nodes()

    def _drop_counters_of_steady_nodes(self) -> None:
        since = time.monotonic() - _STEADY_SECONDS
        recent = {node: at for node, at in self._back_at.items() if at > since}
        if len(recent) < len(self._back_at):
            node_of, unsteady = self.redis.connections.node_of, {*recent, *self.faults.copy()}
            keys = [key for key in self.local.held() if node_of(key[0]) not in unsteady]
            self.local.drop(keys)
            self.spent.note_dropped(keys)
            self._back_at = recent

    def _answers(self, client: str) -> bool:
        self.redis.connections.start_over()
        with suppress(Exception):
            self.redis.ask(Call(Op.SPEND, [(PROBE, client)]))
            return True
        return False


def _keys_of(call: Call) -> list[Key]:
    keys = [(client, meter.counter) for meter, client in call.charges]
    return [*keys, (keys[0][0], call.turn.line)] if call.turn else keys
