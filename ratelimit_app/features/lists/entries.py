"""The allow and deny list: callers that are never limited, and callers that are always refused."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Any

from ratelimit_app.features.address_lists.following import AddressLists, AddressMatch
from ratelimit_app.features.lists.networks import numbers_of
from ratelimit_app.request.caller import Address
from ratelimit_app.request.clients import ClientId


class ListAction(StrEnum):
    """What a list entry does to a caller: allow or deny."""

    ALLOW = "allow"
    DENY = "deny"


_ORDER = ("deny", "allow", "tier")  # Between lists on one network.
_VERDICTS = {verdict.value: verdict for verdict in ListAction}
# For one client or network: each entry's verdict and the Unix time at which it ends, oldest first.
Ends = list[tuple[ListAction, float]]


class AccessList:
    """The allow and deny list in memory, indexed by client and by network.

    Looking up an address costs one dictionary access for each prefix length in use, and one
    search of the `named` lists.
    """

    def __init__(
        self, entries: Iterable[Sequence[Any]] = (), named: AddressLists | None = None
    ) -> None:
        """Each entry holds the arguments of `add`."""
        self._named = named
        self.users: dict[str, Ends] = {}  # By a user's primary key, or by any other client's id.
        self.kinds: set[str] = set()  # Of those other clients.
        self.clients_listed_until = dict.fromkeys(ListAction, 0.0)
        self.networks: dict[int, dict[int, dict[int, Ends]]] = {}  # By version, host bits, prefix.
        for entry in entries:
            self.add(*entry)

    def add(self, verdict: str, network: str, user: str | None, ends: float | None) -> None:
        """Of the entries in force for one target, the one that was added last wins."""
        if user is not None:
            own = self.users.setdefault(user, [])
            until = self.clients_listed_until
            until[ListAction(verdict)] = max(until[ListAction(verdict)], ends or math.inf)
            if (client := ClientId.parse(user)).id:
                self.kinds.add(client.kind)
        else:
            version, host_bits, prefix = numbers_of(network)
            sizes = self.networks.setdefault(version, {})
            if host_bits not in sizes:
                sizes = self.networks[version] = dict(sorted({**sizes, host_bits: {}}.items()))
            own = sizes[host_bits].setdefault(prefix, [])
        own.append((ListAction(verdict), ends or math.inf))

    @property
    def has_addresses(self) -> bool:
        return bool(self.networks or (self._named and self._named.published))

    def deciding(self, address: Address | None, now: float) -> AddressMatch | None:
        """The entry or named list that decides an address, if any has it.

        The longest prefix wins, but a tier lifts no denial: only an allowance makes an exception.
        """
        if address is None:
            return None
        found = list(self._entries_with(address, now))
        if self._named and self._named.published:
            tiers = self._named.process.rulebook.tiers
            listings = self._named.loaded.listings(address, now)
            # A tier may have been deleted, and code or SQL can store any action.
            found += [
                each
                for each in listings
                if each.action in _VERDICTS or (each.action == "tier" and each.tier in tiers)
            ]
        if len(found) < 2:
            return found[0] if found else None
        found.sort(key=self._precedence)
        verdict = next((each for each in found if each.action in _VERDICTS), found[0])
        return verdict if verdict.action == ListAction.DENY else found[0]

    def of_address(self, address: Address | None, now: float) -> ListAction | None:
        listing = self.deciding(address, now)
        return _VERDICTS.get(listing.action) if listing else None

    def _entries_with(self, address: Address, now: float) -> Iterator[AddressMatch]:
        number = int(address)
        for host_bits, prefixes in self.networks.get(address.version, {}).items():
            if (own := prefixes.get(number >> host_bits)) and (verdict := _in_force(own, now)):
                yield AddressMatch(verdict, address.max_prefixlen - host_bits)

    def _precedence(self, each: AddressMatch) -> tuple[object, ...]:
        level = self._named.process.rulebook.level_of(each.tier) if self._named else 0
        return -each.prefix_length, bool(each.name), _ORDER.index(each.action), -level, each.tier

    def of_clients(self, names: Iterable[str | None], now: float) -> ListAction | None:
        """For one caller's user, organisation and so on. Deny wins."""
        found = {_in_force(self.users[name], now) for name in names if name in self.users}
        return next((v for v in (ListAction.DENY, ListAction.ALLOW) if v in found), None)


def is_valid(verdict: str, network: str, user: str | None, ends: float | None) -> bool:
    with suppress(ValueError):
        return bool(ListAction(verdict) and (user is not None or numbers_of(network)))
    return False


def _in_force(ends: Ends, now: float) -> ListAction | None:
    return next((verdict for verdict, until in reversed(ends) if until > now), None)
