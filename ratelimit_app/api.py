"""Limits from code, for tasks, outgoing calls and costly requests; and managing clients."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import date
from typing import Any, Unpack
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.db.models import Model

from ratelimit_app import models
from ratelimit_app.callers import subjects
from ratelimit_app.features.lists import listing, managing, overriding
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.managing import End, Who
from ratelimit_app.features.usage import granting, paying, settling
from ratelimit_app.features.usage import reading as usage_reading
from ratelimit_app.features.usage.reading import UsageRow
from ratelimit_app.features.usage.steps import Metering
from ratelimit_app.frameworks.code import inline
from ratelimit_app.frameworks.code.check import Check
from ratelimit_app.frameworks.code.given_keys import checks_for
from ratelimit_app.models.database import primary
from ratelimit_app.process.runtime import current, up_to_date
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.decision import Decision, RateLimited
from ratelimit_app.rules.rule import MAX_QUEUE_SECONDS, REQUESTS, Rule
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


Id = str | int | UUID | None


def charge(request: Any, cost: int, unit: str = REQUESTS) -> Decision:
    """Make this request cost `cost` in all. If that does not fit, the view ends with a 429."""
    return current().engine.drive(paying.charge(request, cost, unit, max_wait=None))


async def acharge(request: Any, cost: int, unit: str = REQUESTS) -> Decision:
    return await current().engine.adrive(paying.charge(request, cost, unit, MAX_QUEUE_SECONDS))


def settle(request: Any, cost: int, unit: str = REQUESTS) -> Decision:
    """Make `cost` the request's true cost in all. Refund the rest, or spend past the limit."""
    return current().engine.drive(paying.settle(request, cost, unit))


async def asettle(request: Any, cost: int, unit: str = REQUESTS) -> Decision:
    return await current().engine.adrive(paying.settle(request, cost, unit))


def grant(client: Any, rule: str, units: int, *, id: Id = None, rolls_over: bool = False) -> bool:
    """Give the client units past its quota, under the admin's rule of this name.

    They end when the quota renews, unless they roll over. Negative units take back what is unused.
    With an `id`, a repeated call does nothing, and returns False.
    """
    return granting.grant(_with_latest_rules(), client, rule, units, id, rolls_over) is not None


def balance(client: Any, rule: str) -> int:
    """The client's granted units that are left, under the admin's rule of this name."""
    return granting.balance(_with_latest_rules(), client, rule)


def set_quota(client: Any, rule: str, units: int | None) -> None:
    """Give the client's calendar quota this amount, in place of its tier's. None ends that."""
    granting.set_quota(_with_latest_rules(), client, rule, units)


def _with_latest_rules() -> Runtime:
    active = current()
    if not active.ready:
        active.get_ready()
    active.refresh()  # The rule may have been saved a moment ago.
    return active


def usage(client: Any, since: date | None = None, until: date | None = None) -> list[UsageRow]:
    """What a user or another client has used of each rule, from the ledger.

    Without dates, that is for its running billing month. Both dates are included.
    """
    active = up_to_date()
    if active.kinds.id_of(client) is None:
        raise ValueError(f"A {client.__class__.__name__} is no user, and of no kind of client.")
    own = subjects.of_row(client, active).clients
    return list(usage_reading.rows(active, usage_reading.Span.of(since=since, until=until), own))


def allow(who: Who, *, ends: End | None = None, note: str = "", by: Model | None = None) -> None:
    """Put a client, an address or a network on the allow list, until `ends` or permanently.

    `by` is the user in whose name the admin's log records it.
    """
    _enlist(ListAction.ALLOW, who, ends, note, by)


def deny(who: Who, *, ends: End | None = None, note: str = "", by: Model | None = None) -> None:
    """The same for the deny list. A ban that lasts longer is not shortened."""
    _enlist(ListAction.DENY, who, ends, note, by)


def unlist(who: Who, *, by: Model | None = None) -> int:
    """Delete the allow and deny entries for exactly this target, and return their number."""
    return managing.unlist(managing.target_of(who), by)


def override(
    client: Model | str,
    *,
    ends: End,
    multiplier: float = 1,
    tier: str | None = None,
    rules: str | Iterable[str] = (),
    note: str = "",
    by: Model | None = None,
) -> None:
    """Multiply the limits of a client or an address, or treat it as another tier, until `ends`."""
    active = current()
    if not active.ready:
        active.get_ready()
    # A rule may have been saved a moment ago. But other threads must not get uncommitted rows.
    if not transaction.get_connection(primary()).in_atomic_block:
        active.refresh()
    address = subjects.of_address(client) if isinstance(client, str) else None
    granted = overriding.blank_for(address or managing.client_of(client))
    granted.multiplier, granted.tier, granted.note = multiplier, tier or "", note or ""
    granted.rules = [rules] if isinstance(rules, str) else list(rules)
    granted.ends = managing.moment_of(ends)
    known = set(models.Rule.objects.using(primary()).values_list("name", flat=True))
    if missing := [name for name in granted.rules if name not in known]:
        raise ValueError(f"There is no rule {missing[0]!r}.")
    managing.override(granted, by)


def set_tier(client: Model, tier: str | None, *, by: Model | None = None) -> None:
    """Make the client a member of this tier, in place of any other. `None` takes it out."""
    managing.set_tier(managing.client_of(client), tier, by)


def _enlist(action: ListAction, who: Who, ends: End | None, note: str, by: Model | None) -> None:
    moment = None if ends is None else managing.moment_of(ends)
    managing.enlist(listing.entries_for(action, managing.target_of(who), note or "", moment), by)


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
        return current().engine.drive(self._look(Op.RESET, key, None, tier))

    async def areset(self, key: object = "", *, tier: str = "") -> Decision:
        return await current().engine.adrive(self._look(Op.RESET, key, None, tier))

    def pause(self, key: object = "", *, seconds: float) -> Decision:
        """Have every worker's calls for this key wait, or be refused, for so long."""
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
        ledger = current().feature(Metering).ledger
        decision = yield from settling.settle_later(check, cost, reserved, id, ledger)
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
