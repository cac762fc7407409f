"""Changing the allow and deny list."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import Case, OuterRef, Q, QuerySet, Subquery, When
from django.utils import timezone

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.history import records
from ratelimit_app.features.lists.conflicts import in_force
from ratelimit_app.features.lists.entries import AccessList, Verdict
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import containing
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.rules.text import MAX_SHOWN

_BATCH = 500


def entries_for(
    action: str, networks: Sequence[str], client: Subject | None, note: str, ends: datetime | None
) -> list[AccessEntry]:
    is_from_list = len(networks) > 1
    targets: list[dict[str, Any]] = [{"network": n, "is_from_list": is_from_list} for n in networks]
    if client and client.user:
        targets = [{"user": client.user}]
    elif client and client.id:
        targets = [{"client": client.other_client, "who": client.label[:MAX_SHOWN]}]
    return [AccessEntry(action=action, note=note, ends=ends, **target) for target in targets]


def put(entries: Sequence[AccessEntry]) -> int:
    """Save entries that have one action, note and end. No other entry is deleted or shortened.

    One that repeats a stored entry extends that, and takes its primary key. Returns how many did.
    """
    stored, ends = AccessEntry.objects.using(primary()), entries[0].ends
    with transaction.atomic(primary()):
        Marker.revise(Marker.ACCESS)  # Its row lock makes a second click wait for the first.
        new = []
        for batch in _in_batches([entry for entry in entries if entry.pk is None]):
            repeated = _repeated(batch)
            ending = stored.filter(pk__in=repeated.values(), ends__isnull=False)
            (ending.filter(ends__lt=ends) if ends else ending).update(ends=ends)
            for entry in batch:
                entry.pk = repeated.get(_target_of(entry))
                new += [] if entry.pk else [entry]
        is_edit = not entries[0]._state.adding
        stored.bulk_create([entry for entry in new if entry is not entries[0]], _BATCH)
        if is_edit or entries[0].pk is None:
            entries[0].save()  # `bulk_create` does not set the primary key on every database.
    return len(entries) - len(new) - is_edit


def delete(pks: Sequence[Any]) -> None:
    with transaction.atomic(primary()):
        for batch in _in_batches(pks):
            AccessEntry.objects.using(primary()).filter(pk__in=batch).delete()


def with_overruling(entries: QuerySet[AccessEntry]) -> QuerySet[AccessEntry]:
    """Adds `overruled_by`: the target's newest entry in force, if that says the opposite."""
    newer = in_force().filter(
        pk__gt=OuterRef("pk"), network=OuterRef("network"), client=OuterRef("client")
    )
    newer = newer.filter(Q(user=None) | Q(user=OuterRef("user"))).order_by("-pk")
    opposite = newer.annotate(opposite=Case(When(~Q(action=OuterRef("action")), then="pk")))
    return entries.annotate(overruled_by=Subquery(opposite.values("opposite")[:1]))


def denying_lately(subject: Subject, runtime: Runtime) -> list[AccessEntry]:
    """The entries that give the subject 403. A client is taken to be where it was last recorded."""
    caller = subject.caller(runtime)
    if not subject.origin.address:
        caller.origin = origin_of(records.last_address(subject))
    networks = containing(str(caller.origin.address))
    stored = in_force().filter(Q(network__in=networks) | Q(network="")).order_by("pk")
    newest = {_target_of(entry): entry for entry in stored}
    by_address = [newest[network, None] for network in networks if (network, None) in newest]
    by_name = [newest["", name] for name in caller.listed_as() if name and ("", name) in newest]
    return [entry for entry in by_address[-1:] + by_name if entry.action == Verdict.DENY]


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
    after = [entry for entry in before if entry.pk not in removing]
    # An entry that is edited keeps its age.
    after = sorted(after + added, key=lambda entry: entry.pk or math.inf)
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


def _target_of(entry: AccessEntry) -> tuple[str, str | None]:
    return entry.network, _client_of(entry)


def _repeated(batch: Sequence[AccessEntry]) -> dict[tuple[str, str | None], int]:
    """By target: a stored entry that these say again, and that no newer entry overrules.

    A list that comes again leaves the exceptions that have been made to it by hand.
    """
    first = batch[0]
    found: dict[tuple[str, str | None], int] = {}
    stored = AccessEntry.objects.using(primary()).filter(
        network__in=[entry.network for entry in batch], user=first.user, client=first.client
    )
    for old in stored.order_by("pk"):
        if old.action != first.action:
            is_exception = first.is_from_list and not old.is_from_list
            if not is_exception and (old.ends is None or old.ends > timezone.now()):
                found.pop(_target_of(old), None)
        elif _is_same_source(old, first):
            found[_target_of(old)] = old.pk
    return found


def _is_same_source(old: AccessEntry, new: AccessEntry) -> bool:
    """A list's note often has its date. One without a note leaves entries that were typed alone."""
    are_from_lists = old.is_from_list and new.is_from_list
    return are_from_lists or (old.note == new.note and bool(new.note or not new.is_from_list))


def _in_batches(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))
