"""Networks: how they are spelt, and which of them contain each other."""

from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_network

from ratelimit_app.callers.addresses import PRIVATE_NETWORKS, parse_address

Network = IPv4Network | IPv6Network


def spelt(network: Network) -> str:
    """The text that entries and lists store. A single address has no prefix length."""
    return str(network.network_address if network.num_addresses == 1 else network)


def around(network: str) -> list[str]:
    """All networks that contain this one, and itself. The index of each is its prefix length."""
    own = ip_network(network)
    return [spelt(own.supernet(new_prefix=length)) for length in range(own.prefixlen + 1)]


def containing(text: str) -> list[str]:
    """All networks that contain this address. Empty if the text is not an address."""
    address = parse_address(text)
    return around(str(address)) if address else []


def own_networks(networks: Iterable[str], proxies: Iterable[str]) -> list[str]:
    """The networks that hold a private address, or one of the site's proxies."""
    own = [numbers_of(network) for network in (*PRIVATE_NETWORKS, *proxies)]

    def overlaps(version: int, bits: int, prefix: int) -> bool:
        return any(
            v == version and p >> max(0, bits - b) == prefix >> max(0, b - bits) for v, b, p in own
        )

    return [network for network in networks if overlaps(*numbers_of(network))]


@lru_cache(maxsize=10_000)  # Each edit reloads the entries, and parsing is the slow part.
def numbers_of(text: str) -> tuple[int, int, int]:
    """A network's version, its number of host bits, and the bits before those."""
    network = unmapped(ip_network(text, strict=False))
    host_bits = network.max_prefixlen - network.prefixlen
    return network.version, host_bits, int(network.network_address) >> host_bits


def unmapped(network: Network) -> Network:
    """The IPv4 form of a network such as `::ffff:1.2.3.4`, since requests count in that form."""
    inside = getattr(network.network_address, "ipv4_mapped", None)
    return IPv4Network((inside, network.prefixlen - 96)) if inside else network
