"""Imports a rule file into the database, and exports the database as a rule file."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from django.contrib.auth.models import Group
from django.db import transaction

from ratelimit_app import models
from ratelimit_app.callers import tenants
from ratelimit_app.conf import read_config
from ratelimit_app.features.lists.grants import unexpired
from ratelimit_app.frameworks.django.coverage import coverage_warnings, site_routes
from ratelimit_app.models.database import primary
from ratelimit_app.process.publication import read_stored
from ratelimit_app.process.snapshot import site_of, stored_rules
from ratelimit_app.rules import rulefile
from ratelimit_app.rules.rule import Mode, Rule, Tier
from ratelimit_app.rules.validation import RuleError, Site

Data = dict[str, Any]


@tenants.entered("")  # A tier's groups are those of the public schema.
def export() -> str:
    return rulefile.write_file(_stored_tiers(), stored_rules())


@tenants.entered("")
def import_file(
    content: bytes, *, prune: bool = False, dry_run: bool = False, command: str = "ratelimit import"
) -> list[str]:
    """Add and update by name, all or nothing. Returns the difference, line by line."""
    site = site_of(read_config())
    tiers, rules = rulefile.read_file(content, replace(site, tiers=()) if prune else site)
    if prune and not tiers and not rules:
        raise rulefile.RuleFileError(
            "The file is empty, so pruning would delete every rule and tier."
        )
    with transaction.atomic(primary()):
        models.Marker.revise(models.Marker.RULES)  # Its row lock also serialises imports.
        old_tiers = {data["name"]: data for data in _stored_tiers()}
        old_rules = {data["name"]: _tidied(data, site) for data in stored_rules()}
        _check_spelling("tier", tiers, old_tiers)
        _check_spelling("rule", rules, old_rules)
        lines: list[str] = []
        for tier in tiers:
            lines += _save_tier(tier, old_tiers.pop(tier.name, None))
        routes = site_routes()
        for rule in rules:
            if changes := list(_save_rule(rule, old_rules.pop(rule.name, None), command)):
                lines += [*changes, *(f"  ! {each}" for each in coverage_warnings(rule, routes))]
        if prune:
            lines += _prune(old_tiers, old_rules)
        transaction.set_rollback(dry_run, primary())
    return lines


def disable(name: str) -> None:
    rules = models.Rule.objects.using(primary())
    with transaction.atomic(primary()):
        if (row := rules.filter(name=name).first()) is None:
            known = ", ".join(rules.values_list("name", flat=True)[:20]) or "none"
            raise ValueError(f"There is no rule {name!r}. Rules: {known}.")
        before, row.mode = row.as_data(), Mode.OFF.value
        row.save(update_fields=["mode"])
        text = "\n".join(difference("rule", before, row.as_data()))
        row.changes.create(command="ratelimit disable", text=text)


def _check_spelling(kind: str, items: Iterable[Rule | Tier], stored: Collection[str]) -> None:
    """Refuse a name that differs from a stored name only in case.

    MySQL and MariaDB treat `Pro` and `pro` as the same name, and other databases do not.
    """
    spellings = {name.lower(): name for name in stored}
    for name in (item.name for item in items):
        if name not in stored and (other := spellings.get(name.lower())):
            raise rulefile.RuleFileError(f"{kind} {name!r} is spelt {other!r} in the database.")


def _stored_tiers() -> list[Data]:
    tiers = models.Tier.objects.using(primary()).prefetch_related("groups")
    return [tier.as_data() for tier in tiers]


def _tidied(data: Data, site: Site) -> Data:
    """A stored rule in normalised form, so that the diff shows only changes of meaning."""
    try:
        return read_stored(data, site).as_data()
    except RuleError:
        return data


def _save_tier(tier: Tier, old: Data | None) -> Iterator[str]:
    fields = {"name": tier.name, "groups": sorted(tier.groups), "rank": tier.rank}
    new = {name: value for name, value in fields.items() if value}
    if new == old:
        return
    yield from difference("tier", old, new)
    row, _ = models.Tier.objects.update_or_create(name=tier.name, defaults={"rank": tier.rank})
    groups = [Group.objects.get_or_create(name=name) for name in tier.groups]
    yield from (f"add group {group.name!r}, with no members" for group, added in groups if added)
    row.groups.set([group for group, _ in groups])


def _save_rule(rule: Rule, old: Data | None, command: str) -> Iterator[str]:
    new = rule.as_data()
    if new == old:
        return
    yield from (lines := difference("rule", old, new))
    row = models.Rule(**{name: value for name, value in new.items() if name != "limits"})
    if old:
        row.pk = models.Rule.objects.using(primary()).get(name=rule.name).pk
        row.limits.all().delete()
    row.save()
    row.changes.create(command=command, text="\n".join(lines))
    models.Limit.objects.bulk_create(models.Limit(rule=row, **limit) for limit in new["limits"])


def _prune(tiers: dict[str, Data], rules: dict[str, Data]) -> Iterator[str]:
    for name, data in rules.items():
        yield from difference("rule", data, None)
        models.Rule.objects.filter(name=name).delete()
    for name, data in tiers.items():
        yield from difference("tier", data, None)
        tier = models.Tier.objects.using(primary()).get(name=name)
        if members := tier.users.count() + tier.members.count():
            yield f"  - (users assigned in the admin: {members})"
        if overrides := unexpired().filter(tier=name).count():
            yield f"  - (overrides that no longer change the tier: {overrides})"
        tier.delete()


def difference(kind: str, old: Data | None, new: Data | None) -> list[str]:
    verb = "add" if old is None else "delete" if new is None else "change"
    if old and new and kind == "rule":  # Show a field's default where it is the old or new value.
        usual = {f.name: f.get_default() for f in models.Rule._meta.fields if f.name in old | new}
        usual = {name: value for name, value in usual.items() if value is not None}
        old, new = usual | old, usual | new
    before, after = (
        rulefile.write_table(f"{kind}s", data).splitlines()[1:] if data else []
        for data in (old, new)
    )
    changes = [f"  {line}" for line in difflib.ndiff(before, after) if line[0] in "+-"]
    if verb != "change":
        changes = changes[1:]  # The name is in the heading.
    return [f"{verb} {kind} {(new or old or {})['name']}", *changes]
