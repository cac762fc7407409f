"""The keeper looks up what a request could not: its client's tier, or its billing anchor."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

from django.db import Error, transaction

from ratelimit_app.callers import credentials, hooks, tenants
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.directory import Directory
from ratelimit_app.callers.members import best_tiers
from ratelimit_app.clients import ClientKind
from ratelimit_app.features.usage import sources, stored_ledger
from ratelimit_app.features.usage.ledger import Customer, LedgerEntry
from ratelimit_app.features.usage.sources import Unsettled
from ratelimit_app.models.database import as_the_sites, primary
from ratelimit_app.process import saving
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.calendar import THE_FIRST, UNKNOWN_ANCHOR
from ratelimit_app.rules.keys import USER


def fill_in(entries: Sequence[LedgerEntry], directory: Directory) -> None:
    """Give the entries the tiers and the anchors that can be looked up now."""
    unsure = [entry for entry in entries if entry.customer.plans]
    for entry, tier in zip(unsure, _tiers([e.customer for e in unsure], directory), strict=True):
        if tier:
            entry.customer = entry.customer.on_tier(tier)
    unknown = [entry for entry in entries if not entry.customer.has_anchor]
    found = anchors({entry.customer.owner for entry in unknown}, directory)
    for entry in unknown:
        if anchor := found.get(entry.customer.owner):
            entry.customer = entry.customer._replace(anchor=anchor.toordinal())


def settle(unsettled: Sequence[Unsettled], directory: Directory) -> list[LedgerEntry]:
    """Bill the usage whose tier can be looked up now, and put the rest aside. Returns the entries.

    A client that has no row can never be looked up. Its usage stays without a tier or overage.
    """
    tiers = _tiers([each.customer for each in unsettled], directory)
    found = list(zip(unsettled, tiers, strict=True))
    saving.put_aside("unsettled", [each for each, tier in found if tier == ""])
    known = [(each, tier) for each, tier in found if tier]
    entries = sources.divide_late(known) if known else []
    stored_ledger.add(entries)
    return entries


def anchors(owners: Collection[str], directory: Directory) -> dict[str, date]:
    """Billing anchors by client id, unless the client is deleted or the site's code raises."""
    found = {
        str(client): hooks.anchor_from(directory.kinds.by_name[client.kind], row) or THE_FIRST
        for client, row in _rows(owners, directory)
    }
    return {owner: anchor for owner, anchor in found.items() if anchor != UNKNOWN_ANCHOR}


def _tiers(customers: Sequence[Customer], directory: Directory) -> list[str | None]:
    """Each customer's tier. It is empty if it cannot be looked up now, and None if it never can."""
    keys: defaultdict[str, set[str]] = defaultdict(set)
    for customer in customers:
        keys[customer.owner].add(customer.key)
    named = {}
    found = {}
    for client, row in _rows(keys, directory):
        for key in keys[str(client)]:
            caller = Caller(origin_of(""))
            tier = _named_by_code(client, row, key, directory, caller)
            found[str(client), key] = ""
            if not caller.is_tier_unknown:
                named[client, key] = tier
    if named:
        with suppress(Error), transaction.atomic(primary()):
            members = best_tiers({client for client, _ in named}, directory.rulebook.tiers)
            found |= {(str(c), key): tier or members[c] for (c, key), tier in named.items()}
    return [found.get((customer.owner, customer.key)) for customer in customers]


def _named_by_code(
    client: ClientId, row: Any, key: str, directory: Directory, caller: Caller
) -> str | None:
    """The tier that the site's code names. As for a request, `TIER` is only for the key `user`."""
    config = directory.config
    if key == USER and config.tier and credentials.can_hold(row):
        tier = hooks.tier_from(config.tier, hooks.bare_request(row), directory.rulebook, caller)
        if tier:
            return tier
    kind = config.keys.get(key)
    if not isinstance(kind, ClientKind):
        kind = directory.kinds.by_name[client.kind]
    return hooks.tier_from(kind.tier, row, directory.rulebook, caller)


def _rows(owners: Collection[str], directory: Directory) -> Iterator[tuple[ClientId, Any]]:
    """The clients that exist. Each is yielded inside its tenant."""
    for client, row in directory.kinds.fetch_all(map(ClientId.parse, owners)).items():
        with tenants.entered(client.tenant):
            yield client, as_the_sites(row)
