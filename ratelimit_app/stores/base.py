"""The one interface of every store. All times are whole microseconds."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from ratelimit_app.core.decision import Reading
from ratelimit_app.core.meters import Meter

Charge = tuple[Meter, str]  # A meter, and the client whose counter it reads.


class Op(IntEnum):
    """The numbers are shared with the Lua script."""

    SPEND = 0  # Test every charge, then spend from all or none.
    LOOK = 1
    GIVE_BACK = 2  # Undo the spend that `receipt` answered.
    RESET = 3


@dataclass(slots=True)
class Reply:
    now: int
    readings: list[Reading]
    delay: int = 0  # How long an admitted request must wait for its turn.
    local: bool = False  # Decided in this process.


@dataclass(slots=True)
class Call:
    """Charges that are decided together, atomically."""

    op: Op
    charges: Sequence[Charge]
    receipt: Reply | None = None
    patience: int = 0  # The longest delay that the request accepts.
    holder: str = ""  # Names the request in concurrency slots.


class Store(Protocol):
    def run(self, calls: Sequence[Call]) -> list[Reply]:
        """Answer independent calls, in one round trip."""

    async def arun(self, calls: Sequence[Call]) -> list[Reply]:
        """The same, without blocking the event loop."""

    def start_afresh(self, label: str) -> None:
        """Use other counters from now on, as each of a site's tests does."""

    def close(self) -> None: ...


def wall_clock() -> int:
    return time.time_ns() // 1000
