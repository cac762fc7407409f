"""What a site's code calls: `Limiter`, and the functions that features offer."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Unpack

from django.core.exceptions import ImproperlyConfigured

from ratelimit_app.features.lists.api import allow, deny, override, set_tier, unlist
from ratelimit_app.features.usage import settling
from ratelimit_app.features.usage.granting import balance, grant, set_quota
from ratelimit_app.features.usage.ledger import Id
from ratelimit_app.features.usage.paying import acharge, asettle, charge, settle
from ratelimit_app.features.usage.reading import UsageRow, usage
from ratelimit_app.frameworks.code import inline
from ratelimit_app.frameworks.code.check import Check
from ratelimit_app.frameworks.code.given_keys import checks_for
from ratelimit_app.process.runtime import current
from ratelimit_app.request.decision import Decision, RateLimited
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import Op
from ratelimit_app.stores.steps import Steps, together

__all__ = [
    "Decision",
    "Limiter",
    "RateLimited",
    "UsageRow",
    "acharge",
    "allow",
    "asettle",
    "balance",
    "charge",
    "deny",
    "grant",
    "override",
    "set_quota",
    "set_tier",
    "settle",
    "unlist",
    "usage",
]


class Limiter:
    """A limit by `rate` (with a `name` for its counters), or by the admin's rule named `rule`.

    With both, the rate applies while there is no such rule.

    A key is a request, a user, an instance of a kind's model, text or a number; or a dictionary of
    them by key part. `tier` chooses the rule's rows, in place of the client's own tier. Each method
    has an async twin whose name starts with `a`.
    """

    def __init__(
        self,
        rate: str | None = None,
        /,
        *,
        rule: str | None = None,
        name: str | None = None,
        **options: Unpack[inline.RuleOptions],
    ) -> None:
        if rule:
            self._rule: inline.Named | Rule = inline.named(rule, rate, name, options, ())
        elif name:
            self._rule = inline.inline_rule(name, rate, options, ())
        else:
            raise ImproperlyConfigured("Give the limit a name, so that it has its own counters.")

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
        """Spend in turn, as soon as it fits. Refuses at once if that is beyond `timeout`."""
        return current().engine.drive(self._take([key], timeout, cost, tier))[0]

    async def await_turn(
        self, key: object = "", *, timeout: float, cost: int | None = None, tier: str = ""
    ) -> Decision:
        return (await current().engine.adrive(self._take([key], timeout, cost, tier)))[0]

    def spend_many(
        self, keys: Iterable[object], *, cost: int | None = None, tier: str = ""
    ) -> list[Decision]:
        """A decision for each key, independently, in one round trip."""
        return current().engine.drive(self._take(keys, 0, cost, tier))

    async def aspend_many(
        self, keys: Iterable[object], *, cost: int | None = None, tier: str = ""
    ) -> list[Decision]:
        return await current().engine.adrive(self._take(keys, 0, cost, tier))

    def settle(
        self, key: object, cost: int, reserved: int | str = 0, *, tier: str = "", id: Id = None
    ) -> Decision:
        """Pay `cost` for work that is done. It never refuses.

        `reserved` is the `receipt` of what was spent beforehand, or a number of units that were
        spent in this period. With an `id`, a repeated call does nothing.
        """
        return current().engine.drive(self._settle(key, cost, reserved, tier, id))

    async def asettle(
        self, key: object, cost: int, reserved: int | str = 0, *, tier: str = "", id: Id = None
    ) -> Decision:
        return await current().engine.adrive(self._settle(key, cost, reserved, tier, id))

    def peek(self, key: object = "", *, cost: int | None = None, tier: str = "") -> Decision:
        """What `spend` would say, without spending."""
        return current().engine.drive(self._look(Op.FORESEE, key, cost, tier))

    async def apeek(self, key: object = "", *, cost: int | None = None, tier: str = "") -> Decision:
        return await current().engine.adrive(self._look(Op.FORESEE, key, cost, tier))

    def reset(self, key: object = "", *, tier: str = "") -> Decision:
        """Give the key its whole allowance back. What has been billed stays billed."""
        return current().engine.drive(self._look(Op.RESET, key, None, tier))

    async def areset(self, key: object = "", *, tier: str = "") -> Decision:
        return await current().engine.adrive(self._look(Op.RESET, key, None, tier))

    def pause(self, key: object = "", *, seconds: float) -> Decision:
        """Make every worker's calls for this key wait, or be refused, for `seconds`."""
        return current().engine.drive(self._pause(key, seconds))

    async def apause(self, key: object = "", *, seconds: float) -> Decision:
        return await current().engine.adrive(self._pause(key, seconds))

    @contextmanager
    def hold(self, key: object = "", *, timeout: float = 0, tier: str = "") -> Iterator[Decision]:
        """Hold a concurrency slot inside the block, or raise `RateLimited`."""
        drive = current().engine.drive
        check = drive(self._check(key, tier))
        try:
            yield drive(check.hold(timeout))
        finally:
            drive(_release(check))

    @asynccontextmanager
    async def ahold(
        self, key: object = "", *, timeout: float = 0, tier: str = ""
    ) -> AsyncIterator[Decision]:
        drive = current().engine.adrive
        check = await drive(self._check(key, tier))
        try:
            yield await drive(check.hold(timeout))
        finally:
            await drive(_release(check))

    def _take(
        self, keys: Iterable[object], timeout: float, cost: int | None, tier: str
    ) -> Steps[list[Decision]]:
        checks = yield from self._checks(keys, tier)
        takes = [check.take(timeout, cost) for check in checks]
        decisions = [(yield from takes[0])] if len(takes) == 1 else (yield from together(takes))
        yield from current().save_if_need_be()
        return decisions

    def _settle(
        self, key: object, cost: int, reserved: int | str, tier: str, id: Id
    ) -> Steps[Decision]:
        check = yield from self._check(key, tier)
        decision = yield from settling.settle_later(check, cost, reserved, id)
        yield from current().save_if_need_be()
        return decision

    def _pause(self, key: object, seconds: float) -> Steps[Decision]:
        check = yield from self._check(key, "")
        return (yield from check.pause(seconds))

    def _look(self, op: Op, key: object, cost: int | None, tier: str) -> Steps[Decision]:
        check = yield from self._check(key, tier)
        return (yield from check.look(op, cost))

    def _check(self, key: object, tier: str) -> Steps[Check]:
        return (yield from self._checks([key], tier))[0]

    def _checks(self, keys: Iterable[object], tier: str) -> Steps[list[Check]]:
        runtime = current()
        if not runtime.ready:
            yield runtime.get_ready
        rule = inline.in_force(runtime, self._rule)
        return (yield from checks_for(rule, list(keys), tier, runtime))


def _release(check: Check) -> Steps[None]:
    yield from check.ticket.close()
    yield from current().save_if_need_be()
