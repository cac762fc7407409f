"""Who was blocked and why, in amounts that stay bounded under a flood."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ratelimit_app.features.lists.entries import DENY_LIST
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision, Denial, Reading
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.meters import Kind
from ratelimit_app.rules.text import printable

logger = logging.getLogger("ratelimit_app.blocks")

BLOCKED, WOULD_BLOCK, LOCKED_OUT, NEAR = "blocked", "would_block", "locked_out", "near"
_LINES_A_MINUTE = 60
_MAX_PENDING = 500  # For each kind of event, between two saves.
_SAVED = {BLOCKED: 30, WOULD_BLOCK: 10, NEAR: 20, LOCKED_OUT: 100}
_ALWAYS_NEAR = (Kind.LEAKY_BUCKET, Kind.SLOTS)


class Block(NamedTuple):
    """One rule's refusal of one request. Nothing in it is secret."""

    event: str
    rule: str
    client: str  # The client's part of the counters' keys, or a digest of an opaque key's.
    who: str  # The same in words.
    user: str  # The primary key, if the caller is known.
    username: str
    address: str
    tier: str
    method: str
    route: str
    retry_after: int
    owner: str = ""  # The id of the client that the counter belongs to, such as `organisation:7`.
    overload: str = ""  # If the request was shed: "queue" or "slowdown".


@dataclass(slots=True)
class Entry:
    """A block, and how often it has recurred since the last save."""

    block: Block
    meters: list[list[Any]]  # As `records.meters_of` reads them.
    at: float
    count: int = 1
    counted_as: str = ""  # The client's part of the counters' keys, if `block` has another.
    repeats: int = 0  # Of `count`, the requests that another rule's entry has for this client too.


Event = tuple[str, Reading | None, Decision]  # The deny list has no reading.


def events_of(decision: Decision, lock_checks: Sequence[Decision] = ()) -> list[Event]:
    """For each rule that refused, its longest wait; and the lockouts that have begun."""
    if isinstance(decision, Denial):
        return [(BLOCKED, None, decision)]
    events: list[Event] = []
    for reading in decision.longest_waits:
        events.append((WOULD_BLOCK if reading.meter.shadow else BLOCKED, reading, decision))
    if decision.locks or lock_checks:
        events += [
            (LOCKED_OUT, lock, each)
            for each in (decision, *lock_checks)
            for lock in each.locks
            if lock.starts_lock and not lock.meter.shadow
        ]
    return events


def block_of(event: str, reading: Reading | None, caller: Caller, method: str, route: str) -> Block:
    key = reading.meter.rule.key if reading else (USER,)
    for other in caller.as_otherwise_read(key):
        caller = other if reading and reading.client == other.client(key) else caller
    return Block(
        **name_of(caller, key),
        event=event,
        rule=reading.meter.rule.name if reading else DENY_LIST,
        tier=caller.tier_under(key),
        method=printable(method)[:16],
        route=route,
        retry_after=reading.seconds if reading else 0,
        overload=reading.overload if reading else "",
    )


def name_of(caller: Caller, key: tuple[str, ...]) -> dict[str, str]:
    """The fields of a `Block` that name the client which this key makes of the caller."""
    owner = caller.owner(key)
    return {
        "client": caller.public_name(key),
        "who": caller.describe(key),
        "user": "" if caller.is_opaque else caller.user or "",
        "username": caller.account(),
        "address": str(caller.origin.address or ""),
        "owner": str(owner.id) if owner else "",
    }


class LineBudget:
    """Limits log lines to one a minute for each subject, and 60 a minute in all."""

    def __init__(self) -> None:
        self._subjects: set[object] = set()
        self._ends = 0.0
        self._left_out = 0

    def take(self, subject: object) -> int | None:
        """None if this line must be left out. Otherwise, how many were since the last one."""
        # No lock: a race costs a line more or less.
        if (now := time.monotonic()) >= self._ends:
            self._subjects, self._ends = set(), now + 60
        if subject in self._subjects or len(self._subjects) >= _LINES_A_MINUTE:
            self._left_out += 1
            return None
        self._subjects.add(subject)
        left_out, self._left_out = self._left_out, 0
        return left_out


