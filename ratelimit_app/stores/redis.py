"""Counters in Redis: each call is one run of `decide.lua`."""

import struct
import time
from collections.abc import Callable, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

from redis.exceptions import InvalidResponse, NoScriptError

from ratelimit_app.request.decision import Reading
from ratelimit_app.rules.meters import MICROSECONDS, Meter
from ratelimit_app.stores.base import Call, Reply
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.connections import Command, Connections

SCRIPT = files(__package__).joinpath("decide.lua").read_bytes()
CARRYING_SCRIPT = files(__package__).joinpath("carry_over.lua").read_bytes() + SCRIPT
_SHA, _CARRYING_SHA = (
    sha1(script, usedforsecurity=False).hexdigest().encode() for script in (SCRIPT, CARRYING_SCRIPT)
)
_SCRIPTS: dict[object, bytes] = {_SHA: SCRIPT, _CARRYING_SHA: CARRYING_SCRIPT}
_FLOOR = struct.Struct("<Hddd")
_FORMER = struct.Struct("<HBdd")
_HEAD = struct.Struct("<BBBddd")
_MAX_PACKED = 20_000
_REPACK_AFTER = 60.0 * MICROSECONDS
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
        self._packed: dict[Meter, bytes] = {}
        self._packed_at = 0.0

    def ask(self, call: Call, on_failure: OnFailure = _raise) -> Reply:
        """Answer one call. `on_failure` answers it if Redis does not."""
        (answer,) = self._send([self._command(call)])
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
        except Exception as error:  # Not only RedisError: TLS and credential code raise too.
            return [error] * len(commands)
        if NoScriptError in map(type, answers) and commands[0][0] == b"EVALSHA":
            # Redis has forgotten the script. Those commands did not run, so repeat them.
            missed = [i for i, answer in enumerate(answers) if type(answer) is NoScriptError]
            again = self._send(
                [("EVAL", _SCRIPTS[commands[i][1]], *commands[i][2:]) for i in missed]
            )
            for index, answer in zip(missed, again, strict=True):
                answers[index] = answer
        return answers

    def _command(self, call: Call) -> Command:
        now = self.clock() if self.clock else time.time() * 1e6
        # Packed calendar edges go out of date.
        if not 0.0 <= now - self._packed_at < _REPACK_AFTER:
            self._packed, self._packed_at = {}, now
        spent_at = call.receipt.now if call.receipt else 0.0
        asks_time = not self.clock and call.now is None
        moment = now if call.now is None else call.now
        packed = _HEAD.pack(
            call.op, asks_time, call.floors is not None, moment, spent_at, call.max_wait
        )
        keys, former_keys, formers, floors = [], [], b"", b""
        for meter, client in call.charges:
            packed += self._packed.get(meter) or self._pack(meter, now)
            keys.append(f"{self.prefix}{{{client}}}{meter.counter}")
            if call.floors and (floor := call.floors.get((client, meter.counter))):
                floors += _FLOOR.pack(len(keys), *floor)
            for counter in meter.former_counters:
                former_keys.append(f"{self.prefix}{{{client}}}{counter}")
                period = meter.period.seconds * MICROSECONDS
                formers += _FORMER.pack(len(keys), meter.kind, meter.amount, period)
        if former_keys:
            arguments = (packed, call.holder, floors, struct.pack("<H", len(keys)) + formers)
            keys += former_keys
            return (b"EVALSHA", _CARRYING_SHA, len(keys), *keys, *arguments)
        command: Command = (b"EVALSHA", _SHA, len(keys), *keys, packed)
        return (*command, call.holder, floors) if call.holder or floors else command

    def _pack(self, meter: Meter, now: float) -> bytes:
        edges = meter.edges(now / MICROSECONDS)
        times = (meter.period.mean_seconds * MICROSECONDS, *edges) if edges else meter.steps
        flags = (meter.kind, meter.phase, meter.can_never_fit, bool(meter.ledger), len(times))
        rule = ~meter.group if meter.shadow else meter.group
        sizes = (meter.capacity, meter.cost, meter.amount, meter.burst, meter.ceiling)
        period = meter.period.seconds * MICROSECONDS
        packed = struct.pack(f"<4BH{7 + len(times)}d", *flags, rule, *sizes, period, *times)
        if len(self._packed) >= _MAX_PACKED:
            self._packed = {}
        self._packed[meter] = packed
        return packed


def _reply(call: Call, numbers: Any) -> Reply | None:
    """None unless Redis answered as the script does: with integers, and the right number."""
    if type(numbers) is not list or len(numbers) != 2 + 3 * len(call.charges):
        return None
    if set(map(type, numbers)) != {int}:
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
    return Reply(numbers[0], readings, numbers[1])


def _as_error(answer: object) -> Exception:
    if isinstance(answer, Exception):
        return answer
    return InvalidResponse(f"The script's reply is not a list of integers: {answer!r:.80}")
