"""From plain data to rules and tiers. The admin, `import` and the snapshot all use this."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ratelimit_app.rules import values
from ratelimit_app.rules.conflicts import Problem, limit_conflicts, rule_conflicts
from ratelimit_app.rules.keys import EQUALS, GLOBAL, IP, KINDS, NETWORK, ROUTE, USER
from ratelimit_app.rules.limits import Algorithm, Limit
from ratelimit_app.rules.rates import MAX_WHOLE, parse_period, parse_rate
from ratelimit_app.rules.rule import (
    BUILT_IN_TIERS,
    FAILED_LOGINS,
    MAX_LIMITS,
    REQUESTS,
    ROW_TIERS,
    VERIFIED_BROWSER,
    Mode,
    OnOutage,
    Rule,
    Tier,
)
from ratelimit_app.rules.words import gettext as _

Readers = Mapping[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Site:
    """What a rule may refer to on this site."""

    tiers: Collection[str] = ()
    keys: Collection[str] = ()
    has_middleware: bool = True
    functions: Collection[str] = ()  # Those of `keys` that are known not to be kinds of client.


class RuleError(ValueError):
    """All the problems of a rule or tier that is not valid."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(" ".join(map(str, problems)))
        self.problems = problems


def read_tier(data: Mapping[str, Any]) -> Tier:
    readers: Readers = {
        "name": _tier_name,
        "groups": lambda value: values.many(value, values.text),
        "rank": lambda value: values.whole(value, -MAX_WHOLE),
    }
    fields, problems = _read({"name": "", **data}, readers)
    if problems:
        raise RuleError(problems)
    return Tier(**fields)


def read_rule(data: Mapping[str, Any], site: Site) -> Rule:
    readers: Readers = {
        "name": values.slug,
        "paths": lambda value: values.many(value, values.path_pattern),
        "views": lambda value: values.many(value, values.view_name),
        "scopes": lambda value: values.many(value, values.view_name),
        "exclude": lambda value: values.many(value, values.path_pattern),
        "methods": values.methods,
        "hosts": lambda value: values.many(value, values.host_pattern),
        "only_with": lambda value: values.many(value, lambda part: _condition(part, site)),
        "key": lambda value: _key(value, site),
        "mode": lambda value: Mode(values.one_of(value, list(Mode))),
        "unit": values.unit,
        "cost": lambda value: values.whole(value, 1),
        "count": _count,
        "lockout": lambda value: tuple(parse_period(str(step)) for step in values.items(value)),
        "distinct": lambda value: values.many(value, lambda part: _key_part(part, site)),
        "known_browsers": values.yes_or_no,
        "challenge": values.yes_or_no,
        "headers": lambda value: None if value is None else values.yes_or_no(value),
        "adaptive": values.yes_or_no,
        "shed_load": values.yes_or_no,
        "prefetch": values.yes_or_no,
        "edge": values.yes_or_no,
        "on_outage": lambda value: OnOutage(values.one_of(value, list(OnOutage))),
        "limits": _rows,
    }
    fields, problems = _read({"name": "", "limits": [], **data}, readers)
    limits = []
    for row, row_data in enumerate(fields.pop("limits", ())):
        limit, row_problems = _read_limit(row_data, site)
        limits.append(limit)
        problems += [problem._replace(row=row) for problem in row_problems]
    if problems:
        raise RuleError(problems)
    rule = Rule(**fields, limits=tuple(limits))
    problems = list(rule_conflicts(rule, site.has_middleware, set(site.keys) - set(site.functions)))
    if VERIFIED_BROWSER in site.tiers and not rule.challenge:
        # The site has a tier of its own by that name, whose rows need no challenge.
        problems = [problem for problem in problems if problem.field != "challenge"]
    if problems:
        raise RuleError(problems)
    return rule


def _read(data: Mapping[str, Any], readers: Readers) -> tuple[dict[str, Any], list[Problem]]:
    fields = {}
    problems = []
    for name, value in data.items():
        try:
            known_name = values.one_of(name, readers)
            fields[known_name] = readers[known_name](value)
        except ValueError as error:
            problems.append(Problem(name if name in readers else "field", str(error)))
    return fields, problems


