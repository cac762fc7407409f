"""Moves quotas in progress to their present counters, once.

Counters get new names after an upgrade from release 0.1, and when a function in `KEYS` becomes a
kind. Markers in the database say which of these the site has had, so other sites never scan Redis.
A key in Redis says that the move has been made, so it is lost only with the counters.
"""

import re
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

from django.db import Error

from ratelimit_app.frameworks.code.given_keys import variants_of
from ratelimit_app.models.markers import Marker
from ratelimit_app.process.exchange import FAULTS
from ratelimit_app.process.site import Runtime
from ratelimit_app.process.site_node import key_prefix
from ratelimit_app.request.route import Route
from ratelimit_app.rules.meters import MICROSECONDS, MeterKind
from ratelimit_app.rules.rates import MAX_SECONDS
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.text import digest
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.connections import Command
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.shared import SharedStore
from ratelimit_app.stores.steps import Steps

_SCRIPT = files(__package__).joinpath("carry_over.lua").read_bytes()
_PATIENCE_SECONDS = 1  # After that, requests go on while the move finishes.
_RETRY_SECONDS = 5
_WAIT_SECONDS = 0.2
_SECOND_PASS_SECONDS = 900  # For what old workers spend during a rolling restart.
_KEYS_AT_ONCE = 1000
# Markers that a migration has left.
HAD_FIRST_RELEASE = "had-release-0.1"
HAD_ANY_FUNCTION = "had-any-function"


class Move(NamedTuple):
    """Where the usage in a former counter goes, and what the script must know to add it there."""

    counters: tuple[str, ...]
    kind: int
    amount: int
    period: int


class CarryOver:
    """Starts any move that is due: for the admin's rules at start-up, for code's at first use."""

    def __init__(self, process: Runtime) -> None:
        store = process.engine.store
        self._redis = store.redis if isinstance(store, SharedStore) else None
        self._process = process
        self._checked: set[str] = set()
        self._noted: set[str] = set()  # The markers of functions.
        self._checking = threading.Lock()
        self._waiting = process.add_job("carry-over", self._follow_once_read, _WAIT_SECONDS)

    @property
    def _markers(self) -> Collection[str]:
        """The names of the site's markers. Empty until this process has read the database."""
        return self._process.snapshot.markers

    def follow(self, rulebook: Rulebook) -> None:
        if not (self._redis and rulebook.rules):
            return
        if not self._markers:  # The rules have come from Redis, ahead of the database's answer.
            if self._process.has_threads:
                self._waiting.start()
            return
        self._note_functions(rulebook)
        if "rules" not in self._checked:
            rules = [rule for rule in rulebook.rules.values() if self._may_have_moved(rule)]
            moves = {former: move for rule in rules for former, move in _moves([rule], rulebook)}
            if moves or (rules and self._process.config.keys):
                self._ensure("rules", digest(str(sorted(rulebook.naming.kinds))), moves)

    def attach(self, route: Route) -> None:
        for rule in route.rules:
            # Release 0.1 counted an inline limiter's text keys and its clients together.
            if self._redis and rule.former_source and self._may_be_from_first_release:
                for former, move in _moves(variants_of(rule), route.rulebook):
                    if former not in self._checked:
                        route.add_step(partial(self._before_first_use, former, move))

    @property
    def _may_be_from_first_release(self) -> bool:
        return not self._markers or HAD_FIRST_RELEASE in self._markers

    def _follow_once_read(self) -> None:
        if self._markers:
            self.follow(self._process.rulebook)
            self._waiting.stop()

    def _may_have_moved(self, rule: Rule) -> bool:
        markers = self._markers
        return HAD_FIRST_RELEASE in markers or any(
            HAD_ANY_FUNCTION in markers or _function_marker(part) in markers
            for part in rule.key
            if part in self._process.config.keys
        )

    def _note_functions(self, rulebook: Rulebook) -> None:
        """Leave a marker for each function in `KEYS` that a rule counts by, if it has none."""
        process = self._process
        used = {part for rule in rulebook.rules.values() for part in rule.key}
        functions = used.intersection(process.config.keys).difference(rulebook.naming.kinds)
        names = set(map(_function_marker, functions)) - self._noted - set(self._markers)
        if process.in_tests:  # Only the test's own thread can write to its database.
            for name in names:
                Marker.put(name, "")
        if not names or process.in_tests:
            return

        def save() -> None:
            for name in names:
                Marker.put(name, "")
            job.stop()

        self._noted |= names
        job = process.engine.background.add("carry-over", save, _RETRY_SECONDS, expected=(Error,))
        job.run_soon()

    def _before_first_use(self, former: str, move: Move, *request: object) -> Steps[None]:
        if former not in self._checked and HAD_FIRST_RELEASE in self._markers:
            yield partial(self._ensure, former, "moved", {former: move})

    def _ensure(self, name: str, stamp: str, moves: dict[str, Move]) -> None:
        """Make the moves, unless Redis has this stamp under this name. It may block."""
        assert self._redis
        with self._checking:
            if name in self._checked:
                return
            sweep = _Sweep(self._redis, f"{key_prefix(self._redis)}moved:{name}", stamp, moves)
            with suppress(*FAULTS):  # The job tries again.
                if self._process.in_tests:
                    sweep.run()
                sweep.look()
            if not sweep.is_done and not self._process.in_tests:
                sweep.start(self._process.engine.background)
            self._checked.add(name)


