"""Who was blocked and why, in amounts that stay bounded under a flood."""

import logging
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from ratelimit_app.core.access import DENY_LIST
from ratelimit_app.core.callers import Caller
from ratelimit_app.core.decision import Decision, Denial

logger = logging.getLogger("ratelimit_app.blocks")

BLOCKED, WOULD_BLOCK, LOCKED_OUT = "blocked", "would_block", "locked_out"
_LINES_A_MINUTE = 60


class Block(NamedTuple):
    """One rule's refusal of one request. Nothing in it is secret."""

    event: str
    rule: str
    client: str  # The client's part of the counters' keys.
    who: str  # The same in words.
    user: str  # The primary key, if the caller is known.
    username: str
    address: str
    tier: str
    method: str
    route: str
    retry_after: int


def blocks_of(decision: Decision, caller: Caller, method: str, route: str) -> list[Block]:
    def block(event: str, rule: str, key: tuple[str, ...], seconds: int) -> Block:
        address = str(caller.origin.address or "")
        who = caller.client(key), caller.describe(key), caller.user or "", caller.account(key)
        return Block(event, rule, *who, address, caller.tier, method, route, seconds)

    if isinstance(decision, Denial):
        return [block(BLOCKED, DENY_LIST, ("user",), 0)]
    longest_last = sorted(decision.refusing + decision.shadowed, key=lambda r: r.wait)
    events = [
        (WOULD_BLOCK if reading.meter.shadow else BLOCKED, reading)
        for reading in {reading.meter.rule: reading for reading in longest_last}.values()
    ]
    events += [(LOCKED_OUT, r) for r in decision.locks if r.offence and not r.meter.shadow]
    return [block(event, r.meter.rule.name, r.meter.rule.key, r.seconds) for event, r in events]


class LineBudget:
    """Lets one line a minute through for each subject, and only so many subjects."""

    def __init__(self) -> None:
        self._subjects: set[object] = set()
        self._ends = 0.0
        self._left_out = 0
        self._lock = threading.Lock()

    def take(self, subject: object) -> int | None:
        """None to stay silent; else how many lines were left out since the last."""
        with self._lock:
            if (now := time.monotonic()) >= self._ends:
                self._subjects, self._ends = set(), now + 60
            if subject in self._subjects or len(self._subjects) >= _LINES_A_MINUTE:
                self._left_out += 1
                return None
            self._subjects.add(subject)
            left_out, self._left_out = self._left_out, 0
            return left_out


class Journal:
    def __init__(self) -> None:
        # Apart, so that a flood of blocks cannot crowd out the lockouts.
        self._budgets = {event: LineBudget() for event in (BLOCKED, WOULD_BLOCK, LOCKED_OUT)}

    def note(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            left_out = self._budgets[block.event].take((block.rule, block.client))
            if left_out is not None:
                logger.log(
                    logging.INFO if block.event == WOULD_BLOCK else logging.WARNING,
                    "%s: rule=%r client=%r address=%s retry_after=%d left_out=%d",
                    *(
                        block.event,
                        block.rule,
                        block.who,
                        block.address,
                        block.retry_after,
                        left_out,
                    ),
                    extra={"ratelimit": block._asdict() | {"left_out": left_out}},
                )
