"""Who a request comes from, and which header may say so."""

from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address
UNKNOWN = "unknown"


def parse_address(text: str) -> Address | None:
    """Read an address as proxies write it: with a port, in brackets, or IPv4 inside IPv6."""
    host = text.strip().strip('"')
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1 or "." in host.rpartition(":")[0]:
        host = host.rpartition(":")[0]
    try:
        address = ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


class Origin:
    """A client's address, and the name that it is counted under."""

    __slots__ = ("address", "name")

    def __init__(self, address: Address | None) -> None:
        self.address = address
        if isinstance(address, IPv6Address):
            # One subscriber gets a whole /64, so a single address means nothing.
            self.name = f"{IPv6Address(int(address) >> 64 << 64)}/64"
        else:
            self.name = str(address or UNKNOWN)


@lru_cache(maxsize=8192)
def origin_of(text: str) -> Origin:
    return Origin(parse_address(text))


class Proxies:
    """The proxies whose `X-Forwarded-For` is believed: a number of hops, or networks."""

    def __init__(self, trusted: int | Iterable[str] | None = None) -> None:
        is_hops = type(trusted) is int and trusted >= 0
        if not (trusted is None or is_hops or isinstance(trusted, list | tuple | set)):
            raise ValueError(f"{trusted!r} is neither a list of networks nor a number of hops.")
        self.hops = trusted if isinstance(trusted, int) else 0
        listed = () if trusted is None or isinstance(trusted, int) else trusted
        self.networks = tuple(ip_network(str(network).strip(), strict=False) for network in listed)

    def client(self, peer: str, forwarded: str | None) -> Origin:
        """Walk the header from the right, where proxies append, for as long as it is trusted."""
        origin = origin_of(peer)
        if not forwarded:
            return origin
        # A peer with no address came over a Unix socket, which only this host's proxy can reach.
        hops = self.hops or int(origin.address is None)
        for entry in reversed(forwarded.split(",")):
            if hops <= 0 and not self._lists(origin.address):
                break
            hops -= 1
            earlier = origin_of(entry.strip()[:80])  # Cut, since the cache would keep all of it.
            if earlier.address is None:
                break
            origin = earlier
        return origin

    def _lists(self, address: Address | None) -> bool:
        return address is not None and any(address in network for network in self.networks)