class _Sweep:
    """One pass over the site's keys in Redis, and a second if the first has found any."""

    def __init__(self, redis: RedisStore, flag: str, stamp: str, moves: dict[str, Move]) -> None:
        self.is_done = False
        self._redis = redis
        self._flag = flag  # The key that holds `stamp` once the moves have been made.
        self._stamp = stamp
        self._moves = moves
        self._again_at: float | None = None

    def look(self) -> None:
        (stamp,) = self._send("site", [("GET", self._flag)])
        self.is_done = stamp == self._stamp.encode() or (stamp is None and not self._moves)

    def start(self, background: Background) -> None:
        def take_turn() -> None:
            self.run()
            if self.is_done:
                job.stop()

        job = background.add("carry-over", take_turn, _RETRY_SECONDS, expected=FAULTS)
        job.run_and_wait(_PATIENCE_SECONDS)

    def run(self) -> None:
        if self._again_at is None:
            self.look()
            if not self.is_done:
                self.is_done = not self._move_all()
                self._send("site", [("SET", self._flag, self._stamp, "EX", 2 * MAX_SECONDS)])
                self._again_at = time.monotonic() + _SECOND_PASS_SECONDS
        elif time.monotonic() >= self._again_at:
            self._move_all()
            self.is_done = True

    def _move_all(self) -> int:
        """Returns how many former counters it has found."""
        if not self._moves:
            return 0
        pattern = re.sub(r"[*?\[\]\\]", r"\\\g<0>", self._redis.prefix) + "{*"
        moved = 0
        for node in self._redis.connections.key_for_each_node():
            cursor = None
            while cursor != b"0":
                scan = ("SCAN", cursor or b"0", "MATCH", pattern, "COUNT", _KEYS_AT_ONCE)
                ((cursor, keys),) = self._send(node, [scan])
                if commands := list(filter(None, map(self._command, keys))):
                    moved += len(self._send(node, commands))
        return moved

    def _command(self, key: bytes) -> Command | None:
        start, _, counter = key.decode(errors="replace").rpartition("}")
        if (move := self._moves.get(counter)) is None:
            return None
        keys: list[str | bytes] = [key, *(f"{start}}}{each}" for each in move.counters)]
        return ("EVAL", _SCRIPT, len(keys), *keys, move.kind, move.amount, move.period)

    def _send(self, node: str, commands: list[Command]) -> list[Any]:
        answers = self._redis.connections.send_for(node, commands)
        if error := next((each for each in answers if isinstance(each, Exception)), None):
            raise error
        return answers


def _function_marker(name: str) -> str:
    return f"had-function-{digest(name)}"


def _moves(variants: Sequence[Rule], rulebook: Rulebook) -> Iterator[tuple[str, Move]]:
    """Each former counter with its move. `variants` are the rules that replace one former rule."""
    rule = variants[0]
    naming = rulebook.naming
    for row in rule.limits:
        if row.rate and row.algorithm and (former := naming.former_counter(rule, row)):
            counters = tuple(naming.counter(each, row) for each in variants)
            kind = MeterKind[row.algorithm.name]
            period = row.rate.period.seconds * MICROSECONDS
            yield former, Move(counters, int(kind), row.rate.amount, period)
