"""The TOML form of tiers and rules."""

import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import tomli_w

from ratelimit_app.rules import values
from ratelimit_app.rules.rule import Rule, Tier
from ratelimit_app.rules.validation import RuleError, Site, read_rule, read_tier

MAX_BYTES = 5 * 1024 * 1024
# A string that is not closed runs to the end of its line or the file, so nothing is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r"""
      "{3} .*? (?: "{3,5} | \Z )
    | '{3} .*? (?: '{3,5} | \Z )
    | " [^"\n]* "?
    | ' [^'\n]* '?
    | \# [^\n]*
    """,
    re.VERBOSE | re.DOTALL,
)
_TWO_DOTS = re.compile(r"\.[\w \t-]*\.")
Named = TypeVar("Named", Rule, Tier)


class RuleFileError(ValueError):
    """An error in a rule file, with a message for the person who wrote the file."""


def read_file(content: bytes, site: Site) -> tuple[list[Tier], list[Rule]]:
    if len(content) > MAX_BYTES:
        raise RuleFileError("The file is over 5 MB. Split it, and import the parts in turn.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RuleFileError(
            f"The file is not UTF-8 (byte {error.start}). Save it as UTF-8."
        ) from None
    _refuse_deep_keys(text)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise RuleFileError(f"The file is not valid TOML: {error}") from None
    if unknown := sorted(document.keys() - {"tiers", "rules"}):
        raise RuleFileError(f"{values.shown(unknown[0])} is neither [[tiers]] nor [[rules]].")
    tiers = _read_all("tier", document.get("tiers", []), read_tier)
    site = replace(site, tiers={*site.tiers, *(tier.name for tier in tiers)})
    return tiers, _read_all("rule", document.get("rules", []), lambda data: read_rule(data, site))


def write_table(kind: str, data: Mapping[str, Any]) -> str:
    """One `[[tiers]]` or `[[rules]]` table, a line for each field and for each limit."""
    lines = [f"[[{kind}]]"]
    for name, value in data.items():
        if name == "limits":
            lines += ["limits = [", *(f"  {_inline(row)}," for row in value), "]"]
        else:
            lines.append(f"{name} = {_inline(value)}")
    return "\n".join(lines) + "\n"


def write_file(tiers: Iterable[Mapping[str, Any]], rules: Iterable[Mapping[str, Any]]) -> str:
    tables = [write_table("tiers", tier) for tier in tiers]
    return "\n".join(tables + [write_table("rules", rule) for rule in rules])


def _refuse_deep_keys(text: str) -> None:
    """Refuse keys with several dots: the parser's memory grows with their length squared."""
    unescaped = text.replace(r"\\", "_").replace(r"\"", "_")
    bare = _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), unescaped)
    if deep := _TWO_DOTS.search(bare):
        line = bare.count("\n", 0, deep.start()) + 1
        raise RuleFileError(
            f"Line {line} has a name with several dots. No field is nested so deeply; "
            "if it is a value, put it in quotes."
        )


def _read_all(kind: str, tables: object, read: Callable[[Any], Named]) -> list[Named]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise RuleFileError(f"Start each {kind} with [[{kind}s]], in double brackets.")
    found: dict[str, Named] = {}
    for number, table in enumerate(tables, 1):
        label = f"{kind} {values.shown(table.get('name', number))}"
        try:
            item = read(table)
        except RuleError as error:
            raise RuleFileError(f"{label}: {error}") from None
        if found.setdefault(item.name.lower(), item) is not item:
            raise RuleFileError(f"{label} is in the file twice.")
    return list(found.values())


def _inline(value: object) -> str:
    # tomli-w would give each list item a line and each limit a table of its own.
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{name} = {_inline(item)}' for name, item in value.items())} }}"
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").rstrip("\n")
