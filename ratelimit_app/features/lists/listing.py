"""Changing the allow and deny list."""

import time
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.lists.entries import AccessList, Verdict
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import containing
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.request.caller import Caller
from ratelimit_app.rules.text import MAX_SHOWN

_BATCH = 500


def entries_for(
    action: str, networks: Sequence[str], client: Subject | None, note: str, ends: datetime | None
) -> list[AccessEntry]:
    targets: list[dict[str, Any]] = [{"network": network} for network in networks]
    if client and client.user:
        targets = [{"user": client.user}]
    elif client and client.id:
        targets = [{"client": client.other_client, "who": client.label[:MAX_SHOWN]}]
    return [AccessEntry(action=action, note=note, ends=ends, **target) for target in targets]


def overruled(entries: Sequence[AccessEntry]) -> list[AccessEntry]:
    """The stored entries in force that say the opposite about one of these targets."""
    now = timezone.now()
    return [
        old
        for old in _for_same_targets(entries)
        if old.action != entries[0].action and (old.ends is None or old.ends > now)
    ]


def put(entries: Sequence[AccessEntry], may_replace: bool = True) -> None:
    """Save entries that have one action and one end.

    They replace those for the same targets that would end no later. An entry that lasts longer
    stays, and applies again when these have ended.
    """
    stored = AccessEntry.objects.using(primary())
    with transaction.atomic(primary()):
        Marker.revise(Marker.ACCESS)  # Its row lock makes a second click wait for the first.
        delete([old.pk for old in _replaced_by(entries, may_replace)])
        stored.bulk_create(entries[1:], _BATCH)
        entries[0].save()  # `bulk_create` does not set the primary key on every database.


def delete(pks: Sequence[Any]) -> None:
    with transaction.atomic(primary()):
        for start in range(0, len(pks), _BATCH):
            AccessEntry.objects.using(primary()).filter(pk__in=pks[start : start + _BATCH]).delete()


def with_overruling(entries: QuerySet[AccessEntry]) -> QuerySet[AccessEntry]:
    """Adds `is_overruled`: a newer entry in force says the opposite about the same target."""
    newer = AccessEntry.objects.filter(
        Q(ends=None) | Q(ends__gt=timezone.now()), pk__gt=OuterRef("pk")
    )
    newer = newer.filter(network=OuterRef("network"), client=OuterRef("client"))
    newer = newer.filter(Q(user=None) | Q(user=OuterRef("user"))).exclude(action=OuterRef("action"))
    return entries.annotate(is_overruled=Exists(newer))


def would_shut_out(
    caller: Caller, adding: Sequence[AccessEntry], removing: Collection[Any] = ()
) -> bool:
    """Whether the change would deny this person, now or when some entry has ended.

    `removing` holds primary keys.
    """
    networks, clients = set(containing(str(caller.origin.address))), set(caller.listed_as())

    def concerns_them(entry: AccessEntry) -> bool:
        return entry.network in networks or _client_of(entry) in clients - {None}

    stored = AccessEntry.objects.using(primary()).filter(Q(network__in=networks) | Q(network=""))
    before = list(filter(concerns_them, stored.order_by("pk")))
    added = list(filter(concerns_them, adding))
    gone = {*removing, *(old.pk for old in _replaced_by(added, may_replace=True))}
    after = [entry for entry in before if entry.pk not in gone] + added
    now = time.time()
    moments = {now, *(max(now, e.ends.timestamp()) for e in before + added if e.ends)}
    return any(_denies(after, caller, at) and not _denies(before, caller, at) for at in moments)


def _denies(entries: Sequence[AccessEntry], caller: Caller, moment: float) -> bool:
    access = AccessList()
    for entry in entries:
        ends = entry.ends.timestamp() if entry.ends else None
        access.add(entry.action, entry.network, _client_of(entry), ends)
    return Verdict.DENY in (
        access.of_address(caller.origin.address, moment),
        access.of_clients(caller.listed_as(), moment),
    )


def _client_of(entry: AccessEntry) -> str | None:
    return entry.client or (None if entry.user_id is None else str(entry.user_id))


def _replaced_by(entries: Sequence[AccessEntry], may_replace: bool) -> list[AccessEntry]:
    """Without `may_replace`, only an entry that says the same is replaced, so nothing is lost."""
    ends = entries[0].ends if entries else None
    return [
        old
        for old in _for_same_targets(entries)
        if (ends is None or (old.ends is not None and old.ends <= ends))
        and (may_replace or old.action == entries[0].action)
    ]


def _for_same_targets(entries: Sequence[AccessEntry]) -> Iterator[AccessEntry]:
    own = {entry.pk for entry in entries}  # Too many to send with each query.
    for start in range(0, len(entries), _BATCH):
        batch = entries[start : start + _BATCH]
        stored = AccessEntry.objects.using(primary()).filter(
            Q(network__in=[entry.network for entry in batch if entry.network])
            | Q(user__in=[entry.user_id for entry in batch if entry.user_id is not None])
            | Q(client__in=[entry.client for entry in batch if entry.client])
        )
        yield from (old for old in stored if old.pk not in own)
