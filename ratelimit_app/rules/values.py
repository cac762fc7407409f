"""Parsers for single values of a rule. Each returns the normalised value or raises ValueError."""

import difflib
import operator
import re
from collections.abc import Callable, Collection
from http import HTTPMethod
from typing import Any, TypeVar

from ratelimit_app.rules.hosts import MAX_HOST, host_name
from ratelimit_app.rules.rates import MAX_AMOUNT, MAX_WHOLE
from ratelimit_app.rules.words import gettext as _

T = TypeVar("T")

MAX_NAME = 64
MAX_UNIT = 32
MAX_TEXT = 500
MAX_ITEMS = 1000
_ALL = ("all", "any", "*")
_METHODS = (*HTTPMethod.__members__, "QUERY")


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(_("%s must be text, in quotes.") % shown(value))
    if len(value) > MAX_TEXT:
        words = {"value": shown(value), "most": MAX_TEXT}
        raise ValueError(_("%(value)s is over %(most)d characters.") % words)
    if "\0" in value:
        raise ValueError(_("%s holds a NUL character.") % shown(value))
    return value.strip()


def slug(value: object) -> str:
    name = text(value)
    if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{MAX_NAME}}}", name):
        raise ValueError(
            _("%(value)s is not a name: use up to %(most)d letters, digits, - and _.")
            % {"value": shown(value), "most": MAX_NAME}
        )
    return name


def unit(value: object) -> str:
    word = text(value).lower() or "requests"
    if not re.fullmatch(rf"[a-z][a-z0-9_-]{{0,{MAX_UNIT - 1}}}", word):
        raise ValueError(
            _("%s is not a unit. Give one word, such as requests or tokens.") % shown(value)
        )
    return "requests" if word == "request" else word


def whole(value: object, least: int) -> int:
    number = value
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,15}", value.strip()):
        number = int(value)
    if type(number) is not int or not least <= number <= MAX_WHOLE:
        words = {"value": shown(value), "least": f"{least:,}", "most": f"{MAX_WHOLE:,}"}
        raise ValueError(_("%(value)s must be a whole number from %(least)s to %(most)s.") % words)
    return number


def yes_or_no(value: object) -> bool:
    return value if isinstance(value, bool) else one_of(str(value), ("true", "false")) == "true"


def one_of(value: object, known: Collection[str]) -> str:
    """The word in `known` that matches `value`, ignoring case and the kind of word separator."""
    word = text(value)
    if word in known:
        return word
    alike = [name for name in known if _folded(name) == _folded(word)]
    if len(alike) == 1:
        return alike[0]
    if close := difflib.get_close_matches(word, known, n=1):
        message = _("%(value)s is unknown. Did you mean %(hint)s?")
        hint = repr(str(close[0]))
    else:
        message = _("%(value)s is unknown. Choose from: %(hint)s.")
        hint = ", ".join(known)
    raise ValueError(message % {"value": shown(value), "hint": hint})


def many(value: object, read: Callable[[object], T]) -> tuple[T, ...]:
    """A list without repeats; a lone value counts as a list of one."""
    return tuple(dict.fromkeys(map(read, items(value))))


def items(value: object) -> list[object]:
    listed = list(value) if isinstance(value, list | tuple) else [value]
    if len(listed) > MAX_ITEMS:
        raise ValueError(_("The list is over %s entries long.") % f"{MAX_ITEMS:,}")
    return listed


def methods(value: object) -> tuple[str, ...]:
    """Read a list of HTTP methods. The empty tuple stands for all of them."""
    words = [word for item in items(value) for word in re.split(r"[\s,;/|]+", text(item)) if word]
    named = many([w for w in words if w.lower() not in _ALL], lambda word: one_of(word, _METHODS))
    return named if not any(word.lower() in _ALL for word in words) else ()


def status(value: object) -> str:
    word = str(value).strip().lower()
    if not re.fullmatch(r"[1-5](?:[0-9]{2}|xx)", word):
        message = _(
            "%s cannot be counted. Give one of requests, failed_logins, or statuses such as 401 "
            "and 5xx."
        )
        raise ValueError(message % shown(value))
    return word


