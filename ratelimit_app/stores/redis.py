"""Counters in Redis: each call is one run of `decide.lua`."""

import struct
from collections.abc import Callable, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from ratelimit_app.core.decision import Reading
from ratelimit_app.core.meters import MICROSECONDS, Meter
from ratelimit_app.stores.base import Call, Reply, wall_clock
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.connections import Command, Connections

SCRIPT = files(__package__).joinpath("decide.lua").read_bytes()
_SHA = sha1(SCRIPT, usedforsecurity=False).hexdigest()
_HEAD = struct.Struct("<BBddd")
_MAX_PIPELINE = 1000  # A longer one could take Redis more than the timeout to read.
_MAX_SPECS = 20_000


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
        self._specs: dict[Meter, tuple[bytes, float]] = {}

    def run(self, calls: Sequence[Call]) -> list[Reply | Exception]:
        """A call that fails gets its exception in place of a reply."""
        replies: list[Reply | Exception] = []
        try:
            for start in range(0, len(calls), _MAX_PIPELINE):
                replies += self._pipeline(calls[start : start + _MAX_PIPELINE])
        except Exception as error:  # Not only RedisError: TLS and credential code raise too.
            replies += [error] * (len(calls) - len(replies))
        return replies

    def _pipeline(self, calls: Sequence[Call]) -> list[Reply | Exception]:
        commands = [self._command(call) for call in calls]
        answers = self.connections.send(commands)
        # Redis has forgotten the script. These calls did not run, so it is safe to repeat them.
        if missed := [i for i, answer in enumerate(answers) if isinstance(answer, NoScriptError)]:
            again = [("EVAL", SCRIPT, *commands[i][2:]) for i in missed]
            for i, answer in zip(missed, self.connections.send(again), strict=True):
                answers[i] = answer
        return [_reply(call, answer) for call, answer in zip(calls, answers, strict=True)]

    def _command(self, call: Call) -> Command:
        now = (self.clock or wall_clock)()
        spent_at = call.receipt.now if call.receipt else 0
        return (
            "EVALSHA",
            _SHA,
            len(call.charges),
            *[f"{self.prefix}{{{client}}}{meter.counter}" for meter, client in call.charges],
            _HEAD.pack(call.op, not self.clock, now, spent_at, call.patience)
            + call.holder.encode(),
            *[self._spec(meter, now / MICROSECONDS) for meter, _ in call.charges],
        )

    def _spec(self, meter: Meter, moment: float) -> bytes:
        spec, stale_at = self._specs.get(meter, (b"", 0))
        if moment >= stale_at:
            edges = meter.edges(moment)
            rest = edges or meter.steps
            period = meter.period.seconds * MICROSECONDS
            flags = (meter.kind, meter.phase, meter.shadow, meter.hopeless)
            sizes = (meter.capacity, meter.amount, meter.burst, period, meter.cost)
            spec = struct.pack(f"<4B{6 + len(rest)}d", *flags, meter.group, *sizes, *rest)
            if len(self._specs) >= _MAX_SPECS:
                self._specs.clear()
            self._specs[meter] = spec, edges[1] / MICROSECONDS if edges else float("inf")
        return spec


def _reply(call: Call, answer: Any) -> Reply | Exception:
    if isinstance(answer, Exception):
        return answer
    numbers = iter(answer)
    now, delay = next(numbers), next(numbers)
    return Reply(
        now,
        [
            Reading(meter, client, short > 0, remaining, wait, False, short > 1)
            for (meter, client), short, remaining, wait in zip(
                call.charges, numbers, numbers, numbers, strict=True
            )
        ],
        delay,
    )
