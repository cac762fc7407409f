"""The keeper looks up what a request could not: its client's tier, or its billing anchor."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

from django.db import Error, transaction

from ratelimit_app.callers import credentials, hooks, tenants
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.directory import Directory
from ratelimit_app.callers.members import best_tiers
from ratelimit_app.features.usage import stored_ledger
from ratelimit_app.features.usage.ledger import LedgerEntry, Unsettled
from ratelimit_app.models.database import as_the_sites, primary
from ratelimit_app.process import saving
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.calendar import THE_FIRST, UNKNOWN_ANCHOR


def fill_in(entries: Sequence[LedgerEntry], directory: Directory) -> None:
    """Give the entries the tiers and the anchors that can be looked up now."""
    tiers = _tiers({entry.customer.owner for entry in entries if entry.customer.plans}, directory)
    for entry in entries:
        if entry.customer.plans and (tier := tiers.get(entry.customer.owner)):
            entry.customer = entry.customer.on_tier(tier)
    unknown = [entry for entry in entries if not entry.customer.has_anchor]
    found = anchors({entry.customer.owner for entry in unknown}, directory)
    for entry in unknown:
        if anchor := found.get(entry.customer.owner):
            entry.customer = entry.customer._replace(anchor=anchor.toordinal())


def settle(unsettled: Sequence[Unsettled], directory: Directory) -> None:
    """Save the overage of those whose tier can be looked up now, and put the others aside.

    A client that has no row can never be looked up. Its usage stays without a tier or overage.
    """
    tiers = _tiers({each.owner for each in unsettled}, directory)
    stored_ledger.add([each.on_tier(tier) for each in unsettled if (tier := tiers.get(each.owner))])
    saving.put_aside("unsettled", [each for each in unsettled if tiers.get(each.owner) == ""])


def anchors(owners: Collection[str], directory: Directory) -> dict[str, date]:
    """By client's id. A client is left out if it has gone, or if the site's method raises."""
    found = {
        str(client): hooks.anchor_from(directory.kinds.by_name[client.kind], row) or THE_FIRST
        for client, row in _rows(owners, directory)
    }
    return {owner: anchor for owner, anchor in found.items() if anchor != UNKNOWN_ANCHOR}


def _tiers(owners: Collection[str], directory: Directory) -> dict[str, str]:
    """By client's id. A tier is empty if it cannot be looked up just now."""
    named, found = {}, {}
    for client, row in _rows(owners, directory):
        caller = Caller(origin_of(""))
        tier = _named_by_code(client, row, directory, caller)
        found[str(client)] = ""
        if not caller.is_tier_unknown:
            named[client] = tier
    if named:
        with suppress(Error), transaction.atomic(primary()):
            members = best_tiers(list(named), directory.rulebook.tiers)
            found |= {str(client): tier or members[client] for client, tier in named.items()}
    return found


def _named_by_code(client: ClientId, row: Any, directory: Directory, caller: Caller) -> str | None:
    hook, rulebook = directory.config.tier, directory.rulebook
    if hook and credentials.can_hold(row):
        tier = hooks.tier_from(hook, hooks.bare_request(row), rulebook, caller)
        if tier:
            return tier
    return hooks.tier_from(directory.kinds.by_name[client.kind].tier, row, rulebook, caller)


def _rows(owners: Collection[str], directory: Directory) -> Iterator[tuple[ClientId, Any]]:
    """The clients that exist. Each is yielded inside its tenant."""
    for client, row in directory.kinds.fetch_all(map(ClientId.parse, owners)).items():
        with tenants.entered(client.tenant):
            yield client, as_the_sites(row)
