"""Rules that are written in code, or named there."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple, TypedDict

from django.core.exceptions import ImproperlyConfigured

from ratelimit_app.callers.hooks import warn_once
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.rule import Mode, Rule
from ratelimit_app.rules.validation import RuleError, Site, read_rule
from ratelimit_app.rules.values import MAX_NAME
from ratelimit_app.rules.words import in_english

_ROW_FIELDS = ("algorithm", "burst", "concurrent")


class RuleOptions(TypedDict, total=False):
    """The fields of a rule and of its one limit row."""

    algorithm: Literal[
        "token_bucket", "fixed_window", "sliding_window", "sliding_log", "leaky_bucket"
    ]
    burst: int
    concurrent: int
    cost: int
    headers: bool
    hosts: str | Iterable[str]
    key: str | Iterable[str]
    lockout: str | Iterable[str]
    methods: str | Iterable[str]
    mode: Literal["enforce", "shadow", "off"]
    only_with: str | Iterable[str]
    prefetch: bool
    shed_load: bool
    unit: str


def inline_rule(name: str, rate: str | None, options: RuleOptions, keys: Iterable[str]) -> Rule:
    fields = {field: value for field, value in options.items() if field not in _ROW_FIELDS}
    row = {field: value for field, value in options.items() if field in _ROW_FIELDS}
    data = {"name": name, **fields, "limits": [row if rate is None else {**row, "rate": rate}]}
    try:
        with in_english():
            return replace(read_rule(data, Site(keys=list(keys))), source="code")
    except RuleError as error:
        reasons = " ".join(problem.message for problem in error.problems)
        raise ImproperlyConfigured(f"Rate limit {rate or name!r}: {reasons}") from None


class Named(NamedTuple):
    """A rule that code asks for by its name in the admin."""

    name: str
    fallback: Rule | None = None  # It applies while there is no such rule.


def named(
    rule: str, rate: str | None, name: str | None, options: RuleOptions, keys: Iterable[str]
) -> Named:
    has_fallback = rate is not None or "concurrent" in options
    if name or (options and not has_fallback):
        raise ImproperlyConfigured(
            "A rule from the admin takes no name, and options only with a rate to fall back on."
        )
    return Named(rule, inline_rule(as_name(rule), rate, options, keys) if has_fallback else None)


def in_force(runtime: Runtime, given: Rule | Named) -> Rule | None:
    """The rule to apply, if any. A named rule that is missing is reported, and raises nothing."""
    if not runtime.config.enabled:
        return None
    rule = runtime.rulebook.rules.get(given.name) if isinstance(given, Named) else given
    if rule is None:
        assert isinstance(given, Named)
        rule = given.fallback
        if runtime.publication:  # Otherwise no rule could be read.
            runtime.missing_rules[given.name] = rule is not None
            runtime.warn_once(f"Code names the rule {given.name!r}, which is missing or not valid.")
    elif rule.edge:
        warn_once(f"Code names the rule {rule.name!r}, which only the edge enforces.")
        return None
    return rule if rule and rule.mode is not Mode.OFF else None


def as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[-MAX_NAME:] or "unnamed"
