"""Keeps staff from denying themselves or a superuser, by an entry or by a named list."""

import math
import time
from collections.abc import Collection, Sequence

from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from ratelimit_app.callers import identity
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.lists import superusers, verdicts
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import containing
from ratelimit_app.process import runtime

Rows = Sequence[AccessEntry | AddressList]


class ShutsOutSelf(ValueError):
    """The change would deny the person who makes it."""


def check(request: HttpRequest, adding: Rows, removing: Rows = ()) -> None:
    """Raise ValueError if the change would deny this person, now or when something has ended.

    Unless this person is a superuser, the same holds for the addresses of superusers.
    """
    active = runtime.up_to_date()
    caller = identity.unidentified(request, active)
    identity.identify(request, active, active.config.keys, caller)
    address = str(caller.origin.address or "")
    if _denies(address, caller.listed_as(), adding, removing):
        advice = _(
            "This would shut you out, now or when an entry that allows you ends. Allow your "
            "own address for at least as long, or leave it out."
        )
        added = _entries_of(adding, address, caller.listed_as())
        own = ", ".join(entry.target for entry in added if entry.action == ListAction.DENY)
        cause = _("%s includes you.") % own if own else ""
        raise ShutsOutSelf(f"{cause} {advice}".strip())
    if getattr(request.user, "is_superuser", False):
        return
    if any(_denies(each, (), adding, removing) for each in superusers.addresses()):
        raise ValueError(_("Only a superuser can deny an address that a superuser signs in from."))


def obstacles_to_deleting(request: HttpRequest, rows: Rows, own_access: str) -> list[str]:
    """Why this person may not delete the rows. `own_access` is the reason if they need one."""
    try:
        check(request, [], rows)
    except ValueError as error:
        return [own_access if isinstance(error, ShutsOutSelf) else str(error)]
    return []


def _denies(address: str, clients: Collection[str | None], adding: Rows, removing: Rows) -> bool:
    """Whether the change denies this caller at a time at which it would not have been denied."""
    before = verdicts.concerning(address, clients)
    lists_gone = {row.name for row in removing if isinstance(row, AddressList) and row.pk}
    after = [each for each in before if each not in removing and each.list_name not in lists_gone]
    after += _entries_of(adding, address, clients)
    after.sort(key=lambda entry: entry.pk or math.inf)  # An entry that is edited keeps its age.
    return any(
        verdicts.denying(after, at) and not verdicts.denying(before, at)
        for at in verdicts.moments_from(time.time(), before + after)
    )


def _entries_of(rows: Rows, address: str, clients: Collection[str | None]) -> list[AccessEntry]:
    """What these entries and lists have for one caller."""
    networks = containing(address)
    found = []
    for row in rows:
        if isinstance(row, AddressList):
            own = row.among(networks)
            found += [verdicts.stand_in(row.name, row.action, each, row.ends) for each in own]
        elif row.network in networks or (row.listed_as and row.listed_as in clients):
            found.append(row)
    return found
