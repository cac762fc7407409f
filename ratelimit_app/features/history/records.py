"""The records of who was blocked: saving them, merging old ones, and reading them back."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from datetime import UTC
from types import SimpleNamespace
from typing import Any

from django.db.models import Q, QuerySet, Sum

from ratelimit_app.callers import identity
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.history.journal import FirstFew, RepeatedBlock, rank
from ratelimit_app.features.history.models import Record
from ratelimit_app.models.database import primary
from ratelimit_app.request.blocks import BLOCKED, LOCKED_OUT, NEAR, Block
from ratelimit_app.request.clients import scoped
from ratelimit_app.rules.keys import field_text
from ratelimit_app.rules.meters import Meter, MeterKind, Phase
from ratelimit_app.rules.rates import DAY, Period
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.text import printable

_LENGTHS = {field.name: field.max_length for field in Record._meta.fields if field.max_length}
_MAX_SAVED = 1000  # Rows in one save, however many workers there are.
# For each span in seconds, how many clients are kept for each kind of event.
_KEPT = {60: 100, 3600: 300, DAY: 1000}
_KEPT_LOCKS = 2000


def save(entries: Iterable[list[Any]]) -> None:
    """Insert the most important of the journals' entries, which are given as data."""
    drafts = sorted(_added_up(map(_draft, entries)), key=lambda d: rank(d.count, d.user))
    notable = [each for each in drafts[_MAX_SAVED:] if each.event == LOCKED_OUT or each.overload]
    rows = map(_record, drafts[:_MAX_SAVED] + notable[:_MAX_SAVED])
    Record.objects.using(primary()).bulk_create(rows, batch_size=500)


def _draft(data: list[Any]) -> SimpleNamespace:
    """An entry with the fields of a `Record`. A model costs too much, since most may be dropped."""
    entry = RepeatedBlock(Block(*data[0]), *data[1:])
    fields = entry.block._asdict()
    return SimpleNamespace(
        start=int(entry.at) // 60 * 60,
        at=entry.at,
        until=entry.at + fields.pop("retry_after"),
        rule_tier=fields.pop("tier"),
        tier=entry.tier,
        asked=entry.asked,
        count=entry.count,
        repeats=entry.repeats,
        meters=entry.meters,
        counted_as=entry.counted_as,
        **fields,
    )


def _record(draft: SimpleNamespace) -> Record:
    draft.network = origin_of(draft.address).name if draft.address else ""
    texts = {name: printable(str(getattr(draft, name)), most) for name, most in _LENGTHS.items()}
    return Record(**vars(draft) | texts)


def _added_up(records: Iterable[Any]) -> list[Any]:
    """Add up the records, or drafts, that share a start, event, client, route and source."""
    latest: dict[Hashable, Any] = {}
    sources = FirstFew()
    for record in sorted(records, key=lambda record: -record.at):
        limit = record.meters[0][0] if record.event == NEAR else record.rule
        # Pages filter by route and tier, and find an address's blocks by the names that it had.
        names = (record.client, record.counted_as, record.user, record.username)
        key = (record.start, record.event, limit, names, record.route, record.tier, record.overload)
        if not sources.admits(key, (record.address, record.method)):
            record.address = record.network = record.method = ""
        kept = latest.setdefault((key, record.address, record.method), record)
        if kept is not record:
            kept.count += record.count
            kept.repeats += record.repeats
    return list(latest.values())


def merged(records: Iterable[Record], span: int, now: float) -> list[Record]:
    """Add the records up, and keep the top rows of each event in each stretch of time."""
    stretches = defaultdict(list)
    for record in _added_up(records):
        stretches[record.start, record.event].append(record)
    kept = []
    for (_, event), own in stretches.items():
        half = (_KEPT_LOCKS if event == LOCKED_OUT else _KEPT[span]) // 2
        own.sort(key=lambda record: (record.until > now, record.count), reverse=True)
        if event != LOCKED_OUT:
            own.sort(key=lambda record: -record.count)
        # Half of the places go to the highest counts. For the other half, known users come first.
        kept += own[:half] + sorted(own[half:], key=lambda record: not record.user)[:half]
    return kept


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


def about(subject: Subject) -> QuerySet[Record]:
    """The records that name the subject's counters, id, username, e-mail address or network."""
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
    """The address at which the subject was last recorded. Empty if there is none."""
    own = about(subject).exclude(address="")
    # Anyone can type a name into a login form, so a verified request says more.
    record = own.exclude(user="").first() or own.first()
    return record.address if record else ""
