"""Finds fields in a large form or JSON body, holding only one chunk of it at a time.

As in Django and `json`, the last of a repeated field wins. A long value is shortened in a way that
`keys.field_text` cannot tell from the whole.
"""

import json
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import chain, cycle
from urllib.parse import parse_qsl, quote, unquote_plus

from ratelimit_app.rules.keys import MAX_FIELD

_CUT_FORM_ESCAPE = re.compile(r"(?:%[0-9A-Fa-f]?)?\Z")
_CUT_JSON_ESCAPE = re.compile(r"(?:\\(?:u[0-9A-Fa-f]{0,3})?)?\Z")
_OTHER_THAN_TEXT = re.compile(r":([^,}\[{]*)[,}\[{]")  # After a key: a number, or a container.
_MAX_NUMBER = 5000  # Python refuses longer integers.


def form_fields(
    chunks: Iterable[str], names: Container[str], encoding: str, max_fields: float
) -> dict[str, object]:
    found: dict[str, object] = {}
    unfinished, fields = "", 0
    for chunk in chain(chunks, "&"):
        if (fields := fields + chunk.count("&")) > max_fields:
            return {}  # The view is refused this body too.
        whole, _, unfinished = (unfinished + chunk).rpartition("&")
        pairs = parse_qsl(whole, keep_blank_values=True, encoding=encoding)
        found |= {name: value for name, value in pairs if name in names}
        name, equals, value = unfinished.partition("=")
        value, escape = _split_off(_CUT_FORM_ESCAPE, value)
        # With this error handler, a character whose bytes lie in two chunks stays whole.
        value = _shortened(unquote_plus(value, encoding, "surrogateescape"))
        unfinished = (
            name[:MAX_FIELD] + equals + quote(value, "", encoding, "surrogateescape") + escape
        )
    return found


def json_fields(chunks: Iterable[str], names: Container[str]) -> dict[str, object]:
    """Members of the outermost object. A string at depth 1 that a colon follows is a key."""
    found: dict[str, object] = {}
    depth, key, after_key = 0, None, ""
    for is_string, text in _split_at_quotes(chunks):
        if not is_string:
            depth += text.count("{") + text.count("[") - text.count("}") - text.count("]")
            if key is not None:
                after_key = (after_key + "".join(text.split()))[:_MAX_NUMBER]
                if value := _OTHER_THAN_TEXT.match(after_key):
                    found[key], key = _parsed(value[1]), None
        elif key is not None and after_key == ":":
            found[key], key = _unescaped(text), None
        elif depth == 1:
            key, after_key = name if (name := _unescaped(text)) in names else None, ""
    return found


def _split_at_quotes(chunks: Iterable[str]) -> Iterator[tuple[bool, str]]:
    """Each string's content, and in pieces what lies between strings; and which of the two."""
    unfinished = ""
    for chunk in chunks:
        # Once escapes hold no quote, every quote starts or ends a string.
        pieces = (unfinished + chunk).replace(r"\\", r"\u005c").replace(r"\"", r"\u0022").split('"')
        unfinished = ""
        if len(pieces) % 2 == 0:
            content, escape = _split_off(_CUT_JSON_ESCAPE, pieces.pop())
            unfinished = json.dumps(_shortened(_unescaped(content))).removesuffix('"') + escape
        yield from zip(cycle((False, True)), pieces)


def _split_off(cut_escape: re.Pattern[str], text: str) -> tuple[str, str]:
    """The text, and any escape sequence that the end of the chunk has cut short."""
    found = cut_escape.search(text, max(0, len(text) - 6))
    return (text[: found.start()], found[0]) if found else (text, "")


def _shortened(text: str) -> str:
    padding = " " if text[:1].isspace() else ""  # One is kept, so that a padded key stays another.
    return padding + text.lstrip()[: MAX_FIELD + 4]  # With room for a character that was cut.


def _unescaped(content: str) -> str:
    return str(_parsed(f'"{content}"') or "") if "\\" in content else content


def _parsed(text: str) -> object:
    with suppress(ValueError):
        return json.loads(text, strict=False)
    return None
