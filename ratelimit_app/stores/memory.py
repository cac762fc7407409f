"""Counters in this process: for one worker, for tests, and for Redis outages."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ratelimit_app.stores.algorithms import COUNTERS, KEEPS_EXPIRY, Counter, Entry, Lock
from ratelimit_app.stores.base import Call, Key, Op, Reply, wall_clock
from ratelimit_app.stores.line import Line


class MemoryStore:
    """A store in this process's memory. Past `max_keys`, it drops the least recently used."""

    fault = None
    unbroken_since = float("-inf")

    def __init__(self, clock: Callable[[], int] = wall_clock, max_keys: int = 50_000) -> None:
        self.clock = clock
        self._max_keys = max_keys
        self._states: OrderedDict[Key, Entry] = OrderedDict()
        self._lock = threading.RLock()  # The garbage collector may close a stream, which settles.

    def __len__(self) -> int:
        return len(self._states)

    def ask(self, call: Call) -> Reply:
        with self._lock:
            return self._decide(call, self.clock() if call.now is None else call.now)

    def run(self, calls: Sequence[Call]) -> list[Reply]:
        return list(map(self.ask, calls))

    async def arun(self, calls: Sequence[Call]) -> list[Reply]:
        return self.run(calls)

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
        counters = []
        for meter, client in call.charges:
            key = client, meter.counter
            counters.append(COUNTERS[meter.kind](self._load(key, call, now), meter, call, now, key))
        for counter in counters:
            self._save(counter.key, counter.restored)
        op = Op.LOOK if any(counter.stops_call for counter in counters) else call.op
        run_out = self._start_locks(counters, op)
        if call.turn and counters:
            key = counters[0].key[0], call.turn.line
            line = self._load(key, call, now) or Line()
            if (expires := line.take(call.turn, op, counters, now)) > now:
                self._save(key, (line, expires))
            else:
                self._states.pop(key, None)

        refused = any(counter.short and not counter.meter.shadow for counter in counters)
        delay = max((counter.delay for counter in counters if counter.delays_request), default=0)
        for counter in counters:
            meter = counter.meter
            if op is Op.SPEND and meter.spends and not refused and meter.group not in run_out:
                if counter.delays_request:
                    counter.delay = delay
                self._save(counter.key, counter.spend())
                counter.free -= meter.cost
            elif op is Op.REFUND:
                self._save(counter.key, counter.refund())
        return Reply(now, [counter.reading(op) for counter in counters], delay, local=True)

    def _start_locks(self, counters: Sequence[Counter], op: Op) -> Collection[int]:
        """Start the locks of the rules that have run out, and return those rules' numbers."""
        longest_waits: dict[int, int] = {}
        for counter in reversed(counters):  # A rule's lock comes before its other meters.
            rule = counter.meter.group
            if isinstance(counter, Lock) and rule in longest_waits and op in (Op.SPEND, Op.FORESEE):
                lock = counter.start(longest_waits[rule])
                self._save(counter.key, lock if op is Op.SPEND else None)
            if counter.short:
                longest_waits[rule] = max(counter.wait, longest_waits.get(rule, 0))
        return longest_waits

    def _load(self, key: Key, call: Call, now: int) -> Any:
        state, expires = self._states.get(key, (None, 0))
        if expires <= now or call.op is Op.RESET:
            self._states.pop(key, None)
            return None
        self._states.move_to_end(key)
        return state

    def _save(self, key: Key, entry: Entry | None) -> None:
        if entry is not None:
            state, expires = entry
            self._states[key] = state, self._states[key][1] if expires == KEEPS_EXPIRY else expires
            if len(self._states) > self._max_keys:
                self._states.popitem(last=False)
