"""Counters in this process: for one worker, for tests, and for Redis outages."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ratelimit_app.stores.algorithms import COUNTERS, KEEPS_EXPIRY, Counter, FixedWindow, Lock
from ratelimit_app.stores.base import NEEDS_RESTORE, Call, Key, Op, Reading, Reply, wall_clock
from ratelimit_app.stores.line import Line


class MemoryStore:
    """A store in this process's memory. Past `max_keys`, it drops the least recently used."""

    fault = None
    unbroken_since = float("-inf")

    def __init__(self, clock: Callable[[], int] = wall_clock, max_keys: int = 50_000) -> None:
        self.clock = clock
        self._max_keys = max_keys
        self._states: OrderedDict[Key, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._states)

    def ask(self, call: Call) -> Reply:
        with self._lock:
            return self._decide(call, self.clock() if call.now is None else call.now)

    def run(self, calls: Sequence[Call]) -> list[Reply]:
        return list(map(self.ask, calls))

    async def arun(self, calls: Sequence[Call]) -> list[Reply]:
        return self.run(calls)

    def put(self, key: Key, entry: tuple[Any, int] | None) -> None:
        with self._lock:
            self._save(key, entry)

    def holds(self, key: Key) -> bool:
        return key in self._states

    def held(self) -> list[Key]:
        with self._lock:
            return list(self._states)

    def drop(self, keys: Iterable[Key]) -> None:
        with self._lock:
            for key in keys:
                self._states.pop(key, None)

    def take_missed(self) -> Collection[Key]:
        return ()

    def latency(self) -> None:
        return None

    def start_afresh(self, label: str) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._states.clear()

    def _decide(self, call: Call, now: int) -> Reply:
        keys = [(client, meter.counter) for meter, client in call.charges]
        if call.op is Op.RESET:
            for key in keys:
                self._states.pop(key, None)
        counters = [
            COUNTERS[meter.kind](self._load(key, now), meter, call, now, key)
            for key, (meter, _) in zip(keys, call.charges, strict=True)
        ]
        op = self._restore(call, dict(zip(keys, counters, strict=True)))

        run_out: dict[int, int] = {}  # By rule: its longest wait.
        for key, counter in reversed(list(zip(keys, counters, strict=True))):
            group = counter.meter.group
            if isinstance(counter, Lock) and group in run_out and op in (Op.SPEND, Op.FORESEE):
                lock = counter.start(run_out[group])
                self._save(key, lock if op is Op.SPEND else None)
            if counter.short:
                run_out[group] = max(counter.wait, run_out.get(group, 0))
        if call.turn and keys:
            key = keys[0][0], call.turn.line
            line = (call.op is not Op.RESET and self._load(key, now)) or Line()
            if (entry := line.take(call.turn, op, counters, now))[1] > now:
                self._save(key, entry)
            else:
                self._states.pop(key, None)
        refused = any(counter.short and not counter.meter.shadow for counter in counters)
        delay = max((counter.delay for counter in counters if counter.delays_request), default=0)
        readings = []
        for key, counter in zip(keys, counters, strict=True):
            meter, free, wait = counter.meter, counter.free, counter.wait
            admitted = op is Op.SPEND and not refused and meter.group not in run_out
            if admitted and meter.spends:
                if counter.delays_request:
                    counter.delay = delay
                self._save(key, counter.spend())
                free -= meter.cost
            free = max(0, free)
            if op is Op.REFUND:
                self._save(key, counter.refund())
                wait = 0
            elif not counter.short and free < meter.capacity:
                wait = counter.wait_for(free + 1)
            short = NEEDS_RESTORE if counter.stops_call else counter.short
            readings.append(Reading(meter, key[0], short, free, wait))
        return Reply(now, readings, delay, local=True)

    def _restore(self, call: Call, counters: dict[Key, Counter]) -> Op:
        """Save the restores and the marks. Returns what is left to do."""
        op = call.op
        for key, window in counters.items():
            if isinstance(window, FixedWindow):
                self._save(key, window.restored)
                op = Op.LOOK if window.stops_call else op
        return op

    def _load(self, key: Key, now: int) -> Any:
        state, expires = self._states.get(key, (None, 0))
        if expires <= now:
            self._states.pop(key, None)
            return None
        self._states.move_to_end(key)
        return state

    def _save(self, key: Key, entry: tuple[Any, int] | None) -> None:
        if entry is not None:
            state, expires = entry
            self._states[key] = state, self._states[key][1] if expires == KEEPS_EXPIRY else expires
            if len(self._states) > self._max_keys:
                self._states.popitem(last=False)
