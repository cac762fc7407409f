"""Counters in Redis: each call is one run of `decide.lua`."""

import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from redis.exceptions import InvalidResponse

from ratelimit_app.rules.meters import MICROSECONDS, Meter
from ratelimit_app.stores.base import Call, Reading, Reply
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.connections import Command, Connections
from ratelimit_app.stores.scripts import Script

SCRIPT = Script.load(__package__, "decide.lua")
_TOTAL = struct.Struct("<HdddBBdddd")
_HEAD = struct.Struct("<BBBdddd")
_TURN = struct.Struct("<ddd")
_MAX_PACKED = 20_000
_REPACK_AFTER = 60.0 * MICROSECONDS  # Packed calendar edges go out of date.
OnFailure = Callable[[Call, Exception], Reply]


def _raise(call: Call, error: Exception) -> Reply:
    raise error


class RedisStore:
    """Turns calls into runs of the script, and its answers into replies. It has no failover."""

    def __init__(
        self,
        connections: Connections | ClusterConnections,
        prefix: str = "",
        clock: Callable[[], int] | None = None,
    ) -> None:
        self.connections = connections
        # Braces in the prefix would become the Cluster's hash tag.
        self.prefix = f"{prefix}:rl:".replace("{", "(") if prefix else "rl:"
        self.clock = clock  # None for Redis's own, which every host shares.
        self._packed: Cache[Meter, tuple[bytes, float]] = Cache(_MAX_PACKED)  # Bytes, and when.

    def ask(self, call: Call, on_failure: OnFailure = _raise) -> Reply:
        """Answer one call. `on_failure` answers it if Redis does not."""
        commands = [self._command(call)]
        try:
            (answer,) = SCRIPT.run(self.connections.send, commands)
        except Exception as error:  # Not only RedisError: TLS and credential code raise too.
            answer = error
        return _reply(call, answer) or on_failure(call, _as_error(answer))

    def run(self, calls: Sequence[Call], on_failure: OnFailure = _raise) -> list[Reply]:
        """Answer many calls in one round trip."""
        answers = SCRIPT.run(self._send, [self._command(call) for call in calls])
        return [
            _reply(call, answer) or on_failure(call, _as_error(answer))
            for call, answer in zip(calls, answers, strict=True)
        ]

    def _send(self, commands: list[Command]) -> list[Any]:
        """Return an answer or an error for each command."""
        try:
            return self.connections.send(commands)
        except Exception as error:
            return [error] * len(commands)

    def _command(self, call: Call) -> Command:
        now = self.clock() if self.clock else time.time() * 1e6
        totals = call.ledger_totals
        packed = _HEAD.pack(
            call.op,
            not self.clock and call.now is None,
            totals is not None,
            now if call.now is None else call.now,
            call.receipt.now if call.receipt else 0.0,
            call.max_wait,
            call.trusted_for,
        )
        keys = []
        packed_totals = b""
        for meter, client in call.charges:
            known = self._packed.get(meter)
            if known and 0.0 <= now - known[1] < _REPACK_AFTER:
                packed += known[0]
            else:
                packed += self._pack(meter, now)
            keys.append(f"{self.prefix}{{{client}}}{meter.counter}")
            if totals and (total := totals.get((client, meter.counter))):
                packed_totals += _TOTAL.pack(len(keys), *total[:-1], *total.allowance)
        if turn := call.turn:
            keys.append(f"{self.prefix}{{{call.charges[0][1]}}}{turn.line}")
            packed_turn = _TURN.pack(turn.cost, turn.patience, turn.pause) + turn.waiter.encode()
            more: Command = (call.slot_id, packed_totals, packed_turn)
        else:
            more = (call.slot_id, packed_totals) if call.slot_id or packed_totals else ()
        return (b"EVALSHA", SCRIPT.digest, len(keys), *keys, packed, *more)

    def _pack(self, meter: Meter, now: float) -> bytes:
        edges = meter.edges(now / MICROSECONDS)
        times = (meter.period.mean_seconds * MICROSECONDS, *edges) if edges else meter.steps
        in_ledger = bool(meter.ledger) + meter.admits_overage
        flags = (meter.kind, meter.phase, meter.can_never_fit, in_ledger, len(times))
        rule = ~meter.group if meter.shadow else meter.group
        sizes = (meter.capacity, meter.cost, meter.plan_amount, meter.burst, meter.ceiling)
        period = meter.period.seconds * MICROSECONDS
        packed = struct.pack(f"<4BH{7 + len(times)}d", *flags, rule, *sizes, period, *times)
        self._packed[meter] = packed, now
        return packed


def _reply(call: Call, numbers: Any) -> Reply | None:
    """Read the script's answer. None if it is not a list of the right number of integers."""
    length = len(numbers) if type(numbers) is list else 0
    if length % 3 != 2 or length < 3 * len(call.charges):
        return None
    try:
        sum(numbers)  # The quickest test that each item is a number.
    except TypeError:
        return None
    readings = []
    at = 2
    for meter, client in call.charges:
        remaining = numbers[at + 1]
        wait = numbers[at + 2]
        if remaining < 0:  # The wait is in windows of mean length.
            remaining = 0
            wait = meter.nearest_edge(numbers[0] + wait) - numbers[0]
        readings.append(Reading(meter, client, numbers[at], remaining, wait))
        at += 3
    while at < length:  # The rest is the allowances.
        place, quota, limit = numbers[at : at + 3]
        readings[place - 1].meter = readings[place - 1].meter.allowing(quota, limit)
        at += 3
    return Reply(numbers[0], readings, numbers[1])


def _as_error(answer: object) -> Exception:
    if isinstance(answer, Exception):
        return answer
    return InvalidResponse(f"The script's reply is not a list of integers: {answer!r:.80}")
