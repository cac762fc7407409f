"""What one request has spent, and can still have refunded."""

import math
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from ratelimit_app.request import refunds
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import NO_LIMITS, Decision
from ratelimit_app.request.events import Credentials
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.state import RequestState
from ratelimit_app.request.statuses import StatusCount
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.meters import MICROSECONDS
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
    lowest_counted_status = 1000  # Above every status, until a rule that counts them is applied.

    def __init__(self, engine: "Engine", caller: Caller, op: Op = Op.SPEND) -> None:
        """With any other `op` than SPEND, the counters are only read."""
        self.engine = engine
        self.caller = caller
        self.op = op
        self.decision = NO_LIMITS
        self.rules: tuple[Rule, ...] = ()  # Those that have been applied.
        self.readings: Sequence[Reading] = ()  # The latest for each counter.
        self.receipts: tuple[Reply, ...] = ()  # One for each charge that was admitted.
        self.untested: tuple[Charge, ...] = ()  # Limits on failures, if the client has not failed.
        self.lockouts: tuple[Decision, ...] = ()  # Any that `decision` does not show.
        self.earliest = Need.ADDRESS  # Only guards are applied before this much is known.
        self.may_postpone = True  # See `Route.postponers`.
        self.slot_id = ""  # The request's name in concurrency slots, once it asks for one.
        self.is_exempt = False  # No limit holds it, but those that protect an account.
        self.is_rejected = False  # It is refused, and no further rule can change the answer.
        self.is_recorded = False
        self.kept: tuple[Rule, ...] = ()  # Rules that a refusal does not refund.
        # These two lack a rule where the amount is simply the rule's cost.
        self.totals: Mapping[Rule, int] = _EMPTY  # What was paid.
        self.asked: Mapping[Rule, int] = _EMPTY  # What was asked for, even if it was refused.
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
        cache = self.engine.refusal_cache
        refusal = cache.get(charges) if cache.readings and self._may_use_cache(now) else None
        if refusal is not None:
            if self.readings:
                self.take_up(refusal.everything, refusal.now)
            else:
                self.readings = refusal.everything
                self.decision = refusal
            return self._refund_if_owed()
        if route.queues:
            return self.charge_in_turn(charges, max_wait, route, now)
        return self.charge(charges, 0, route, now)

    def charge(
        self,
        charges: Sequence[Charge],
        max_wait: float = 0,
        route: Route | None = None,
        now: int | None = None,
    ) -> Steps[Reply]:
        """Make one call to the store, and bring `decision` up to date.

        Only `spend` gives a `route`. Further charges take no slots, and no refusal is cached.
        """
        engine = self.engine
        # Once refused, a request only looks, to learn its longest wait.
        op = Op.SPEND if self.decision.allowed else Op.LOOK
        release = None
        if route and route.holds_slots and op is Op.SPEND:
            release = engine.held_slots.hold(self, charges)
        call = Call(op, charges, None, max_wait * MICROSECONDS, self.slot_id, now, self.turn)
        ask = engine.way_to_ask(charges)
        reply: Reply = (yield from ask(call)) if ask else (yield call)
        reply.has_own_clock = now is not None
        self.readings = _latest(self.readings, reply.readings) if self.readings else reply.readings
        self.decision = decision = Decision(self.readings, reply.now)
        if release:
            release.receipt = reply
            release.charges = release.charges if decision.allowed else ()
        if decision.allowed:
            self.receipts += (reply,)
            if decision.shadowed:
                yield from self.refund({reading.meter.rule for reading in decision.shadowed})
            return reply
        yield from self._refund_if_owed()
        if route and self._may_use_cache(now):
            engine.refusal_cache.put(charges, reply, decision)
        return reply

    def charge_in_turn(
        self,
        charges: Sequence[Charge],
        max_wait: float | None,
        route: Route | None = None,
        now: int | None = None,
    ) -> Steps[None]:
        """`charge`, and then wait in a leaky bucket's queue for up to `max_wait` seconds.

        None stands for a server's thread, which may wait only briefly, and only a few at once.
        """
        blocks_thread = max_wait is None and any(meter.queues for meter, _ in charges)
        may_block = blocks_thread and self.engine.waiting_threads.acquire(blocking=False)
        if max_wait is None:
            max_wait = 0 if blocks_thread and not may_block else MAX_SYNC_WAIT_SECONDS
        try:
            reply = yield from self.charge(charges, max_wait, route, now)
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
        self.engine.record_correction(self, {rule: more})

    # Giving back.

    def refund(self, rules: Collection[Rule] | None = None) -> Steps[None]:
        """Refund what was spent from these rules. With None, refund all, and release the slots."""
        calls = self.engine.held_slots.stop_renewing(self.slot_id) if rules is None else []
        due = set(self.rules if rules is None else rules).difference(self.kept)
        for rule in due:
            self.note_paid(rule, 0, self.now)
        owed = {(r.client, r.meter.counter): math.inf for r in self.readings if r.meter.rule in due}
        calls += self.refund_calls(owed)
        if calls:
            yield calls

    def refund_calls(self, units: Mapping[Key, float]) -> list[Call]:
        """The calls that give so many units back to each counter, starting with the last spent."""
        calls = refunds.calls_for(self.receipts, units)
        for call in calls:
            self.engine.refusal_cache.bypass_for(call.charges)
        return calls

    def keep(self, rules: Collection[Rule]) -> None:
        """Keep what was spent from these rules, even if the request is refused later."""
        self.kept += tuple(rules)

    def cancel(self) -> Steps[None]:
        """Refund everything, and forget it, as if the request had not come yet."""
        yield from self.refund()
        self.decision = NO_LIMITS
        self.is_rejected = False
        self.totals = _EMPTY
        self.rules = self.readings = self.receipts = self.kept = self.untested = ()
        for state in self.states.values():
            state.cancelled()

    def start_again_without_postponing(self) -> Steps[None]:
        """Cancel, and let no rule wait: a guard has refused, so nobody will be identified."""
        if self.decision.locks:
            self.lockouts += (self.decision,)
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
        self.decision = rejection
        self.is_rejected = True

    # The end.

    def count(self, request: Incoming, status: int | None) -> Steps[None]:
        """Tell the rules that count outcomes how the view has ended."""
        if status is not None and status >= self.lowest_counted_status:
            self.state(StatusCount)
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
        is_limited = (self.rules or covering) and not self.is_exempt
        is_counted = is_limited or self.decision.blocked_by or self.lockouts
        is_first = not self.is_recorded
        self.is_recorded = True
        if is_first and is_counted:
            self.engine.record(self, method, route, status, credentials, covering)

    def close(self) -> Steps[None]:
        """Release the request's slots, now that its work has ended."""
        for state in self.states.values():
            state.closed()
        if self.slot_id and (releases := self.engine.held_slots.stop_renewing(self.slot_id)):
            yield releases

    def close_soon(self) -> None:
        """`close` without blocking, for an event loop or a finalizer."""
        for state in self.states.values():
            state.closed()
        self.engine.held_slots.release_soon(self.slot_id)

    def _may_use_cache(self, now: int | None) -> bool:
        """The cache of refusals knows neither another clock, nor a waiter's place in a line."""
        return now is None and not (self.turn and self.turn.waiter)

    def _refund_if_owed(self) -> Steps[None] | tuple[()]:
        """Refund a request that has been refused, if it may have paid for anything."""
        has_paid = self.receipts or self.slot_id or self.states
        return self.refund() if has_paid and not self.is_recorded else ()

    def _look(self, charges: Sequence[Charge], max_wait: float | None) -> Steps[None]:
        seen = yield from self.engine.look(charges, self.op, max_wait, self.turn)
        self.take_up(seen.everything, seen.now)


def _latest(earlier: Sequence[Reading], later: Sequence[Reading]) -> list[Reading]:
    return list({(r.client, r.meter.counter): r for r in (*earlier, *later)}.values())
