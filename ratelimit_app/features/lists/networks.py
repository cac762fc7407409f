"""Addresses and networks, as people paste them."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from io import StringIO
from ipaddress import IPv4Network, IPv6Network, ip_network, summarize_address_range
from typing import NamedTuple

from ratelimit_app.callers.addresses import PRIVATE_NETWORKS, parse_address

Network = IPv4Network | IPv6Network

MAX_ENTRIES = 100_000
MAX_BAD_LINES = 20
_MAX_WITH_REPEATS = 3 * MAX_ENTRIES
_JSON = re.compile(r'\s*(\{|\[\s*["{\[])')
_ADDRESS_IN_QUOTES = re.compile(
    r'"((?:\d+(?:\.\d+){3}|(?=[0-9a-f:]{0,39}::|(?:[0-9a-f]{1,4}:){7})[0-9a-f:.]{2,45})(?:\\?/\d+)?)"',
    re.I,
)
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


class TooMany(Exception):
    """The list has over `MAX_ENTRIES` entries."""


class _TooWide(ValueError):
    """Its argument is the network."""


def read_networks(pasted: str) -> tuple[list[str], list[BadLine]]:
    """Raises `TooMany` as soon as that is known. It stops after `MAX_BAD_LINES`."""
    found: dict[str, None] = {}
    bad, count, text = [], 0, pasted.removeprefix("\ufeff")
    for number, line in _strings_in(text) if _JSON.match(text) else _lines_in(text):
        try:
            for network in _networks_in(line):
                found[_shortest(unmapped(network))] = None
                if len(found) > MAX_ENTRIES or (count := count + 1) > _MAX_WITH_REPEATS:
                    raise TooMany
        except _TooWide as error:
            bad.append(BadLine(number, line.strip(), str(error)))
        except (TypeError, ValueError):
            bad.append(BadLine(number, line.strip()))
        if len(bad) == MAX_BAD_LINES:
            break
    return list(found), bad


def own_networks(networks: Iterable[str], proxies: Iterable[str]) -> list[str]:
    """Those that have a private address in them, or one of the site's proxies."""
    own = [numbers_of(network) for network in (*PRIVATE_NETWORKS, *proxies)]

    def overlaps(version: int, bits: int, prefix: int) -> bool:
        return any(
            v == version and p >> max(0, bits - b) == prefix >> max(0, b - bits) for v, b, p in own
        )

    return [network for network in networks if overlaps(*numbers_of(network))]


@lru_cache(maxsize=MAX_ENTRIES)  # Each edit reloads the list, and parsing is the slow part.
def numbers_of(text: str) -> tuple[int, int, int]:
    """A network's version, its number of host bits, and the bits before those."""
    network = unmapped(ip_network(text, strict=False))
    host_bits = network.max_prefixlen - network.prefixlen
    return network.version, host_bits, int(network.network_address) >> host_bits


def containing(text: str) -> list[str]:
    """Every network that has this address in it, as entries spell them."""
    address = parse_address(text)
    prefixes = range(address.max_prefixlen + 1) if address else ()
    return [_shortest(ip_network(f"{address}/{prefix}", strict=False)) for prefix in prefixes]


def unmapped(network: Network) -> Network:
    """Requests from `::ffff:1.2.3.4` count as from 1.2.3.4, so such a network must be IPv4 too."""
    inside = getattr(network.network_address, "ipv4_mapped", None)
    return IPv4Network((inside, network.prefixlen - 96)) if inside else network


def _lines_in(text: str) -> Iterator[tuple[int, str]]:
    return enumerate(StringIO(text, newline=None), 1)


def _strings_in(json: str) -> Iterator[tuple[int, str]]:
    """Publishers each have a layout of their own, so every string that is an address counts."""
    number, at = 1, 0
    for string in _ADDRESS_IN_QUOTES.finditer(json):
        number, at = number + json.count("\n", at, string.start()), string.start()
        yield number, string[1].replace("\\/", "/")


def _networks_in(line: str) -> Iterator[Network]:
    entries = re.sub(r" ?([-/]) ?", r"\1", re.sub(r"\s\s+|[^\S ]", " ", _without_comment(line)))
    for word in _WORD.finditer(_WITH_MASK.sub(r"\1/\2", entries)):
        yield from _networks(word[0])


def _without_comment(line: str) -> str:
    """A semicolon starts a comment, unless an address follows it."""
    line = line.partition("#")[0]
    for semicolon in re.finditer(";", line):
        if not _LOOKS_LIKE_ADDRESS.match(line, semicolon.end()) or _TIME.match(
            line, semicolon.end()
        ):
            return line[: semicolon.start()]
    return line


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
