"""The kinds of key. A rule's key is a list of parts, such as `["ip", "field:username"]`.

All that is known of a kind is its row in `KINDS`. To add a kind, add a row: validation, the form's
help, every entry point, the console and replay follow it.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import lru_cache
from typing import NamedTuple
from uuid import UUID

from ratelimit_app.rules.patterns import Patterns
from ratelimit_app.rules.probes import probed_path
from ratelimit_app.rules.request_data import RequestData, Unclear

# These four describe the caller, so `request.caller.Caller` holds their values.
IP = "ip"
NETWORK = "network"
USER = "user"
GLOBAL = "global"
BY_ADDRESS = frozenset([IP, NETWORK])
ROUTE = "route"
MAX_FIELD = 1000  # Characters of a submitted value that count.
EQUALS = " = "  # In `only_with`, between a part and a value.
_LONGEST_REMEMBERED = 300
_MAX_REPEATS = 100  # A part that has more values than this counts as unreadable.

_ZERO_DECIMALS = re.compile(r"\.0*\Z")  # Forms and serializers take 7.0 for 7.


class Need(IntEnum):
    """How much of a request must be known before a rule can be decided."""

    ADDRESS = 0  # The address, the path, the headers and the query: known as it arrives.
    VIEW = 1  # Known once the URL is resolved.
    USER = 2  # Known after authentication.


class Owner(Enum):
    """Who shares a counter."""

    CALLER = auto()  # One user's or address's. Resetting that client resets the counter.
    CREDENTIAL = auto()  # Whoever sends a value that stays the same for all of their requests.
    TARGET = auto()  # Whoever asks for the same thing, such as one view or one account.
    EVERYONE = auto()


def field_text(value: object) -> str | None:
    """A submitted value, normalised so that the spellings which reach one account are equal."""
    if not isinstance(value, str | int | float):
        return None
    # Cut first, because normalising is slow on crafted text.
    return unicodedata.normalize("NFKC", str(value).strip()[:MAX_FIELD]).casefold().strip()


def _plain_text(value: object) -> str | None:
    return None if value is None else str(value)


def _id_text(value: object) -> str | None:
    """An id, normalised so that all spellings of one integer or one UUID are equal."""
    if value is None:
        return None
    text = str(value).strip()
    with suppress(ValueError):
        uuid = UUID(text)
        # 32 digits are both a UUID and an integer.
        return str(int(uuid.hex)) if uuid.hex.isdigit() else str(uuid)
    with suppress(ValueError):
        return str(int(_ZERO_DECIMALS.sub("", text)))
    return text


@dataclass(frozen=True)
class KeyKind:
    """One way to tell clients apart."""

    example: str  # As it is written in a rule. With a colon, the kind takes a name.
    need: Need
    owner: Owner
    # Gets the value, given the request and the part's name. If that is empty, the address is used.
    read: Callable[[RequestData, str], object] | None = None
    normalise: Callable[[object], str | None] = _plain_text
    reads_body: bool = False  # That can block, so async code reads it in a thread.
    is_list: bool = False  # Servers join its repeated values with commas.
    name_pattern: str = r"[\w.\[\]-]+"
    is_secret: bool = True  # If so, pages and logs show only a fingerprint of the value.
    may_name_password: bool = False
    works_without_django: bool = False
    in_logs: bool | Collection[str] = False  # Or the lower-case names that an access log has.

    @property
    def name(self) -> str:
        return self.example.partition(":")[0]

    @property
    def takes_name(self) -> bool:
        return ":" in self.example


_ROWS = (
    KeyKind(USER, Need.USER, Owner.CALLER, works_without_django=True, in_logs=True),
    KeyKind(IP, Need.ADDRESS, Owner.CALLER, works_without_django=True, in_logs=True),
    KeyKind(NETWORK, Need.ADDRESS, Owner.CALLER, works_without_django=True, in_logs=True),
    KeyKind(GLOBAL, Need.ADDRESS, Owner.EVERYONE, works_without_django=True, in_logs=True),
    KeyKind(
        ROUTE,
        Need.VIEW,
        Owner.TARGET,
        read=lambda request, name: request.route(),
        is_secret=False,
        in_logs=True,
    ),
    KeyKind(
        "kwarg:pk",
        Need.VIEW,
        Owner.TARGET,
        read=lambda request, name: request.kwarg(name),
        normalise=_id_text,
        in_logs=True,
    ),
    KeyKind(
        "header:X-Api-Key",
        Need.ADDRESS,
        Owner.CREDENTIAL,
        read=lambda request, name: request.header_value(name),
        is_list=True,
        name_pattern=r"[A-Za-z0-9-]+",
        may_name_password=True,
        works_without_django=True,
        in_logs=("user-agent", "referer"),
    ),
    KeyKind(
        "query:account",
        Need.ADDRESS,
        Owner.TARGET,
        read=lambda request, name: request.query(name),
        normalise=_id_text,
        works_without_django=True,
        in_logs=True,
    ),
    KeyKind(
        "probed_path",
        Need.ADDRESS,
        Owner.TARGET,
        read=lambda request, name: probed_path(request),
        works_without_django=True,
        in_logs=True,
    ),
    KeyKind(
        "field:username",
        Need.VIEW,
        Owner.TARGET,
        read=lambda request, name: request.field(name),
        normalise=field_text,
        reads_body=True,
    ),
)
KINDS = {kind.name: kind for kind in _ROWS}
# Any other part is the site's own: a name from `KEYS`, or a DRF-style throttle's cache key.
_SITES_OWN = KeyKind("", Need.USER, Owner.CREDENTIAL)


# The fields that rules in force count by with `known_browsers`. Each names an account.
_account_fields: frozenset[str] = frozenset()


def note_account_fields(names: Iterable[str]) -> None:
    global _account_fields
    _account_fields = frozenset(names)


def is_account_field(name: str) -> bool:
    has_usual_name = re.search(r"user_?name|e-?mail|login", name, re.IGNORECASE)
    return bool(has_usual_name) or name in _account_fields


class KeyPart(NamedTuple):
    """One part of a key, parsed: `header:X-Api-Key` is the kind `header` with a name.

    A condition on a part's value is a part too. A request lacks it unless the value matches.
    Its text is that of `Rule.conditions`.
    """

    text: str
    kind: KeyKind
    name: str
    patterns: Patterns | None = None

    @property
    def plain(self) -> str:
        """The text without any values."""
        return self.text.partition(EQUALS)[0]

    @property
    def is_value(self) -> bool:
        """Whether its clients are named by a value's hash, and not by a user or an address."""
        return self.kind.owner in (Owner.CREDENTIAL, Owner.TARGET)

    @property
    def names_account(self) -> bool:
        """Whether it holds the username of a login form, which support must be able to see."""
        return self.kind.reads_body and is_account_field(self.name)

    @property
    def is_in_logs(self) -> bool:
        in_logs = self.kind.in_logs
        return in_logs if isinstance(in_logs, bool) else self.name.lower() in in_logs

    def values_in(self, request: RequestData) -> list[str] | None:
        """Each value that the view might read. None if the request plainly lacks this part."""
        found = self.kind.read(request, self.name) if self.kind.read else None
        if found is None or found == "":
            return None
        if self.patterns:
            is_short = isinstance(found, str) and len(found) <= _LONGEST_REMEMBERED
            matches = _matches(self.text, found) if is_short else self.may_match(found)
            return [] if matches else None
        candidates = found.candidates if isinstance(found, Unclear) else (found,)
        return list(dict.fromkeys(filter(None, map(self.kind.normalise, candidates))))

    def may_match(self, found: object) -> bool:
        """False only if no value that the view might read fits the patterns."""
        assert self.patterns
        values = [found]
        if isinstance(found, Unclear):
            values = [*found.candidates, *found.repeats] if found.candidates else []
        elif self.kind.is_list and self.patterns.are_anchored and "," in str(found):
            values += str(found).split(",", _MAX_REPEATS)
        if not 0 < len(values) <= _MAX_REPEATS:
            return True
        for value in values:
            if (normalised := self.kind.normalise(value)) is None:
                return True
            is_whole_number = isinstance(value, float) and value.is_integer()  # 1.0 is also 1.
            # A normalised value may be cut short, so the whole is tried too.
            whole = f"{value:.0f}" if is_whole_number else str(value).strip()
            if any(map(self.patterns.match, {whole, normalised})):
                return True
        return False


@lru_cache(maxsize=1024)  # Most requests have one of a few user agents.
def _matches(condition: str, value: object) -> bool:
    return key_part(condition).may_match(value)


@lru_cache(maxsize=4096)
def key_part(text: str) -> KeyPart:
    plain, _, values = text.partition(EQUALS)
    word, _, name = plain.partition(":")
    kind = KINDS.get(word, _SITES_OWN)
    patterns = values.split("\n")
    spellings = dict.fromkeys(filter(None, (*patterns, *map(kind.normalise, patterns))))
    return KeyPart(text, kind, name, Patterns(spellings) if values else None)


def conditions_of(entries: Iterable[str]) -> tuple[str, ...]:
    """Join the entries of `only_with`: one text for each part, with a line for each value."""
    by_part: dict[str, tuple[str, list[str]]] = {}
    for entry in entries:
        part, _, value = entry.partition(EQUALS)
        same = part.lower() if part.startswith("header:") else part
        by_part.setdefault(same, (part, []))[1].append(value)
    return tuple(
        part + EQUALS + "\n".join(values) if all(values) else part
        for part, values in by_part.values()
    )
