"""Counters in Redis: each call is one run of `decide.lua`."""

import struct
import time
from collections.abc import Callable, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

from redis.exceptions import InvalidResponse, NoScriptError

from ratelimit_app.rules.meters import MICROSECONDS, Meter
from ratelimit_app.stores.base import Call, Reading, Reply
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.connections import Command, Connections

SCRIPT = files(__package__).joinpath("decide.lua").read_bytes()
_SHA = sha1(SCRIPT, usedforsecurity=False).hexdigest().encode()
_TOTAL = struct.Struct("<HdddBBdddd")
_HEAD = struct.Struct("<BBBdddd")
_TURN = struct.Struct("<ddd")
_INTEGERS = frozenset([int])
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
        self._packed: Cache[Meter, tuple[bytes, float]] = Cache(_MAX_PACKED)  # With the time.

    def ask(self, call: Call, on_failure: OnFailure = _raise) -> Reply:
        """Answer one call. `on_failure` answers it if Redis does not."""
        command = self._command(call)
        try:
            (answer,) = self.connections.send([command])
        except Exception as error:  # Not only RedisError: TLS and credential code raise too.
            answer = error
        if type(answer) is NoScriptError:
            (answer,) = self._send([_with_script(command)])
        return _reply(call, answer) or on_failure(call, _as_error(answer))

    def run(self, calls: Sequence[Call], on_failure: OnFailure = _raise) -> list[Reply]:
        """The same for many calls, in one round trip."""
        answers = self._send([self._command(call) for call in calls])
        return [
            _reply(call, answer) or on_failure(call, _as_error(answer))
            for call, answer in zip(calls, answers, strict=True)
        ]

    def _send(self, commands: list[Command]) -> list[Any]:
        """An answer or an error for each command."""
        try:
            answers = self.connections.send(commands)
        except Exception as error:
            return [error] * len(commands)
        if NoScriptError in map(type, answers) and commands[0][0] == b"EVALSHA":
            # Redis has forgotten the script. Those commands did not run, so repeat them.
            missed = [i for i, answer in enumerate(answers) if type(answer) is NoScriptError]
            again = self._send([_with_script(commands[i]) for i in missed])
            for index, answer in zip(missed, again, strict=True):
                answers[index] = answer
        return answers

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
        keys, packed_totals = [], b""
        for meter, client in call.charges:
            known = self._packed.get(meter)
            is_current = known and 0 <= now - known[1] < _REPACK_AFTER
            packed += known[0] if known and is_current else self._pack(meter, now)
            keys.append(f"{self.prefix}{{{client}}}{meter.counter}")
            if totals and (total := totals.get((client, meter.counter))):
                packed_totals += _TOTAL.pack(len(keys), *total[:-1], *total.allowance)
        if turn := call.turn:
            keys.append(f"{self.prefix}{{{call.charges[0][1]}}}{turn.line}")
            own = _TURN.pack(turn.cost, turn.patience, turn.pause) + turn.waiter.encode()
            return (b"EVALSHA", _SHA, len(keys), *keys, packed, call.slot_id, packed_totals, own)
        if call.slot_id or packed_totals:
            return (b"EVALSHA", _SHA, len(keys), *keys, packed, call.slot_id, packed_totals)
        return (b"EVALSHA", _SHA, len(keys), *keys, packed)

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


def _with_script(command: Command) -> Command:
    return ("EVAL", SCRIPT, *command[2:])


def _reply(call: Call, numbers: Any) -> Reply | None:
    """None unless Redis answered as the script does: with integers, and the right number."""
    if type(numbers) is not list or len(numbers) % 3 != 2 or len(numbers) < 3 * len(call.charges):
        return None
    if not _INTEGERS.issuperset(map(type, numbers)):
        return None
    readings, at = [], 2
    for meter, client in call.charges:
        readings.append(
            reading := Reading(meter, client, numbers[at], numbers[at + 1], numbers[at + 2])
        )
        if reading.remaining < 0:
            now = numbers[0]
            reading.remaining, reading.wait = 0, meter.nearest_edge(now + reading.wait) - now
        at += 3
    for start in range(at, len(numbers), 3):
        place, quota, limit = numbers[start : start + 3]
        readings[place - 1].meter = readings[place - 1].meter.allowing(quota, limit)
    return Reply(numbers[0], readings, numbers[1])


def _as_error(answer: object) -> Exception:
    if isinstance(answer, Exception):
        return answer
    return InvalidResponse(f"The script's reply is not a list of integers: {answer!r:.80}")
