"""One request's dealings with the store."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ratelimit_app.core.access import DENY_LIST
from ratelimit_app.core.callers import Caller
from ratelimit_app.core.decision import Decision, Denial, Reading
from ratelimit_app.core.meters import MICROSECONDS, Kind, Phase
from ratelimit_app.core.rules import MAX_SYNC_WAIT_SECONDS, Rule
from ratelimit_app.engine.engine import Engine
from ratelimit_app.engine.tally import Outcome
from ratelimit_app.stores.base import Call, Charge, Op
from ratelimit_app.stores.steps import Steps

_NOTHING = Decision([])


class Ticket:
    """A request may be charged in several steps. A refusal in one hands back the others."""

    __slots__ = (
        "_counted",
        "_readings",
        "_spent",
        "aftermath",
        "caller",
        "decision",
        "engine",
        "holder",
        "reported",
        "route",
        "rules",
    )

    def __init__(self, engine: Engine, caller: Caller) -> None:
        self.engine = engine
        self.caller = caller
        self.decision = _NOTHING
        self.rules: tuple[Rule, ...] = ()  # Those applied so far.
        self.aftermath: tuple[Decision, ...] = ()  # What the client's next request will meet.
        self.route = ""
        self.reported = False
        self.holder = ""  # Set once the request asks for a concurrency slot.
        self._readings: list[Reading] = []
        self._spent: list[Call] = []  # The calls that would give it back.
        self._counted: Outcome | None = None

    def spend(
        self, rules: tuple[Rule, ...], charges: Sequence[Charge], patience: float | None
    ) -> Steps[Decision]:
        """Take one step. `patience` is how long a turn may be off; None for a server's thread."""
        self.rules += rules
        seated = False
        if patience is None:
            queues = any(meter.queues for meter, _ in charges)
            seated = queues and self.engine.seats.acquire(blocking=False)
            patience = 0 if queues and not seated else MAX_SYNC_WAIT_SECONDS
        try:
            delay = yield from self._charge(charges, int(patience * MICROSECONDS))
            self._count()
            if delay and self.decision.allowed:
                yield delay / MICROSECONDS
        finally:
            if seated:
                self.engine.seats.release()
        return self.decision

    def raise_cost(self, cost: int) -> Steps[Decision]:
        """Spend what is missing for the request to have paid `cost` to each rate."""
        paid: dict[tuple[str, str], int] = {}
        whole: dict[tuple[str, str], Charge] = {}
        for give_back in self._spent:
            for meter, client in (c for c in give_back.charges if not c[0].rule.is_guard):
                paid[meter.counter, client] = paid.get((meter.counter, client), 0) + meter.cost
                whole.setdefault((meter.counter, client), (meter.but(cost=cost), client))
        rest = []
        for key, (meter, client) in whole.items():
            if meter.hopeless:
                rest.append((meter, client))
            elif cost > paid[key]:
                # In a leaky bucket the request has its turn; the rest delays those behind it.
                phase = Phase.SPEND if meter.kind is Kind.LEAKY_BUCKET else Phase.BOTH
                rest.append((meter.but(cost=cost - paid[key], phase=phase), client))
        locks = [(r.meter, r.client) for r in self._readings if r.meter.kind is Kind.LOCK]
        if rest and not any(meter.hopeless for meter, _ in rest):  # A mistake is no offence.
            rest += locks
        yield from self._charge(rest)
        if not self.decision.allowed and not self.decision.locks:
            # A retry will need the whole cost, now that the first part is back.
            afresh = yield from look(list(whole.values()))
            self.decision = self.decision if afresh.allowed else afresh
        self._count()
        return self.decision

    def count_status(self, statuses: Collection[int]) -> Steps[None]:
        """Spend, once and for good, from the rules that were waiting for a response like this."""
        yield from self._charge(
            [
                (meter.but(phase=Phase.SPEND), reading.client)
                for reading in self._readings
                if (meter := reading.meter).phase is Phase.TEST
                and meter.kind is not Kind.LOCK
                and any(map(meter.rule.counts_status, statuses))
                and meter.rule.name not in _names(self.decision.shadowed)
            ]
        )
        self.keep([rule for rule in self.rules if rule.statuses])

    def lock_if_run_out(self, rules: Collection[Rule]) -> Steps[None]:
        """Start the lockouts of those rules that this request has used up."""
        for rule in (rule for rule in rules if rule.lockout):
            own = [reading for reading in self._readings if reading.meter.rule is rule]
            if any(r.meter.spends and r.remaining < r.meter.cost for r in own):
                charges = [(r.meter.but(phase=Phase.TEST), r.client) for r in own]
                (reply,) = yield [Call(Op.SPEND, charges)]
                self.aftermath += (Decision(reply.readings, reply.now),)

    def keep(self, rules: Collection[Rule]) -> None:
        """What was spent from these rules is not to be handed back, whatever follows."""
        for spent in self._spent:
            spent.charges = [charge for charge in spent.charges if charge[0].rule not in rules]

    def forgive(self, rules: Collection[Rule]) -> Steps[None]:
        """The request turned out not to be what these rules count."""
        yield from self._hand_back(rules)

    def used_before(self, rule: Rule) -> list[Charge]:
        """The rule's counters that held something before this request."""
        return [
            (meter, reading.client)
            for reading in self._readings
            if (meter := reading.meter).rule is rule
            and reading.remaining + meter.cost < meter.capacity
        ]

    @property
    def is_denied(self) -> bool:
        return isinstance(self.decision, Denial)

    def deny(self) -> None:
        self.decision = Denial()
        self._recount(Outcome(self._minute(), self.caller.tier, self.route, (), (DENY_LIST,)))

    def release(self) -> Steps[None]:
        """Give back the concurrency slots."""
        if calls := self.engine.leases.drop(self.holder):
            yield calls

    def label(self, route: str) -> None:
        """Name the route of a request that was counted before its view was known."""
        self.route = route
        if self._counted:
            self._recount(self._counted._replace(route=route))

    def overrule(self) -> None:
        """The request was over a limit, but has been served all the same."""
        self.decision = Decision(
            [replace(r, short=False) for r in self._readings], self.decision.now
        )
        self._count()

    def void(self) -> Steps[None]:
        """Make it as if the request had never come."""
        yield from self._hand_back()
        self.decision, self.rules, self._readings = _NOTHING, (), []
        self._recount(None)

    def _charge(self, charges: Sequence[Charge], patience: int = 0) -> Steps[int]:
        if not charges:
            return 0
        # Once refused, a request only looks, to learn its longest wait.
        op = Op.SPEND if self.decision.allowed else Op.LOOK
        slots = self._hold(charges) if op is Op.SPEND else None
        (reply,) = yield [Call(op, charges, None, patience, self.holder)]
        if self._readings:
            again = {(meter.counter, client) for meter, client in charges}
            self._readings = [r for r in self._readings if (r.meter.counter, r.client) not in again]
        self._readings += reply.readings
        self.decision = Decision(self._readings, reply.now)
        if slots:
            slots.receipt = reply
        if self.decision.allowed:
            rates = [(r.meter, r.client) for r in reply.spent() if r.meter.kind is not Kind.SLOTS]
            self._spent.append(Call(Op.GIVE_BACK, rates, reply))
            if self.decision.shadowed:
                yield from self._hand_back(
                    {reading.meter.rule for reading in self.decision.shadowed}
                )
        else:
            if slots:
                slots.charges = ()  # They were never taken.
            yield from self._hand_back()
        return reply.delay  # type: ignore[no-any-return]

    def _hold(self, charges: Sequence[Charge]) -> Call | None:
        """Note slots before asking for them, in case the request is cancelled meanwhile."""
        slots = [charge for charge in charges if charge[0].kind is Kind.SLOTS]
        if not slots:
            return None
        self.holder = self.holder or secrets.token_urlsafe(9)
        give_back = Call(Op.GIVE_BACK, slots, holder=self.holder)
        self.engine.leases.hold(give_back)
        return give_back

    def _hand_back(self, rules: Collection[Rule] | None = None) -> Steps[None]:
        """Give back what was spent: from these rules, or from all."""
        calls = self.engine.leases.drop(self.holder) if rules is None else []
        for spent in reversed(self._spent):
            owed = [charge for charge in spent.charges if rules is None or charge[0].rule in rules]
            spent.charges = [charge for charge in spent.charges if charge not in owed]
            calls.append(replace(spent, charges=owed))
            for reading in self._readings:
                if (reading.meter, reading.client) in owed:
                    reading.remaining += reading.meter.cost
        if calls := [call for call in calls if call.charges]:
            yield calls

    def _count(self) -> None:
        if not self.rules or self.is_denied:
            return
        blocked, would_block = _names(self.decision.refusing), _names(self.decision.shadowed)
        allowed = () if blocked else tuple(r.name for r in self.rules if r.name not in would_block)
        tier = self.caller.tier
        self._recount(Outcome(self._minute(), tier, self.route, allowed, blocked, would_block))

    def _minute(self) -> int:
        return self._counted.minute if self._counted else int(self.engine.clock.time()) // 60 * 60

    def _recount(self, outcome: Outcome | None) -> None:
        self.engine.tally.replace(self._counted, outcome)
        self._counted = outcome


def without_new_locks(charges: Sequence[Charge]) -> list[Charge]:
    return [(m.but(phase=Phase.WATCH) if m.kind is Kind.LOCK else m, c) for m, c in charges]


def look(
    charges: Sequence[Charge], op: Op = Op.LOOK, patience: int = MAX_SYNC_WAIT_SECONDS
) -> Steps[Decision]:
    """What a request would be told, without spending. With `Op.RESET`, after clearing."""
    if not charges:
        return _NOTHING
    (reply,) = yield [Call(op, charges, patience=patience * MICROSECONDS)]
    return Decision(reply.readings, reply.now)


def _names(readings: Iterable[Reading]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reading.meter.rule.name for reading in readings))
