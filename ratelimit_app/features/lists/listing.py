"""Changing the allow and deny list."""

import math
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from ipaddress import ip_network
from typing import Any

from django.db import transaction
from django.db.models import Case, OuterRef, Q, QuerySet, Subquery, When
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.address_lists.following import AddressLists
from ratelimit_app.features.history import records
from ratelimit_app.features.lists.conflicts import around, in_force, stand_in
from ratelimit_app.features.lists.entries import AccessList, ListAction
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import containing
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import runtime
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.text import MAX_SHOWN

MAX_ADDRESSES = 100


def too_many() -> str:
    message = _("That is over %d addresses and networks. Add them as a named list instead.")
    return message % MAX_ADDRESSES


def entries_for(
    action: str, target: Subject | Sequence[str], note: str = "", ends: datetime | None = None
) -> list[AccessEntry]:
    """Unsaved entries: one for a known client, or one for each network."""
    if not isinstance(target, Subject):
        targets: list[dict[str, Any]] = [{"network": network} for network in target]
    elif target.user:
        targets = [{"user": target.user}]
    else:
        targets = [{"client": target.other_client, "who": target.label[:MAX_SHOWN]}]
    return [AccessEntry(action=action, note=note, ends=ends, **each) for each in targets]


def for_same_target(entry: AccessEntry) -> QuerySet[AccessEntry]:
    stored = AccessEntry.objects.using(primary())
    return stored.filter(network=entry.network, user=entry.user, client=entry.client)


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


def denying_lately(subject: Subject, active: Runtime) -> list[AccessEntry]:
    """The entries that give the subject 403. A client is taken to be where it was last recorded."""
    caller = subject.caller(active)
    if not subject.origin.address:
        caller.origin = origin_of(records.last_address(subject))
    networks = containing(str(caller.origin.address))
    stored = in_force().filter(Q(network__in=networks) | Q(network="")).order_by("pk")
    newest = {(entry.network, client_of(entry)): entry for entry in stored}
    found = [newest["", name] for name in caller.listed_as() if name and ("", name) in newest]
    access = access_of([e for e in stored if e.network], active.feature(AddressLists))
    if deciding := access.deciding(caller.origin.address, time.time()):
        network = networks[deciding.prefix_length]
        on_list = deciding.name and stand_in(deciding.action, network, deciding.name)
        found.insert(0, on_list or newest[network, None])
    return [entry for entry in found if entry.action == ListAction.DENY]


def outlasting(entries: Sequence[AccessEntry], asked: datetime | None) -> list[str]:
    """A sentence for each saved entry whose verdict will hold beyond the end that was asked for."""
    if asked is None:
        return []
    sentences = []
    for entry in entries:
        if (until := _holds_until(entry, asked.timestamp())) <= asked.timestamp():
            continue
        words = {"who": entry.target, "how": _how_long(until)}
        if entry.action == ListAction.DENY:
            sentences.append(_("%(who)s stays denied %(how)s, as it was already.") % words)
        else:
            sentences.append(_("%(who)s stays allowed %(how)s, as it was already.") % words)
    return sentences


def bans_with_ends(subject: Subject, active: Runtime) -> list[tuple[AccessEntry, str]]:
    """Each entry that denies the subject, and how long it is denied. Another may outlast it."""
    address = str(subject.origin.address or records.last_address(subject))
    bans = []
    for entry in denying_lately(subject, active):
        own = AccessEntry(action=entry.action, network=address) if entry.network else entry
        bans.append((entry, _how_long(_holds_until(own, time.time()))))
    return bans


def _how_long(until: float) -> str:
    if until == math.inf:
        return _("permanently")
    moment = datetime.fromtimestamp(until, timezone.get_current_timezone())
    return _("until %s") % f"{moment:%Y-%m-%d %H:%M %Z}"


def _holds_until(entry: AccessEntry, start: float) -> float:
    """The first moment from `start` at which the entry's target no longer gets its verdict."""
    named = runtime.current().feature(AddressLists)
    network = ip_network(entry.network) if entry.network else None
    stored = in_force().filter(network__in=around(entry.network)) if network else None
    others = list((for_same_target(entry) if stored is None else stored).order_by("pk"))
    access = access_of(others, named)
    for at in moments_from(start, [each.ends for each in others], named):
        if network:
            # What decides only a part of the network says nothing of the whole.
            found = access.deciding(network.network_address, at)
            verdict = found.action if found and found.prefix_length <= network.prefixlen else None
        else:
            verdict = access.of_clients([client_of(entry)], at)
        if verdict != entry.action:
            return at
    return math.inf


def moments_from(start: float, ends: Iterable[datetime | None], named: AddressLists) -> list[float]:
    """`start`, and each later moment at which one of these entries or a named list ends."""
    moments = [end.timestamp() for end in ends if end]
    moments += [end for *_about, end in named.loaded.lists if end]
    return sorted({start, *(max(start, moment) for moment in moments)})


def access_of(entries: Sequence[AccessEntry], named: AddressLists) -> AccessList:
    """What a request would consult if these were the only entries."""
    access = AccessList(named=named)
    for entry in entries:
        ends = entry.ends.timestamp() if entry.ends else None
        access.add(entry.action, entry.network, client_of(entry), ends)
    return access


def client_of(entry: AccessEntry) -> str | None:
    return entry.client or (None if entry.user_id is None else str(entry.user_id))


def _repeated_by(entry: AccessEntry) -> AccessEntry | None:
    """The stored entry with the same target, action and note, unless a newer one overrules it."""
    own = for_same_target(entry) & in_force()
    for old in own.order_by("-pk"):
        if old.action != entry.action:
            return None
        if old.note == entry.note:
            return old
    return None
