"""Takes units of a busy counter in advance, and hands them out with no round trip.

A stock is an ordinary spend, and what is left of it is an ordinary refund. So whatever is handed
out has been paid for, and the stores need not know of stocks.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind, Phase
from ratelimit_app.rules.rates import MAX_WHOLE, Period
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Charge, Key, Op, Reading, Reply, Store
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.steps import Steps

SHARE = 20  # A stock is at most a twentieth of the units that are left.
STOCK_SECONDS = 0.7
RETURN_SECONDS = 0.2  # With `STOCK_SECONDS` it is under a second, so units are back by then.
_OFTEN = 8  # A counter gets a stock from this many requests in about `STOCK_SECONDS`.
_SMALLEST_STOCK = 4  # Requests.
_MAX_COUNTERS = 5000


@dataclass(slots=True, eq=False)
class _Stock:
    """Units of one counter that this process has spent in advance."""

    taken: Reading  # The store's answer to the spend that took it.
    receipt: Reply
    units: int  # Those that are still to hand out.
    asked_at: float
    ends_at: float

    def reading(self, meter: Meter, now: float) -> Reading:
        """What the store would say, if no other process had spent since."""
        taken = self.taken
        wait = taken.wait
        if meter.kind is MeterKind.FIXED_WINDOW:
            wait -= int((now - self.asked_at) * MICROSECONDS)
        if meter.needs_ledger:  # The answer knows the client's billing month and allowance.
            meter = taken.meter.but(cost=meter.cost)
        return Reading(meter, taken.client, 0, taken.remaining + self.units, wait)


@dataclass(slots=True, eq=False)
class _Demand:
    """What this process knows of one counter."""

    stock: _Stock | None = None
    demand: float = 0  # Units asked for lately. It fades, so it is about what a stock would serve.
    asked_at: float = 0
    left: int = 0  # In the store, at its last answer.
    is_fetching: bool = False
    taken_at: deque[int] = field(default_factory=deque)  # The last second's stocks.

    def units_to_take(self, cost: int, now: float) -> int:
        self.demand = self.demand * math.exp(min(0, self.asked_at - now) / STOCK_SECONDS) + cost
        self.asked_at = now
        requests = int(min(self.demand, (self.left - cost) // SHARE)) // cost
        if self.is_fetching or self.demand < _OFTEN * cost or requests < _SMALLEST_STOCK:
            return 0
        # A power of two, because each size is a meter that the store packs and caches.
        return cost << (requests.bit_length() - 1)

    def own_stocks(self, now: int) -> int:
        """How many this process has taken in the last second, by the store's clock."""
        while self.taken_at and self.taken_at[0] <= now - MICROSECONDS:
            self.taken_at.popleft()
        return len(self.taken_at)


