"""Entries that say the opposite about the same callers, and which of them wins."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_network
from typing import NamedTuple

from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimit_app.features.address_lists.following import AddressLists
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import Network, containing, numbers_of
from ratelimit_app.models.database import primary
from ratelimit_app.process import runtime

_NAMED = 5
_ON_A_LIST = 0  # A primary key older than any other: for one network, a single entry wins.


class EntryConflict(NamedTuple):
    """The narrower entry wins, and of two for the same target, the newer."""

    winner: AccessEntry
    loser: AccessEntry

    def __str__(self) -> str:
        words = {"winner": described(self.winner), "loser": described(self.loser)}
        if self.winner.target == self.loser.target and self.loser.pk != _ON_A_LIST:
            return _("%(winner)s overrules %(loser)s, which is older.") % words
        return _("%(winner)s is an exception to %(loser)s.") % words


def in_force() -> QuerySet[AccessEntry]:
    return AccessEntry.objects.using(primary()).filter(Q(ends=None) | Q(ends__gt=timezone.now()))


def described(entry: AccessEntry) -> str:
    return f"“{entry}” ({entry.note})" if entry.note else f"“{entry}”"


def conflicts_of(entries: Sequence[AccessEntry]) -> list[EntryConflict]:
    """Between these, which have one action and may not be saved yet, and what is stored."""
    first = entries[0]
    others = in_force().exclude(action=first.action).exclude(pk=first.pk).order_by("pk")
    if not first.network:
        own = others.filter(network="", user=first.user, client=first.client)
        return [_between(first, old) for old in own]
    stored = [*_on_lists(entries), *others.exclude(network="")]
    found = [_between(new, old) for new, old in _inside(entries, stored)]
    return found + [
        EntryConflict(a, b) for a, b in _inside(stored, entries) if a.network != b.network
    ]


def stand_in(action: str, network: str, name: str) -> AccessEntry:
    """A network of a named list, as an entry for messages. It is never saved."""
    note = _("on the list “%s”") % name
    return AccessEntry(pk=_ON_A_LIST, action=action, network=network, note=note)


def around(network: str) -> list[str]:
    """The network and all that contain it, by prefix length."""
    parsed = ip_network(network)
    return containing(str(parsed.network_address))[: parsed.prefixlen + 1]


def _on_lists(entries: Sequence[AccessEntry]) -> Iterator[AccessEntry]:
    """Networks of named lists that say the opposite, and that may overlap these entries."""
    opposite = ListAction.DENY if entries[0].action == ListAction.ALLOW else ListAction.ALLOW
    loaded, beginnings = runtime.current().feature(AddressLists).loaded, set()
    for entry in entries:
        network, wider = ip_network(entry.network), around(entry.network)
        for each in loaded.listings(network.network_address, time.time()):
            if each.action == opposite and each.prefix_length <= network.prefixlen:
                yield stand_in(opposite, wider[each.prefix_length], each.name)
        if network.num_addresses > 1:
            beginnings.add(_beginning(network))
    if beginnings:  # Only a network can have a list's networks inside it.
        lists = AddressList.objects.using(primary()).filter(action=opposite)
        for row in lists.filter(Q(ends=None) | Q(ends__gt=timezone.now())):
            near = (n for n in row.networks.split() if n.startswith(tuple(beginnings)))
            yield from (stand_in(opposite, each, row.name) for each in near)


def _beginning(network: Network) -> str:
    """The text that all its addresses start with. Comparing that saves parsing a long list."""
    if network.version == 4:
        octets = str(network).split(".")[: network.prefixlen // 8]
        return "".join(f"{octet}." for octet in octets)
    return str(network).partition(":")[0] if network.prefixlen >= 16 else ""


def _between(new: AccessEntry, old: AccessEntry) -> EntryConflict:
    """For an entry whose target is the other's, or a part of it."""
    is_older = new.network == old.network and new.pk and new.pk < old.pk
    return EntryConflict(old, new) if is_older else EntryConflict(new, old)


def in_words(conflicts: Sequence[EntryConflict]) -> str:
    sentences = list(map(str, conflicts[:_NAMED]))
    if more := len(conflicts[_NAMED:]):
        message = ngettext("There is %d more conflict.", "There are %d more conflicts.", more)
        sentences.append(message % more)
    return " ".join(sentences)


def _inside(
    inner: Iterable[AccessEntry], outer: Iterable[AccessEntry]
) -> Iterator[tuple[AccessEntry, AccessEntry]]:
    """Each pair in which the first's network is the second's, or a part of it."""
    by_numbers = {numbers: entry for entry, numbers in _numbered(outer)}
    sizes = {(version, host_bits) for version, host_bits, _prefix in by_numbers}
    for entry, (version, host_bits, prefix) in _numbered(inner):
        for its_version, bits in sizes:
            is_wider = its_version == version and bits >= host_bits
            if is_wider and (found := by_numbers.get((version, bits, prefix >> bits - host_bits))):
                yield entry, found


def _numbered(entries: Iterable[AccessEntry]) -> Iterator[tuple[AccessEntry, tuple[int, int, int]]]:
    for entry in entries:
        with suppress(ValueError):  # Code or SQL can store anything.
            yield entry, numbers_of(entry.network)
