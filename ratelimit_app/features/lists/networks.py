"""Addresses and networks, as people paste them."""

import re
from ipaddress import IPv4Network, IPv6Network, ip_network, summarize_address_range
from typing import NamedTuple

from ratelimit_app.callers.addresses import parse_address

Network = IPv4Network | IPv6Network

_WORD = re.compile(r"[^\s,;\"']+")
_LOOKS_LIKE_ADDRESS = re.compile(r"\s*[\"'\[]?(\d+\.\d+\.\d+\.|[0-9a-f]{0,4}:[0-9a-f]{0,4}:)", re.I)
_WITH_MASK = re.compile(
    r"(?<![\d./])(\d+(?:\.\d+){3})\s+(?:(?:net)?mask\s+)?((?:255|0)(?:\.\d+){3})\b(?!/)"
)
_TIME = re.compile(r"\s*\d\d?:\d\d:\d\d(?![:\w])")
# With a shorter prefix than this, stray host bits are more likely a typing error than a habit.
_WIDE = {4: 16, 6: 32}


class BadLine(NamedTuple):
    """A line that cannot be used."""

    number: int
    text: str
    widened: str = ""  # The network that it would mean, if that is the problem.


class _TooWide(ValueError):
    """Its argument is the network."""


def read_networks(pasted: str) -> tuple[list[str], list[BadLine]]:
    found: list[Network] = []
    bad = []
    for number, line in enumerate(pasted.removeprefix("\ufeff").splitlines(), 1):
        entries = re.sub(r"\s*([-/])\s*", r"\1", _without_comment(line))
        try:
            words = _WORD.findall(_WITH_MASK.sub(r"\1/\2", entries))
            found += [unmapped(network) for word in words for network in _networks(word)]
        except _TooWide as error:
            bad.append(BadLine(number, line.strip(), str(error)))
        except (TypeError, ValueError):
            bad.append(BadLine(number, line.strip()))
    return list(dict.fromkeys(map(_shortest, found))), bad


def containing(text: str) -> list[str]:
    """Every network that has this address in it, as entries spell them."""
    address = parse_address(text)
    prefixes = range(address.max_prefixlen + 1) if address else ()
    return [_shortest(ip_network(f"{address}/{prefix}", strict=False)) for prefix in prefixes]


def unmapped(network: Network) -> Network:
    """Requests from `::ffff:1.2.3.4` count as from 1.2.3.4, so such a network must be IPv4 too."""
    inside = getattr(network.network_address, "ipv4_mapped", None)
    return IPv4Network((inside, network.prefixlen - 96)) if inside else network


def _without_comment(line: str) -> str:
    """A semicolon starts a comment, unless an address follows it."""
    first, *rest = line.partition("#")[0].split(";")
    for piece in rest:
        if not _LOOKS_LIKE_ADDRESS.match(piece) or _TIME.match(piece):
            break
        first += f" {piece}"
    return first


def _networks(word: str) -> list[Network]:
    if "-" in word:
        first, last = map(parse_address, word.split("-"))
        return list(summarize_address_range(first, last))  # type: ignore[arg-type]
    network = ip_network(word if "/" in word else parse_address(word) or word, strict=False)
    has_host_bits = parse_address(word.partition("/")[0]) != unmapped(network).network_address
    if has_host_bits and network.prefixlen < _WIDE[network.version]:
        raise _TooWide(network)
    return [network]


def _shortest(network: Network) -> str:
    return str(network.network_address if network.num_addresses == 1 else network)
