"""One request's dealings with the store."""

import time

from ratelimit_app.core.callers import Caller
from ratelimit_app.core.decision import Decision
from ratelimit_app.core.policy import Plan
from ratelimit_app.engine.steps import Steps
from ratelimit_app.engine.tally import Outcome, Tally
from ratelimit_app.stores.base import Call, Op, Reply


class Ticket:
    """Remembers what a request has spent, so that it can be handed back, and counts it once."""

    __slots__ = ("_counted", "_spent", "_tally", "decision")

    def __init__(self, tally: Tally) -> None:
        self.decision: Decision | None = None
        self._tally = tally
        self._spent: list[tuple[Call, Reply]] = []
        self._counted: Outcome | None = None

    def spend(self, plan: Plan, caller: Caller, route: str) -> Steps[Decision]:
        decision = Decision([])
        if charges := [(m, caller.client(m.rule.key)) for m in plan.meters(caller.tier)]:
            call = Call(Op.SPEND, charges)
            (reply,) = yield [call]
            decision = Decision(reply.readings, reply.now)
            if decision.allowed:
                self._spent.append((call, reply))
        self.decision = decision
        minute = int(time.time()) // 60 * 60
        blocked = tuple(dict.fromkeys(reading.meter.rule.name for reading in decision.refusing))
        self._count(Outcome(minute, caller.tier, route, () if blocked else plan.names, blocked))
        return decision

    def label(self, route: str) -> None:
        """Name the route of a request that was counted before its view was known."""
        if self._counted:
            self._count(self._counted._replace(route=route))

    def overrule(self) -> None:
        """The request was over a limit, but has been served all the same."""
        if self.decision is not None and self._counted:
            self.decision.refusing = []
            self.decision.allowed = True
            self._count(self._counted._replace(allowed=self._counted.blocked, blocked=()))

    def void(self) -> Steps[None]:
        """Make it as if the request had never come."""
        if self._spent:
            yield [Call(Op.GIVE_BACK, call.charges, reply) for call, reply in self._spent]
            self._spent = []
        self.decision = None
        self._count(None)

    def _count(self, outcome: Outcome | None) -> None:
        self._tally.replace(self._counted, outcome)
        self._counted = outcome
