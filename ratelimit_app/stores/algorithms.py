"""The algorithms of `decide.lua` for the memory store. The script explains each one's state."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any, NamedTuple

from ratelimit_app.rules.meters import LONGEST_OVERDRAFT, MICROSECONDS, Meter, MeterKind, Phase
from ratelimit_app.stores.base import (
    NEEDS_RESTORE,
    NO_ALLOWANCE,
    STARTS_LOCK,
    Allowance,
    Call,
    Key,
    LedgerTotal,
    Op,
    Reading,
)

Triple = tuple[int, int, int]
Entry = tuple[Any, int]  # A state to store, and when it expires.
QUIET = 2 * MICROSECONDS  # By then, every process has sent its usage to the ledger.
KEEPS_EXPIRY = -1  # In place of an entry's expiry.


@dataclass(slots=True)
class KnownSpent:
    """A counter that had too little left for another request, as Redis reported it."""

    meter: Meter
    remaining: int
    wanted: int
    seen_at: int
    wait: int  # Until `wanted` units are free.
    is_copied: bool = False  # A local counter has been started from it.

    @property
    def free_at(self) -> int:
        return self.seen_at + self.wait

    @property
    def used(self) -> int:
        return self.meter.amount - self.remaining

    @property
    def period(self) -> int:
        return self.meter.period.seconds * MICROSECONDS


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class Counter(ABC):
    """One client's counter on one meter, for the length of one call."""

    wait = 0  # Until the cost fits.
    delay = 0  # Until a leaky bucket's next turn.
    delays_request = False
    stops_call = False  # The ledger must be asked first.
    restored: Entry | None = None  # What a check or a mark has left to save, whatever is decided.

    def __init__(self, state: Any, meter: Meter, call: Call, now: int, key: Key) -> None:
        self.key = key
        self.meter = meter
        self.call = call
        self.now = now
        self.period = meter.period.seconds * MICROSECONDS
        self.spent_at = call.receipt.now if call.receipt else now
        self.free = self.load(state)
        meter = self.meter  # `load` changes it if the client has an allowance.
        can_refuse = meter.phase is not Phase.SPEND and not meter.admits_overage
        self.short: int = can_refuse and (self.free < meter.cost or meter.can_never_fit)
        if self.short:
            self.wait = self.period if meter.can_never_fit else self.wait_for(meter.cost)

    def reading(self, op: Op) -> Reading:
        """Report what is left, once the call has been decided."""
        free = max(0, self.free)
        wait = self.wait
        if op is Op.REFUND:
            wait = 0
        elif not self.short and free < self.meter.capacity:
            wait = self.wait_for(free + 1)
        short = NEEDS_RESTORE if self.stops_call else self.short
        return Reading(self.meter, self.key[0], short, free, wait)

    @abstractmethod
    def load(self, state: Any) -> int:
        """Take up the stored state, or None, and return the units free now."""

    @abstractmethod
    def wait_for(self, units: int) -> int:
        """The time until that many units are free."""

    @abstractmethod
    def spend(self) -> Entry | None: ...

    @abstractmethod
    def refund(self) -> Entry | None: ...

    @staticmethod
    def entry_for(spent: KnownSpent) -> Entry | None:
        """A state that refuses for as long as Redis would have. None if there is none to keep."""
        return None


class Closed(Counter):
    """A limit of zero, which admits nothing."""

    def load(self, state: Any) -> int:
        return 0

    def wait_for(self, units: int) -> int:
        return self.period

    def spend(self) -> None:
        return None

    refund = spend


class TokenBucket(Counter):
    """A burst that refills at a steady rate."""

    def load(self, state: tuple[int, int, int, int] | None) -> int:
        level, at, opened, self.overdraft = state or (0, self.now, self.now, 0)
        self.full = self.meter.burst * self.period
        level = min(level, self.meter.ceiling * self.period + self.overdraft)
        self.level = max(0, level - max(0, self.now - at) * self.meter.amount)
        self.at = max(at, self.now)
        self.opened = opened if self.level else self.now
        return (self.full - self.level) // self.period

    def wait_for(self, units: int) -> int:
        excess = self.level - (self.meter.burst - units) * self.period
        return self.at - self.now + _ceil(excess, self.meter.amount)

    def spend(self) -> Entry:
        return self._add(self.meter.cost)

    def refund(self) -> Entry | None:
        return self._add(-self.meter.cost) if self.spent_at >= self.opened else None

    def _add(self, units: int) -> Entry:
        most = self.full + LONGEST_OVERDRAFT * self.meter.amount
        self.level = max(0, min(self.level + units * self.period, most))
        lifetime = max(self.period, _ceil(self.level, self.meter.amount))
        overdraft = min(self.overdraft + max(0, units) * self.period, self.level - self.full)
        return (self.level, self.at, self.opened, max(0, overdraft)), self.at + lifetime

    @staticmethod
    def entry_for(spent: KnownSpent) -> Entry:
        level = (spent.meter.burst - spent.wanted) * spent.period + spent.wait * spent.meter.amount
        overdraft = max(0, level - spent.meter.burst * spent.period)
        state = (level, spent.seen_at, spent.seen_at, overdraft)
        return state, spent.seen_at + level // spent.meter.amount