class Prefetcher:
    """Stands between a request and the store, for the calls that have a meter which prefetches."""

    def __init__(
        self,
        store: Store,
        ask_store: Callable[[Call], Steps[Reply]],
        background: Background,
        clock: Callable[[], float],
    ) -> None:
        # False where no job would give the units back.
        self.may_take: Callable[[], bool] = lambda: True
        self._store = store
        self._ask_store = ask_store
        self._clock = clock
        self._counters: Cache[tuple[Hashable, str], _Demand] = Cache(_MAX_COUNTERS)
        self._stocks: set[_Stock] = set()
        self._lock = threading.RLock()  # The garbage collector may close a stream, which charges.
        self._job = background.add(
            "prefetch", self.give_back, RETURN_SECONDS, is_needed=lambda: bool(self._stocks)
        )

    def ask(self, call: Call) -> Steps[Reply]:
        """Answer from this process's stocks, and ask the store about the other charges."""
        if call.op is not Op.SPEND or call.now is not None:
            return (yield from self._ask_store(call))
        now = self._clock()
        handed = []  # The stocks that have served, and their readings.
        readings = []
        rest = []
        waits = call.turn and call.turn.waiter  # Its place in the line is in the store.
        with self._lock:
            for meter, client in call.charges:
                counter = self._counters.get((meter.stock_terms, client))
                stock = counter.stock if counter and not waits else None
                if counter and stock and stock.units >= meter.cost and now < stock.ends_at:
                    stock.units -= meter.cost
                    counter.demand += meter.cost
                    handed.append(stock)
                    readings.append(stock.reading(meter, now))
                else:
                    rest.append((meter, client))
        if not rest:
            stock = handed[0]
            return Reply(stock.receipt.now + int((now - stock.asked_at) * MICROSECONDS), readings)

        reply = yield from self._spend(replace(call, charges=rest), now, may_take=not waits)
        if reply.is_refused:
            for stock, reading in zip(handed, readings, strict=True):
                reading.remaining += reading.meter.cost
                self._hold(stock, reading.meter.cost)
        found = {_key(reading): reading for reading in (*reply.readings, *readings)}
        keys = ((client, meter.counter) for meter, client in call.charges)
        return replace(reply, readings=[found[key] for key in keys if key in found])

    def give_back(self, everything: bool = False) -> None:
        """Refund what is left of the stocks that have ended."""
        now = math.inf if everything else self._clock()
        if refunds := self._end(lambda stock: stock.ends_at <= now):
            self._store.run(refunds)

    def end_for(self, charges: Sequence[Charge]) -> list[Call]:
        """End the stocks of these counters. Returns the calls that give their units back."""
        keys = {(client, meter.counter) for meter, client in charges}
        return self._end(lambda stock: _key(stock.taken) in keys)

    def _spend(self, call: Call, now: float, may_take: bool) -> Steps[Reply]:
        """Pay for the request, and for the stocks that are due, in one call."""
        own = {(c, meter.counter): (meter, c) for meter, c in call.charges if meter.stock_terms}
        with self._lock:
            counters = {key: self._counter(*charge) for key, charge in own.items()}
            sizes = {key: counters[key].units_to_take(m.cost, now) for key, (m, _) in own.items()}
            extra = {key: size for key, size in sizes.items() if size}
            extra = extra if extra and may_take and self.may_take() else {}
            for key in extra:
                counters[key].is_fetching = True
        try:
            reply = yield from self._ask_store(_with_stocks(call, extra))
        except BaseException:
            # Such a stock may be lost, so a client that hangs up must not get another at once.
            for key in extra:
                counters[key].demand = 0
            raise
        finally:
            for key in extra:
                counters[key].is_fetching = False

        if short := _short_of(reply, own):
            refunds = self.end_for([own[key] for key in short])
            if refunds or extra.keys() & short:
                reply = yield from self._spend_again(call, reply, refunds)
                extra = {}
        if short := _short_of(reply, own):
            yield from self._allow_for_returns(short, counters)

        for reading in reply.readings:
            if counter := counters.get(key := _key(reading)):
                counter.left = 0 if reply.local else reading.remaining
            if counter and key in extra:
                if not reply.is_refused:
                    self._keep(counter, replace(reading), reply, extra[key], now)
                    reading.remaining += extra[key]
                usual = own[key][0]
                reading.meter = reading.meter.but(cost=usual.cost) if usual.needs_ledger else usual
        return reply

    def _spend_again(self, call: Call, first: Reply, refunds: list[Call]) -> Steps[Reply]:
        """Ask again without any stock, so that this process's stocks never cause a refusal."""
        if refunds:
            yield refunds
        reply = yield from self._ask_store(call)
        new_locks = {_key(reading): reading for reading in first.readings if reading.starts_lock}
        reply.readings = [new_locks.get(_key(reading), reading) for reading in reply.readings]
        return reply

    def _allow_for_returns(
        self, short: dict[Key, Reading], counters: dict[Key, _Demand]
    ) -> Steps[None]:
        """Cut waits to a second if another process has a stock, whose units may come back."""
        long = {(r.client, _log_of(r.meter).counter): r for r in short.values()}
        logs = [(_log_of(r.meter), r.client) for r in long.values() if r.wait > MICROSECONDS]
        if not logs:
            return
        seen: Reply = yield Call(Op.LOOK, logs)
        for log in seen.readings:
            reading = long[_key(log)]
            with self._lock:
                own_stocks = counters[_key(reading)].own_stocks(seen.now)
            if log.meter.amount - log.remaining > own_stocks:
                reading.wait = MICROSECONDS

    def _counter(self, meter: Meter, client: str) -> _Demand:
        key = meter.stock_terms, client
        counter = self._counters.get(key) or _Demand()
        self._counters[key] = counter  # Setting it again keeps it in the cache.
        return counter

    def _keep(
        self, counter: _Demand, taken: Reading, receipt: Reply, units: int, asked_at: float
    ) -> None:
        # Counted from before the call, so that a stock never outlasts its window.
        seconds = STOCK_SECONDS
        if taken.meter.kind is MeterKind.FIXED_WINDOW:
            seconds = min(seconds, taken.wait / MICROSECONDS)
        if units * SHARE > 2 * taken.remaining:  # Others have spent much since the last answer.
            seconds = 0
        stock = _Stock(taken, receipt, 0, asked_at, asked_at + seconds)
        with self._lock:
            counter.stock = stock
            counter.own_stocks(receipt.now)  # This drops the older times.
            counter.taken_at.append(receipt.now)
        self._hold(stock, units)

    def _hold(self, stock: _Stock, units: int) -> None:
        with self._lock:
            stock.units += units
            self._stocks.add(stock)
        self._job.start()

    def _end(self, is_due: Callable[[_Stock], bool]) -> list[Call]:
        refunds = []
        with self._lock:
            for stock in list(filter(is_due, self._stocks)):
                if stock.units:
                    charge = stock.taken.meter.but(cost=stock.units), stock.taken.client
                    refunds.append(Call(Op.REFUND, [charge], stock.receipt))
                stock.units = 0
                stock.ends_at = -math.inf
                self._stocks.remove(stock)
        return refunds


def _key(reading: Reading) -> Key:
    return reading.client, reading.meter.counter


def _short_of(reply: Reply, keys: Collection[Key]) -> dict[Key, Reading]:
    return {_key(r): r for r in reply.readings if r.short and not r.outage and _key(r) in keys}


def _with_stocks(call: Call, extra: dict[Key, int]) -> Call:
    """Add the stocks' units to the call's costs, and an entry to each stock's log."""
    charges = []
    for meter, client in call.charges:
        if units := extra.get((client, meter.counter)):
            charges += [(meter.but(cost=meter.cost + units), client), (_log_of(meter), client)]
        else:
            charges.append((meter, client))
    return replace(call, charges=charges)


@lru_cache(maxsize=1024)
def _log_of(meter: Meter) -> Meter:
    """Counts the stocks that any process has taken from the meter's counter in the last second."""
    sizes = (MAX_WHOLE, MAX_WHOLE, Period(1, "second"), meter.zone)
    return Meter(
        meter.rule, "", f"{meter.counter}+", MeterKind.SLIDING_LOG, *sizes, phase=Phase.SPEND
    )
