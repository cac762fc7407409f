"""Entries that say the opposite about the same callers, and which of them wins."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_network
from typing import NamedTuple

from django.db.models import Q
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.lists import verdicts
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import Network, numbers_of
from ratelimit_app.models.database import primary

_NAMED = 5


class EntryConflict(NamedTuple):
    """Two entries that disagree. The narrower one wins or, for the same target, the newer."""

    winner: AccessEntry
    loser: AccessEntry

    def __str__(self) -> str:
        words = {"winner": described(self.winner), "loser": described(self.loser)}
        if self.winner.target == self.loser.target and not self.loser.list_name:
            return _("%(winner)s overrules %(loser)s, which is older.") % words
        return _("%(winner)s is an exception to %(loser)s.") % words


def described(entry: AccessEntry) -> str:
    return f"“{entry}” ({entry.note})" if entry.note else f"“{entry}”"


def conflicts_of(entries: Sequence[AccessEntry]) -> list[EntryConflict]:
    """The conflicts between these entries and what is stored.

    The entries all have the same action, and need not be saved yet.
    """
    first = entries[0]
    opposite = ListAction.DENY if first.action == ListAction.ALLOW else ListAction.ALLOW
    others = verdicts.in_force().filter(action=opposite).exclude(pk=first.pk).order_by("pk")
    if not first.network:
        own = others.filter(network="", user=first.user, client=first.client)
        return [_between(first, old) for old in own]
    stored = [*_near_on_lists(entries, opposite), *others.exclude(network="")]
    found = [_between(new, old) for new, old in _inside(entries, stored)]
    return found + [
        EntryConflict(old, new)
        for old, new in _inside(stored, entries)
        if old.network != new.network
    ]


def _near_on_lists(entries: Sequence[AccessEntry], action: str) -> Iterator[AccessEntry]:
    """The networks of lists with this action that contain these entries, or may be inside them."""
    for entry in entries:
        yield from (each for each in verdicts.on_lists(entry.network) if each.action == action)
    networks = (ip_network(entry.network) for entry in entries)
    # A single address has nothing inside it, so it needs no reading of the lists.
    if beginnings := tuple({_beginning(each) for each in networks if each.num_addresses > 1}):
        lists = AddressList.objects.using(primary()).filter(action=action)
        for row in lists.filter(Q(ends=None) | Q(ends__gt=timezone.now())):
            near = (each for each in row.networks.split() if each.startswith(beginnings))
            yield from (verdicts.stand_in(row.name, action, each, row.ends) for each in near)


def _beginning(network: Network) -> str:
    """The text that all its addresses start with. Comparing that saves parsing a long list."""
    if network.version == 4:
        octets = str(network).split(".")[: network.prefixlen // 8]
        return "".join(f"{octet}." for octet in octets)
    return str(network).partition(":")[0] if network.prefixlen >= 16 else ""


def _between(new: AccessEntry, old: AccessEntry) -> EntryConflict:
    """The conflict of `new` with `old`, whose target is the same or wider."""
    is_older = new.network == old.network and new.pk and old.pk and new.pk < old.pk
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
