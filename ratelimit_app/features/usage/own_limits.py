"""A caller's limits and usage, as `LimitsView` reports them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from django.db.models import Sum

from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.features.usage.billing_months import anchor_after
from ratelimit_app.features.usage.ledger import Account
from ratelimit_app.features.usage.models import DailyUsage, Usage
from ratelimit_app.features.usage.statements import Statement, balance_of
from ratelimit_app.models.database import primary
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.route import Route
from ratelimit_app.rules.calendar import (
    THE_FIRST,
    UNKNOWN_ANCHOR,
    BillingCalendar,
    Month,
    day_of,
    midnight,
)
from ratelimit_app.rules.meters import MICROSECONDS, MeterKind
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import Reading


@dataclass
class OwnLimit:
    """One limit; or, where the caller has none under a rule, what it has used this month."""

    name: str
    unit: str
    used: int
    renews_at: datetime | None
    limit: int | None = None
    period: int | None = None
    burst: int | None = None
    remaining: int | None = None
    more_in: int | None = None
    balance: int | None = None
    tier: str = ""  # Of the client that the rule counts, which need not be the caller's own.
    paths: Sequence[str] = ()


def report(route: Route, caller: Caller, decision: Decision, runtime: Runtime) -> list[OwnLimit]:
    limited = {reading.meter.rule for reading in decision.readings}
    unlimited = [
        (rule, _without_limit(rule, name, caller, runtime))
        for rule in route.rules
        if (name := route.rulebook.naming.in_ledger(rule))
        and rule not in limited
        and caller.billed_as(rule.key)
        and caller.lacks.isdisjoint(rule.conditions)
    ]
    found = [(reading.meter.rule, _limit(reading, decision.now)) for reading in decision.readings]
    tier_under = runtime.feature(Lists).tier_under
    return [
        replace(own, tier=tier_under(route, rule, caller), paths=rule.paths)
        for rule, own in found + unlimited
    ]


def _limit(reading: Reading, now: int) -> OwnLimit:
    meter, statement = reading.meter, Statement(reading, now)
    seconds, renews_at = meter.period.seconds, None
    if edges := meter.edges(now / MICROSECONDS):
        renews_at = edges[1] // MICROSECONDS
    elif meter.kind is MeterKind.FIXED_WINDOW:
        renews_at = (now // MICROSECONDS // seconds + 1) * seconds
    return OwnLimit(
        name=meter.name,
        unit=meter.rule.unit,
        used=statement.used,
        renews_at=_moment(renews_at),
        limit=meter.amount,
        period=None if meter.kind is MeterKind.SLOTS else seconds,
        burst=meter.capacity,
        remaining=reading.remaining,
        more_in=reading.seconds,
        balance=statement.balance,
    )


def _without_limit(rule: Rule, in_ledger: str, caller: Caller, runtime: Runtime) -> OwnLimit:
    zone, client, owner = (
        runtime.rulebook.zone,
        caller.client(rule.key),
        caller.owner(rule.key),
    )
    months = Usage.objects.using(primary()).filter(client=client).order_by("-start")
    last = next((Month(*days) for days in months.values_list("start", "end")[:1]), None)
    anchor = owner.anchor if owner and owner.anchor else THE_FIRST
    calendar = BillingCalendar(anchor_after(last) if anchor == UNKNOWN_ANCHOR else anchor, last)
    today = day_of(runtime.engine.clock.time(), zone)
    month, account = calendar.month_of(today), Account(client, in_ledger, rule.unit)
    days = DailyUsage.objects.using(primary()).filter(**account._asdict(), day__gte=month.start)
    used = int(days.aggregate(total=Sum("used"))["total"] or 0)
    renews_at = _moment(midnight(month.end, zone))
    return OwnLimit(rule.name, rule.unit, used, renews_at, balance=balance_of(account, today))


def _moment(unix_time: int | None) -> datetime | None:
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC)
