"""Which stored entry decides a caller, now and as entries end: for the admin and the commands.

A network of a named list takes part as an unsaved entry.
"""

import time
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime
from ipaddress import ip_network

from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimit_app.features.address_lists.following import AddressLists, AddressMatch
from ratelimit_app.features.lists.entries import ListAction, winner
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import around
from ratelimit_app.models.database import primary
from ratelimit_app.process import runtime


def in_force() -> QuerySet[AccessEntry]:
    return AccessEntry.objects.using(primary()).filter(Q(ends=None) | Q(ends__gt=timezone.now()))


def stand_in(name: str, action: str, network: str, ends: datetime | None) -> AccessEntry:
    """An unsaved entry for one network of the list with this name."""
    entry = AccessEntry(action=action, network=network, ends=ends)
    entry.list_name = name
    entry.note = _("on the list “%s”") % name
    return entry


def on_lists(network: str) -> Iterator[AccessEntry]:
    """The networks of named lists that contain the whole of this one."""
    wider = around(network)
    named = runtime.current().feature(AddressLists)
    for each in named.holding(ip_network(network).network_address, time.time()):
        if each.prefix_length < len(wider):
            ends = datetime.fromtimestamp(each.ends, UTC) if each.ends else None
            yield stand_in(each.name, each.action, wider[each.prefix_length], ends)


def concerning(network: str, clients: Collection[str | None] = ()) -> list[AccessEntry]:
    """All entries in force for a network or address, if any, and these clients. Oldest first."""
    found = []
    stored = in_force().order_by("pk")
    if network:
        found += [*on_lists(network), *stored.filter(network__in=around(network))]
    if names := set(filter(None, clients)):
        found += [entry for entry in stored.filter(network="") if entry.listed_as in names]
    return found


def deciding(entries: Iterable[AccessEntry], at: float) -> list[AccessEntry]:
    """Of one caller's entries, those that decide at this time: for its address and each client."""
    newest = {
        (entry.network, entry.listed_as, entry.list_name): entry
        for entry in entries
        if entry.ends is None or entry.ends.timestamp() > at
    }
    by_match = {
        AddressMatch(entry.action, ip_network(entry.network).prefixlen, entry.list_name): entry
        for entry in newest.values()
        if not entry.listed_as
    }
    found = [entry for entry in newest.values() if entry.listed_as]
    if by_match:
        found.insert(0, by_match[winner(list(by_match), runtime.current().rulebook)])
    return found


def denying(entries: Iterable[AccessEntry], at: float) -> list[AccessEntry]:
    return [entry for entry in deciding(entries, at) if entry.action == ListAction.DENY]


def moments_from(start: float, entries: Iterable[AccessEntry]) -> list[float]:
    """`start`, and each later moment at which one of these entries ends."""
    ends = (entry.ends.timestamp() for entry in entries if entry.ends)
    return sorted({start, *(end for end in ends if end > start)})
