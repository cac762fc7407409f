"""One request's dealings with the store."""

import secrets
from collections.abc import Collection, Sequence

from msgspec import Struct

from ratelimit_app.core.access import DENY_LIST
from ratelimit_app.core.callers import Caller
from ratelimit_app.core.decision import NO_LIMITS, Decision, Denial, Reading
from ratelimit_app.core.meters import MICROSECONDS, Kind
from ratelimit_app.core.policy import Plan
from ratelimit_app.core.rules import MAX_SYNC_WAIT_SECONDS, Rule
from ratelimit_app.engine.engine import Engine
from ratelimit_app.engine.tally import Outcome
from ratelimit_app.stores.base import SPEND, Call, Charge, Op, Reply
from ratelimit_app.stores.steps import Steps


class Ticket(Struct, eq=False):
    """A request may be charged in several steps. A refusal in one hands back the others."""

    engine: Engine
    caller: Caller
    route: str = ""
    decision: Decision = NO_LIMITS
    rules: tuple[Rule, ...] = ()  # Those applied so far,
    names: tuple[str, ...] = ()  # and their names.
    readings: Sequence[Reading] = ()
    receipts: tuple[Reply, ...] = ()  # Of the steps that were admitted.
    aftermath: tuple[Decision, ...] = ()  # What the client's next request will meet.
    holder: str = ""  # Set once the request asks for a concurrency slot.
    _counted: Outcome | None = None

    def spend(
        self, plan: Plan, charges: Sequence[Charge], patience: float | None
    ) -> Steps[Decision]:
        """Take one step. `patience` is how long a turn may be off; None for a server's thread."""
        engine, is_first, seated, delay = self.engine, not self.rules, False, 0
        self.rules += plan.rules
        self.names += plan.names
        if patience is None:
            queues = plan.queues and any(meter.queues for meter, _ in charges)
            seated = queues and engine.seats.acquire(blocking=False)
            patience = 0 if queues and not seated else MAX_SYNC_WAIT_SECONDS
        try:
            known = engine.refusals.recall(charges) if engine.refusals.known and is_first else None
            if known is not None:
                self.decision, self.readings = known, known.everything
            elif charges:
                reply = yield from self.charge(charges, patience, plan.holds_slots)
                if self.decision.allowed:
                    delay = reply.delay
                elif is_first:
                    engine.refusals.remember(charges, reply, self.decision)
            self.count()
            if delay:
                yield delay / MICROSECONDS
        finally:
            if seated:
                engine.seats.release()
        return self.decision

    def charge(
        self, charges: Sequence[Charge], patience: float = 0, has_slots: bool = False
    ) -> Steps[Reply]:
        # Once refused, a request only looks, to learn its longest wait.
        op = SPEND if self.decision.allowed else Op.LOOK
        slots = self._hold(charges) if has_slots and op is SPEND else None
        reply: Reply = yield Call(op, charges, None, patience * MICROSECONDS, self.holder)
        if self.readings:
            again = {(meter.counter, client) for meter, client in charges}
            earlier = [r for r in self.readings if (r.meter.counter, r.client) not in again]
            self.readings = earlier + reply.readings
        else:
            self.readings = reply.readings
        self.decision = decision = Decision(self.readings, reply.now)
        if slots:
            slots.receipt, slots.charges = reply, slots.charges if decision.allowed else ()
        if decision.allowed:
            self.receipts += (reply,)
            if decision.shadowed:
                yield from self.hand_back({reading.meter.rule for reading in decision.shadowed})
        elif self.receipts or self.holder:
            yield from self.hand_back()
        return reply

    def owed(self, receipt: Reply, rules: Collection[Rule] | None = None) -> list[Reading]:
        """What one step spent from rates, of these rules or of all, and could still give back."""
        return [
            reading
            for reading in receipt.spent()
            if not reading.is_final
            and reading.meter.kind is not Kind.SLOTS
            and (rules is None or reading.meter.rule in rules)
        ]

    def hand_back(self, rules: Collection[Rule] | None = None) -> Steps[None]:
        """Give back what was spent: from these rules, or from all."""
        calls = self.engine.leases.drop(self.holder) if rules is None else []
        for receipt in reversed(self.receipts):
            owed = self.owed(receipt, rules)
            calls.append(Call(Op.GIVE_BACK, [(r.meter, r.client) for r in owed], receipt))
            self.engine.refusals.distrust(calls[-1].charges)
            for reading in owed:
                reading.remaining += reading.meter.cost
                reading.is_final = True
        if calls := [call for call in calls if call.charges]:
            yield calls

    def keep(self, rules: Collection[Rule]) -> None:
        """What was spent from these rules is not to be handed back, whatever follows."""
        for receipt in self.receipts:
            for reading in self.owed(receipt, rules):
                reading.is_final = True

    def release(self) -> Steps[None]:
        """Give back the concurrency slots."""
        if calls := self.engine.leases.drop(self.holder):
            yield calls

    def void(self) -> Steps[None]:
        """Make it as if the request had never come."""
        yield from self.hand_back()
        self.decision = NO_LIMITS
        self.rules = self.names = self.readings = self.receipts = ()
        self.count()

    def deny(self) -> None:
        self.decision, self.names = Denial(), (DENY_LIST,)
        self.count()

    def overrule(self) -> None:
        """The request was over a limit, but has been served all the same."""
        self.decision = self.decision.overruled()
        self.count()

    def count(self) -> None:
        """Put the request into the tally as it stands now, in place of how it stood before."""
        engine, decision, before = self.engine, self.decision, self._counted
        if before:
            engine.tally.add(before, -1)
        if not self.names:
            self._counted = None
            return
        allowed, blocked, would_block = self.names, decision.blocked_by, decision.shadowed_by
        if blocked:
            allowed = ()
        elif would_block:
            allowed = tuple(name for name in allowed if name not in would_block)
        minute = before[0] if before else int(engine.clock.time()) // 60 * 60
        self._counted = (minute, self.caller.tier, self.route, allowed, blocked, would_block)
        engine.tally.add(self._counted)

    def _hold(self, charges: Sequence[Charge]) -> Call | None:
        """Note slots before asking for them, in case the request is cancelled meanwhile."""
        slots = [charge for charge in charges if charge[0].kind is Kind.SLOTS]
        if not slots:
            return None
        self.holder = self.holder or secrets.token_urlsafe(9)
        give_back = Call(Op.GIVE_BACK, slots, holder=self.holder)
        self.engine.leases.hold(give_back)
        return give_back
