"""A check that code asks for through `Limiter`, outside any request."""

import math
import secrets
from collections.abc import Sequence

from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decide import Terms, decide
from ratelimit_app.request.decision import Decision, RateLimited
from ratelimit_app.request.engine import Engine
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import KeyPart
from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind, Phase
from ratelimit_app.rules.rates import MAX_AMOUNT, MAX_SECONDS
from ratelimit_app.rules.values import valid_cost
from ratelimit_app.stores.base import Charge, Op, Turn, known_wait
from ratelimit_app.stores.steps import Steps

_SLOT_POLL = MICROSECONDS // 20
_ASKS_A_SECOND = 200  # By all of a process's waiters whose turn is far off.
_LONGEST_TIMEOUT = 10 * MAX_SECONDS  # Stands in for infinity, which stores cannot count with.


class _GivenKey(Incoming):
    """Stands in for a request. The caller has its values already, so there is nothing to read."""

    def read(self, parts: Sequence[KeyPart], caller: Caller) -> tuple[()]:
        return ()


class Check:
    """One call of a `Limiter`, for one key. It can look, spend, or hold a slot."""

    def __init__(
        self, engine: Engine, route: Route, caller: Caller, request: Incoming | None = None
    ) -> None:
        """Give `request` if the key is a request. Otherwise the caller must be complete."""
        self.ticket = Ticket(engine, caller)
        self._request = request or _GivenKey()
        self._route = route
        self._charges: list[Charge] = []  # Of the latest call to the store.

    def look(
        self, op: Op, cost: int | None, with_slots: bool = True, may_lock: bool = True
    ) -> Steps[Decision]:
        self.ticket.op = op
        # `settle` uses LOOK. Its units are used already, so no line or pause holds it up.
        self.ticket.turn = None if op is Op.LOOK else self._turn(cost)
        return self._decide(cost, with_slots, may_lock)

    def pause(self, seconds: float) -> Steps[Decision]:
        if not 0 <= (seconds := float(seconds)) <= MAX_SECONDS:
            raise ValueError(f"A pause is from 0 seconds to a year, not {seconds}.")
        self.ticket.op = Op.LOOK
        self.ticket.turn = self._turn(None, pause=_microseconds(seconds))
        return self._decide(None, with_slots=True, may_lock=False)

    def take(self, timeout: float, cost: int | None) -> Steps[Decision]:
        return self._spend_within(timeout, cost, with_slots=False)

    def hold(self, timeout: float) -> Steps[Decision]:
        decision = yield from self._spend_within(timeout, None, with_slots=True)
        if not decision.allowed:
            raise RateLimited(decision)
        return decision

    def _spend_within(self, timeout: float, cost: int | None, with_slots: bool) -> Steps[Decision]:
        if math.isnan(timeout):
            raise ValueError("A timeout is a number of seconds, not NaN.")
        ticket = self.ticket
        if timeout > 0:
            decision = yield from self._wait_in_line(timeout, cost, with_slots)
        else:
            ticket.turn = self._turn(cost)
            decision = yield from self._decide(cost, with_slots, may_lock=True)
        for rule in ticket.rules:
            ticket.note_asked(rule, min(cost or rule.cost, MAX_AMOUNT))
        # There is no response to wait for, so the cost is final.
        if ticket.states:
            for rule in ticket.rules:
                units = valid_cost(cost or rule.cost) if decision.allowed else 0
                ticket.note_paid(rule, units, ticket.now)
        ticket.record()
        for state in ticket.states.values():
            state.closed()
        paid = cost or sum(rule.cost for rule in ticket.rules)
        return decision.with_receipt(paid, ticket.now) if decision.allowed else decision

    def _wait_in_line(self, timeout: float, cost: int | None, with_slots: bool) -> Steps[Decision]:
        ticket = self.ticket
        clock = ticket.engine.clock
        waiter = secrets.token_urlsafe(9)
        deadline = _microseconds(clock.time()) + _microseconds(min(timeout, _LONGEST_TIMEOUT))
        ticket.engine.waiters.add(waiter)
        try:
            while True:
                patience = max(0, deadline - _microseconds(clock.time()))
                ticket.turn = self._turn(cost, patience, waiter=waiter)
                # A caller who is willing to wait for a turn must not be locked out for asking.
                decision = yield from self._decide(cost, with_slots, may_lock=False)
                wait = max((known_wait(r.meter, r.wait) for r in decision.refusing), default=0)
                if decision.allowed or not patience or wait > patience:
                    return decision  # The store has taken it out of the line.
                if decision.hopeless:
                    yield from self._leave_line(waiter)
                    return decision
                yield from ticket.cancel()
                yield (self._sleep_for(wait) or min(_SLOT_POLL, patience)) / MICROSECONDS
        except GeneratorExit:
            raise
        except BaseException:  # Cancelled, or interrupted.
            yield from self._leave_line(waiter)
            raise
        finally:
            ticket.engine.waiters.discard(waiter)

    def _sleep_for(self, wait: float) -> float:
        """How long a waiter sleeps. It asks early, as those ahead may leave or a pause may end."""
        engine = self.ticket.engine
        between_asking = max(1, len(engine.waiters) / _ASKS_A_SECOND) * MICROSECONDS
        return min(wait, between_asking) if engine.clock.is_real else wait

    def _leave_line(self, waiter: str) -> Steps[Decision]:
        return self.ticket.engine.look(self._charges, turn=self._turn(None, waiter=waiter))

    def _turn(
        self, cost: int | None, patience: int = 0, pause: int = 0, waiter: str = ""
    ) -> Turn | None:
        if not self._route.enforced:  # A shadow rule holds nobody up, so it has no line.
            return None
        rule = self._route.enforced[0]
        units = rule.cost if cost is None else valid_cost(cost, may_be_refused=True)
        return Turn(self._route.rulebook.naming.line(rule), units, patience, pause, waiter)

    def _decide(self, cost: int | None, with_slots: bool, may_lock: bool) -> Steps[Decision]:
        if cost is not None and (cost := valid_cost(cost, may_be_refused=True)) == 0:
            raise ValueError("A cost is at least 1; `peek` spends nothing.")

        def adjust(charges: list[Charge]) -> list[Charge]:
            self._charges = adjusted(charges, cost, with_slots, may_lock)
            return self._charges

        # A leaky bucket books no turn ahead: a pause could not take that back.
        yield from decide(self.ticket, self._route, self._request, Terms(0, adjust))
        return self.ticket.decision


def _microseconds(seconds: float) -> int:
    return round(seconds * MICROSECONDS)


def adjusted(
    charges: list[Charge], cost: int | None, with_slots: bool, may_lock: bool
) -> list[Charge]:
    """The charges for a call that has no response to wait for, and so spends at once."""
    charges = [
        (_spending_now(meter, cost), client)
        for meter, client in charges
        if with_slots or meter.kind is not MeterKind.SLOTS
    ]
    # A cost that can never fit must not start a lockout.
    if may_lock and not any(meter.can_never_fit for meter, _ in charges):
        return charges
    return [(m.but(phase=Phase.WATCH) if m.kind is MeterKind.LOCK else m, c) for m, c in charges]


def _spending_now(meter: Meter, cost: int | None) -> Meter:
    is_ready = cost is None and meter.phase is Phase.BOTH
    if is_ready or meter.kind in (MeterKind.SLOTS, MeterKind.LOCK):
        return meter
    return meter.but(cost=cost or meter.cost, phase=Phase.BOTH)
