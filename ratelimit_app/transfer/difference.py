"""How a rule or a tier has changed, as lines for people."""

import difflib
from typing import Any

from ratelimit_app import models
from ratelimit_app.rules import rulefile

Data = dict[str, Any]


def difference(kind: str, old: Data | None, new: Data | None) -> list[str]:
    """A heading, and then the lines of TOML that differ. `kind` is "rule" or "tier"."""
    verb = "add" if old is None else "delete" if new is None else "change"
    if old and new and kind == "rule":  # Show a field's default where it is the old or new value.
        usual = {f.name: f.get_default() for f in models.Rule._meta.fields if f.name in old | new}
        usual = {name: value for name, value in usual.items() if value is not None}
        old = usual | old
        new = usual | new
    before, after = (
        rulefile.write_table(f"{kind}s", _in_order(data)).splitlines()[1:] if data else []
        for data in (old, new)
    )
    changes = [f"  {line}" for line in difflib.ndiff(before, after) if line[0] in "+-"]
    if verb != "change":
        changes = changes[1:]  # The name is in the heading.
    return [f"{verb} {kind} {(new or old or {})['name']}", *changes]


def rule_difference(old: Data | None, new: Data) -> str:
    """The difference as one text, for a rule's history."""
    return "\n".join(difference("rule", old, new))


def _in_order(data: Data) -> Data:
    """Put the fields in the models' order. PostgreSQL and MySQL reorder the keys of JSON."""
    fields = (*models.Rule._meta.fields, *models.Limit._meta.fields)
    order = ["name", *(field.name for field in fields), "groups", "rank", "limits"]
    return {
        name: list(map(_in_order, data[name])) if name == "limits" else data[name]
        for name in dict.fromkeys([*order, *data])
        if name in data
    }
