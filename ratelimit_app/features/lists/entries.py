"""The allow and deny list: callers that are never limited, and callers that are always refused."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Any

from ratelimit_app.features.address_lists.following import AddressLists, AddressMatch
from ratelimit_app.features.lists.networks import numbers_of
from ratelimit_app.request.caller import Address
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.rulebook import Rulebook


class ListAction(StrEnum):
    """What a list entry does to a caller: allow or deny."""

    ALLOW = "allow"
    DENY = "deny"


_ORDER = ("deny", "allow", "tier")  # Which list wins, of several with the same network.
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
        """The entries come oldest first. Of those in force for one target, the newest wins."""
        self._named = named
        self.users: dict[str, Ends] = {}  # By a user's primary key, or by any other client's id.
        self.kinds: set[str] = set()  # The kinds of those other clients.
        self.clients_listed_until = dict.fromkeys(ListAction, 0.0)
        self.networks: dict[int, dict[int, dict[int, Ends]]] = {}  # By version, host bits, prefix.
        for action, network, user, ends in entries:
            self._add(ListAction(action), network, user, ends or math.inf)

    def _add(self, action: ListAction, network: str, user: str | None, ends: float) -> None:
        if user is not None:
            self.users.setdefault(user, []).append((action, ends))
            self.clients_listed_until[action] = max(self.clients_listed_until[action], ends)
            if (client := ClientId.parse(user)).id:
                self.kinds.add(client.kind)
        else:
            version, host_bits, prefix = numbers_of(network)
            prefixes = self.networks.setdefault(version, {}).setdefault(host_bits, {})
            prefixes.setdefault(prefix, []).append((action, ends))

    @property
    def has_addresses(self) -> bool:
        return bool(self.networks or (self._named and self._named.published))

    def deciding(self, address: Address | None, now: float) -> AddressMatch | None:
        """The entry or named list that decides an address, if any holds it."""
        if address is None or self._named is None:
            return None
        found = self._named.holding(address, now) if self._named.published else []
        number = int(address)
        for host_bits, prefixes in self.networks.get(address.version, {}).items():
            if (own := prefixes.get(number >> host_bits)) and (action := _in_force(own, now)):
                found.append(AddressMatch(action, address.max_prefixlen - host_bits))
        return winner(found, self._named.process.rulebook) if found else None

    def of_address(self, address: Address | None, now: float) -> ListAction | None:
        match = self.deciding(address, now)
        return _VERDICTS.get(match.action) if match else None

    def of_clients(self, names: Iterable[str | None], now: float) -> ListAction | None:
        """The verdict on one caller's clients, such as its user and organisation. Deny wins."""
        found = {_in_force(self.users[name], now) for name in names if name in self.users}
        return next((v for v in (ListAction.DENY, ListAction.ALLOW) if v in found), None)


def winner(matches: Sequence[AddressMatch], rulebook: Rulebook) -> AddressMatch:
    """The match that decides an address.

    The longest prefix wins, and then a single entry over a list. But a tier lifts no denial.
    """
    if len(matches) == 1:
        return matches[0]

    def precedence(each: AddressMatch) -> tuple[object, ...]:
        level = rulebook.level_of(each.tier)
        return -each.prefix_length, bool(each.name), _ORDER.index(each.action), -level, each.tier

    ranked = sorted(matches, key=precedence)
    verdict = next((each for each in ranked if each.action in _VERDICTS), ranked[0])
    return verdict if verdict.action == ListAction.DENY else ranked[0]


def is_valid(verdict: str, network: str, user: str | None, ends: float | None) -> bool:
    with suppress(ValueError):
        return bool(ListAction(verdict) and (user is not None or numbers_of(network)))
    return False


def _in_force(ends: Ends, now: float) -> ListAction | None:
    return next((verdict for verdict, until in reversed(ends) if until > now), None)
