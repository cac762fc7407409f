"""What one process shares between its requests."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from inspect import iscoroutinefunction
from typing import Any, TypeVar

from asgiref.sync import sync_to_async

from ratelimit_app.features.history.journal import Journal
from ratelimit_app.features.history.tally import Tally
from ratelimit_app.features.learning.steps import Learner
from ratelimit_app.features.lists.overrides import Override
from ratelimit_app.features.shedding.load import Load
from ratelimit_app.features.shedding.machine import Machine
from ratelimit_app.features.shedding.shedder import Shedder
from ratelimit_app.features.usage.ledger import Ledger
from ratelimit_app.features.usage.restore import Restorer
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import NO_LIMITS, Decision
from ratelimit_app.request.leases import Leases
from ratelimit_app.request.refusal_cache import RefusalCache
from ratelimit_app.rules.meters import MICROSECONDS
from ratelimit_app.rules.policy import Plan
from ratelimit_app.rules.rule import MAX_SYNC_WAIT_SECONDS, MAX_SYNC_WAITERS, Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.thresholds import Thresholds
from ratelimit_app.stores import steps
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Charge, Op, Reply, Store
from ratelimit_app.stores.steps import Step, Steps

T = TypeVar("T")


class Clock:
    """Real time. Tests and replays bring their own."""

    is_real = True

    def time(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def asleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Engine:
    """A process's store, rulebook, clock and counts, and the drivers that run steps on them."""

    def __init__(
        self,
        store: Store,
        rulebook: Rulebook | None = None,
        clock: Clock | None = None,
        background: Background | None = None,
        thresholds: Thresholds | None = None,
        load_hook: Callable[[], float] | None = None,
    ) -> None:
        self.store = store
        self.rulebook = rulebook or Rulebook()
        self.clock = clock or Clock()
        self.background = background or Background()
        self.load = Load(thresholds or Thresholds(), self._read_load, load_hook)
        self.shedder = Shedder(self.clock.monotonic)
        self.tally = Tally()
        self.journal = Journal()
        self.learner = Learner(self.rulebook)
        # Both need a database, so only a Django site has them.
        self.ledger: Ledger | None = None
        self.restorer: Restorer | None = None
        self.refusal_cache = RefusalCache(self.clock.monotonic)
        self.leases = Leases(store, self.background)
        # For threads that wait their turn.
        self.waiting_threads = threading.Semaphore(MAX_SYNC_WAITERS)

    def charges(self, plan: Plan, caller: Caller) -> list[Charge]:
        """The meters that limit this caller now, each with the client whose counter it reads."""
        granted = self._granted(plan, caller)
        charges = []
        for rule in plan.rules:
            override, client = granted.get(rule), caller.client(rule.key)
            tier = self._tier(rule, caller, override) if override else caller.tier_under(rule.key)
            is_billed = rule in plan.books and caller.billed_as(rule.key) is not None
            owner = caller.owner(rule.key) if caller.clients else None
            for meter in plan.meters(rule, tier, is_billed, owner.billing_day if owner else None):
                if override:
                    meter = meter.scaled(override.multiplier)
                if rule.adaptive:
                    meter = meter.scaled(self.load.share)
                charges.append((meter, client))
        if caller.other_readings:
            charges += [
                (meter, other.client(meter.rule.key))
                for meter, _ in charges
                for other in caller.as_otherwise_read(meter.rule.key)
            ]
        return charges

    def level(self, plan: Plan, caller: Caller) -> int:
        """The caller's place in the order of shedding. Of several rules', the highest counts."""
        granted = self._granted(plan, caller)
        tiers = (self._tier(rule, caller, granted.get(rule)) for rule in plan.shedding)
        return max(map(self.rulebook.policy.level_of, tiers))

    def _granted(self, plan: Plan, caller: Caller) -> dict[Rule, Override]:
        overrides = self.rulebook.overrides
        return overrides.of(plan, caller, self.clock.time()) if overrides.by_client else {}

    def _tier(self, rule: Rule, caller: Caller, override: Override | None) -> str:
        # An override's tier may have been deleted.
        granted = override and self.rulebook.policy.tier_named(override.tier)
        return granted or caller.tier_under(rule.key)

    def ask(self, call: Call) -> Steps[Reply]:
        """Have the store answer a call, with its calendar quotas restored if need be."""
        for meter, _ in call.charges:
            if meter.needs_ledger and self.restorer:
                return (yield from self.restorer.ask(call))
        reply: Reply = yield call
        return reply

    def look(
        self, charges: Sequence[Charge], op: Op = Op.LOOK, max_wait: float | None = None
    ) -> Steps[Decision]:
        """What a request would be told, without spending. With `Op.RESET`, after clearing."""
        if not charges:
            return NO_LIMITS
        if op is Op.RESET:
            self.refusal_cache.bypass_for(charges)
        max_wait = MAX_SYNC_WAIT_SECONDS if max_wait is None else max_wait
        reply = yield from self.ask(Call(op, charges, max_wait=max_wait * MICROSECONDS))
        return Decision(reply.readings, reply.now)

    def drive(self, work: Steps[T]) -> T:
        return steps.drive(work, self._do)

    async def adrive(self, work: Steps[T]) -> T:
        """`drive`, without blocking the event loop."""
        return await steps.adrive(work, self._ado)

    def _do(self, step: Step) -> Any:
        if isinstance(step, Call):
            return self.store.ask(step)
        if isinstance(step, list):
            return self.store.run(step)
        return step() if callable(step) else self.clock.sleep(step)

    async def _ado(self, step: Step) -> Any:
        if isinstance(step, Call):
            return (await self.store.arun([step]))[0]
        if isinstance(step, list):
            return await self.store.arun(step)
        if callable(step):
            return await (step() if iscoroutinefunction(step) else sync_to_async(step)())
        return await self.clock.asleep(step)

    def close(self) -> None:
        self.background.stop()
        self.store.close()

    @cached_property
    def _machine(self) -> Machine:
        return Machine()

    def _read_load(self) -> dict[str, float]:
        return self._machine.read() | {"redis": (self.store.latency() or 0) * 1000}
