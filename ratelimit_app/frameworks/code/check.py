"""A check that code asks for through `Limiter`, outside any request."""

import math
from functools import partial

from ratelimit_app.features.usage.costs import pay_difference, valid_cost
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decide import Source, Terms, decide
from ratelimit_app.request.decision import Decision, RateLimited
from ratelimit_app.request.engine import Engine
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.meters import MICROSECONDS, Kind, Meter, Phase
from ratelimit_app.rules.policy import Plan
from ratelimit_app.rules.rates import MAX_AMOUNT, MAX_SECONDS
from ratelimit_app.stores.base import Call, Charge, Op
from ratelimit_app.stores.steps import Steps

_SLOT_POLL_SECONDS = 0.05
_LONGEST_TIMEOUT = 10 * MAX_SECONDS  # Stands in for infinity, which stores cannot count with.


class _GivenKey(Source):
    """Stands in for a request. The caller has its values already, so there is nothing to read."""

    def read_values(self, plan: Plan, caller: Caller) -> Steps[None]:
        yield from ()


class Check:
    """One key's dealings with one `Limiter`: it can look, spend, or hold a slot."""

    def __init__(
        self, engine: Engine, plan: Plan, caller: Caller, source: Source | None = None
    ) -> None:
        """`source` is the request, if the key is one. Otherwise the caller is complete."""
        self.ticket = Ticket(engine, caller)
        self._source = source or _GivenKey()
        self._plan = plan

    def look(self, op: Op, cost: int | None) -> Steps[Decision]:
        return self._decide(op, cost, max_wait=0, with_slots=True, may_lock=True)

    def take(self, timeout: float, cost: int | None) -> Steps[Decision]:
        return self._spend_within(timeout, cost, with_slots=False)

    def hold(self, timeout: float) -> Steps[Decision]:
        decision = yield from self._spend_within(timeout, None, with_slots=True)
        if not decision.allowed:
            raise RateLimited(decision)
        return decision

    def settle(self, cost: int, reserved: int) -> Steps[Decision]:
        """Spend the difference even past the limit, or refund it."""
        ticket = self.ticket
        cost, reserved = valid_cost(cost), valid_cost(reserved)
        looked = yield from self._decide(Op.LOOK, None, 0, with_slots=False, may_lock=False)
        charges = [(r.meter, r.client) for r in looked.everything if r.meter.kind is not Kind.LOCK]
        rules = [r for r in self._plan.rules if ticket.caller.lacks.isdisjoint(r.only_with)]
        ticket.open_bill(ticket.engine.rulebook.policy.plan(tuple(rules)), charges)
        for rule in rules:
            if rule.learns_rates:
                now = ticket.engine.clock.time()
                ticket.engine.learner.add(rule, ticket.caller, cost - reserved, now)
        if ticket.bill:
            ticket.bill.correct(cost - reserved, looked.readings, ticket.now)
        try:
            changes = [((m, c), m.countable(cost) - m.countable(reserved)) for m, c in charges]
            less = [(m.but(cost=-units), c) for (m, c), units in changes if units < 0]
            ticket.engine.refusal_cache.bypass_for(less)
            refunds = [Call(Op.REFUND, less)] if less else []
            return (yield from pay_difference(ticket, changes, refunds)) if charges else looked
        finally:
            ticket.close_bill()

    def _bill(self, cost: int | None) -> None:
        """There is no response to wait for, so the cost is final."""
        ticket = self.ticket
        for rule in self._plan.books:
            ticket.note_paid(rule, rule.cost if cost is None else valid_cost(cost), ticket.now)
        ticket.record()
        ticket.close_bill()

    def _spend_within(self, timeout: float, cost: int | None, with_slots: bool) -> Steps[Decision]:
        if math.isnan(timeout):
            raise ValueError("A timeout is a number of seconds, not NaN.")
        clock = self.ticket.engine.clock
        deadline = clock.time() + min(timeout, _LONGEST_TIMEOUT)
        while True:
            max_wait = max(0.0, deadline - clock.time())
            # A caller who is willing to wait for a turn must not be locked out for asking.
            decision = yield from self._decide(Op.SPEND, cost, max_wait, with_slots, not timeout)
            pauses = [
                _SLOT_POLL_SECONDS if r.meter.kind is Kind.SLOTS else r.wait / MICROSECONDS
                for r in decision.refusing
            ]
            if not pauses or decision.hopeless or clock.time() + max(pauses) > deadline:
                for rule in self.ticket.rules:
                    self.ticket.note_asked(rule, min(cost or rule.cost, MAX_AMOUNT))
                self._bill(cost if decision.allowed else 0)
                return decision
            yield from self.ticket.cancel()
            yield max(pauses)

    def _decide(
        self, op: Op, cost: int | None, max_wait: float, with_slots: bool, may_lock: bool
    ) -> Steps[Decision]:
        if cost is not None and (cost := valid_cost(cost, may_be_refused=True)) == 0:
            raise ValueError("A cost is at least 1; `peek` spends nothing.")
        adjust = partial(adjusted, cost=cost, with_slots=with_slots, may_lock=may_lock)
        terms = Terms(op, max_wait, uses_lists=False, sheds=False, adjust=adjust)
        return decide(self.ticket, self._plan, self._source, terms)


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
