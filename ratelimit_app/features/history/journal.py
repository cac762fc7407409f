"""Collects and logs who was blocked and why. What it holds stays bounded under a flood."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ratelimit_app.request.blocks import (
    BLOCKED,
    LOCKED_OUT,
    NEAR,
    WOULD_BLOCK,
    Block,
    block_of,
    refusals_in,
)
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import DENY_LIST, Decision
from ratelimit_app.request.events import Event
from ratelimit_app.request.log import LineBudget
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.meters import MeterKind
from ratelimit_app.rules.text import printable
from ratelimit_app.stores.base import Reading

logger = logging.getLogger("ratelimit_app.blocks")

_MAX_PENDING = 500  # For each kind of event, between two saves.
_SAVED = {BLOCKED: 30, WOULD_BLOCK: 10, NEAR: 20, LOCKED_OUT: 100}  # Entries in one batch.
_FEW = 5
_ALWAYS_NEAR = (MeterKind.LEAKY_BUCKET, MeterKind.SLOTS)


@dataclass(slots=True)
class RepeatedBlock:
    """A block, and how often it has recurred since the last save."""

    block: Block
    meters: list[list[Any]]  # As `records.meters_of` reads them.
    at: float
    count: int = 1
    counted_as: str = ""  # The client's part of the counters' keys, if `block` has another.
    repeats: int = 0  # The part of `count` that another rule's entry also counts for this client.
    tier: str = ""  # The request's tier. `block` has the tier of the client that the rule counts.
    asked: int = 0  # The cost, if the view has named one.

    def as_data(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]


class FirstFew:
    """Admits the first few different values of each subject, such as a client's addresses.

    Each of those gets a record of its own. All later values share one record.
    """

    def __init__(self) -> None:
        self._seen: defaultdict[Hashable, set[Hashable]] = defaultdict(set)

    def admits(self, subject: Hashable, value: Hashable) -> bool:
        seen = self._seen[subject]
        if len(seen) < _FEW:
            seen.add(value)
        return value in seen


def tier_of_request(caller: Caller) -> str:
    """The caller's tier. Without a user, it is that of another client, such as an organisation."""
    own = caller.tier_by_address or caller.tier
    if caller.user or not caller.clients:
        return own
    return next((client.tier for client in caller.clients.values() if client), own)


class Journal:
    """This process's blocks and lockouts since the last save. It also logs a few of them."""

    def __init__(self) -> None:
        # One for each kind of event, so that a flood of blocks cannot crowd out the lockouts.
        self._budgets = {event: LineBudget() for event in (BLOCKED, WOULD_BLOCK, LOCKED_OUT)}
        self._pending: dict[str, dict[Hashable, RepeatedBlock]] = defaultdict(dict)  # By event.
        self._first_few = FirstFew()
        self._lock = threading.Lock()

    def note_refusals(self, request: Event, times: int) -> None:
        """Note `times` requests like this one, which rules have refused or would have refused."""
        seen = set()
        for event, reading, decision in refusals_in(request.decision, request.lockouts):
            own = (event, reading and reading.client)
            self.note(event, reading, decision, request, times, repeats=times if own in seen else 0)
            seen.add(own)

    def take(self) -> list[RepeatedBlock]:
        """Empty the journal, and return its most important entries."""
        with self._lock:
            pending, self._pending = self._pending, defaultdict(dict)
            self._first_few = FirstFew()
        taken = []
        for event, entries in pending.items():
            ranked = sorted(entries.values(), key=lambda e: rank(e.count, e.block.user))
            # Pages and alerts know of an overload only from these, and a shed client is seldom top.
            others = (entry for entry in ranked[_SAVED[event] :] if entry.block.overload)
            shed = {(e.block.rule, e.block.tier, e.block.overload): e for e in others}
            taken += [*ranked[: _SAVED[event]], *shed.values()]
        return taken

    def note(
        self,
        event: str,
        reading: Reading | None,
        decision: Decision,
        request: Event,
        times: int = 1,
        repeats: int = 0,
    ) -> None:
        """Add to the entry for one rule's event. Without a reading, the deny list is the cause."""
        caller = request.caller
        if reading is None:
            subject = (DENY_LIST, caller.client((USER,)))
        elif event == NEAR:
            subject = (reading.meter.name, reading.client)
        else:
            subject = (reading.meter.rule.name, reading.client)
        tier = tier_of_request(caller)
        asked = request.asked.get(reading.meter.rule, 0) if reading else 0
        source = (str(caller.origin.address or ""), printable(request.method)[:16])
        with self._lock:
            # An address that tries many names must not crowd out the other clients' records.
            name = caller.submitted_name
            if name and event == BLOCKED and not self._first_few.admits(subject, name):
                caller = replace(caller, submitted_name="")
            place = (subject, request.route, tier, caller.account(), reading and reading.overload)
            own = self._pending[event]
            # Twice the room for signed-in users, so that a flood of addresses leaves them some.
            has_room = len(own) < _MAX_PENDING * (2 if caller.user else 1)
            is_new = (place, source) not in own
            if is_new and not (has_room and self._first_few.admits((event, place), source)):
                source = ("", "")
            if entry := own.get((place, source)):
                entry.count += times
                entry.repeats += repeats
                entry.asked = asked
            elif has_room:
                block = block_of(event, reading, caller, source[1], request.route)
                block = block._replace(address=source[0])
                meters = _meters(event, reading, decision)
                counted_as = "" if subject[1] == block.client else subject[1]
                own[place, source] = RepeatedBlock(
                    block, meters, time.time(), times, counted_as, repeats, tier, asked
                )
        if event != NEAR and (left_out := self._budgets[event].take(subject, times)) is not None:
            _log(block_of(event, reading, caller, request.method, request.route), left_out)


def _log(block: Block, left_out: int) -> None:
    logger.log(
        logging.INFO if block.event == WOULD_BLOCK else logging.WARNING,
        "%s: rule=%r client=%r address=%s retry_after=%d left_out=%d",
        *(block.event, block.rule, block.who, block.address, block.retry_after, left_out),
        extra={"ratelimit": block._asdict() | {"left_out": left_out}},
    )


def near(readings: Sequence[Reading], share: float) -> list[Reading]:
    """The readings of limits of which at least this share is used."""
    found = []
    left = 1.0 - share + 1e-12  # 1 - 0.9 is slightly under 0.1.
    for reading in readings:
        meter = reading.meter
        if reading.remaining <= meter.capacity * left and meter.kind not in _ALWAYS_NEAR:
            found.append(reading)
    return found


def _meters(event: str, reading: Reading | None, decision: Decision) -> list[list[Any]]:
    """The rule's meters as plain data, by which a page can find the client's counters."""
    if reading is None or reading.overload:
        return []
    source = reading.meter.rule.source and "code"
    counted = (r.meter for r in decision.everything if not r.overload)
    # A login rule's count of attempts in flight is no limit.
    counted = (m for m in counted if not m.is_hidden or m.shadow or m.kind is MeterKind.LOCK)
    own = {m.counter: m for m in counted if m.rule is reading.meter.rule}.values()
    return [
        [m.name, m.counter, int(m.kind), m.amount, m.burst, m.period.count, m.period.unit, source]
        for m in ([reading.meter] if event == NEAR else own)
    ]


def rank(count: int, user: str) -> tuple[bool, int]:
    """A sort key. Known users and frequent entries come first, each group by its count."""
    return count <= 10 and not user, -count
