"""Addresses and networks, as people paste them."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from io import StringIO
from ipaddress import IPv4Network, IPv6Network, ip_network, summarize_address_range
from typing import Any, NamedTuple

from ratelimit_app.callers.addresses import PRIVATE_NETWORKS, parse_address

Network = IPv4Network | IPv6Network

MAX_ENTRIES = 500_000
MAX_BAD_LINES = 20
_MAX_WITH_REPEATS = 3 * MAX_ENTRIES
_JSON = re.compile(r'\s*(\{|\[\s*["{\[])')
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[^\s,;\"']+")
# It takes mistyped addresses too, so that they are reported, but no times, dates or versions.
_LOOKS_LIKE_ADDRESS = re.compile(
    r"""[\s"'\[]*(
        \d+\.\d+\.\d+\. | \d+(\.\d+)+/\d | \d{3}\.\d+\.\d
        | ([0-9a-f]{1,4}(:[0-9a-f]{1,4})*)?:: | ([0-9a-f]{1,4}:){6} | ([0-9a-f]{1,4}:){2}[0-9a-f]*/
    )""",
    re.I | re.X,
)
_COLUMNS = re.compile(r"[,\t][,\s\"']*")
_RANGE_OR_MASK = re.compile(r"([-/]|(net)?mask)\s*\w")
_HEADING = re.compile(
    r"[\s\"']*([a-z]+[ _])?(ip|net|subnet|cidr|addr|prefix|range)[\w /]*[\"']?\s*([,;\t]|$)", re.I
)
_WITH_MASK = re.compile(
    r"(?<![\d./])(\d+(?:\.\d+){3})\s+(?:(?:net)?mask\s+)?((?:255|0)(?:\.\d+){3})\b(?!/)"
)
# With a shorter prefix than this, stray host bits are more likely a typing error than a habit.
_WIDE = {4: 16, 6: 32}


class BadLine(NamedTuple):
    """A line that cannot be used."""

    number: int
    text: str
    widened: str = ""  # The network that it would mean, if that is the problem.
    is_broken_json: bool = False


class TooMany(Exception):
    """The list has over `MAX_ENTRIES` entries."""


class _TooWide(ValueError):
    """Its argument is the network."""


def read_networks(pasted: str) -> tuple[list[str], list[BadLine]]:
    """Raises `TooMany` as soon as that is known. It stops after `MAX_BAD_LINES`."""
    found: dict[str, None] = {}
    bad, count, text = [], 0, pasted.removeprefix("\ufeff")
    try:
        lines = _strings_in(text) if is_json(text) else _lines_in(text)
    except json.JSONDecodeError as error:
        return [], [BadLine(error.lineno, text[error.pos - error.colno + 1 :][:80], "", True)]
    for number, line in lines:
        try:
            for network in _networks_in(line):
                found[_shortest(unmapped(network))] = None
                if len(found) > MAX_ENTRIES or (count := count + 1) > _MAX_WITH_REPEATS:
                    raise TooMany
        except _TooWide as error:
            bad.append(BadLine(number or _line_of(line, text), line.strip(), str(error)))
        except (TypeError, ValueError):
            bad.append(BadLine(number or _line_of(line, text), line.strip()))
        if len(bad) == MAX_BAD_LINES:
            break
    return list(found), bad


def is_json(text: str) -> bool:
    return bool(_JSON.match(text))


def own_networks(networks: Iterable[str], proxies: Iterable[str]) -> list[str]:
    """Those that have a private address in them, or one of the site's proxies."""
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
    """The numbered lines, without the row that names the columns of CSV."""
    lines = enumerate(StringIO(text, newline=None), 1)
    for number, line in lines:
        if _WORD.search(_without_comment(line)):
            if not _HEADING.match(line) or _LOOKS_LIKE_ADDRESS.search(line):
                yield number, line
            break
    yield from lines


def _strings_in(text: str) -> Iterator[tuple[int, str]]:
    """The strings that begin with an address, in one JSON document or several. All are line 0.

    Publishers each have a layout of their own, so a string counts wherever it is.
    """
    decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: [x for pair in pairs for x in pair])
    documents, at = [], 0
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            document, at = decoder.raw_decode(text, at)
        except RecursionError:
            raise json.JSONDecodeError("Too deep", text, at) from None
        documents.append(document)
    return ((0, string) for string in _flattened(documents) if _LOOKS_LIKE_ADDRESS.match(string))


def _flattened(values: list[Any]) -> Iterator[str]:
    waiting = values[::-1]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += reversed(value)
        elif isinstance(value, str):
            yield value


def _line_of(string: str, text: str) -> int:
    """The parser keeps no positions, so a string is looked for. JSON may escape its slash."""
    at = max(text.find(f'"{each}"') for each in (string, string.replace("/", "\\/")))
    return text.count("\n", 0, max(at, 0)) + 1


def _networks_in(line: str) -> Iterator[Network]:
    line = _first_column(_without_comment(line))
    entries = re.sub(r" ?([-/]) ?", r"\1", re.sub(r"\s\s+|[^\S ]", " ", line))
    for word in _WORD.finditer(_WITH_MASK.sub(r"\1/\2", entries)):
        yield from _networks(word[0])


def _without_comment(line: str) -> str:
    """A semicolon starts a comment, unless it stands between two addresses."""
    line = line.partition("#")[0]
    if line.lstrip().startswith(";"):
        return ""
    for semicolon in re.finditer(";", line):
        if not _LOOKS_LIKE_ADDRESS.match(line, semicolon.end()):
            return line[: semicolon.start()]
    return line


def _first_column(line: str) -> str:
    """Of a row of CSV. A line that goes on with an address, a range or a mask stays whole."""
    first, *rest = _COLUMNS.split(line.strip(), maxsplit=1)
    goes_on = rest and (_LOOKS_LIKE_ADDRESS.match(rest[0]) or _RANGE_OR_MASK.match(rest[0]))
    return line if goes_on or not first or first.rstrip().endswith(("-", "/")) else first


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
