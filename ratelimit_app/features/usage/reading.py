"""Reading the ledger: for the admin, `ratelimit usage` and `api.usage`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta
from itertools import chain
from typing import Any, NamedTuple, TypedDict

from django.db.models import Max, Min, QuerySet, Sum
from django.utils import timezone

from ratelimit_app import spreadsheet
from ratelimit_app.callers import identity, subjects, tenants
from ratelimit_app.features.usage.models import DailyUsage, Usage
from ratelimit_app.models.database import primary
from ratelimit_app.process.runtime import up_to_date
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.clients import ClientId, scoped
from ratelimit_app.rules.calendar import day_of

CURRENT = "current"
PREVIOUS = "previous"
_CHUNK = 500
_ONE_DAY = timedelta(days=1)


class UsageRow(TypedDict):
    """What one client has used of one rule. Both dates are included."""

    kind: str
    id: str
    name: str  # Empty if the client has been deleted.
    rule: str
    unit: str
    used: int
    since: date
    until: date
    rule_id: str  # It stays the same when the rule is renamed, and no later rule gets it.
    overage: int  # The part of `used` that was past a quota with overage.
    granted: int  # The part of `used` that came from granted units.


class Span(NamedTuple):
    """The time that a report covers: each client's own billing month, or a range of days."""

    period: str = CURRENT
    since: date | None = None
    until: date | None = None

    @classmethod
    def of(
        cls, period: str | None = None, since: date | None = None, until: date | None = None
    ) -> "Span":
        """The span that a user has asked for. Raises ValueError if it contradicts itself."""
        since = _as_day(since)
        until = _as_day(until)
        if period and (since or until):
            raise ValueError("Give either a period or dates.")
        if since and until and since > until:
            raise ValueError(f"The first day, {since}, is after the last, {until}.")
        return cls("" if since or until else period or CURRENT, since, until)


def usage(client: Any, since: date | None = None, until: date | None = None) -> list[UsageRow]:
    """What a user or another client has used of each rule, from the ledger.

    Without dates, that is for its running billing month. Both dates are included.
    """
    runtime = up_to_date()
    if runtime.kinds.id_of(client) is None:
        raise ValueError(f"A {client.__class__.__name__} is no user, and of no kind of client.")
    own = subjects.of_row(client, runtime).clients
    return list(rows(runtime, Span.of(since=since, until=until), client__in=own))


def today(runtime: Runtime) -> date:
    return day_of(runtime.engine.clock.time(), timezone.get_default_timezone())


def months(period: str, runtime: Runtime) -> QuerySet[Usage]:
    """A row for each client and rule, for the client's current or previous billing month."""
    rows = Usage.objects.using(primary()).exclude(used=0)
    day = today(runtime)
    if period == PREVIOUS:
        return rows.filter(end__lte=day, next_end__gt=day)
    return rows.filter(start__lte=day, end__gt=day)


def rows(runtime: Runtime, span: Span, **only: Any) -> Iterator[UsageRow]:
    """A row for each client and rule that matches the filters. It holds few rows at a time."""
    if span.period:
        chunks = _by_month(months(span.period, runtime).filter(**only))
    else:
        chunks = _by_days(span, DailyUsage.objects.using(primary()).filter(**only), today(runtime))
    rule_names = RuleNames(runtime)
    for chunk in chunks:
        ids = [ClientId.parse(owner) for owner, *_ in chunk]
        found = names(ids, runtime)
        for client, row in zip(ids, chunk, strict=True):
            _, rule, unit, used, overage, granted, since, until = row
            yield UsageRow(
                kind=client.kind,
                id=scoped(client.tenant, client.id),
                name=found.get(client, ""),
                rule=rule_names[rule],
                unit=unit,
                used=int(used),
                since=since,
                until=until,
                rule_id=rule,
                overage=int(overage),
                granted=int(granted),
            )


def as_csv(found: Iterable[UsageRow]) -> Iterator[str]:
    return spreadsheet.lines(chain([UsageRow.__annotations__], (row.values() for row in found)))


def names(clients: Collection[ClientId], runtime: Runtime) -> dict[ClientId, str]:
    found = {}
    for client, row in runtime.kinds.fetch_all(clients).items():
        with tenants.entered(client.tenant):
            found[client] = identity.name_of(row, client)
    return found


class RuleNames(dict[str, str]):
    """Each rule's present name, by its name in the ledger. A deleted rule has its first name."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__((first, now) for now, first in runtime.rulebook.naming.rules.items())

    def __missing__(self, in_ledger: str) -> str:
        return in_ledger.partition("~")[0]


def _by_month(found: QuerySet[Usage]) -> Iterator[Sequence[Any]]:
    # In pages, not through a cursor, which a connection pooler may not keep open.
    columns = ("pk", "owner", "rule", "unit", "used", "overage", "granted", "start", "end")
    last = 0
    while page := list(found.filter(pk__gt=last).order_by("pk").values_list(*columns)[:_CHUNK]):
        last = page[-1][0]
        yield [(*row[1:-1], row[-1] - _ONE_DAY) for row in page]


def _by_days(span: Span, days: QuerySet[DailyUsage], latest: date) -> Iterator[Sequence[Any]]:
    days = days.filter(day__range=(span.since or date.min, span.until or date.max))
    clients = days.order_by("client").values_list("client", flat=True).distinct()
    last = ""
    while page := list(clients.filter(client__gt=last)[:_CHUNK]):
        last = page[-1]
        groups = days.filter(client__in=page).order_by("client", "rule", "unit")
        sums = groups.values_list("client", "rule", "unit").annotate(
            Max("owner"), Sum("used"), Sum("overage"), Sum("granted"), Min("day")
        )
        yield [
            (owner, rule, unit, used, overage, granted, span.since or first, span.until or latest)
            for _, rule, unit, owner, used, overage, granted, first in sums
            if used
        ]


def _as_day(value: date | None) -> date | None:
    if isinstance(value, datetime):
        zone = timezone.get_default_timezone()
        return (value.astimezone(zone) if timezone.is_aware(value) else value).date()
    if value is not None and not isinstance(value, date):
        raise ValueError(f"{value!r} is not a date.")
    return value
