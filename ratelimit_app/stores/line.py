"""The calls of a `Limiter` that wait for one client's counters. `decide.lua` does the same.

A call is admitted only if there is room for it and for all that wait ahead of it, so nothing passes
a waiter at its expense. Nothing is spent in advance, so a waiter that leaves has nothing to undo.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ratelimit_app.rules.meters import MICROSECONDS, MeterKind
from ratelimit_app.stores.algorithms import Closed, Counter
from ratelimit_app.stores.base import Op, Turn, known_wait

_GRACE = 2 * MICROSECONDS  # A waiter that is this late has died, and loses its place.
_SOON = 10_000  # The wait behind a waiter whose turn has come.


class _Waiter(NamedTuple):
    """One place in the line."""

    start: int  # The cost of all that joined before it.
    cost: int
    expires: int


@dataclass
class Line:
    """The waiters in their order, and the pause."""

    waiters: OrderedDict[str, _Waiter] = field(default_factory=OrderedDict)
    joined: int = 0
    total: int = 0  # The cost of those that still wait.
    paused_until: int = 0
    expires: int = 0

    def take(self, turn: Turn, op: Op, counters: Sequence[Counter], now: int) -> int:
        """Make the counters refuse a call that must wait, and keep or give up its place.

        Returns the time at which the line expires.
        """
        if turn.pause:
            self.paused_until = max(self.paused_until, now + turn.pause)
        ahead = self._ahead_of(turn, now)
        for counter in counters:
            if not (isinstance(counter, Closed) or counter.meter.can_never_fit):
                is_slot = counter.meter.kind is MeterKind.SLOTS
                self._hold_up(counter, math.ceil(ahead / turn.cost) if is_slot else ahead, now)
        wait = max((known_wait(c.meter, c.wait) for c in counters if c.short), default=math.inf)
        if turn.waiter and op is Op.SPEND and turn.patience > 0 and wait <= turn.patience:
            self._stay(turn, now + int(wait) + _GRACE)
        elif turn.waiter in self.waiters and (op is Op.SPEND or not turn.patience):
            self.total -= self.waiters.pop(turn.waiter).cost
        return max(self.paused_until, self.expires if self.waiters else 0)

    def _ahead_of(self, turn: Turn, now: int) -> int:
        while (first := next(iter(self.waiters.values()), None)) and first.expires <= now:
            self.total -= self.waiters.popitem(last=False)[1].cost
        if first and (own := self.waiters.get(turn.waiter)):
            # The first counts those ahead that have left, and the second counts those behind.
            return min(own.start - first.start, self.total - own.cost)
        return self.total

    def _hold_up(self, counter: Counter, others: int, now: int) -> None:
        meter = counter.meter
        wait = 0
        if others and counter.free < meter.cost + others and not meter.admits_overage:
            wait = _wait_behind(counter, meter.cost + others) or _SOON
        if (wait := max(wait, self.paused_until - now)) > 0:
            is_paused = self.paused_until > now
            counter.free = min(0, counter.free) if is_paused else counter.free - others
            counter.short = 1
            counter.wait = max(wait, counter.wait)

    def _stay(self, turn: Turn, expires: int) -> None:
        if (own := self.waiters.get(turn.waiter)) is None:
            own = _Waiter(self.joined, turn.cost, expires)
            self.joined += turn.cost
            self.total += turn.cost
        self.waiters[turn.waiter] = own._replace(expires=expires)
        self.expires = max(self.expires, expires)


def _wait_behind(counter: Counter, units: int) -> int:
    """The least time in which so many units can be spent, though not all fit at once."""
    meter = counter.meter
    at_once = min(units, meter.cost if meter.kind is MeterKind.LEAKY_BUCKET else meter.capacity)
    wait = counter.wait_for(at_once) if counter.free < at_once else 0
    later = units - at_once
    if meter.kind in (MeterKind.TOKEN_BUCKET, MeterKind.LEAKY_BUCKET):
        return wait + later * counter.period // meter.amount
    periods = max(0, later - max(0, counter.free)) // meter.amount
    return wait if meter.kind is MeterKind.SLOTS else wait + periods * counter.period
