"""What one request has spent, and can still have refunded."""

import math
import secrets
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import NO_LIMITS, Decision
from ratelimit_app.request.events import Credentials, Event
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.state import RequestState
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.meters import MICROSECONDS, MeterKind
from ratelimit_app.rules.rule import MAX_SYNC_WAIT_SECONDS, Rule
from ratelimit_app.stores.base import Call, Charge, Key, Op, Reading, Reply, Turn
from ratelimit_app.stores.steps import Steps

if TYPE_CHECKING:
    from ratelimit_app.request.engine import Engine

S = TypeVar("S", bound=RequestState)
_EMPTY: Mapping[Any, Any] = MappingProxyType({})


class Ticket:
    """One request's account with the store.

    A request may be charged several times: by guards, by the admin's rules, by a decorator. If one
    charge is refused, the earlier ones are refunded.
    """

    turn: Turn | None = None  # Only a `Limiter` has one.
    untested: tuple[Charge, ...] = ()  # Limits on failures, for a client that has not failed.

    def __init__(self, engine: "Engine", caller: Caller, op: Op = Op.SPEND) -> None:
        """With any other `op` than SPEND, the counters are only read."""
        self.engine, self.caller, self.op = engine, caller, op
        self.decision = NO_LIMITS
        self.rules: tuple[Rule, ...] = ()  # Those that have been applied.
        self.readings: Sequence[Reading] = ()  # The latest for each counter.
        self.receipts: tuple[Reply, ...] = ()  # One for each charge that was admitted.
        self.lockouts: tuple[Decision, ...] = ()  # Any that `decision` does not show.
        self.earliest = Need.ADDRESS  # Only guards are applied before this much is known.
        self.may_postpone = True  # See `Route.postponers`.
        self.slot_id = ""  # The request's name in concurrency slots, once it asks for one.
        self.is_exempt = False  # No limit holds it, but those that protect an account.
        self.is_rejected = False  # It is refused, and no further rule can change the answer.
        self.is_recorded = False
        self.kept: tuple[Rule, ...] = ()  # Rules that a refusal does not refund.
        # What was paid; and what was asked for, including what was refused. A rule is missing
        # where that is simply its cost.
        self.totals: Mapping[Rule, int] = _EMPTY
        self.asked: Mapping[Rule, int] = _EMPTY
        self.states: dict[type[RequestState], Any] = {}

    @property
    def now(self) -> float:
        """The store's time, if it has been asked, so that the ledger and quotas agree on a day."""
        return self.decision.now / MICROSECONDS or self.engine.clock.time()

    def state(self, kind: type[S]) -> S:
        """A feature's state for this request. The first call makes it."""
        if kind not in self.states:
            self.states[kind] = kind()
        return self.states[kind]  # type: ignore[no-any-return]

    # Spending.

    def spend(
        self, route: Route, charges: Sequence[Charge], max_wait: float | None, now: int | None
    ) -> Steps[Any] | tuple[()]:
        """Pay for the route's rules."""
        self.rules += route.rules
        if route.tests_only_suspects and self.op is Op.SPEND:
            charges, untested = self.engine.split_by_suspicion(charges)
            self.untested += tuple(untested)
        if not charges:
            return ()
        if self.op is not Op.SPEND:
            return self._look(charges, max_wait)
        if self.turn and self.turn.waiter:  # Its place is in the store, so no cache can answer.
            return self.charge(charges, 0, route.holds_slots)
        cache = self.engine.refusal_cache
        if cache.readings and now is None and (refusal := cache.get(charges)) is not None:
            if self.readings:
                self.take_up(refusal.everything, refusal.now)
            else:
                self.decision, self.readings = refusal, refusal.everything
            return self._refund_if_owed()
        if route.queues:
            return self.charge_in_turn(charges, max_wait, route.holds_slots, now, now is None)
        return self.charge(charges, 0, route.holds_slots, now, now is None)

    def charge(
        self,
        charges: Sequence[Charge],
        max_wait: float = 0,
        has_slots: bool = False,
        now: int | None = None,
        caches_refusal: bool = False,
    ) -> Steps[Reply]:
        """Make one call to the store, and bring `decision` up to date."""
        # Once refused, a request only looks, to learn its longest wait.
        op = Op.SPEND if self.decision.allowed else Op.LOOK
        release = self._hold_slots(charges) if has_slots and op is Op.SPEND else None
        call = Call(op, charges, None, max_wait * MICROSECONDS, self.slot_id, now, self.turn)
        ask = self.engine.way_to_ask(charges)
        reply: Reply = (yield from ask(call)) if ask else (yield call)
        reply.has_own_clock = now is not None
        self.readings = _latest(self.readings, reply.readings) if self.readings else reply.readings
        self.decision = decision = Decision(self.readings, reply.now)
        if release:
            release.receipt, release.charges = reply, release.charges if decision.allowed else ()
        if decision.allowed:
            self.receipts += (reply,)
            if decision.shadowed:
                yield from self.refund({reading.meter.rule for reading in decision.shadowed})
            return reply
        yield from self._refund_if_owed()
        if caches_refusal:
            self.engine.refusal_cache.put(charges, reply)
        return reply

    def charge_in_turn(
        self,
        charges: Sequence[Charge],
        max_wait: float | None,
        has_slots: bool = False,
        now: int | None = None,
        caches_refusal: bool = False,
    ) -> Steps[None]:
        """`charge`, and then wait in a leaky bucket's queue for up to `max_wait` seconds.

        None stands for a server's thread, which may wait only briefly, and only a few at once.
        """
        blocks_thread = max_wait is None and any(m.queues for m, _ in charges)
        may_block = blocks_thread and self.engine.waiting_threads.acquire(blocking=False)
        if max_wait is None:
            max_wait = 0 if blocks_thread and not may_block else MAX_SYNC_WAIT_SECONDS
        try:
            reply = yield from self.charge(charges, max_wait, has_slots, now, caches_refusal)
            if self.decision.allowed and reply.delay:
                for state in self.states.values():
                    state.queued()
                yield reply.delay / MICROSECONDS
        finally:
            if may_block:
                self.engine.waiting_threads.release()

    def take_up(self, readings: Sequence[Reading], now: int) -> None:
        """Put these readings in place of earlier ones of the same counters."""
        self.readings = _latest(self.readings, readings)
        self.decision = Decision(self.readings, now)

    def take_up_untested(self) -> None:
        """Give the limits that were not tested the readings of a client that has used nothing."""
        if self.untested:
            unused = [Reading(m, client, 0, m.capacity, 0) for m, client in self.untested]
            self.take_up(unused, self.decision.now)
            self.untested = ()

    def paid(self, rule: Rule) -> int:
        return self.totals.get(rule, rule.cost_on_admission)

    def note_paid(self, rule: Rule, total: int, now: float) -> None:
        self.totals = {**self.totals, rule: total}
        for state in self.states.values():
            state.paid(rule, total, now)

    def note_asked(self, rule: Rule, total: int) -> None:
        more = total - self.asked.get(rule, rule.cost_on_admission)
        self.asked = {**self.asked, rule: total}
        if self.is_recorded and not self.is_exempt:
            self.correct_asked(rule, more)

    def correct_asked(self, rule: Rule, more: int) -> None:
        """Report units that belong to a request whose event has been sent already."""
        about = (self.engine.clock.time(), (rule,), self.caller, self.decision, {rule: more})
        self.engine.events.append(Event(*about, is_request=False))
        if len(self.engine.events) >= self.engine.events_at_once:
            self.engine.on_many_events()

    # Giving back.

    def refund(self, rules: Collection[Rule] | None = None) -> Steps[None]:
        """Refund what was spent from these rules. With None, refund all, and release the slots."""
        calls = self.engine.held_slots.stop_renewing(self.slot_id) if rules is None else []
        due = set(self.rules if rules is None else rules).difference(self.kept)
        for rule in due:
            self.note_paid(rule, 0, self.now)
        owed = {(r.client, r.meter.counter): math.inf for r in self.readings if r.meter.rule in due}
        if calls := [call for call in calls + self.refund_calls(owed) if call.charges]:
            yield calls

    def refund_calls(self, units: Mapping[Key, float]) -> list[Call]:
        """The calls that give so many units back to each counter, starting with the last spent."""
        calls, owed = [], dict(units)
        for receipt in reversed(self.receipts if owed else ()):
            charges = []
            for reading in receipt.spent():
                meter, key = reading.meter, (reading.client, reading.meter.counter)
                part = int(min(owed.get(key, 0), meter.cost - reading.refunded))
                if part and meter.kind is not MeterKind.SLOTS:
                    charges.append((meter if part == meter.cost else meter.but(cost=part), key[0]))
                    owed[key] -= part
                    reading.remaining += part
                    reading.refunded += part
            if charges:
                now = receipt.now if receipt.has_own_clock else None
                calls.append(Call(Op.REFUND, charges, receipt, now=now))
                self.engine.refusal_cache.bypass_for(charges)
        return calls

    def keep(self, rules: Collection[Rule]) -> None:
        """What was spent from these rules is not refunded if the request is refused."""
        self.kept += tuple(rules)

    def cancel(self) -> Steps[None]:
        """Refund everything, and forget it, as if the request had not come yet."""
        yield from self.refund()
        self.decision, self.is_rejected, self.totals = NO_LIMITS, False, _EMPTY
        self.rules = self.readings = self.receipts = self.kept = self.untested = ()
        for state in self.states.values():
            state.cancelled()

    def start_again_without_postponing(self) -> Steps[None]:
        """A guard has refused, so the caller will not be identified, and no rule need wait."""
        self.lockouts += (self.decision,) if self.decision.locks else ()
        self.may_postpone = False
        yield from self.cancel()

    # Answers that do not come from the limits.

    def exempt(self) -> Steps[None]:
        """Lift the request's limits. A rule that protects an account is applied afresh."""
        if not self.is_exempt:
            self.is_exempt = True
            yield from self.cancel()

    def reject(self, rejection: Decision) -> Steps[None]:
        """Refuse the request, whatever its limits say."""
        yield from self.cancel()
        self.decision, self.is_rejected = rejection, True

    def mark_served(self) -> None:
        """The request was over a limit, but has been served all the same."""
        # Copies, because other requests may share a cached refusal's readings.
        self.readings = [r if r.meter.shadow else replace(r, short=0) for r in self.readings]
        self.decision, self.is_rejected = Decision(self.readings, self.decision.now), False

    # The end.

    def count(self, request: Incoming, status: int | None) -> Steps[None]:
        """Tell the rules that count outcomes how the view has ended."""
        for state in list(self.states.values()):
            yield from state.count(self, request, status) or ()

    def record(
        self,
        method: str = "",
        route: str = "",
        status: int = 0,
        credentials: Credentials = Credentials.NONE,
        covering: tuple[Rule, ...] = (),
    ) -> None:
        """Send the request's one event. Call it when the outcome is final, so no count falls."""
        for state in self.states.values():
            state.recorded(self)
        engine, decision, was_recorded = self.engine, self.decision, self.is_recorded
        self.is_recorded = True
        is_limited = (self.rules or covering) and not self.is_exempt
        is_counted = decision.blocked_by or self.lockouts or is_limited
        if was_recorded or not is_counted:
            return
        if engine.on_request and method:
            engine.on_request(self)
        is_notable = decision.shadowed or not decision.allowed
        for reading in decision.readings:
            used = reading.meter.capacity - reading.remaining
            is_notable = is_notable or used + 1 > reading.meter.capacity * engine.near_share
        event = Event(
            engine.now(),
            self.rules,
            self.caller,
            decision if is_notable else NO_LIMITS,
            self.asked,
            self.lockouts,
            method,
            route,
            status,
            credentials,
            covering,
        )
        engine.events.append(event)
        if len(engine.events) >= engine.events_at_once:
            engine.on_many_events()

    def close(self) -> Steps[None]:
        """The request's work has ended. Release its slots."""
        for state in self.states.values():
            state.closed()
        if self.slot_id:
            releases = self.engine.held_slots.stop_renewing(self.slot_id)
            if calls := [call for call in releases if call.charges]:
                yield calls

    def close_soon(self) -> None:
        """The same without blocking, for an event loop or a finalizer."""
        for state in self.states.values():
            state.closed()
        self.engine.held_slots.release_soon(self.slot_id)

    def _refund_if_owed(self) -> Steps[None] | tuple[()]:
        """The request has been refused."""
        has_paid = self.receipts or self.slot_id or self.states
        return self.refund() if has_paid and not self.is_recorded else ()

    def _look(self, charges: Sequence[Charge], max_wait: float | None) -> Steps[None]:
        seen = yield from self.engine.look(charges, self.op, max_wait, self.turn)
        self.take_up(seen.everything, seen.now)

    def _hold_slots(self, charges: Sequence[Charge]) -> Call | None:
        """Note how to release slots before asking for them, in case the request is cancelled."""
        slots = [charge for charge in charges if charge[0].kind is MeterKind.SLOTS]
        if not slots:
            return None
        if not self.slot_id:
            self.slot_id = secrets.token_urlsafe(9)
            # However the request ends, its slots must not be renewed for longer than it exists.
            weakref.finalize(self, self.engine.held_slots.release_soon, self.slot_id)
        release = Call(Op.REFUND, slots, slot_id=self.slot_id)
        self.engine.held_slots.hold(release)
        return release


def _latest(earlier: Sequence[Reading], later: Sequence[Reading]) -> list[Reading]:
    return list({(r.client, r.meter.counter): r for r in (*earlier, *later)}.values())
