"""The one interface of every store. All times are whole microseconds."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind

Charge = tuple[Meter, str]  # A meter, and the client whose counter it reads.
Key = tuple[str, str]  # A client, and the name of a counter.


# Values of a reading's `short`, shared with the Lua script.
STARTS_LOCK = 2
NEEDS_RESTORE = 3  # The counter may lack spends, so nothing was decided.


@dataclass(slots=True)
class Reading:
    """One meter's answer for one client."""

    meter: Meter
    client: str
    short: int  # Above 0 if the cost does not fit. See also `STARTS_LOCK` and `NEEDS_RESTORE`.
    remaining: int
    wait: int  # Microseconds until the cost fits; if it does, until one more unit is free.
    outage: bool = False  # Refused without a counter, because Redis is down.
    refunded: int = 0  # How much of the meter's cost has been given back.
    overload: str = ""  # Refused without a counter, to shed load. It holds the `Symptom`.

    @property
    def seconds(self) -> int:
        return -(-self.wait // MICROSECONDS)

    @property
    def starts_lock(self) -> bool:
        return self.short == STARTS_LOCK


class Allowance(NamedTuple):
    """What one client may use in a calendar window, if that differs from its plan's amount."""

    plan: int  # The meter's amount that this was worked out for.
    quota: int  # What each renewal brings.
    limit: int  # The most that the window admits: the quota, and the client's granted units.

    def on_plan(self, plan: int) -> "Allowance":
        """Estimate the allowance under another plan. It serves until the ledger is asked."""
        more = plan - self.plan if self.quota == self.plan else 0
        return Allowance(plan, self.quota + more, max(0, self.limit + more))


NO_ALLOWANCE = Allowance(-1, 0, 0)


class LedgerTotal(NamedTuple):
    """What the ledger says that a client has used in one calendar window."""

    used: int
    start: int
    end: int
    is_whole: bool = True  # False if usage that waited could not be saved first.
    restarts: bool = False  # The window is a subscription's first, and replaces any other.
    intact_for: float = math.inf  # Time since Redis restarted, perhaps with older data.
    allowance: Allowance = NO_ALLOWANCE


class Op(IntEnum):
    """What a call asks the store to do. The numbers are shared with the Lua script."""

    SPEND = 0  # Test every charge, then spend from all or none.
    LOOK = 1  # Only test.
    REFUND = 2  # Undo the spend that `receipt` answered, or else the latest. Release a slot.
    RESET = 3  # Empty the counters, and then look.
    MARK = 4  # Mark calendar quotas for a restore. Each may be too high by its meter's cost.
    FORESEE = 5  # Look, and also report the lockout that a spend would start.


@dataclass(slots=True)
class Reply:
    """A store's answer to one call. After a spend, it is the receipt that a refund needs."""

    now: int
    readings: list[Reading]
    delay: int = 0  # How long an admitted request must wait for its turn.
    local: bool = False  # Decided in this process, without Redis.
    must_split: bool = False  # Not decided: Redis cannot reach all these keys in one call.
    has_own_clock: bool = False  # `now` is the call's, and not the store's.
    parts: "Sequence[Reply]" = ()  # If the call was split for a Cluster, each part's reply.

    @property
    def is_refused(self) -> bool:
        return any(reading.short and not reading.meter.shadow for reading in self.readings)

    def spent(self) -> list[Reading]:
        """The readings that an admitted call spent from. A shadow rule that ran out has none."""
        run_out = {reading.meter.rule for reading in self.readings if reading.short}
        return [
            reading
            for reading in self.readings
            if reading.meter.rule not in run_out and reading.meter.spends
        ]


class Turn(NamedTuple):
    """What a `Limiter`'s call tells the line of calls that wait for the same counters."""

    line: str  # The last part of the line's key.
    cost: int
    patience: int = 0  # The longest wait for which it stays in the line. With 0, it leaves.
    pause: int = 0  # Hold up every call for this long.
    waiter: str = ""  # Empty for a call that does not wait.


@dataclass(slots=True)
class Call:
    """Charges that a store decides together, atomically."""

    op: Op
    charges: Sequence[Charge]
    receipt: Reply | None = None
    max_wait: float = 0  # The longest that the request will wait in a leaky bucket's queue.
    slot_id: str = ""  # Names the request in concurrency slots.
    now: int | None = None  # In place of the store's clock, for a DRF throttle's own `timer`.
    turn: Turn | None = None
    # Counters are first checked against these totals; `FixedWindow` says when one needs that.
    # Unless this is None, the call stops at such a counter if it has no total here.
    ledger_totals: Mapping[Key, LedgerTotal] | None = None
    trusted_for: float = math.inf  # How long a check against the ledger holds.


class Store(Protocol):
    """Where counters are kept: Redis, or this process's memory."""

    @property
    def fault(self) -> str | None:
        """Why Redis is not being used, if it should be."""

    @property
    def unbroken_since(self) -> float:
        """The `time.monotonic` at which the counters may last have lost their newest spends."""

    def take_missed(self) -> Collection[Key]:
        """The ledger's quotas for which Redis has missed a call since this was last asked."""

    def latency(self) -> float | None:
        """Seconds for a call to Redis, if there is one that answers."""

    def ask(self, call: Call, /) -> Reply: ...

    def run(self, calls: Sequence[Call], /) -> list[Reply]:
        """Answer independent calls, in one round trip."""

    async def arun(self, calls: Sequence[Call]) -> list[Reply]:
        """Like `run`, without blocking the event loop."""

    def start_afresh(self, label: str) -> None:
        """Use other counters from now on, as each of a site's tests does."""

    def close(self) -> None: ...


def wall_clock() -> int:
    return time.time_ns() // 1000


def known_wait(meter: Meter, wait: int) -> float:
    """How long a meter that refuses is sure to go on refusing. A slot's second is only a guess."""
    if meter.can_never_fit:
        return math.inf
    return 0 if meter.kind is MeterKind.SLOTS and wait <= MICROSECONDS else wait
