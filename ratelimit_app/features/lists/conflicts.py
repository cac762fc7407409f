"""Entries that say the opposite about the same callers, and which of them wins."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import numbers_of
from ratelimit_app.models.database import primary

_NAMED = 5


class Conflict(NamedTuple):
    """The narrower entry wins, and of two for the same target, the newer."""

    winner: AccessEntry
    loser: AccessEntry

    def __str__(self) -> str:
        words = {"winner": described(self.winner), "loser": described(self.loser)}
        if self.winner.target == self.loser.target:
            return _("%(winner)s overrules %(loser)s, which is older.") % words
        return _("%(winner)s is an exception to %(loser)s.") % words


def in_force() -> QuerySet[AccessEntry]:
    return AccessEntry.objects.using(primary()).filter(Q(ends=None) | Q(ends__gt=timezone.now()))


def described(entry: AccessEntry) -> str:
    return f"“{entry}” ({entry.note})" if entry.note else f"“{entry}”"


def conflicts_of(entries: Sequence[AccessEntry]) -> list[Conflict]:
    """Between these, which have one action and may not be saved yet, and the stored entries."""
    first = entries[0]
    others = in_force().exclude(action=first.action).exclude(pk=first.pk).order_by("pk")
    if not first.network:
        own = others.filter(network="", user=first.user, client=first.client)
        return [_between(first, old) for old in own]
    stored = list(others.exclude(network=""))
    found = [_between(new, old) for new, old in _inside(entries, stored)]
    return found + [Conflict(a, b) for a, b in _inside(stored, entries) if a.network != b.network]


def _between(new: AccessEntry, old: AccessEntry) -> Conflict:
    """For an entry whose target is the other's, or a part of it."""
    is_older = new.network == old.network and new.pk and new.pk < old.pk
    return Conflict(old, new) if is_older else Conflict(new, old)


def in_words(conflicts: Sequence[Conflict]) -> str:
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
