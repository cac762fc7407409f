"""Changing the allow and deny list."""

import math
import time
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import Case, OuterRef, Q, QuerySet, Subquery, When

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


def entries_for(
    action: str, networks: Sequence[str], client: Subject | None, note: str, ends: datetime | None
) -> list[AccessEntry]:
    targets: list[dict[str, Any]] = [{"network": n} for n in networks]
    if client and client.user:
        targets = [{"user": client.user}]
    elif client and client.id:
        targets = [{"client": client.other_client, "who": client.label[:MAX_SHOWN]}]
    return [AccessEntry(action=action, note=note, ends=ends, **target) for target in targets]


def put(entries: Sequence[AccessEntry]) -> int:
    """Save entries. No other entry is deleted or shortened.

    One that repeats a stored entry extends that, and takes its primary key and its end.
    Returns how many did.
    """
    repeats = 0
    with transaction.atomic(primary()):
        Marker.revise(Marker.ACCESS)  # Its row lock makes a second click wait for the first.
        for entry in entries:
            if entry.pk is None and (old := _repeated_by(entry)):
                entry.pk = old.pk
                entry.ends = max(entry.ends, old.ends) if entry.ends and old.ends else None
                repeats += 1
            entry.save()
    return repeats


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


def _repeated_by(entry: AccessEntry) -> AccessEntry | None:
    """The stored entry with the same target, action and note, unless a newer one overrules it."""
    own = in_force().filter(network=entry.network, user=entry.user, client=entry.client)
    for old in own.order_by("-pk"):
        if old.action != entry.action:
            return None
        if old.note == entry.note:
            return old
    return None