def _tier_name(value: object) -> str:
    name = values.slug(value)
    if name.lower() in BUILT_IN_TIERS:
        raise ValueError(_("%r is built in; use it in limits without defining it.") % name)
    return name


def _key(value: object, site: Site) -> tuple[str, ...]:
    parts = values.many(value, lambda part: _key_part(part, site))
    if not parts:
        raise ValueError(_("Say who shares a counter: user, ip or global, for example."))
    if GLOBAL in parts and len(parts) > 1:
        raise ValueError(_("'global' is one counter for everyone, so it combines with nothing."))
    return parts


def _condition(value: object, site: Site) -> str:
    typed, equals, pattern = values.text(value).partition("=")
    if typed.endswith(("!", "~", "<", ">", "^")):
        raise ValueError(
            _("%s cannot be tested. Use =, with * for any text.") % values.shown(value)
        )
    part = _key_part(typed, site)
    if part in (IP, NETWORK, USER) and equals:
        message = _(
            "'%(part)s' takes no value. For one %(part)s, use the allow and deny list, or an "
            "override."
        )
        raise ValueError(message % {"part": part})
    if part in (IP, NETWORK, GLOBAL) or (part == ROUTE and not equals):
        raise ValueError(
            _("%r tells no requests apart. Name a part such as query:q, or user.") % part
        )
    return part + EQUALS + values.value_pattern(pattern.removeprefix("=")) if equals else part


def _key_part(value: object, site: Site) -> str:
    word, colon, name = (piece.strip() for piece in values.text(value).partition(":"))
    named = {kind.name: kind for kind in KINDS.values() if kind.takes_name}
    if not colon and word.lower() not in named:
        # A word with a hyphen, such as User-Agent, is probably the name of a header.
        hints = {each: f"{each}:NAME" for each in named}
        if "-" in word:
            hints["header"] = f"header:{word}"
        return values.one_of(word, [*(hints.get(each, each) for each in KINDS), *site.keys])
    kind = named[values.one_of(word, named)]
    if kind.name == "header" and "_" in name:  # As Django's `META` spells it.
        name = name.removeprefix("HTTP_").replace("_", "-")
    if not re.fullmatch(kind.name_pattern, name):
        examples = ", ".join(each.example for each in named.values())
        words = {"value": values.shown(value), "examples": examples}
        raise ValueError(_("%(value)s needs a name as in: %(examples)s.") % words)
    if not kind.may_name_password and re.search("passw|pwd", name, re.IGNORECASE):
        raise ValueError(_("%s would put a password into a key.") % values.shown(value))
    return f"{kind.name}:{name}"


def _count(value: object) -> str | tuple[str, ...]:
    words = values.items(value) or [REQUESTS]
    with suppress(ValueError):
        return values.one_of(" ".join(map(str, words)), (REQUESTS, FAILED_LOGINS))
    return values.many(words, values.status)


def _rows(value: object) -> list[Any]:
    rows = values.items(value)
    if len(rows) > MAX_LIMITS:
        raise ValueError(_("A rule can have %d limits at most.") % MAX_LIMITS)
    for row in rows:
        if not isinstance(row, Mapping):
            raise ValueError(f'{values.shown(row)} must be a table: {{ rate = "100/minute" }}.')
    return rows


def _read_limit(data: Mapping[str, Any], site: Site) -> tuple[Limit, list[Problem]]:
    readers: Readers = {
        "tier": lambda value: (
            values.text(value) and values.one_of(value, [*ROW_TIERS, *site.tiers])
        ),
        "rate": lambda value: parse_rate(values.text(str(value))),
        "algorithm": lambda value: Algorithm(values.one_of(value, list(Algorithm))),
        "burst": lambda value: values.whole(value, 0),
        "concurrent": lambda value: values.whole(value, 1),
        "overage": values.yes_or_no,
    }
    fields, problems = _read(data, readers)
    limit = Limit(chosen_algorithm=fields.pop("algorithm", None), **fields)
    if not problems and ("rate" in fields) == ("concurrent" in fields):
        message = _(
            "Give a rate, such as 100/minute or unlimited, or else a concurrent number; "
            "one to a row."
        )
        problems.append(Problem("rate", message))
    return limit, problems or list(limit_conflicts(limit))
