"""Rules that are written in code, or named there."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TypedDict

from django.core.exceptions import ImproperlyConfigured

from ratelimit_app.callers.hooks import warn_once
from ratelimit_app.rules.rule import Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.validation import RuleError, Site, read_rule
from ratelimit_app.rules.values import MAX_NAME

_ROW_FIELDS = ("algorithm", "burst", "concurrent")


class Options(TypedDict, total=False):
    """The fields of a rule and of its one limit row."""

    algorithm: str
    burst: int
    concurrent: int
    cost: int
    headers: bool
    hosts: str | Iterable[str]
    key: str | Iterable[str]
    methods: str | Iterable[str]
    mode: str
    only_with: str | Iterable[str]
    unit: str


def inline_rule(name: str, rate: str | None, options: Options, keys: Iterable[str]) -> Rule:
    fields = {field: value for field, value in options.items() if field not in _ROW_FIELDS}
    row = {field: value for field, value in options.items() if field in _ROW_FIELDS}
    data = {"name": name, **fields, "limits": [row if rate is None else {**row, "rate": rate}]}
    try:
        return replace(read_rule(data, Site(keys=list(keys))), source="code")
    except RuleError as error:
        reasons = " ".join(problem.message for problem in error.problems)
        raise ImproperlyConfigured(f"Rate limit {rate or name!r}: {reasons}") from None


def check_named(rate: str | None, name: str | None, options: Options) -> None:
    if rate or name or options:
        raise ImproperlyConfigured("A rule from the admin takes no other arguments.")


def in_force(rulebook: Rulebook, given: Rule | str) -> Rule | None:
    """A missing rule limits nothing: deleting one in the admin must not break its views."""
    rule = rulebook.rules.get(given) if isinstance(given, str) else given
    if rule is None:
        warn_once(
            f"Code names the rule {given!r}, which is missing or unreadable, so it limits nothing."
        )
    elif rule.edge:
        warn_once(f"Code names the rule {given!r}, which only the edge enforces.")
        return None
    return rule if rule and rule.mode is not Mode.OFF else None


def as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[-MAX_NAME:] or "unnamed"
