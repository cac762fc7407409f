"""Imports a rule file into the database, and exports the database as a rule file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from django.contrib.auth.models import Group
from django.db import transaction

from ratelimit_app import models
from ratelimit_app.callers import tenants
from ratelimit_app.conf import read_config
from ratelimit_app.features.coverage.mistakes import coverage_warnings
from ratelimit_app.features.lists.overriding import unexpired
from ratelimit_app.frameworks.django.coverage import site_routes
from ratelimit_app.models.database import primary
from ratelimit_app.process.publication import tidied
from ratelimit_app.process.snapshot import site_of, stored_rules
from ratelimit_app.rules import rulefile
from ratelimit_app.rules.rule import Rule
from ratelimit_app.transfer.difference import Data, difference
from ratelimit_app.transfer.merge import Versions, merge
from ratelimit_app.transfer.storing import store_rule

ByName = dict[tuple[str, str], Data]  # By kind, "tier" or "rule", and name.
Imports = dict[tuple[str, str], tuple[Data, str]]  # Likewise, each with the name of its file.


@tenants.entered("")  # A tier's groups are those of the public schema.
def export() -> str:
    return rulefile.write_file(_stored_tiers(), stored_rules())


@tenants.entered("")
def import_file(
    content: bytes,
    *,
    file_name: str = "",
    prune: bool = False,
    force: bool = False,
    dry_run: bool = False,
    command: str = "ratelimit import",
) -> list[str]:
    """Add and update by name, all or nothing. Returns the difference, line by line.

    With a `file_name`, it merges against the last import, and may raise `MergeConflict`. Without
    one, it is an edit like any other.
    """
    site = site_of(read_config())
    tiers, rules = rulefile.read_file(content, replace(site, tiers=()) if prune else site)
    if prune and not tiers and not rules:
        raise rulefile.RuleFileError(
            "The file is empty, so pruning would delete every rule and tier."
        )
    in_file = {("tier", tier.name): tier.as_data() for tier in tiers}
    in_file |= {("rule", rule.name): rule.as_data() for rule in rules}
    with transaction.atomic(primary()):
        models.Marker.revise(models.Marker.RULES)  # Its row lock also serialises imports.
        on_site = {("tier", data["name"]): data for data in _stored_tiers()}
        on_site |= {("rule", data["name"]): tidied(data, site) for data in stored_rules()}
        _check_spelling(in_file, on_site)
        unedited = {key: (data, "") for key, data in on_site.items()}
        last_imported = _last_imported() or unedited  # Before the first import, nothing is edited.
        keeps_edits = file_name and not force
        base = last_imported if keeps_edits else unedited
        # What is pruned comes last, and there rules before their tiers.
        keys = [*in_file, *(sorted(on_site.keys() - in_file.keys()) if prune else ())]
        everything = [_versions(key, in_file, on_site, base) for key in keys]
        for each in everything:
            if keeps_edits and each.kind == "tier" and not each.in_file:
                each.members = _members_of(each.name)
        taken, warnings = merge(everything)
        lines = list(_save(taken, rules, command))
        if file_name:
            left = on_site.keys() - {(each.kind, each.name) for each in taken}
            # What another file has, and the site has deleted, must stay deleted.
            others = {
                key: (data, file)
                for key, (data, file) in last_imported.items()
                if key in left or not (prune or file == file_name)
            }
            _store_imported(others, in_file, file_name)
        transaction.set_rollback(dry_run, primary())
    return lines + warnings


def lint(files: Iterable[tuple[str, bytes]]) -> Iterator[str]:
    """Validate files, given with their names, as a site without tiers would import them in turn."""
    site = site_of(read_config(), tiers=())
    routes = site_routes()
    for name, content in files:
        try:
            tiers, rules = rulefile.read_file(content, site)
        except rulefile.RuleFileError as error:
            raise rulefile.RuleFileError(f"{name}: {error}") from None
        site = replace(site, tiers=[*site.tiers, *(tier.name for tier in tiers)])
        yield f"{name} is valid."
        yield from (f"  ! {each}" for rule in rules for each in coverage_warnings(rule, routes))


def _check_spelling(in_file: ByName, on_site: ByName) -> None:
    """Refuse a name that differs from a stored name only in case.

    MySQL and MariaDB treat `Pro` and `pro` as the same name, and other databases do not.
    """
    spellings = {(kind, name.lower()): name for kind, name in on_site}
    for kind, name in in_file:
        if (kind, name) not in on_site and (other := spellings.get((kind, name.lower()))):
            raise rulefile.RuleFileError(f"{kind} {name!r} is spelt {other!r} in the database.")


def _stored_tiers() -> list[Data]:
    tiers = models.Tier.objects.using(primary()).prefetch_related("groups")
    return [tier.as_data() for tier in tiers]


def _versions(key: tuple[str, str], in_file: ByName, on_site: ByName, base: Imports) -> Versions:
    imported, last_file = base.get(key, (None, ""))
    return Versions(*key, in_file.get(key), on_site.get(key), imported, last_file)


def _last_imported() -> Imports:
    rows = models.Imported.objects.using(primary())
    return {(row.kind, row.name): (row.data, row.file) for row in rows}


def _store_imported(others: Imports, in_file: ByName, file_name: str) -> None:
    everything = others | {key: (data, file_name) for key, data in in_file.items()}
    models.Imported.objects.all().delete()
    models.Imported.objects.bulk_create(
        models.Imported(kind=kind, name=name, data=data, file=file)
        for (kind, name), (data, file) in everything.items()
    )


def _save(taken: list[Versions], rules: list[Rule], command: str) -> Iterator[str]:
    routes = site_routes()
    by_name = {rule.name: rule for rule in rules}
    for each in taken:
        if each.in_file == each.on_site:
            continue
        lines = difference(each.kind, each.on_site, each.in_file)
        yield from lines
        if each.kind == "tier":
            yield from _save_tier(each.in_file) if each.in_file else _delete_tier(each.name)
        elif each.in_file:
            if renamed := models.Rule.objects.using(primary()).filter(last_name=each.name).first():
                yield f"  ! It was renamed to {renamed} on the site. Without --prune, both apply."
            models.Change.keep(store_rule(each.in_file), command=command, text="\n".join(lines))
            yield from (f"  ! {line}" for line in coverage_warnings(by_name[each.name], routes))
        else:
            row = models.Rule.objects.using(primary()).get(name=each.name)
            models.Change.delete_rule(row, command=command)


def _save_tier(data: Data) -> Iterator[str]:
    rank = {"rank": data.get("rank", 0)}
    row, _ = models.Tier.objects.update_or_create(name=data["name"], defaults=rank)
    groups = [Group.objects.get_or_create(name=name) for name in data.get("groups", ())]
    yield from (f"add group {group.name!r}, with no members" for group, added in groups if added)
    row.groups.set([group for group, _ in groups])


def _members_of(name: str) -> int:
    tier = models.Tier.objects.using(primary()).get(name=name)
    return tier.users.count() + tier.members.count()


def _delete_tier(name: str) -> Iterator[str]:
    if members := _members_of(name):
        yield f"  - (users assigned in the admin: {members})"
    if overrides := unexpired().filter(tier=name).count():
        yield f"  - (overrides that no longer change the tier: {overrides})"
    models.Tier.objects.using(primary()).get(name=name).delete()
