"""Saves the journal's entries as `Record` rows, and limits how many rows are kept."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC
from typing import Any

from django.db.models import F, Max, Q, QuerySet, Sum

from ratelimit_app.callers import identity
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.history.journal import RecordSplitter, RepeatedBlock
from ratelimit_app.features.history.models import Record
from ratelimit_app.models.database import primary
from ratelimit_app.request.blocks import BLOCKED, LOCKED_OUT, NEAR
from ratelimit_app.request.clients import scoped
from ratelimit_app.rules.keys import field_text
from ratelimit_app.rules.meters import Meter, MeterKind, Phase
from ratelimit_app.rules.rates import DAY, Period
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.text import printable

_LENGTHS = {field.name: field.max_length or 0 for field in Record._meta.fields}
# For each span in seconds, how many clients are kept for each kind of event.
_KEPT = {60: 100, 3600: 300, DAY: 1000}
_KEPT_LOCKS = 2000


def save(entries: Iterable[RepeatedBlock]) -> None:
    Record.objects.using(primary()).bulk_create(map(_record, entries), batch_size=500)


def _record(entry: RepeatedBlock) -> Record:
    texts = entry.block._asdict()
    until = entry.at + texts.pop("retry_after")
    texts["network"] = origin_of(texts["address"]).name if texts["address"] else ""
    texts["rule_tier"], texts["tier"] = texts["tier"], entry.tier
    return Record(
        asked=entry.asked,
        start=int(entry.at) // 60 * 60,
        at=entry.at,
        until=until,
        count=entry.count,
        repeats=entry.repeats,
        meters=entry.meters,
        counted_as=entry.counted_as,
        **{name: printable(str(text), _LENGTHS[name]) for name, text in texts.items()},
    )


def meters_of(record: Record) -> list[Meter]:
    """The meters as they were when recorded. Their rule has a `source` if it is defined in code."""
    source = record.meters[0][-1] if record.meters else ""
    rule = Rule(record.rule, lockout=(Period(1, "second"),), source=source)
    return [
        Meter(
            rule, name, counter, MeterKind(kind), amount, burst, Period(*period), UTC, 1, Phase.TEST
        )
        for name, counter, kind, amount, burst, *period, _ in record.meters
    ]


def merged(records: Iterable[Record], span: int, now: float) -> list[Record]:
    """One row for each event, client, route and source in a span; of those, the top rows."""
    stretches: dict[tuple[int, str], dict[tuple[str, ...], Record]] = defaultdict(dict)
    sources = RecordSplitter()
    for record in sorted(records, key=lambda record: -record.at):
        limit = record.meters[0][0] if record.event == NEAR else record.rule
        own = stretches[record.start, record.event]
        # Pages filter by route and tier, and find an address's blocks by the names that it had.
        names = (record.client, record.counted_as, record.user, record.username)
        key = (limit, *names, record.route, record.tier, record.overload)
        source = sources.of((record.start, record.event, key), record.address, record.method)
        record.address, record.method = source
        record.network = record.network if record.address else ""
        if (latest := own.setdefault((*key, *source), record)) is not record:
            latest.count += record.count
            latest.repeats += record.repeats
    kept = []
    for (_, event), own in stretches.items():
        most = _KEPT_LOCKS if event == LOCKED_OUT else _KEPT[span]
        by_count = sorted(own.values(), key=lambda r: (r.until > now, r.count), reverse=True)
        if event != LOCKED_OUT:
            by_count.sort(key=lambda record: -record.count)
        # Half of the places go to the highest counts. For the other half, known users come first.
        kept += by_count[: most // 2] + sorted(by_count[most // 2 :], key=_is_unknown)[: most // 2]
    return kept


def _is_unknown(record: Record) -> bool:
    return not record.user


def top_clients(records: QuerySet[Record], limit: int, of_one_rule: bool) -> list[Record]:
    """Each client's latest record, with `count` as its number of requests."""
    requests = F("count") if of_one_rule else F("count") - F("repeats")
    totals = list(
        records.order_by()
        .values_list("client")
        .annotate(total=Sum(requests), last=Max("at"))
        .order_by("-total")[:limit]
    )
    clients, times = [row[0] for row in totals], [row[2] for row in totals]
    latest = {record.client: record for record in records.filter(client__in=clients, at__in=times)}
    top = [(latest[client], total) for client, total, _ in totals if client in latest]
    for record, total in top:
        record.count = int(total)
    return [record for record, _ in top]


def about(subject: Subject) -> QuerySet[Record]:
    found = Q(client__in=subject.clients)
    if subject.id:
        with subject.in_its_tenant():
            found |= Q(owner=str(subject.id)) | Q(user=identity.counted_as(subject.row, subject.id))
        if email := email_of(subject.row):  # For sites whose login form takes it.
            found |= Q(username=scoped(subject.id.tenant, email))
    if subject.username:
        found |= Q(username__in={subject.username, field_text(subject.username)})
    if subject.origin.address:
        found |= Q(network=subject.origin.name)
    return Record.objects.using(primary()).filter(found)


def email_of(row: Any) -> str | None:
    has_email = hasattr(row, "get_email_field_name")
    return field_text(getattr(row, row.get_email_field_name(), "")) if has_email else None


def totals_of(subject: Subject) -> Iterable[Any]:
    """How often each rule has refused the subject on each route, the most first."""
    blocks = about(subject).filter(event=BLOCKED).values("rule", "route")
    return blocks.annotate(total=Sum("count")).order_by("-total", "rule", "route")


def last_address(subject: Subject) -> str:
    """Where the subject was last recorded, if anywhere."""
    own = about(subject).exclude(address="")
    # Anyone can type a name into a login form, so a verified request says more.
    record = own.exclude(user="").first() or own.first()
    return record.address if record else ""