def view_name(value: object) -> str:
    name = text(value)
    if not name or re.search("[/*,]", name):
        raise ValueError(
            _(
                "%s is not one exact name, such as order-list or admin:login. "
                "Addresses and wildcards belong in paths."
            )
            % shown(value)
        )
    return name


def host_pattern(value: object) -> str:
    typed = host_name(re.sub(r"(?i)^https?://|/\Z", "", text(value)))
    name = typed.removeprefix("*.")
    if name.startswith("."):
        words = {"value": shown(value), "host": name[1:]}
        raise ValueError(_("For %(value)s, give both %(host)s and *.%(host)s.") % words)
    try:
        name = name.encode("idna").decode()  # Browsers send a name outside ASCII in this form.
    except UnicodeError:
        name = ""
    if len(name) > MAX_HOST or not re.fullmatch(r"[\w-]+(\.[\w-]+)*|\[[0-9a-f:.]+\]", name):
        raise ValueError(
            _(
                "%s is not a host name. Examples: api.example.com, *.example.com. "
                "A path belongs in paths."
            )
            % shown(value)
        )
    return f"*.{name}" if typed.startswith("*.") else name


def path_pattern(value: object) -> str:
    pattern = text(value)
    segments = pattern.strip("/").split("/")
    if not pattern:
        problem = _("%s is empty; /** covers the whole site.")
    elif "://" in pattern:
        problem = _("%s is a full URL; give only its path, such as /api/**.")
    elif re.search(r"[\^$<>{}\[\]\\|]|\.[*+]", pattern):
        problem = _(
            "%s looks like a regular expression or a route; use * for one segment, ** for the rest."
        )
    elif re.search("[?#]", pattern):
        problem = _("%s has a query or fragment; only the path is matched.")
    elif re.search(r"[,\s]\s*/", pattern):
        problem = _("%s looks like several paths; give each by itself.")
    elif "//" in pattern:
        problem = _("%s has an empty segment.")
    elif any("*" in segment and segment not in ("*", "**") for segment in segments):
        problem = _("%s has * inside a segment; * stands for a whole segment, as in /users/*/.")
    elif "**" in segments[:-1]:
        problem = _("%s has ** before its end; ** stands for the rest of the path, as in /api/**.")
    else:
        return pattern if pattern.startswith("/") else f"/{pattern}"
    raise ValueError(problem % shown(value))


def value_pattern(value: str) -> str:
    pattern = re.sub(r"""^["'“‘]([^"“”]*)["'”’]\Z""", r"\1", value.strip()).strip()
    if not pattern:
        raise ValueError(_("Give a value after =, or name the part alone for any value."))
    if re.search(r"[\r\n]", pattern) or re.search(r"""[*"]\s*([,|]| or )\s*[*"]""", pattern):
        raise ValueError(
            _("%s looks like several values; give each its own entry.") % shown(pattern)
        )
    if re.search(r"^(\^|\.\*|\(\?i\))", pattern):
        raise ValueError(
            _("%s looks like a regular expression; use * for any text.") % shown(pattern)
        )
    return pattern


def shown(value: object) -> str:
    quoted = repr(value)
    return quoted if len(quoted) <= 80 else f"{quoted[:77]}..."


def _folded(word: str) -> str:
    return re.sub("[ -]", "_", word.lower())


def valid_cost(cost: Any, may_be_refused: bool = False) -> int:
    """Check a cost that code gives. With `may_be_refused`, the limits refuse a huge one."""
    if isinstance(cost, bool) or not hasattr(cost, "__index__") or cost < 0:
        raise ValueError(f"A cost is a whole number from 0 up, not {cost!r:.40}.")
    if cost > MAX_AMOUNT and not may_be_refused:
        raise ValueError(f"A cost is at most {MAX_AMOUNT:,}. For more, use a larger unit.")
    # A larger cost can never fit either, and might overflow the script's numbers.
    return min(operator.index(cost), MAX_AMOUNT + 1)