class _Window(NamedTuple):
    """What a `FixedWindow` stores."""

    used: int = 0
    ends: int = 0
    opened: int = 0
    overdraft: int = 0
    needs_restore: bool = False
    checked_at: int = 0
    unsure_since: int = 0
    base: int = -1
    doubt: int = 0
    allowance: Allowance = NO_ALLOWANCE


class FixedWindow(Counter):
    """A count that starts again when its window ends, from what is still owed.

    A quota that the ledger keeps is checked against it when it is new, when it has been marked, and
    when its last check is no longer trusted. A check raises it to the ledger's total. That total is
    a little behind, so the counter stays unsure until a second check, once it has been quiet. That
    one raises it to the total plus its `base`: what the ledger does not know of, such as a carried
    overdraft. A counter that is older than the ledger has a base of -1 until then.

    The ledger can stay behind, as when a process is paused or a backup is restored. So the second
    check lowers the counter by its `doubt` at most: the units that it may hold wrongly.

    A check also leaves the client's `Allowance` in the counter, so processes need not hold it.
    """

    def load(self, state: _Window | None) -> int:
        if (plan := self.meter.plan) is not None:
            self.meter = self.meter.but(amount=plan, burst=plan, plan=None, extra=0)
        meter = self.meter
        now = self.now
        self.length = meter.period.mean_seconds * MICROSECONDS
        state = state or _Window()
        if is_new := state.ends <= now:
            state = self._window_after(state)
        self.used, self.ends, self.opened, self.overdraft, self.needs_restore = state[:5]
        self.checked_at, self.unsure_since, self.base, self.doubt, self.allowance = state[5:]
        total = self.call.ledger_totals.get(self.key) if self.call.ledger_totals else None
        is_quiet = 0 < self.unsure_since <= now - QUIET
        if total and total.start <= now < total.end:
            self._check(total, is_final=is_quiet and total.is_whole)
            self._follow_allowance()
            self.restored = self._add(0)
        elif self.call.op is Op.MARK and not is_new:
            self.needs_restore = True
            self.unsure_since = now
            self.doubt += meter.cost
            self.restored = self._state(), KEEPS_EXPIRY
        self._follow_allowance()
        is_trusted = self.checked_at and self.checked_at >= now - self.call.trusted_for
        is_trusted = is_trusted and self.allowance.plan in (NO_ALLOWANCE.plan, meter.amount)
        asks = bool(meter.ledger) and self.call.ledger_totals is not None and not total
        self.stops_call = asks and (self.needs_restore or is_quiet or not is_trusted)
        return self.meter.amount - self.used

    def wait_for(self, units: int) -> int:
        owed = self._owed(self.used, self.overdraft)
        later = _ceil(owed + units, self.meter.renewed_amount or 1) - 1 if owed else 0
        ends = self.ends + later * self.length
        is_estimate = later and self.meter.follows_calendar
        return (self.meter.nearest_edge(ends) if is_estimate else ends) - self.now

    def spend(self) -> Entry:
        return self._add(self.meter.cost)

    def refund(self) -> Entry | None:
        if self.spent_at >= self.opened and self.used:
            return self._add(-self.meter.cost)
        if self.meter.ledger and self.needs_restore:  # The ledger's total may still hold these.
            self.doubt += self.meter.cost
            return self._add(0)
        return None

    def _window_after(self, last: _Window) -> _Window:
        """Open the present window, with what is still owed from the last one."""
        meter = self.meter
        start = self.now - self.now % self.period
        start, ends = meter.edges(self.now / MICROSECONDS)[:2] or (start, start + self.period)
        missed = max(0, (start - last.ends + self.length // 2) // self.length)
        used = max(0, self._owed(last.used, last.overdraft) - missed * meter.amount)
        opened = last.opened if used else self.now
        window = _Window(used, ends, opened, overdraft=max(0, used - meter.amount))
        return window._replace(needs_restore=True, base=used) if meter.ledger else window

    def _check(self, total: LedgerTotal, is_final: bool) -> None:
        if total.restarts and self.ends != total.end:
            self.used = self.base = self.doubt = 0
            self.opened = self.now
            self.needs_restore = True
        self.ends = total.end if self.needs_restore else self.ends
        if 0 < self.checked_at < self.now - total.intact_for:  # It may have lost any refund.
            self.doubt = self.used
        if total.used > self.used:
            # The total may hold what has just been refunded. But where a spend makes the first
            # check, a lower total later is more likely to lack that spend.
            if self.checked_at or self.call.op is not Op.SPEND:
                self.doubt += total.used - self.used
            self.used = total.used
            self.opened = min(self.opened, total.start)
        if is_final:
            self.base = self.used - total.used if self.base < 0 else self.base
            self.used = max(total.used + self.base, self.used - self.doubt)
            self.doubt = 0
        self.unsure_since = 0 if is_final else self.now
        self.checked_at = self.now
        self.needs_restore = False
        self.allowance = total.allowance

    def _follow_allowance(self) -> None:
        if self.allowance.plan >= 0 and self.meter.ledger:
            _, quota, limit = self.allowance.on_plan(self.meter.plan_amount)
            self.meter = self.meter.allowing(quota, limit)

    def _owed(self, used: int, overdraft: int) -> int:
        return max(0, min(overdraft, used - self.meter.amount))

    def _add(self, units: int) -> Entry:
        renewed = self.meter.renewed_amount
        self.used = max(0, self.used + units)
        self.unsure_since = self.unsure_since and self.now
        if not self.meter.ledger and self.base >= 0:  # As in shadow mode.
            self.base = max(0, self.base + units)
        most = 0 if self.meter.admits_overage else LONGEST_OVERDRAFT // self.length * renewed
        self.overdraft = self._owed(self.used, min(self.overdraft + max(0, units), most))
        extra = _ceil(self.overdraft, renewed) + 1 if self.overdraft else 0
        return self._state(), self.ends + extra * self.length

    def _state(self) -> _Window:
        checks = (self.checked_at, self.unsure_since, self.base, self.doubt, self.allowance)
        return _Window(
            self.used, self.ends, self.opened, self.overdraft, self.needs_restore, *checks
        )

    @staticmethod
    def entry_for(spent: KnownSpent) -> Entry:
        meter = spent.meter
        allowance = NO_ALLOWANCE
        if meter.plan is not None:
            allowance = Allowance(meter.plan, meter.renewed_amount, meter.amount)
        return _Window(spent.used, spent.free_at, spent.seen_at, allowance=allowance), spent.free_at


class SlidingWindow(Counter):
    """This window's count, plus a shrinking share of the previous window's."""

    def load(self, state: Triple | None) -> int:
        start = self.now - self.now % self.period
        self.current, self.previous, self.start = state or (0, 0, start)
        if self.start < start:  # Anything older than the last window has expired.
            self.previous = self.current
            self.current = 0
            self.start = start
        overlap = min(self.period, self.start + self.period - self.now)
        return self.meter.amount - self.current - _ceil(self.previous * overlap, self.period)

    def wait_for(self, units: int) -> int:
        room = self.meter.amount - units
        ends = self.start + self.period - self.now
        if self.current > room:
            return ends + self.period - room * self.period // self.current
        return ends - (room - self.current) * self.period // self.previous

    def spend(self) -> Entry:
        self.current += self.meter.cost
        return self._entry()

    def refund(self) -> Entry:
        if self.spent_at >= self.start:
            self.current = max(0, self.current - self.meter.cost)
        elif self.spent_at >= self.start - self.period:
            self.previous = max(0, self.previous - self.meter.cost)
        return self._entry()

    def _entry(self) -> Entry:
        return (self.current, self.previous, self.start), self.start + 2 * self.period

    @staticmethod
    def entry_for(spent: KnownSpent) -> Entry:
        # Redis does not say how the use is split between two windows; this errs on the safe side.
        start = spent.seen_at - spent.seen_at % spent.period
        return (spent.used, 0, start), start + 2 * spent.period


class SlidingLog(Counter):
    """The time of every unit that was spent in the last period."""

    def load(self, state: list[int] | None) -> int:
        self.times = state or []  # Oldest first.
        self.expired = bisect_right(self.times, self.now - self.period)
        return self.meter.amount - (len(self.times) - self.expired)

    def wait_for(self, units: int) -> int:
        return self.times[units - self.meter.amount - 1] + self.period - self.now

    def spend(self) -> Entry:
        del self.times[: self.expired]
        at = max([self.now, *self.times[-1:]])
        self.times += [at] * self.meter.cost
        return self.times, at + self.period

    def refund(self) -> None:
        first, last = 0, len(self.times)
        if self.call.receipt:
            first = bisect_left(self.times, self.spent_at)
            last = bisect_right(self.times, self.spent_at)
        del self.times[max(first, last - self.meter.cost) : last]

    @staticmethod
    def entry_for(spent: KnownSpent) -> Entry:
        return [spent.free_at - spent.period] * spent.used, spent.free_at


class LeakyBucket(Counter):
    """Evenly spaced turns, with a queue."""

    def load(self, state: Triple | None) -> int:
        meter = self.meter
        last, self.start, self.booked = state or (0, self.now, self.now + 1)
        self.last = min(last, meter.amount)
        self.interval = _ceil(self.period, meter.amount)
        self.delay = max(0, self.start + self.last * self.interval - self.now)
        self.delays_request = not meter.shadow and meter.phase is Phase.BOTH
        self.longest = min(meter.burst * self.interval, int(self.call.max_wait))
        if self.delay > self.longest or meter.can_never_fit:
            return 0
        return meter.cost + (self.longest - self.delay) // self.interval

    def wait_for(self, units: int) -> int:
        behind = max(0, units - self.meter.cost) * self.interval
        return min(self.delay, self.delay - self.longest + behind)

    def spend(self) -> Entry:
        meter = self.meter
        booked = self.booked if meter.phase is Phase.SPEND and self.delay else self.now
        units = min(meter.cost, meter.amount)
        delay = min(self.delay + (meter.cost - units) * self.interval, LONGEST_OVERDRAFT)
        self.delay = delay + units * self.interval
        return (units, self.now + delay, booked), self.now + max(self.delay, delay + self.period)

    def refund(self) -> Entry | None:
        if self.spent_at < self.booked:
            return None
        left = self.last - self.meter.cost
        start = max(0, self.start + min(0, left) * self.interval)
        return (max(0, left), start, self.booked), self.start + self.period + self.last

    @staticmethod
    def entry_for(spent: KnownSpent) -> Entry:
        return (0, spent.free_at, spent.free_at), spent.free_at


class Slots(Counter):
    """The requests in flight, each with the time at which its slot expires."""

    def load(self, state: dict[str, int] | None) -> int:
        self.holders = {slot_id: end for slot_id, end in (state or {}).items() if end > self.now}
        return self.meter.amount - len(self.holders)

    def wait_for(self, units: int) -> int:
        return MICROSECONDS

    def spend(self) -> Entry:
        self.holders[self.call.slot_id] = self.now + self.period
        return self.holders, self.now + self.period

    def refund(self) -> Entry:
        self.holders.pop(self.call.slot_id, None)
        return self.holders, self.now + self.period


class Lock(Closed):
    """A rule's lockout, whose length grows with each step."""

    def load(self, state: Triple | None) -> int:
        self.step, since, self.refused_until = state or (0, 0, 0)
        self.ends = since + self._length() if state else 0
        return int(self.now >= self.ends)

    def wait_for(self, units: int) -> int:
        return self.ends - self.now

    def start(self, refused_for: int) -> Entry | None:
        """Start a lock, given how long the limits refuse. One run of refusals starts only one."""
        may_start = self.meter.phase is Phase.TEST
        if not may_start or self.now < max(self.ends, self.refused_until):
            return None
        self.step += 1
        self.short = STARTS_LOCK
        self.free = 0
        self.wait = self._length()
        expires = self.now + max(self.wait, refused_for) + self.period
        return (self.step, self.now, self.now + refused_for), expires

    def _length(self) -> int:
        return self.meter.steps[: self.step][-1]

    @staticmethod
    def entry_for(spent: KnownSpent) -> Entry:
        since = spent.free_at - spent.meter.steps[0]
        return (1, since, spent.free_at), spent.free_at + spent.period


COUNTERS: dict[MeterKind, type[Counter]] = {
    MeterKind.CLOSED: Closed,
    MeterKind.TOKEN_BUCKET: TokenBucket,
    MeterKind.FIXED_WINDOW: FixedWindow,
    MeterKind.SLIDING_WINDOW: SlidingWindow,
    MeterKind.SLIDING_LOG: SlidingLog,
    MeterKind.LEAKY_BUCKET: LeakyBucket,
    MeterKind.SLOTS: Slots,
    MeterKind.LOCK: Lock,
}
