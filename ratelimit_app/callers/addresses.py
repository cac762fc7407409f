"""Who a request comes from, and which header may say so."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from ipaddress import ip_address, ip_network

from ratelimit_app.request.caller import Address, Origin

FORWARDED_FOR = "X-Forwarded-For"
CREDENTIAL_HEADERS = (
    "Authorization",
    "Api-Key",
    "X-Api-Key",
    "X-Api-Token",
    "X-Auth-Token",
    "X-Access-Token",
)
PRIVATE_NETWORKS = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "127.0.0.0/8"),
    *("169.254.0.0/16", "fc00::/7", "fe80::/10", "::1"),
)

_FORWARDED_PAIR = re.compile(r'(?:^|;)\s*(\w+)=("[^"]*"|[^;]*)')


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


@lru_cache(maxsize=8192)
def origin_of(text: str) -> Origin:
    return Origin(parse_address(text))


def header_name(text: object) -> str:
    """A header's name, also if it is written as Django's `META` has it."""
    if not isinstance(text, str) or not re.fullmatch(r"[A-Za-z0-9_-]+", text.strip()):
        raise ValueError(f"{text!r} is not the name of a header.")
    return text.strip().removeprefix("HTTP_").replace("_", "-")


def meta_key(header: str) -> str:
    """The header's key in a WSGI environ, and in Django's `META`."""
    return f"HTTP_{header.upper().replace('-', '_')}"


def hops_in(header: str, value: str) -> Iterator[Origin]:
    """The addresses in a header, from the right, where proxies append them."""
    for entry in reversed(value.split(",")):
        if header.lower() == "forwarded":  # RFC 7239: for=192.0.2.1;proto=https
            pairs = _FORWARDED_PAIR.findall(entry[:1000])
            entry = next((text for name, text in pairs if name.lower() == "for"), "")
        yield origin_of(entry.strip()[:80])  # Cut, because the text becomes a cache key.


class Proxies:
    """The proxies that are believed about a client's address, and the header in which they say it.

    `trusted` is a number of hops or a list of networks. None and 0 both trust nobody, but 0 also
    states that there is no proxy.
    """

    def __init__(
        self, trusted: int | Iterable[str] | None = None, header: str = FORWARDED_FOR
    ) -> None:
        is_hops = type(trusted) is int and trusted >= 0
        if not (trusted is None or is_hops or isinstance(trusted, list | tuple | set)):
            raise ValueError(f"{trusted!r} is neither a list of networks nor a number of hops.")
        self.hops = trusted if isinstance(trusted, int) else 0
        listed = () if trusted is None or isinstance(trusted, int) else trusted
        self.listed = sorted(str(network).strip() for network in listed)
        self.networks = tuple(ip_network(network, strict=False) for network in self.listed)
        self.header = header_name(header)
        self.meta_key = meta_key(self.header)
        self.is_stated = trusted is not None
        self.are_absent = trusted == 0

    def client(self, peer: str, forwarded: str | None) -> Origin:
        """The client's address. The header is read from the right, while its hops are trusted."""
        origin = origin_of(peer)
        if not forwarded:
            return origin
        # No network can name a Unix socket's peer, so any list of networks includes it.
        hops = self.hops or int(origin.address is None and bool(self.networks))
        for earlier in hops_in(self.header, forwarded):
            if earlier.address is None or (hops <= 0 and not self._lists(origin.address)):
                break
            origin = earlier
            hops -= 1
        return origin

    def trusts(self, peer: str) -> bool:
        address = origin_of(peer).address
        return bool(self.hops or (address is None and self.networks)) or self._lists(address)

    def _lists(self, address: Address | None) -> bool:
        return address is not None and any(address in network for network in self.networks)
