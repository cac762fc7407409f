"""The guard that keeps staff from denying themselves, by an entry or by a named list."""

import math
import time
from collections.abc import Sequence
from copy import copy
from typing import Any

from django.db.models import Q
from django.http import HttpRequest

from ratelimit_app.callers import identity
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.features.address_lists.following import AddressLists, LoadedLists
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.address_lists.table import matches, pack
from ratelimit_app.features.lists import superusers
from ratelimit_app.features.lists.conflicts import in_force
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.listing import access_of, client_of, moments_from
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import containing
from ratelimit_app.process import runtime
from ratelimit_app.request.caller import Address

Rows = Sequence[AccessEntry | AddressList]


def shuts_out(request: HttpRequest, adding: Rows, removing: Rows = ()) -> bool:
    """Whether the change would deny this person, now or when some entry or list has ended."""
    active = runtime.up_to_date()
    caller = identity.unidentified(request, active)
    identity.identify(request, active, active.config.keys, caller)
    return _denies(caller.origin.address, set(caller.listed_as()) - {None}, adding, removing)


def shuts_out_superuser(adding: Rows, removing: Rows = ()) -> bool:
    """The same for the addresses from which superusers have signed in."""
    addresses = (origin_of(each).address for each in superusers.addresses())
    return any(_denies(address, set(), adding, removing) for address in addresses)


def _denies(address: Address | None, names: set[str | None], adding: Rows, removing: Rows) -> bool:
    own, named, now = containing(str(address)), runtime.current().feature(AddressLists), time.time()

    stored = in_force().filter(Q(network__in=own) | Q(network="")).order_by("pk")
    before = [entry for entry in stored if entry.network or client_of(entry) in names]
    after = [entry for entry in before if entry not in removing]
    after += [row for row in adding if isinstance(row, AccessEntry)]
    after.sort(key=lambda entry: entry.pk or math.inf)  # An entry that is edited keeps its age.
    old, new = (
        access_of(before, named),
        access_of(after, _changed(named, address, adding, removing)),
    )

    ends = [row.ends for row in (*before, *adding)]
    for at in moments_from(now, ends, named):
        was, will_be = (
            ListAction.DENY in (each.of_address(address, at), each.of_clients(names, at))
            for each in (old, new)
        )
        if will_be and not was:
            return True
    return False


def _changed(
    named: AddressLists, address: Address | None, adding: Rows, removing: Rows
) -> AddressLists:
    """The lists after the change, with only those of their networks that have the address."""
    gone = {row.name for row in removing if isinstance(row, AddressList)}
    own = containing(str(address))
    lists: list[Any] = []
    networks = []
    found = matches(named.loaded.table, address) if address else ()
    for length, number in found:
        if named.loaded.lists[number][0] not in gone:
            lists.append(named.loaded.lists[number])
            networks.append(own[length])
    for row in adding:
        if isinstance(row, AddressList):
            lists.append(
                (row.name or "new", row.action, row.tier, row.ends and row.ends.timestamp())
            )
            networks.append("\n".join(row.among(own)))
    changed = copy(named)
    changed.published, changed.loaded = {"lists": lists}, LoadedLists("", lists, pack(networks))
    return changed
