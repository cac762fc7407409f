"""What one request has spent, and can still have refunded."""

import math
import secrets
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ratelimit_app.features.history.tally import Outcome
from ratelimit_app.features.shedding.shedder import Passage
from ratelimit_app.features.usage.record import Bill
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import NO_LIMITS, Decision, Reading
from ratelimit_app.request.engine import Engine
from ratelimit_app.rules.meters import MICROSECONDS, Kind
from ratelimit_app.rules.policy import Plan
from ratelimit_app.rules.rule import MAX_SYNC_WAIT_SECONDS, Rule
from ratelimit_app.stores.base import Call, Charge, Key, Op, Reply
from ratelimit_app.stores.steps import Steps


class Ticket:
    """One request's account with the store.

    A request may be charged several times: by guards, by the admin's rules, by a decorator. If one
    charge is refused, the earlier ones are refunded.
    """

    def __init__(self, engine: Engine, caller: Caller) -> None:
        self.engine = engine
        self.caller = caller
        self.decision = NO_LIMITS
        self.rules: tuple[Rule, ...] = ()  # Those that have been applied.
        self.readings: Sequence[Reading] = ()  # The latest for each counter.
        self.receipts: tuple[Reply, ...] = ()  # One for each charge that was admitted.
        self.lock_checks: tuple[Decision, ...] = ()  # Made after a failed login.
        self.holder = ""  # The request's name in concurrency slots, once it asks for one.
        self.is_exempt = False  # The caller is on the allow list.
        self.kept: frozenset[Rule] = frozenset()  # Rules that a refusal does not refund.
        self.totals: dict[Rule, int] = {}  # What has been paid, where that is not the rule's cost.
        self.asked: dict[Rule, int] = {}  # The same, had no limit refused any of it.
        self.bill: Bill | None = None
        self.passage: Passage | None = None  # While it counts as in flight, for shedding.
        self.is_recorded = False
        self._rejection: Decision | None = None

    @property
    def may_hold_slots(self) -> bool:
        return bool(self.holder)

    @property
    def is_rejected(self) -> bool:
        """Whether it is refused whatever its limits say, and so must meet no more of them."""
        return self.decision is self._rejection

    @property
    def now(self) -> float:
        """By the store's clock, if it has been asked: the ledger's days must be the quotas'."""
        return self.decision.now / MICROSECONDS or self.engine.clock.time()

    def paid(self, rule: Rule) -> int:
        return self.totals.get(rule, rule.cost_on_admission)

    def note_paid(self, rule: Rule, total: int, now: float) -> None:
        self.totals[rule] = total
        if self.bill:
            self.bill.set(rule, total, now)

    def note_asked(self, rule: Rule, total: int) -> None:
        """For learning rates."""
        more = total - self.asked.get(rule, rule.cost_on_admission)
        self.asked[rule] = total
        if self.is_recorded and rule.learns_rates:
            self.engine.learner.add(rule, self.caller, more, self.engine.clock.time())

    def open_bill(self, plan: Plan, charges: Sequence[Charge]) -> None:
        if self.engine.ledger:
            self.bill = self.bill or Bill(self.engine.ledger, self.engine.rulebook.policy.zone)
            self.bill.open(plan, self.caller, charges, self.now)

    def close_bill(self) -> None:
        if self.bill:
            self.bill.close()

    def unpaid(self, plan: Plan) -> Plan:
        """The plan without the rules that this request has paid already."""
        if not self.rules:
            return plan
        paid = {rule.identity for rule in self.rules}
        due = tuple(rule for rule in plan.rules if rule.identity not in paid)
        return self.engine.rulebook.policy.plan(due)

    def shed_or_enter(self, plan: Plan, waited: float, may_shed: bool) -> Steps[None]:
        """Refuse the request if there is no room for its tier. Otherwise it is now in flight."""
        if self.passage or not self.decision.allowed:
            return
        shedder, caller = self.engine.shedder, self.caller
        level = self.engine.level(plan, caller)
        if symptom := shedder.arrive(waited, level, may_shed):
            refusals = [shedder.refusal(r, caller.client(r.key), symptom) for r in plan.shedding]
            if not (refusal := Decision(refusals)).allowed:
                yield from self.reject(refusal)
                return
            self.take_up(refusals)
            self.decision = Decision(self.readings, self.decision.now)
        self.passage = shedder.enter(level)

    def leave(self, route: str | None = None) -> None:
        """The request is no longer in flight. Give its route if the site has served it."""
        passage, self.passage = self.passage, None
        if passage:
            self.engine.shedder.leave(passage, route if self.decision.allowed else None)

    def spend(
        self, plan: Plan, charges: Sequence[Charge], max_wait: float | None, now: int | None = None
    ) -> Steps[None]:
        """Pay for the plan's rules."""
        cache = self.engine.refusal_cache
        is_first = not (self.rules or self.readings) and now is None
        self.rules += plan.rules
        if not charges:
            return
        if is_first and (cached := cache.get(charges)) is not None:
            self.decision, self.readings = cached, cached.everything
            return
        if plan.queues:
            reply = yield from self.charge_in_turn(charges, max_wait, plan.holds_slots, now)
        else:
            reply = yield from self.charge(charges, 0, plan.holds_slots, now)
        if is_first and not self.decision.allowed:
            cache.put(charges, reply, self.decision)

    def charge_in_turn(
        self,
        charges: Sequence[Charge],
        max_wait: float | None,
        has_slots: bool = False,
        now: int | None = None,
    ) -> Steps[Reply]:
        """`charge`, and then wait in a leaky bucket's queue for up to `max_wait`.

        None stands for a server's thread, which may wait only briefly, and only a few at once.
        """
        blocks_thread = max_wait is None and any(m.queues for m, _ in charges)
        may_block = blocks_thread and self.engine.waiting_threads.acquire(blocking=False)
        if max_wait is None:
            max_wait = 0 if blocks_thread and not may_block else MAX_SYNC_WAIT_SECONDS
        try:
            reply = yield from self.charge(charges, max_wait, has_slots, now)
            if self.decision.allowed and reply.delay:
                self.leave()  # A wait that a rule has asked for is no sign of overload.
                yield reply.delay / MICROSECONDS
            return reply
        finally:
            if may_block:
                self.engine.waiting_threads.release()

    def charge(
        self,
        charges: Sequence[Charge],
        max_wait: float = 0,
        has_slots: bool = False,
        now: int | None = None,
    ) -> Steps[Reply]:
        """Make one call to the store, and bring `decision` up to date."""
        # Once refused, a request only looks, to learn its longest wait.
        op = Op.SPEND if self.decision.allowed else Op.LOOK
        release = self._hold_slots(charges) if has_slots and op is Op.SPEND else None
        call = Call(op, charges, None, max_wait * MICROSECONDS, self.holder, now)
        reply = yield from self.engine.ask(call)
        reply.has_own_clock = now is not None
        self.take_up(reply.readings)
        self.decision = decision = Decision(self.readings, reply.now)

        if release:
            release.receipt, release.charges = reply, release.charges if decision.allowed else ()
        if decision.allowed:
            self.receipts += (reply,)
            if decision.shadowed:
                yield from self.refund({reading.meter.rule for reading in decision.shadowed})
        elif (self.receipts or self.holder or self.bill) and not self.is_recorded:
            yield from self.refund()
        return reply

    def take_up(self, readings: Sequence[Reading]) -> None:
        """Put these readings in place of earlier ones of the same counters."""
        if not self.readings:
            self.readings = readings
            return
        latest = {(r.client, r.meter.counter): r for r in (*self.readings, *readings)}
        self.readings = list(latest.values())

    def refund(self, rules: Collection[Rule] | None = None) -> Steps[None]:
        """Refund what was spent from these rules. With None, refund all, and release the slots."""
        calls = self.engine.leases.stop_renewing(self.holder) if rules is None else []
        billed = self.bill.lines if self.bill else ()
        due = set((*self.rules, *billed) if rules is None else rules) - self.kept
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
                if part and meter.kind is not Kind.SLOTS:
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
        self.kept = self.kept.union(rules)

    def release(self) -> Steps[None]:
        """Release the concurrency slots."""
        if calls := [
            call for call in self.engine.leases.stop_renewing(self.holder) if call.charges
        ]:
            yield calls

    def cancel(self) -> Steps[None]:
        """Refund everything, and forget it, as if the request had not come yet."""
        self.leave()
        yield from self.refund()
        self.decision = NO_LIMITS
        self.rules = self.readings = self.receipts = ()
        self.close_bill()
        self.kept, self.totals, self.bill = frozenset(), {}, None

    def exempt(self) -> Steps[None]:
        """Let the request through, whatever its limits say."""
        if not self.is_exempt:
            self.is_exempt = True
            yield from self.cancel()

    def reject(self, rejection: Decision) -> Steps[None]:
        """Refuse the request, whatever its limits say."""
        yield from self.cancel()
        self.decision = self._rejection = rejection

    def mark_served(self) -> None:
        """The request was over a limit, but has been served all the same."""
        # Copies, because other requests may share a cached refusal's readings.
        self.readings = [r if r.meter.shadow else replace(r, short=0) for r in self.readings]
        self.decision = Decision(self.readings, self.decision.now)

    def record(self, method: str = "", route: str = "") -> None:
        """Add the outcome to the history, once. Call it when that is final, so no count falls."""
        engine, decision = self.engine, self.decision
        if self.passage:
            self.leave()
        if self.bill:
            self.bill.note(self.readings, self.now)
        was_recorded, self.is_recorded = self.is_recorded, True
        if was_recorded or not (self.rules or decision.blocked_by):
            return
        blocked, would_block = decision.blocked_by, decision.shadowed_by
        allowed = [] if blocked else [r.name for r in self.rules if r.name not in would_block]
        now, caller = engine.clock.time(), self.caller
        for rule in self.rules:
            if rule.learns_rates:
                units = self.asked.get(rule, rule.cost_on_admission)
                engine.learner.add(rule, caller, units, now)
        minute = int(now) // 60 * 60
        # A request with no user may still have a client with a plan, such as an organisation.
        owners = () if caller.user else filter(None, caller.clients.values())
        tier = next((owner.tier for owner in owners), caller.tier)
        engine.tally.add(Outcome(minute, tier, route, tuple(allowed), blocked, would_block))
        engine.journal.note(decision, caller, method, route, self.lock_checks)

    def _hold_slots(self, charges: Sequence[Charge]) -> Call | None:
        """Note how to release slots before asking for them, in case the request is cancelled."""
        slots = [charge for charge in charges if charge[0].kind is Kind.SLOTS]
        if not slots:
            return None
        if not self.holder:
            self.holder = secrets.token_urlsafe(9)
            # However the request ends, its slots must not be renewed for longer than it exists.
            weakref.finalize(self, self.engine.leases.release_soon, self.holder)
        release = Call(Op.REFUND, slots, holder=self.holder)
        self.engine.leases.hold(release)
        return release
