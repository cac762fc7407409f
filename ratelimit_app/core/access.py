"""The allow and deny list: callers that are never limited, and callers that are always refused."""

import re
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_network, summarize_address_range

from ratelimit_app.core.addresses import Address, parse_address
from ratelimit_app.core.clients import ClientId

DENY_LIST = "(deny list)"  # Stands in for a rule's name in history. No rule can be called this.
MAX_ENTRIES = 100_000
Network = IPv4Network | IPv6Network


class Verdict(StrEnum):
    """What a list entry does to a caller: allow or deny."""

    ALLOW = "allow"
    DENY = "deny"


Ends = dict[str, float]  # For one user or network: the Unix time at which each verdict expires.


class AccessList:
    """The allow and deny list in memory, indexed by client and by network.

    Looking up an address costs one dictionary access for each prefix length in use.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[str, str, str | None, float | None]] = []
        self.users: dict[str, Ends] = {}  # By a user's primary key, or by any other client's id.
        self.kinds: set[str] = set()  # Of those other clients.
        self.networks: dict[int, dict[int, dict[int, Ends]]] = {}  # By version, host bits, prefix.

    def add(self, verdict: str, network: str, user: str | None, ends: float | None) -> None:
        if user is not None:
            own = self.users.setdefault(user, {})
            if (client := ClientId.parse(user)).id:
                self.kinds.add(client.kind)
        else:
            version, host_bits, prefix = _numbers(network)
            sizes = self.networks.setdefault(version, {})
            if host_bits not in sizes:
                sizes = self.networks[version] = dict(sorted({**sizes, host_bits: {}}.items()))
            own = sizes[host_bits].setdefault(prefix, {})
        own[verdict] = max(own.get(verdict, 0), ends or float("inf"))
        self.entries.append((verdict, network, user, ends))

    def of_address(self, address: Address | None, now: float) -> Verdict | None:
        if address is None:
            return None
        number = int(address)
        for host_bits, prefixes in self.networks.get(address.version, {}).items():
            if (own := prefixes.get(number >> host_bits)) and (verdict := _in_force(own, now)):
                return verdict
        return None

    def of_clients(self, names: Iterable[str | None], now: float) -> Verdict | None:
        """For one caller's user, organisation and so on. Deny wins."""
        found = {_in_force(self.users[name], now) for name in names if name in self.users}
        return next((v for v in (Verdict.DENY, Verdict.ALLOW) if v in found), None)


def _in_force(ends: Ends, now: float) -> Verdict | None:
    return next((v for v in (Verdict.DENY, Verdict.ALLOW) if ends.get(v, 0) > now), None)


@lru_cache(maxsize=MAX_ENTRIES)  # Each edit reloads the list, and parsing is the slow part.
def _numbers(text: str) -> tuple[int, int, int]:
    network = ip_network(text, strict=False)
    host_bits = network.max_prefixlen - network.prefixlen
    return network.version, host_bits, int(network.network_address) >> host_bits


def read_networks(pasted: str) -> tuple[list[str], list[tuple[int, str]]]:
    """The networks in a pasted list, and each bad line with its number."""
    found: list[Network] = []
    bad = []
    for number, line in enumerate(pasted.removeprefix("\ufeff").splitlines(), 1):
        entries = re.sub(r"\s*([-/])\s*", r"\1", re.split(r"#|;(?!\s*[0-9a-f]*[.:])", line)[0])
        try:
            found += [n for word in re.findall(r"[^\s,;\"']+", entries) for n in _networks(word)]
        except (TypeError, ValueError):
            bad.append((number, line.strip()))
    return list(dict.fromkeys(map(_shortest, found))), bad


def _networks(word: str) -> list[Network]:
    if "-" in word:
        first, last = map(parse_address, word.split("-"))
        return list(summarize_address_range(first, last))  # type: ignore[arg-type]
    return [ip_network(word if "/" in word else parse_address(word) or word, strict=False)]


def _shortest(network: Network) -> str:
    return str(network.network_address if network.num_addresses == 1 else network)
