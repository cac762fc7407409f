"""Saves allow and deny entries, and says how long they hold."""

import math
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import Case, OuterRef, Q, QuerySet, Subquery, When
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.history import records
from ratelimit_app.features.lists import verdicts
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.parsing import read_networks
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.text import MAX_SHOWN

_MAX_NETWORKS = 100


def networks_in(text: str) -> list[str]:
    """The networks in the text. Raises ValueError also if they are too many for single entries."""
    networks = read_networks(text)
    if len(networks) > _MAX_NETWORKS:
        message = _("That is over %d addresses and networks. Add them as a named list instead.")
        raise ValueError(message % _MAX_NETWORKS)
    return networks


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

    An entry that repeats a stored one is saved over it, with the later of their two ends.
    Returns the number of such repeats.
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
    """Add `overruled_by`: the target's newest entry in force, if that says the opposite."""
    newer = verdicts.in_force().filter(
        pk__gt=OuterRef("pk"), network=OuterRef("network"), client=OuterRef("client")
    )
    newer = newer.filter(Q(user=None) | Q(user=OuterRef("user"))).order_by("-pk")
    opposite = newer.annotate(opposite=Case(When(~Q(action=OuterRef("action")), then="pk")))
    return entries.annotate(overruled_by=Subquery(opposite.values("opposite")[:1]))


def denying_lately(subject: Subject, active: Runtime) -> list[AccessEntry]:
    """The entries that give the subject 403. A client is taken to be where it was last recorded."""
    entries = verdicts.concerning(_last_address(subject), subject.caller(active).listed_as())
    return verdicts.denying(entries, time.time())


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
    bans = []
    for entry in denying_lately(subject, active):
        own = entry
        if entry.network:  # A narrower entry may decide the address, and not the whole network.
            own = AccessEntry(action=entry.action, network=_last_address(subject))
        bans.append((entry, _how_long(_holds_until(own, time.time()))))
    return bans


def _last_address(subject: Subject) -> str:
    return str(subject.origin.address or origin_of(records.last_address(subject)).address or "")


def _how_long(until: float) -> str:
    if until == math.inf:
        return _("permanently")
    moment = datetime.fromtimestamp(until, timezone.get_current_timezone())
    return _("until %s") % f"{moment:%Y-%m-%d %H:%M %Z}"


def _holds_until(entry: AccessEntry, start: float) -> float:
    """The first moment from `start` at which the entry's target no longer gets its verdict."""
    entries = verdicts.concerning(entry.network, [entry.listed_as])
    for at in verdicts.moments_from(start, entries):
        if [each.action for each in verdicts.deciding(entries, at)] != [entry.action]:
            return at
    return math.inf


def _repeated_by(entry: AccessEntry) -> AccessEntry | None:
    """The stored entry with the same target, action and note, unless a newer one overrules it."""
    own = for_same_target(entry) & verdicts.in_force()
    for old in own.order_by("-pk"):
        if old.action != entry.action:
            return None
        if old.note == entry.note:
            return old
    return None
