"""Who was blocked and why, in amounts that stay bounded under a flood."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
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
_MAX_MERGED = 1000  # Rows in one save, however many workers there are.
_SAVED = {BLOCKED: 30, WOULD_BLOCK: 10, NEAR: 20, LOCKED_OUT: 100}
_MAX_SOURCES = 5
_ALWAYS_NEAR = (MeterKind.LEAKY_BUCKET, MeterKind.SLOTS)


@dataclass(slots=True)
class RepeatedBlock:
    """A block, and how often it has recurred since the last save."""

    block: Block
    meters: list[list[Any]]  # As `records.meters_of` reads them.
    at: float
    count: int = 1
    counted_as: str = ""  # The client's part of the counters' keys, if `block` has another.
    repeats: int = 0  # Of `count`, the requests that another rule's entry has for this client too.
    tier: str = ""  # The request's. `block` has that of the client whom the rule counts.
    asked: int = 0

    def as_data(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]


class RecordSplitter:
    """Tells a client's records apart by address and method, until it has too many of those."""

    def __init__(self) -> None:
        self._seen: defaultdict[Hashable, set[tuple[str, str]]] = defaultdict(set)

    def of(self, subject: Hashable, address: str, method: str) -> tuple[str, str]:
        """The address and method to record. Both are empty for the record of all the rest."""
        seen = self._seen[subject]
        if len(seen) < _MAX_SOURCES:
            seen.add((address, method))
        return (address, method) if (address, method) in seen else ("", "")


def tier_of_request(caller: Caller) -> str:
    """A request with no user may still have a client with a plan, such as an organisation."""
    own = caller.tier_by_address or caller.tier
    if caller.user or not caller.clients:
        return own
    return next((client.tier for client in caller.clients.values() if client), own)


class Journal:
    """This process's blocks and lockouts since the last save. It also logs a few of them."""

    def __init__(self) -> None:
        # One for each kind of event, so that a flood of blocks cannot crowd out the lockouts.
        self._budgets = {event: LineBudget() for event in (BLOCKED, WOULD_BLOCK, LOCKED_OUT)}
        self._pending: dict[str, dict[tuple[str, ...], RepeatedBlock]] = {
            event: {} for event in _SAVED
        }
        self._sources = RecordSplitter()
        self._lock = threading.Lock()

    def note_refusals(self, event: Event, times: int) -> None:
        """For so many requests with this outcome, that rules have refused or would have."""
        seen = set()
        for kind, reading, decision in refusals_in(event.decision, event.lockouts):
            is_repeat = (own := (kind, reading and reading.client)) in seen
            self._note(kind, reading, decision, event, times, times * is_repeat)
            seen.add(own)

    def note_near(self, event: Event, reading: Reading) -> None:
        self._note(NEAR, reading, event.decision, event, 1, 0)

    def take(self) -> list[RepeatedBlock]:
        """The entries worth saving: known accounts first, then the most frequent."""
        with self._lock:
            pending, self._pending = self._pending, {event: {} for event in _SAVED}
            self._sources = RecordSplitter()
        taken = []
        for event, entries in pending.items():
            ranked = sorted(entries.values(), key=_importance, reverse=True)
            # Pages and alerts know of an overload only from these, and a shed client is seldom top.
            others = (entry for entry in ranked[_SAVED[event] :] if entry.block.overload)
            shed = {(e.block.rule, e.block.tier, e.block.overload): e for e in others}
            taken += [*ranked[: _SAVED[event]], *shed.values()]
        return taken

    def _note(
        self,
        event: str,
        reading: Reading | None,
        decision: Decision,
        request: Event,
        times: int,
        repeats: int,
    ) -> None:
        caller, method, route = request.caller, request.method, request.route
        if reading is None:
            subject = (DENY_LIST, caller.client((USER,)))
        else:
            subject = (
                reading.meter.name if event == NEAR else reading.meter.rule.name,
                reading.client,
            )
        tier, asked = (
            tier_of_request(caller),
            request.asked.get(reading.meter.rule, 0) if reading else 0,
        )
        with self._lock:
            # An address that tries many names must not crowd out the other clients' records.
            name = caller.submitted_name
            if name and event == BLOCKED and not any(self._sources.of(subject, name, "")):
                caller = replace(caller, submitted_name="")
            place = (*subject, route, tier, caller.account(), reading.overload if reading else "")
            own = self._pending[event]
            # Twice the room for signed-in users, so that a flood of addresses leaves them some.
            has_room = len(own) < _MAX_PENDING * (2 if caller.user else 1)
            source = str(caller.origin.address or ""), printable(method)[:16]
            if (*place, *source) not in own:
                source = self._sources.of((event, place), *source) if has_room else ("", "")
            if entry := own.get(key := (*place, *source)):
                entry.count += times
                entry.repeats += repeats
                entry.asked = asked
            elif has_room:
                block = block_of(event, reading, caller, method, route)
                meters = _meters(event, reading, decision)
                counted_as = "" if subject[1] == block.client else subject[1]
                block = block._replace(address=source[0], method=source[1])
                own[key] = RepeatedBlock(
                    block, meters, time.time(), times, counted_as, repeats, tier, asked
                )
        if event != NEAR and (left_out := self._budgets[event].take(subject, times)) is not None:
            block = block_of(event, reading, caller, method, route)
            logger.log(
                logging.INFO if event == WOULD_BLOCK else logging.WARNING,
                "%s: rule=%r client=%r address=%s retry_after=%d left_out=%d",
                *(event, block.rule, block.who, block.address, block.retry_after, left_out),
                extra={"ratelimit": block._asdict() | {"left_out": left_out}},
            )


def merged(items: Iterable[list[Any]]) -> list[RepeatedBlock]:
    """Many processes' entries, given as data, with those of the same subject added up."""
    entries: dict[tuple[str, ...], RepeatedBlock] = {}
    sources = RecordSplitter()
    for entry in (RepeatedBlock(Block(*block), *rest) for block, *rest in items):
        block = entry.block
        subject: tuple[str, ...] = (
            entry.meters[0][0] if block.event == NEAR else block.rule,
            entry.counted_as or block.client,
            *(block.event, block.route, entry.tier, block.username, block.overload),
        )
        address, method = sources.of(subject, block.address, block.method)
        subject, entry.block = (
            (*subject, address, method),
            block._replace(address=address, method=method),
        )
        if earlier := entries.get(subject):
            entry.count += earlier.count
            entry.repeats += earlier.repeats
        entries[subject] = entry
    ranked = sorted(entries.values(), key=_importance, reverse=True)
    notable = (
        entry
        for entry in ranked[_MAX_MERGED:]
        if entry.block.event == LOCKED_OUT or entry.block.overload
    )
    return [*ranked[:_MAX_MERGED], *islice(notable, _MAX_MERGED)]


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
    # A login rule's count of attempts in flight is no limit.
    counted = (m for m in counted if not m.is_hidden or m.shadow or m.kind is MeterKind.LOCK)
    own = {m.counter: m for m in counted if m.rule is reading.meter.rule}.values()
    return [
        [m.name, m.counter, int(m.kind), m.amount, m.burst, m.period.count, m.period.unit, source]
        for m in ([reading.meter] if event == NEAR else own)
    ]


def _importance(entry: RepeatedBlock) -> tuple[bool, int]:
    return entry.count > 10 or bool(entry.block.user), entry.count
