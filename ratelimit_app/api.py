"""Limits from code: for tasks, outgoing calls, and views whose requests differ in cost."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Unpack

from django.core.exceptions import ImproperlyConfigured

from ratelimit_app.core.addresses import origin_of
from ratelimit_app.core.callers import Caller, field_text
from ratelimit_app.core.decision import Decision, RateLimited
from ratelimit_app.core.meters import MICROSECONDS, Kind
from ratelimit_app.core.rates import MAX_AMOUNT
from ratelimit_app.core.rules import Mode, Rule
from ratelimit_app.engine.ticket import Ticket, look
from ratelimit_app.services import drf, identity, inline
from ratelimit_app.services.process import Runtime
from ratelimit_app.services.refusals import as_exception
from ratelimit_app.services.runtime import current
from ratelimit_app.services.visit import Visit
from ratelimit_app.stores.base import Charge, Op
from ratelimit_app.stores.steps import Steps, together

__all__ = ["Decision", "Limiter", "RateLimited", "acharge", "charge"]

_SLOT_POLL_SECONDS = 0.05


def charge(request: Any, cost: int) -> Decision:
    """Make this request cost `cost` in all. If that does not fit, the view ends with a 429."""
    visit = Visit.of(request)
    return visit.runtime.engine.drive(_charge(visit, cost))


async def acharge(request: Any, cost: int) -> Decision:
    visit = Visit.of(request)
    return await visit.runtime.engine.adrive(_charge(visit, cost))


def _charge(visit: Visit, cost: int) -> Steps[Decision]:
    decision = yield from visit.ticket.raise_cost(_whole(cost))
    if not decision.allowed:
        match = visit.request.resolver_match
        raise as_exception(
            decision, bool(visit.api_view or (match and drf.is_api_view(match.func)))
        )
    return decision


class Limiter:
    """A limit by `rate` (with a `name` for its counters), or by the admin's rule named `rule`.

    A key is any text or number, a user, or for a rule with several key parts a dictionary of
    them. `tier` chooses the rule's rows; for a user it defaults to theirs. Each method has an
    async twin whose name starts with `a`.
    """

    def __init__(
        self,
        rate: str | None = None,
        /,
        *,
        rule: str | None = None,
        name: str | None = None,
        **options: Unpack[inline.Options],
    ) -> None:
        if rule:
            inline.check_named(rate, name, options)
        elif not name:
            raise ImproperlyConfigured("Give the limit a name, so that it has its own counters.")
        self._rule = rule or inline.inline_rule(name or "", rate, options, ())

    def spend(self, key: object = "", *, cost: int | None = None, tier: str = "") -> Decision:
        """Spend if it fits now."""
        return self.wait(key, timeout=0, cost=cost, tier=tier)

    async def aspend(
        self, key: object = "", *, cost: int | None = None, tier: str = ""
    ) -> Decision:
        return await self.await_turn(key, timeout=0, cost=cost, tier=tier)

    def wait(
        self, key: object = "", *, timeout: float, cost: int | None = None, tier: str = ""
    ) -> Decision:
        """Spend as soon as it fits. Refuses at once when that is further off than `timeout`."""
        return current().engine.drive(
            self._take(Ticket(current().engine), key, timeout, cost, tier)
        )

    async def await_turn(
        self,
        key: object = "",
        *,
        timeout: float,  # noqa: ASYNC109  A turn is booked by it, so it cannot be left to the caller.
        cost: int | None = None,
        tier: str = "",
    ) -> Decision:
        engine = current().engine
        return await engine.adrive(self._take(Ticket(engine), key, timeout, cost, tier))

    def spend_many(
        self, keys: Iterable[object], *, cost: int | None = None, tier: str = ""
    ) -> list[Decision]:
        """A decision for each key, independently, in one round trip."""
        return current().engine.drive(self._take_many(keys, cost, tier))

    async def aspend_many(
        self, keys: Iterable[object], *, cost: int | None = None, tier: str = ""
    ) -> list[Decision]:
        return await current().engine.adrive(self._take_many(keys, cost, tier))

    def peek(self, key: object = "", *, cost: int | None = None, tier: str = "") -> Decision:
        """What `spend` would say, without spending."""
        return current().engine.drive(self._look(Op.LOOK, key, cost, tier))

    async def apeek(self, key: object = "", *, cost: int | None = None, tier: str = "") -> Decision:
        return await current().engine.adrive(self._look(Op.LOOK, key, cost, tier))

    def reset(self, key: object = "", *, tier: str = "") -> Decision:
        return current().engine.drive(self._look(Op.RESET, key, None, tier))

    async def areset(self, key: object = "", *, tier: str = "") -> Decision:
        return await current().engine.adrive(self._look(Op.RESET, key, None, tier))

    @contextmanager
    def hold(self, key: object = "", *, timeout: float = 0, tier: str = "") -> Iterator[Decision]:
        """Hold a concurrency slot inside the block, or raise `RateLimited`."""
        ticket = Ticket(current().engine)
        try:
            yield ticket.engine.drive(self._hold(ticket, key, timeout, tier))
        finally:
            ticket.engine.drive(ticket.release())

    @asynccontextmanager
    async def ahold(
        self,
        key: object = "",
        *,
        timeout: float = 0,  # noqa: ASYNC109
        tier: str = "",
    ) -> AsyncIterator[Decision]:
        ticket = Ticket(current().engine)
        try:
            yield await ticket.engine.adrive(self._hold(ticket, key, timeout, tier))
        finally:
            await ticket.engine.adrive(ticket.release())

    def _hold(self, ticket: Ticket, key: object, timeout: float, tier: str) -> Steps[Decision]:
        rule = yield from self._current_rule()
        decision = yield from _take(ticket, rule, key, timeout, None, tier, with_slots=True)
        if not decision.allowed:
            raise RateLimited(decision)
        return decision

    def _take(
        self, ticket: Ticket, key: object, timeout: float, cost: int | None, tier: str
    ) -> Steps[Decision]:
        rule = yield from self._current_rule()
        return (yield from _take(ticket, rule, key, timeout, cost, tier))

    def _take_many(
        self, keys: Iterable[object], cost: int | None, tier: str
    ) -> Steps[list[Decision]]:
        rule, engine = (yield from self._current_rule()), current().engine
        return (yield from together([_take(Ticket(engine), rule, k, 0, cost, tier) for k in keys]))

    def _look(self, op: Op, key: object, cost: int | None, tier: str) -> Steps[Decision]:
        rule = yield from self._current_rule()
        _, charges = yield from _charges(rule, key, cost, tier)
        return (yield from look(charges, op, patience=0))

    def _current_rule(self) -> Steps[Rule | None]:
        runtime = current()
        if not runtime.config.enabled:
            return None
        if not runtime.ready:
            yield runtime.get_ready
        if isinstance(self._rule, str):
            return inline.named_rule(runtime.snapshot.policy, self._rule)
        return None if self._rule.mode is Mode.OFF else self._rule


def _take(
    ticket: Ticket,
    rule: Rule | None,
    key: object,
    timeout: float,
    cost: int | None,
    tier: str,
    with_slots: bool = False,
) -> Steps[Decision]:
    tier, charges = yield from _charges(rule, key, cost, tier)
    if rule is None:
        return ticket.decision
    ticket.tier = tier
    charges = [charge for charge in charges if with_slots or charge[0].kind is not Kind.SLOTS]
    clock = ticket.engine.clock
    deadline = clock.time() + timeout
    while True:
        decision = yield from ticket.spend((rule,), charges, max(0.0, deadline - clock.time()))
        if decision.allowed or decision.hopeless:
            return decision
        pause = max(
            _SLOT_POLL_SECONDS if reading.meter.kind is Kind.SLOTS else reading.wait / MICROSECONDS
            for reading in decision.refusing
        )
        if clock.time() + pause > deadline:
            return decision
        yield from ticket.void()
        yield pause


def _charges(
    rule: Rule | None, key: object, cost: int | None, tier: str
) -> Steps[tuple[str, list[Charge]]]:
    if rule is None:
        return tier, []
    runtime = current()
    caller = yield from _caller(rule, key, tier, runtime)
    charges = runtime.engine.charges(runtime.snapshot.policy.plan((rule,)), caller)
    if cost is not None:
        if (cost := _whole(cost)) == 0:
            raise ValueError("A cost is at least 1; `peek` spends nothing.")
        charges = [(m if m.kind is Kind.SLOTS else m.but(cost=cost), c) for m, c in charges]
    return caller.tier, charges


def _caller(rule: Rule, key: object, tier: str, runtime: Runtime) -> Steps[Caller]:
    """The caller that a request with these values would be, so that they share counters."""
    parts = key if isinstance(key, Mapping) else dict.fromkeys(rule.key, key)
    caller = Caller(origin_of(""), tier=tier)
    for part, value in parts.items():
        if getattr(value, "is_authenticated", False):
            caller.user = caller.values[part] = identity.user_id(value)
            caller.tier = tier or (yield lambda user=value: identity.tier_of(user, runtime))  # type: ignore[misc]
        elif part == "user":
            caller.user = str(value)
        elif part == "ip" and origin_of(str(value)).address:
            caller.origin = origin_of(str(value))
        else:
            caller.values[part] = field_text(value) if part.startswith("field:") else str(value)
    return caller


def _whole(cost: int) -> int:
    if not isinstance(cost, int) or cost < 0:
        raise ValueError(f"A cost is a whole number, not {cost!r}.")
    return min(cost, MAX_AMOUNT + 1)  # Any more is as hopeless, and might not fit in a double.
