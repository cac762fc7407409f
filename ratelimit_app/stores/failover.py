"""Uses Redis while it answers, and each rule's `on_outage` while it does not."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from typing import NamedTuple

from redis.exceptions import ClusterCrossSlotError, TryAgainError

from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind, Phase
from ratelimit_app.rules.rates import MAX_AMOUNT, Period
from ratelimit_app.rules.rule import OnOutage, Rule
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Charge, Key, Op, Reading, Reply, wall_clock
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.local import LocalCounters
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.resets import HASH_TAG, ResetLog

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


class _Fault(NamedTuple):
    """Why a node is not being used."""

    reason: str
    client: str  # One whose keys the node holds. The probe uses it to reach the node.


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
        self.local = LocalCounters(redis.clock or wall_clock)
        self.faults: dict[str, _Fault] = {}  # By node.
        self.changed_at = float("-inf")  # When an outage last began or ended.
        self._missed: Cache[Key, bool] = Cache(_MAX_MISSED)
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
    def reason(self) -> str | None:
        """Why Redis, or one of its nodes, is not being used."""
        return next((fault.reason for fault in self.faults.copy().values()), None)

    @property
    def _is_unsteady(self) -> bool:
        return bool(self.faults or self._back_at)

    def run(self, calls: Sequence[Call]) -> list[Reply]:
        if self._is_unsteady:
            for call in calls:
                if call.op is Op.REFUND and not (call.receipt and call.receipt.local):
                    self.local.refund_shared(call)
        return self._route(calls)

    def _route(self, calls: Sequence[Call]) -> list[Reply]:
        replies: dict[int, Reply] = {}
        by_node = defaultdict(list)
        for index, call in enumerate(calls):
            if call.receipt and call.receipt.local:
                self._note_missed(call)
                replies[index] = self.local.ask(call)
            else:
                by_node[self._node_of(call)].append(index)
        for node, indexes in by_node.items():
            for start in range(0, len(indexes), _MAX_PIPELINE):
                pipeline = indexes[start : start + _MAX_PIPELINE]
                replies |= zip(pipeline, self._ask(node, [calls[i] for i in pipeline]), strict=True)
        return [replies[index] for index in range(len(calls))]

    def close(self) -> None:
        self._job.stop()
        self.redis.connections.close()

    def _ask(self, node: str, calls: Sequence[Call]) -> list[Reply]:
        if node in self.faults:
            self._pending.extend([call for call in calls if call.op is Op.REFUND])
            return [self._without_redis(call) for call in calls]
        replies = self.redis.run(calls, self.failed)
        reset = []
        for call, reply in zip(calls, replies, strict=True):
            self.local.note(call, reply)
            if call.op is Op.RESET and not (reply.local or reply.must_split):
                reset += _keys_of(call)
        if reset:
            self.local.forget(reset)
            if self._reaches_resets:
                self._resets.add(reset)
        return replies

    @property
    def _reaches_resets(self) -> bool:
        return self.redis.connections.node_of(HASH_TAG) not in self.faults

    def _node_of(self, call: Call) -> str:
        return self.redis.connections.node_of(call.charges[0][1])

    def failed(self, call: Call, error: Exception) -> Reply:
        """Answer a call on which Redis has failed, and stop using its node."""
        if isinstance(error, TryAgainError | ClusterCrossSlotError):
            return Reply(0, [], must_split=True)
        # Redis may have run the call. Releasing a slot is safe either way; a refund is not.
        slots = [
            (meter, client)
            for meter, client in call.charges
            if meter.kind is MeterKind.SLOTS and meter.phase is Phase.BOTH
        ]
        if slots and call.slot_id:
            self._pending.append(Call(Op.REFUND, slots, slot_id=call.slot_id))
        # A quota may now hold these units wrongly.
        self._pending.extend([Call(Op.MARK, [quota]) for quota in _changed_quotas(call)])
        node = self._node_of(call)
        with self._lock:
            if not self._is_unsteady:
                self._resets.skip_to_now()
            if node not in self.faults:
                self.changed_at = time.monotonic()
                self.faults[node] = _Fault(f"{type(error).__name__}: {error}", call.charges[0][1])
        self._job.start()
        return self._without_redis(call)

    def take_missed(self) -> Collection[Key]:
        with self._lock:
            missed, self._missed = self._missed, Cache(_MAX_MISSED)
        return missed

    def _note_missed(self, call: Call) -> None:
        """Remember the quotas that Redis may now have wrong, because it has missed this call."""
        with self._lock:
            for meter, client in _changed_quotas(call):
                self._missed[client, meter.counter] = True

    def _without_redis(self, call: Call) -> Reply:
        self._note_missed(call)
        if call.op in (Op.REFUND, Op.MARK):  # `run` has made a refund's local part.
            return Reply(self.local.clock(), [], local=True)
        if call.op is Op.RESET:
            self.local.forget(_keys_of(call))
            self._pending.append(call)
        denied = [
            Reading(meter, client, True, 0, _OUTAGE_WAIT, outage=True)
            for meter, client in call.charges
            if meter.rule.on_outage is OnOutage.DENY and meter.phase is not Phase.SPEND
        ]
        if call.op is Op.SPEND and any(not reading.meter.shadow for reading in denied):
            return Reply(self.local.clock(), denied, local=True)
        own = [charge for charge in call.charges if charge[0].rule.on_outage is OnOutage.LOCAL]
        self.local.copy_spent(own)
        reply = self.local.ask(replace(call, charges=own))
        reply.readings += denied
        return reply

    def _recover(self) -> None:
        if (reason := self.reason) and not self._is_reported:
            self._is_reported = True
            logger.error("Redis failed, so rules follow their on_outage: %s", reason)
            self._on_change(reason)
            return
        for node, fault in self.faults.copy().items():
            if self._answers(fault.client):
                with self._lock:
                    self.changed_at = self._back_at[node] = time.monotonic()
                    del self.faults[node]
                self._route([self._pending.popleft() for _ in range(len(self._pending))])
        if self._is_reported and not self.faults:
            self._is_reported = False
            logger.warning("Redis is back, and limits are shared again.")
            self._on_change(None)
        if self._reaches_resets and self.has_requests():
            self.local.forget(self._resets.read_new())
        self._drop_counters_of_steady_nodes()

    def _drop_counters_of_steady_nodes(self) -> None:
        since = time.monotonic() - _STEADY_SECONDS
        recent = {node: at for node, at in self._back_at.items() if at > since}
        if len(recent) < len(self._back_at):
            unsteady = {*recent, *self.faults.copy()}
            self.local.drop(lambda client: self.redis.connections.node_of(client) not in unsteady)
            self._back_at = recent

    def _answers(self, client: str) -> bool:
        self.redis.connections.start_over()
        with suppress(Exception):
            self.redis.ask(Call(Op.SPEND, [(PROBE, client)]))
            return True
        return False


def _changed_quotas(call: Call) -> list[Charge]:
    """The ledger's quotas that the call spends from or refunds."""
    if call.op not in (Op.SPEND, Op.REFUND):
        return []
    return [(meter, client) for meter, client in call.charges if meter.ledger]


def _keys_of(call: Call) -> list[Key]:
    keys = [(client, meter.counter) for meter, client in call.charges]
    return [*keys, (keys[0][0], call.turn.line)] if call.turn else keys
