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
_MAX_SPECS = 20_000
_NO_SPEC, _NEVER = (b"", 0), 2**62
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
        self._specs: dict[Meter, tuple[bytes, int]] = {}

    def run(self, calls: Sequence[Call], on_failure: OnFailure = _raise) -> list[Reply]:
        """Make the calls in one round trip. `on_failure` answers for each that fails."""
        commands = list(map(self._command, calls))
        try:
            answers = self.connections.send(commands)
        except Exception as error:  # Not only RedisError: TLS and credential code raise too.
            answers = [error] * len(calls)
        if NoScriptError in map(type, answers):
            answers = self._with_script(commands, answers)
        replies = []
        for call, answer in zip(calls, answers):  # noqa: B905  `strict` costs a tenth of this.
            if type(answer) is not list:
                replies.append(on_failure(call, answer))
                continue
            readings, at = [], 2
            for meter, client in call.charges:
                readings.append(Reading(meter, client, answer[at], answer[at + 1], answer[at + 2]))
                at += 3
            replies.append(Reply(answer[0], readings, answer[1]))
        return replies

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
        now = self.clock() if self.clock else time.time_ns() // 1000
        spent_at = call.receipt.now if call.receipt else 0
        head = _HEAD.pack(call.op, not self.clock, now, spent_at, call.patience)
        keys, specs = [], []
        for meter, client in call.charges:
            spec, stale_at = self._specs.get(meter, _NO_SPEC)
            specs.append(spec if now < stale_at else self._pack(meter, now))
            keys.append(f"{self.prefix}{{{client}}}{meter.counter}")
        return (b"EVALSHA", _SHA, len(keys), *keys, head + call.holder.encode(), *specs)

    def _pack(self, meter: Meter, now: int) -> bytes:
        edges = meter.edges(now / MICROSECONDS)
        rest = edges or meter.steps
        numbers = struct.pack(
            "<BB6d",
            *(meter.shadow, meter.hopeless, meter.group, meter.capacity, meter.cost),
            *(meter.amount, meter.burst, meter.period.seconds * MICROSECONDS),
        )
        spec = b"%s\0%s%s\0" % (meter.phase.name.encode(), numbers, meter.kind.name.encode())
        spec += struct.pack(f"<{len(rest)}d", *rest)
        if len(self._specs) >= _MAX_SPECS:
            self._specs.clear()
        self._specs[meter] = spec, edges[1] if edges else _NEVER
        return spec
