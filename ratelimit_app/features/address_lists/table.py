"""The networks of all named lists, packed into bytes. Processes pass them on without parsing."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import StringIO
from socket import AF_INET, AF_INET6, inet_pton
from struct import Struct

from ratelimit_app.request.caller import Address

# Rows are sorted. Each has a network's first address, its prefix length, its list's number, and
# the distance in rows back to the nearest network that contains it. That is 0 if there is none.
_IPV4 = Struct(">4sBII")
_IPV6 = Struct(">16sBII")
_START = 4  # A table begins with the size of its IPv4 rows. The IPv6 rows follow those.


def pack(lists: Iterable[str]) -> bytes:
    """Make the table from texts with one network on each line. Invalid lines are left out."""
    rows: dict[Struct, list[bytes]] = {_IPV4: [], _IPV6: []}
    for number, text in enumerate(lists):
        for line in StringIO(text):
            host, _, prefix = line.strip().partition("/")
            layout, family = (_IPV6, AF_INET6) if ":" in host else (_IPV4, AF_INET)
            with suppress(OSError, ValueError):
                first = inet_pton(family, host)
                length = int(prefix or 8 * len(first))
                if 0 <= length <= 8 * len(first):
                    rows[layout].append(layout.pack(first, length, number, 0))
    ipv4, ipv6 = (_linked(layout, rows[layout]) for layout in (_IPV4, _IPV6))
    return b"".join((len(ipv4).to_bytes(_START), ipv4, ipv6))


def matches(table: bytes, address: Address) -> Iterator[tuple[int, int]]:
    """The prefix length and list's number of each network that has the address, longest first."""
    middle = _START + int.from_bytes(table[:_START])
    packed = address.packed
    if address.version == 4:
        layout, places = _IPV4, range(_START, middle, _IPV4.size)
    else:
        layout, places = _IPV6, range(middle, len(table), _IPV6.size)
    width = len(packed)
    row = bisect_right(places, packed, key=lambda place: table[place : place + width]) - 1
    while row >= 0:
        first, length, number, back = layout.unpack_from(table, places[row])
        if _contains(first, length, packed):
            yield length, number
        row = row - back if back else -1


def _linked(layout: Struct, rows: list[bytes]) -> bytearray:
    """Sort the rows, and link each to the nearest network that contains it."""
    rows.sort()
    table = bytearray()
    wider: list[tuple[bytes, int, int]] = []  # The networks that may contain the next one.
    for row, (first, length, number, _) in enumerate(map(layout.unpack, rows)):
        while wider and not _contains(wider[-1][0], wider[-1][1], first):
            wider.pop()
        table += layout.pack(first, length, number, row - wider[-1][2] if wider else 0)
        wider.append((first, length, row))
    return table


def _contains(first: bytes, length: int, address: bytes) -> bool:
    return not (int.from_bytes(first) ^ int.from_bytes(address)) >> (8 * len(first) - length)
