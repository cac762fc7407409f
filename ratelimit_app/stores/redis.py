"""Counters in Redis: each call is one run of `decide.lua`."""

import struct
import time
from collections.abc import Callable, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from ratelimit_app.core.decision import Reading
from ratelimit_app.core.meters import MICROSECONDS, Meter
from ratelimit_app.stores.base import Call, Reply
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.connections import Command, Connections

SCRIPT = files(__package__).joinpath("decide.lua").read_bytes()
_SHA = sha1(SCRIPT, usedforsecurity=False).hexdigest().encode()
_HEAD = struct.Struct("<BBddd")
_MAX_PACKED = 20_000
_REPACK_AFTER = 60.0 * MICROSECONDS
OnFailure = Callable[[Call, Exception], Reply]


def _raise(call: Call, error: Exception) -> Reply:
    raise error


class RedisStore:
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
        """`on_failure` answers in place of a Redis that does not."""
        command = self._command(call)
        try:
            answer = self.connections.ask(command)
        except Exception as error:  # Not only RedisError: TLS and credential code raise too.
            answer = error
        if isinstance(answer, NoScriptError):
            (answer,) = self._with_script([command], [answer])
        return _reply(call, answer) if type(answer) is list else on_failure(call, answer)

    def run(self, calls: Sequence[Call], on_failure: OnFailure = _raise) -> list[Reply]:
        """The same for many calls, in one round trip."""
        commands = list(map(self._command, calls))
        try:
            answers = self.connections.send(commands)
        except Exception as error:
            answers = [error] * len(calls)
        if NoScriptError in map(type, answers):
            answers = self._with_script(commands, answers)
        return [
            _reply(call, answer) if type(answer) is list else on_failure(call, answer)
            for call, answer in zip(calls, answers, strict=True)
        ]

    def _with_script(self, commands: list[Command], answers: list[Any]) -> list[Any]:
        """Redis has forgotten the script. Those calls did not run, so it is safe to repeat them."""
        missed = [i for i, answer in enumerate(answers) if isinstance(answer, NoScriptError)]
        try:
            again = self.connections.send([("EVAL", SCRIPT, *commands[i][2:]) for i in missed])
        except Exception as error:
            again = [error] * len(missed)
        repeated = dict(zip(missed, again, strict=True))
        return [repeated.get(i, answer) for i, answer in enumerate(answers)]

    def _command(self, call: Call) -> Command:
        now = self.clock() if self.clock else time.time() * 1e6
        if not 0.0 <= now - self._packed_at < _REPACK_AFTER:  # The calendar's edges move on.
            self._packed, self._packed_at = {}, now
        spent_at = call.receipt.now if call.receipt else 0.0
        packed = _HEAD.pack(call.op, not self.clock, now, spent_at, call.patience)
        keys = []
        for meter, client in call.charges:
            packed += self._packed.get(meter) or self._pack(meter, now)
            keys.append(f"{self.prefix}{{{client}}}{meter.counter}")
        command: Command = (b"EVALSHA", _SHA, len(keys), *keys, packed)
        return (*command, call.holder) if call.holder else command

    def _pack(self, meter: Meter, now: float) -> bytes:
        times = meter.edges(now / MICROSECONDS) or meter.steps
        flags = (meter.kind, meter.phase, meter.hopeless, len(times))
        rule = ~meter.group if meter.shadow else meter.group
        sizes = (meter.capacity, meter.cost, meter.amount, meter.burst)
        period = meter.period.seconds * MICROSECONDS
        packed = struct.pack(f"<3BH{6 + len(times)}d", *flags, rule, *sizes, period, *times)
        if len(self._packed) >= _MAX_PACKED:
            self._packed = {}
        self._packed[meter] = packed
        return packed


def _reply(call: Call, numbers: list[int]) -> Reply:
    readings, at = [], 2
    for meter, client in call.charges:
        readings.append(Reading(meter, client, numbers[at], numbers[at + 1], numbers[at + 2]))
        at += 3
    return Reply(numbers[0], readings, numbers[1])