class Journal:
    """This process's blocks and lockouts since the last save. It also logs a few of them."""

    def __init__(self) -> None:
        self.near_share = 0.9
        # One for each kind of event, so that a flood of blocks cannot crowd out the lockouts.
        self._budgets = {event: LineBudget() for event in (BLOCKED, WOULD_BLOCK, LOCKED_OUT)}
        self._pending: dict[str, dict[tuple[str, ...], Entry]] = {event: {} for event in _SAVED}
        self._lock = threading.Lock()

    def note(
        self,
        decision: Decision,
        caller: Caller,
        method: str = "",
        route: str = "",
        lock_checks: Sequence[Decision] = (),
    ) -> None:
        if decision.shadowed or lock_checks or not decision.allowed:
            seen = set()
            for event, reading, source in events_of(decision, lock_checks):
                is_repeat = (own := (event, reading and reading.client)) in seen
                self._note(event, reading, source, caller, method, route, is_repeat)
                seen.add(own)
        if decision.allowed:
            for reading in near(decision.readings, self.near_share):
                self._note(NEAR, reading, decision, caller, method, route)

    def take(self) -> list[Entry]:
        """The entries worth saving: known accounts first, then the most frequent."""
        with self._lock:
            pending, self._pending = self._pending, {event: {} for event in _SAVED}
        taken = []
        for event, entries in pending.items():
            ranked = sorted(entries.values(), key=_importance, reverse=True)
            # Pages and alerts know of an overload only from these, and a shed client is seldom top.
            others = (entry for entry in ranked[_SAVED[event] :] if entry.block.overload)
            shed = {(e.block.rule, e.block.tier, e.block.overload): e for e in others}
            taken += [*ranked[: _SAVED[event]], *shed.values()]
        return taken

    def merge(self, entries: list[Entry]) -> None:
        with self._lock:
            for entry in entries:
                own, block = self._pending[entry.block.event], entry.block
                subject = (
                    entry.meters[0][0] if block.event == NEAR else block.rule,
                    entry.counted_as or block.client,
                    *(block.route, block.tier, block.username, block.overload),
                )
                if (newer := own.setdefault(subject, entry)) is not entry:
                    newer.count += entry.count
                    newer.repeats += entry.repeats

    def _note(
        self,
        event: str,
        reading: Reading | None,
        decision: Decision,
        caller: Caller,
        method: str,
        route: str,
        is_repeat: bool = False,
    ) -> None:
        if reading is None:
            subject = (DENY_LIST, caller.client((USER,)))
        else:
            subject = (
                reading.meter.name if event == NEAR else reading.meter.rule.name,
                reading.client,
            )
        tier = caller.tier_under(reading.meter.rule.key) if reading else caller.tier
        place = (*subject, route, tier, caller.account(), reading.overload if reading else "")
        with self._lock:
            own = self._pending[event]
            if entry := own.get(place):
                entry.count += 1
                entry.repeats += is_repeat
            # Twice the room for signed-in users, so that a flood of addresses leaves them some.
            elif len(own) < _MAX_PENDING * (2 if caller.user else 1):
                block = block_of(event, reading, caller, method, route)
                meters = _meters(event, reading, decision)
                counted_as = "" if subject[1] == block.client else subject[1]
                own[place] = Entry(block, meters, time.time(), 1, counted_as, int(is_repeat))
        if event != NEAR and (left_out := self._budgets[event].take(subject)) is not None:
            block = block_of(event, reading, caller, method, route)
            logger.log(
                logging.INFO if event == WOULD_BLOCK else logging.WARNING,
                "%s: rule=%r client=%r address=%s retry_after=%d left_out=%d",
                *(event, block.rule, block.who, block.address, block.retry_after, left_out),
                extra={"ratelimit": block._asdict() | {"left_out": left_out}},
            )


def near(readings: Sequence[Reading], share: float) -> list[Reading]:
    """The readings of limits of which at least this share is used."""
    found, left = [], 1.0 - share + 1e-12  # 1 - 0.9 is slightly under 0.1.
    for reading in readings:
        meter = reading.meter
        if reading.remaining <= meter.capacity * left and meter.kind not in _ALWAYS_NEAR:
            found.append(reading)
    return found


def _meters(event: str, reading: Reading | None, decision: Decision) -> list[list[Any]]:
    if reading is None or reading.overload:
        return []
    source = reading.meter.rule.source and "code"
    counted = (r.meter for r in decision.everything if not r.overload)
    own = [meter for meter in counted if meter.rule is reading.meter.rule]
    return [
        [m.name, m.counter, int(m.kind), m.amount, m.burst, m.period.count, m.period.unit, source]
        for m in ([reading.meter] if event == NEAR else own)
    ]


def _importance(entry: Entry) -> tuple[bool, int]:
    return entry.count > 10 or bool(entry.block.user), entry.count
