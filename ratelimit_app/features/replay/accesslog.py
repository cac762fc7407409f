"""Parses lines of an nginx, Apache or gunicorn access log, in the common or combined format."""

import re
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.features.replay.times import unix_time

_QUOTED = r'[^"\\]*(?:\\.[^"\\]*)*'
_LINE = re.compile(
    r"(?P<head>.*?) \[(?P<time>\d[^\]]{9,39})\] "
    r'"(?P<method>[A-Z]+) (?P<target>\S+)(?: [^"]*)?" (?P<status>[1-5]\d\d)\b(?: \S+)?'
    rf'(?: "(?P<referer>{_QUOTED})" "(?P<agent>{_QUOTED})"(?: "(?P<forwarded>{_QUOTED})")?)?'
)


class Hit(NamedTuple):
    """One request, as parsed from a line of the log."""

    at: int
    peer: str
    forwarded: str  # X-Forwarded-For, which nginx's default format adds to the line.
    user: str
    method: str
    path: str
    query: str
    status: int
    referer: str
    agent: str
    is_list: bool = False  # The line has a forwarded list where the peer should be.
    is_from_proxy: bool = False  # The log is that of the proxy nearest to the site.


class _Head(NamedTuple):
    """What a line says before its time."""

    peer: str
    user: str
    forwarded: str = ""
    is_list: bool = False


def parse_line(line: str) -> Hit | None:
    if not (found := _LINE.match(line)):
        return None
    start, time, method, target, status, referer, agent, forwarded = found.groups("-")
    if (head := _head(start[:1000])) is None:  # Cut, because it becomes a cache key.
        return None
    try:
        at = unix_time(time)
        path, query = path_and_query(target)
    except ValueError:
        return None
    forwarded, user, referer, agent = (
        "" if text in ("-", '""') else text
        for text in (head.forwarded or forwarded, head.user, referer, agent)
    )
    request = (method, path, query, int(status), referer, agent)
    return Hit(at, head.peer, forwarded, user, *request, head.is_list)


def path_and_query(target: str) -> tuple[str, str]:
    """Split a request's target, which may be a whole URL as sent to a proxy."""
    path, query = target.partition("?")[::2] if target.startswith("/") else urlsplit(target)[2:4]
    return unquote(path), query


@lru_cache(maxsize=16_384)
def _head(text: str) -> _Head | None:
    """Find the peer, "-" and the user. A prefix, such as a host name, may come before them."""
    words = text.split(" ")
    if len(words) < 3:
        return None
    dashes = [n for n, word in enumerate(words[1:-1]) if word == "-"] or [0]
    # From the left, because a client chooses its username, and could put an address in it.
    place = next((n for n in dashes if _address_in(words[n])), dashes[0])
    earlier = list(takewhile(bool, map(_address_in, reversed(words[:place]))))[::-1]
    *listed, peer = ",".join([*earlier, _address_in(words[place]) or words[place]]).split(",")
    is_list = "," in words[place] or bool(earlier and words[place - 1].endswith(","))
    return _Head(peer, " ".join(words[place + 2 :]), ",".join(listed), is_list)


def _address_in(word: str) -> str:
    """The word's address or addresses, without a file's name that grep has put before them."""
    pieces = word[-500:].strip('",').split(":")
    endings = (":".join(pieces[n:]) for n in range(min(len(pieces), 3)))
    return next((text for text in endings if origin_of(text.partition(",")[0]).address), "")
