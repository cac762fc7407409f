"""A caller's limits and usage, with the fields of `views.RateLimitSerializer`."""

from datetime import UTC, datetime
from typing import Any

from django.db.models import Sum

from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.features.usage import billing_months
from ratelimit_app.features.usage.ledger import Account
from ratelimit_app.features.usage.models import DailyUsage
from ratelimit_app.features.usage.record import window_end
from ratelimit_app.features.usage.statements import Statement, balance_of
from ratelimit_app.models.database import primary
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.route import Route
from ratelimit_app.rules.calendar import THE_FIRST, day_of, midnight
from ratelimit_app.rules.meters import MICROSECONDS, MeterKind
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import Reading

OwnLimit = dict[str, Any]  # A field that is missing is sent as null.


def report(route: Route, caller: Caller, decision: Decision, runtime: Runtime) -> list[OwnLimit]:
    """An item for each limit, and for each rule that bills the caller without limiting it."""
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
        own | {"unit": rule.unit, "tier": tier_under(route, rule, caller), "paths": rule.paths}
        for rule, own in found + unlimited
    ]


def _limit(reading: Reading, now: int) -> OwnLimit:
    meter = reading.meter
    statement = Statement(reading, now)
    renews_at = datetime.fromtimestamp(window_end(meter, now / MICROSECONDS), UTC)
    return {
        "name": meter.name,
        "used": statement.used,
        "renews_at": renews_at if meter.kind is MeterKind.FIXED_WINDOW else None,
        "limit": meter.amount,
        "period": None if meter.kind is MeterKind.SLOTS else meter.period.seconds,
        "burst": meter.capacity,
        "remaining": reading.remaining,
        "more_in": reading.seconds,
        "balance": statement.balance,
    }


def _without_limit(rule: Rule, in_ledger: str, caller: Caller, runtime: Runtime) -> OwnLimit:
    """What the caller has used in its running billing month."""
    account = Account(caller.client(rule.key), in_ledger, rule.unit)
    owner = caller.owner(rule.key)
    anchor = owner.anchor if owner and owner.anchor else THE_FIRST
    last = billing_months.last_months({account.client}).get(account.client)
    today = day_of(runtime.engine.clock.time(), runtime.rulebook.zone)
    month, _ = billing_months.month_and_next(anchor.toordinal(), last, today)
    days = DailyUsage.objects.using(primary()).filter(**account._asdict(), day__gte=month.start)
    return {
        "name": rule.name,
        "used": int(days.aggregate(total=Sum("used", default=0))["total"]),
        "renews_at": datetime.fromtimestamp(midnight(month.end, runtime.rulebook.zone), UTC),
        "balance": balance_of(account, today),
    }
