"""Finds fields in a large form or JSON body, in time that is linear in its size.

The body is copied to a temporary file as UTF-8, and read there. Only the wanted values are built.
"""

import codecs
import json
import mmap
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain, dropwhile, islice
from tempfile import TemporaryFile
from typing import IO, Any
from urllib.parse import unquote_plus

import msgspec
from django.utils.datastructures import MultiValueDict

MAX_ITEMS = 1000  # Of a body that is a JSON array.
_MIB = 1024 * 1024
_CHUNK_BYTES = 64 * 1024
# Other charsets can be slow to decode, and the last two take quadratic time.
_MAX_BYTES = dict.fromkeys(["utf-8", "utf-8-sig", "iso8859-1", "ascii"], 64 * _MIB)
_MAX_BYTES |= {"idna": _CHUNK_BYTES, "punycode": _CHUNK_BYTES}
_MAX_BYTES_OTHERWISE = 2 * _MIB
_MAX_FORM_VALUES = _MIB  # Bytes in all, since undoing their escapes is slow.
_MAX_FORM_FIELDS = 100_000
_JSON_LEAD = "\ufeff \t\r\n"

Path = tuple[str, ...]  # The keys that lead to a value.


class PastBounds(Exception):
    """The body is past a bound on what is read. The message tells the client which."""


def text_of(stream: IO[bytes], encoding: str) -> Iterator[str]:
    name = codecs.lookup(encoding).name
    most = _MAX_BYTES.get(name, _MAX_BYTES_OTHERWISE)

    def chunks() -> Iterator[bytes]:
        while chunk := stream.read(_CHUNK_BYTES):
            if stream.tell() > most:
                raise PastBounds(f"A body in {name} may be {most:,} bytes at most.")
            yield chunk

    return codecs.iterdecode(chunks(), encoding, "replace")


def form_fields(text: Iterable[str], names: Collection[str], encoding: str) -> Any:
    found: MultiValueDict[str, str] = MultiValueDict()
    # A character has up to four bytes, and each may be written as %XX.
    longest_name = 12 * max(map(len, names))
    size = 0
    pairs = re.finditer(rb"([^&=]*)=?([^&]*)&?", _in_file(text))
    for pair in islice(pairs, _MAX_FORM_FIELDS):
        is_short = pair.end(1) - pair.start(1) <= longest_name
        if is_short and (name := unquote_plus(pair[1].decode(), encoding)) in names:
            if (size := size + pair.end(2) - pair.start(2)) > _MAX_FORM_VALUES:
                raise PastBounds(f"The field {name} may be {_MAX_FORM_VALUES:,} bytes at most.")
            found.appendlist(name, unquote_plus(pair[2].decode(), encoding))
    if next(pairs, None):
        raise PastBounds(f"A form may have {_MAX_FORM_FIELDS:,} fields at most.")
    return found


def json_fields(text: Iterable[str], paths: Collection[Path]) -> object:
    """What `json.loads` would give, without all that these paths do not lead to.

    An array is cut off after one item more than `MAX_ITEMS`. A body that is neither an array nor
    an object gives None. A broken body raises `msgspec.DecodeError`, as do NaN and half a
    surrogate pair.
    """
    chunks = dropwhile(lambda chunk: not chunk.strip(_JSON_LEAD), text)
    first = next(chunks, "").lstrip(_JSON_LEAD)
    if not first.startswith(("{", "[")):
        return None
    body = _in_file(chain([first], chunks))
    if first.startswith("{"):
        return _pruned(body, paths)
    items = msgspec.structs.astuple(msgspec.json.decode(body, type=_start_of_array()))
    return [_pruned(item, paths) for item in items if item]


def _pruned(raw: Any, paths: Collection[Path]) -> object:
    first = bytes(memoryview(raw)[:1])
    if first == b"[":
        return []
    if first != b"{":
        return json.loads(str(raw, "utf-8")) if () in paths else None
    keys = tuple(sorted({path[0] for path in paths if path}))
    members = msgspec.structs.astuple(msgspec.json.decode(raw, type=_object_with(keys)))
    return {
        key: _pruned(member, [path[1:] for path in paths if path[:1] == (key,)])
        for key, member in zip(keys, members, strict=True)
        if member
    }


@lru_cache(maxsize=256)
def _object_with(keys: tuple[str, ...]) -> Any:
    names = {f"key{number}": key for number, key in enumerate(keys)}
    return msgspec.defstruct("Members", _unparsed(names), rename=names)


@lru_cache(maxsize=1)
def _start_of_array() -> Any:
    names = [f"item{number}" for number in range(MAX_ITEMS + 1)]
    return msgspec.defstruct("Items", _unparsed(names), array_like=True)


def _unparsed(names: Iterable[str]) -> list[Any]:
    return [(name, msgspec.Raw, msgspec.Raw()) for name in names]


def _in_file(text: Iterable[str]) -> mmap.mmap:
    with TemporaryFile() as file:
        file.writelines(chunk.encode(errors="replace") for chunk in text)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
