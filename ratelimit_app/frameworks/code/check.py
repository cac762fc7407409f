"""A check that code asks for through `Limiter`, outside any request."""

import math
from collections.abc import Sequence
from functools import partial

from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decide import Terms, decide
from ratelimit_app.request.decision import Decision, RateLimited
from ratelimit_app.request.engine import Engine
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import KeyPart
from ratelimit_app.rules.meters import MICROSECONDS, Kind, Meter, Phase
from ratelimit_app.rules.rates import MAX_AMOUNT, MAX_SECONDS
from ratelimit_app.rules.values import valid_cost
from ratelimit_app.stores.base import Charge, Op
from ratelimit_app.stores.steps import Steps

_SLOT_POLL_SECONDS = 0.05
_LONGEST_TIMEOUT = 10 * MAX_SECONDS  # Stands in for infinity, which stores cannot count with.


class _GivenKey(Incoming):
    """Stands in for a request. The caller has its values already, so there is nothing to read."""

    def read(self, parts: Sequence[KeyPart], caller: Caller) -> Steps[None]:
        yield from ()


class Check:
    """One key's dealings with one `Limiter`: it can look, spend, or hold a slot."""

    def __init__(
        self, engine: Engine, route: Route, caller: Caller, request: Incoming | None = None
    ) -> None:
        """`request` is the key, if that is one. Otherwise the caller is complete."""
        self.ticket = Ticket(engine, caller)
        self._request = request or _GivenKey()
        self._route = route

    def look(
        self, op: Op, cost: int | None, with_slots: bool = True, may_lock: bool = True
    ) -> Steps[Decision]:
        self.ticket.op = op
        return self._decide(cost, 0, with_slots, may_lock)

    def take(self, timeout: float, cost: int | None) -> Steps[Decision]:
        return self._spend_within(timeout, cost, with_slots=False)

    def hold(self, timeout: float) -> Steps[Decision]:
        decision = yield from self._spend_within(timeout, None, with_slots=True)
        if not decision.allowed:
            raise RateLimited(decision)
        return decision

    def _finish(self, cost: int | None) -> None:
        """There is no response to wait for, so the cost is final."""
        ticket = self.ticket
        for rule in ticket.rules if ticket.states else ():
            ticket.note_paid(rule, rule.cost if cost is None else valid_cost(cost), ticket.now)
        ticket.record()
        for state in ticket.states.values():
            state.closed()

    def _spend_within(self, timeout: float, cost: int | None, with_slots: bool) -> Steps[Decision]:
        if math.isnan(timeout):
            raise ValueError("A timeout is a number of seconds, not NaN.")
        clock = self.ticket.engine.clock
        deadline = clock.time() + min(timeout, _LONGEST_TIMEOUT)
        while True:
            max_wait = max(0.0, deadline - clock.time())
            # A caller who is willing to wait for a turn must not be locked out for asking.
            decision = yield from self._decide(cost, max_wait, with_slots, not timeout)
            pauses = [
                _SLOT_POLL_SECONDS if r.meter.kind is Kind.SLOTS else r.wait / MICROSECONDS
                for r in decision.refusing
            ]
            if not pauses or decision.hopeless or clock.time() + max(pauses) > deadline:
                for rule in self.ticket.rules:
                    self.ticket.note_asked(rule, min(cost or rule.cost, MAX_AMOUNT))
                self._finish(cost if decision.allowed else 0)
                paid = cost or sum(rule.cost for rule in self.ticket.rules)
                return (
                    decision.with_receipt(paid, self.ticket.now) if decision.allowed else decision
                )
            yield from self.ticket.cancel()
            yield max(pauses)

    def _decide(
        self, cost: int | None, max_wait: float, with_slots: bool, may_lock: bool
    ) -> Steps[Decision]:
        if cost is not None and (cost := valid_cost(cost, may_be_refused=True)) == 0:
            raise ValueError("A cost is at least 1; `peek` spends nothing.")
        adjust = partial(adjusted, cost=cost, with_slots=with_slots, may_lock=may_lock)
        yield from decide(self.ticket, self._route, self._request, Terms(max_wait, adjust))
        return self.ticket.decision


def adjusted(
    charges: list[Charge], cost: int | None, with_slots: bool, may_lock: bool
) -> list[Charge]:
    charges = [
        (_spending_now(meter, cost), client)
        for meter, client in charges
        if with_slots or meter.kind is not Kind.SLOTS
    ]
    # A cost that can never fit must not start a lockout.
    if may_lock and not any(meter.can_never_fit for meter, _ in charges):
        return charges
    return [(m.but(phase=Phase.WATCH) if m.kind is Kind.LOCK else m, c) for m, c in charges]


def _spending_now(meter: Meter, cost: int | None) -> Meter:
    """There is no response to wait for, so even a rule that counts statuses spends at once."""
    if meter.kind in (Kind.SLOTS, Kind.LOCK) or (cost is None and meter.phase is Phase.BOTH):
        return meter
    return meter.but(cost=cost or meter.cost, phase=Phase.BOTH)
