"""Changes that the rule list offers: what the presets have, and the site's rules lack."""

from collections.abc import Iterator
from typing import NamedTuple

from django.utils.translation import gettext as _

from ratelimit_app import models
from ratelimit_app.admin.presets import free_name
from ratelimit_app.admin_base.parsing import read
from ratelimit_app.features.coverage.logins import unguarded_logins
from ratelimit_app.features.logins.preset import login_rules
from ratelimit_app.features.suspects.preset import scanners_preset
from ratelimit_app.rules.rule import FAILED_LOGINS, Mode, Rule
from ratelimit_app.transfer.difference import Data, rule_difference

# Fields that are never offered, because the site has chosen them for itself.
_CHOSEN = {"mode", "paths", "exclude", "methods", "only_with", "key", "lockout"}
Saved = dict[Rule, models.Rule]


class Edit(NamedTuple):
    """A rule as it would be saved. `row` is None for a new one."""

    row: models.Rule | None
    data: Data

    @property
    def text(self) -> str:
        return rule_difference(self.row.as_data() if self.row else None, self.data)


class Offer(NamedTuple):
    """Edits that one button makes."""

    id: str
    text: str
    button: str
    edits: list[Edit]


def offers() -> list[Offer]:
    rows = models.Rule.objects.prefetch_related("limits")
    valid = {rule: row for row in rows if isinstance(rule := read(row), Rule)}
    saved = {rule: row for rule, row in valid.items() if rule.is_guard}
    if not saved:
        return []
    logins = login_rules()
    found = []
    for login, warning in unguarded_logins(saved):
        if covering := list(_cover(login.path, logins, saved)):
            covering += _spare_from_shedding(login.path, valid)
        found.append(Offer(login.path, warning.translated, _("Cover it"), covering))
    edits = [*_new_fields([*logins, scanners_preset()], saved), *_new_rules(logins, saved)]
    text = _("The presets have gained something that these rules lack: %s. Rates and modes stay.")
    names = ", ".join(edit.data["name"] for edit in edits)
    found.append(Offer("presets", text % names, _("Update the rules"), edits))
    return [offer for offer in found if offer.edits]


def _like(preset: Data, saved: Saved) -> list[Rule]:
    """The site's rules that do the job of this preset rule, whatever their names."""
    if not isinstance(wanted := read(preset), Rule):
        return []
    return [
        rule
        for rule in saved
        if (rule.count, set(rule.key)) == (wanted.count, set(wanted.key))
        and (rule.body_parts or rule.conditions == wanted.conditions)
    ]


def _login_guards(saved: Saved) -> list[Rule]:
    return [rule for rule in saved if rule.count == FAILED_LOGINS and rule.mode is not Mode.OFF]


def _new(preset: Data, paths: list[str], saved: Saved) -> Edit:
    """Add a preset's rule on these paths, in the mode of the site's login rules."""
    is_enforced = any(rule.is_enforced for rule in _login_guards(saved))
    mode = {} if is_enforced else {"mode": Mode.SHADOW.value}
    return Edit(None, preset | mode | {"name": free_name(preset["name"]), "paths": paths})


def _cover(path: str, presets: list[Data], saved: Saved) -> Iterator[Edit]:
    """Add a login's path to the site's login rules, and add the rules that the site lacks."""
    for preset in (each for each in presets if path in each["paths"]):
        rule = next((each for each in _like(preset, saved) if each.mode is not Mode.OFF), None)
        if rule is None:
            yield _new(preset, [path], saved)
        elif path not in rule.paths:
            yield Edit(saved[rule], saved[rule].as_data() | {"paths": [*rule.paths, path]})


def _spare_from_shedding(path: str, rules: Saved) -> Iterator[Edit]:
    """Exclude a login from the rules that shed load, or nobody could sign in under overload."""
    for rule, row in rules.items():
        if rule.shed_load and not rule.limits and "/**" in rule.paths and path not in rule.exclude:
            yield Edit(row, row.as_data() | {"exclude": [*rule.exclude, path]})


def _new_fields(presets: list[Data], saved: Saved) -> Iterator[Edit]:
    """Give the site's rules the fields that the presets have, unless the site has removed them."""
    wanted: dict[Rule, Data] = {
        rule: {"prefetch": True} for rule in saved if rule.statuses and rule.counts_only_failures
    }
    for preset in presets:
        for rule in _like(preset, saved):
            wanted[rule] = wanted.get(rule, {}) | preset
    for rule, fields in wanted.items():
        row = saved[rule]
        data = row.as_data()
        new = {name: fields[name] for name in fields.keys() - data.keys() - _CHOSEN}
        if not new or rule.mode is Mode.OFF:
            continue
        for version in row.changes.values_list("data", flat=True):
            new = {name: value for name, value in new.items() if name not in (version or ())}
        if new and isinstance(read(data | new), Rule):
            yield Edit(row, data | new)


def _new_rules(presets: list[Data], saved: Saved) -> Iterator[Edit]:
    """Add the login rules that the site has never had, on the paths that it guards already."""
    deleted = models.Change.of_deleted_rules()
    for preset in presets:
        if preset["count"] != FAILED_LOGINS or _like(preset, saved):
            continue
        fields = set(preset["key"]) - {"ip"}
        guards = [rule for rule in _login_guards(saved) if fields <= set(rule.key)]
        paths = list(dict.fromkeys(path for rule in guards for path in rule.paths))
        if paths and not deleted.filter(data__name=preset["name"]).exists():
            yield _new(preset, paths, saved)
