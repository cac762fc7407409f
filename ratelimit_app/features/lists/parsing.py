"""Reads addresses and networks from text, CSV or JSON, as people paste and publish them."""

import json
import re
from collections.abc import Iterator
from io import StringIO
from ipaddress import ip_network, summarize_address_range

from django.utils.translation import gettext as _

from ratelimit_app.callers.addresses import parse_address
from ratelimit_app.features.lists.networks import Network, spelt, unmapped
from ratelimit_app.rules.text import printable

MAX_NETWORKS = 500_000
_MAX_WITH_REPEATS = 3 * MAX_NETWORKS
_MAX_BAD_LINES = 20
_JSON = re.compile(r'\s*(\{|\[\s*["{\[])')
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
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
_BadLines = list[tuple[int, str, Exception]]  # Each line's number, its text and its error.


class NoNetworks(ValueError):
    """The text is not a list of networks. It may be something else, such as a name."""


class _TooWide(ValueError):
    """A prefix that is probably a typing error. The argument is the network that it would mean."""


def read_networks(text: str) -> list[str]:
    """The networks in the text, each once. A ValueError has one line for each problem."""
    found: dict[str, None] = {}
    bad: _BadLines = []
    for count, network in enumerate(_all_networks(text.removeprefix("\ufeff"), bad), 1):
        found[spelt(unmapped(network))] = None
        if len(found) > MAX_NETWORKS or count > _MAX_WITH_REPEATS:
            raise ValueError(_("The list has over %s networks.") % f"{MAX_NETWORKS:,}")
    if bad:
        raise _error_for(bad)
    if not found:
        raise NoNetworks(_("There is no address or network in this."))
    return list(found)


def is_json(text: str) -> bool:
    return bool(_JSON.match(text))


def _all_networks(text: str, bad: _BadLines) -> Iterator[Network]:
    """Yield each line's networks. Lines that cannot be read are added to `bad`."""
    for number, line in _json_strings(text) if is_json(text) else _lines_in(text):
        try:
            yield from _networks_in(line)
        except (TypeError, ValueError) as error:
            bad.append((number, line, error))
            if len(bad) == _MAX_BAD_LINES:
                return


def _error_for(bad: _BadLines) -> ValueError:
    problems = []
    for number, line, error in bad:
        if isinstance(error, _TooWide):
            message = _(
                "Line %(number)d, %(line)s, would mean all of %(network)s. Check the number after "
                "the slash. If you mean that network, write it so."
            )
        else:
            message = _("Line %(number)d is not an address or a network: %(line)s")
        words = {"number": number, "line": printable(line.strip(), 80), "network": error}
        problems.append(message % words)
    if len(bad) == _MAX_BAD_LINES:
        problems.append(_("The rest was not checked."))
    has_network = any(isinstance(error, _TooWide) for _number, _line, error in bad)
    return (ValueError if has_network else NoNetworks)("\n".join(problems))


def _lines_in(text: str) -> Iterator[tuple[int, str]]:
    """The numbered lines, without the row that names the columns of CSV."""
    lines = enumerate(StringIO(text, newline=None), 1)
    for number, line in lines:
        if _WORD.search(_without_comment(line)):
            if not _HEADING.match(line) or _LOOKS_LIKE_ADDRESS.search(line):
                yield number, line
            break
    yield from lines


def _json_strings(text: str) -> Iterator[tuple[int, str]]:
    """The strings that begin with an address, each with the number of its line.

    Publishers each have a layout of their own, so a string counts wherever it is.
    """
    _check_json(text)
    for number, line in enumerate(StringIO(text), 1):
        for literal in _JSON_STRING.finditer(line):
            if _LOOKS_LIKE_ADDRESS.match(string := json.loads(literal[0])):
                yield number, string


def _check_json(text: str) -> None:
    """Raise `NoNetworks` unless the text is one or more whole JSON documents."""
    decoder = json.JSONDecoder()
    at = 0
    try:
        while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            at = decoder.raw_decode(text, at)[1]
    except (ValueError, RecursionError) as error:
        number = text.count("\n", 0, getattr(error, "pos", at)) + 1
        message = _("The JSON is cut off or invalid, at line %(number)d.")
        raise NoNetworks(message % {"number": number}) from None


def _networks_in(line: str) -> Iterator[Network]:
    line = _first_column(_without_comment(line))
    entries = re.sub(r" ?([-/]) ?", r"\1", re.sub(r"\s\s+|[^\S ]", " ", line))
    for word in _WORD.finditer(_WITH_MASK.sub(r"\1/\2", entries)):
        yield from _networks(word[0])


def _without_comment(line: str) -> str:
    """The line up to `#` or `;`. A semicolon between two addresses starts no comment."""
    line = line.partition("#")[0]
    if line.lstrip().startswith(";"):
        return ""
    for semicolon in re.finditer(";", line):
        if not _LOOKS_LIKE_ADDRESS.match(line, semicolon.end()):
            return line[: semicolon.start()]
    return line


def _first_column(line: str) -> str:
    """The first column of CSV. A line that goes on with an address, range or mask stays whole."""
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
