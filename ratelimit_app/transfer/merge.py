"""A three-way merge of a rule file into a site, against what was last imported."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ratelimit_app.transfer.difference import Data, difference


class MergeConflict(ValueError):
    """Both the site and the file have changed something. `lines` show how."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__("Nothing was saved. Make the two agree, or let the file win with --force.")
        self.lines = lines


@dataclass
class Versions:
    """A rule or tier as the file, the site and the last import have it. None where it is absent."""

    kind: str
    name: str
    in_file: Data | None
    on_site: Data | None
    imported: Data | None
    last_file: str  # Empty if no file has had it.
    members: int = 0  # A tier's members that were chosen in the admin. No file can restore them.

    @property
    def is_edited(self) -> bool:
        """Whether the site has changed it since the last import, and not as the file has."""
        if self.members and self.in_file is None:
            return True
        is_gone = self.on_site is None and not self.last_file
        return self.on_site not in (self.imported, self.in_file) and not is_gone

    @property
    def is_changed_in_file(self) -> bool:
        is_same = self.imported in (self.in_file, self.on_site)  # Only members may have changed.
        return not is_same and bool(self.last_file or self.in_file)

    def why_it_stays(self) -> Iterator[str]:
        if self.on_site == self.imported:
            reason = "it has members that were chosen in the admin (--force deletes it)"
            yield f"keep tier {self.name} as it is: {reason}"
            return
        if self.on_site is None:
            edit = "deleted or renamed"
        else:
            edit = "edited" if self.imported else "added"
        yield (
            f"keep {self.kind} {self.name} as it is: it was {edit} on the site since the last "
            "import (--force lets the file win)"
        )
        if self.on_site and self.imported:
            yield from difference(self.kind, self.imported, self.on_site)[1:]

    def both_changes(self) -> Iterator[str]:
        yield f"conflict in {self.kind} {self.name}: both have changed it since the last import"
        for where, now in (("the site", self.on_site), ("the file", self.in_file)):
            heading, *lines = difference(self.kind, self.imported, now)
            yield f"  {where}: {heading}"
            yield from (f"  {line}" for line in lines if now)


def merge(everything: list[Versions]) -> tuple[list[Versions], list[str]]:
    """Return those to take from the file, and warnings about the rest. Raises `MergeConflict`."""
    edited = [each for each in everything if each.is_edited]
    conflicts = [line for e in edited if e.is_changed_in_file for line in e.both_changes()]
    warnings = [line for each in edited for line in each.why_it_stays()]
    taken = {(each.kind, each.name): each for each in everything if not each.is_edited}
    tiers = {each.name: each for each in everything if each.kind == "tier"}
    for rule in (each for each in everything if each.kind == "rule"):
        for tier in _tiers_of(rule.on_site if rule.is_edited else rule.in_file, tiers):
            if tier.in_file is None and ("tier", tier.name) in taken:
                del taken["tier", tier.name]
                warnings.append(f"keep tier {tier.name} as it is: rule {rule.name} has rows for it")
            elif (
                tier.is_edited
                and not tier.on_site
                and not rule.is_edited
                and rule.in_file != rule.on_site
            ):
                conflicts.append(
                    f"conflict in rule {rule.name}: the file gives it rows for tier {tier.name}, "
                    "which was deleted or renamed on the site"
                )
    if conflicts:
        raise MergeConflict(conflicts)
    return list(taken.values()), warnings


def _tiers_of(rule: Data | None, tiers: Mapping[str, Versions]) -> list[Versions]:
    if not rule:
        return []
    named = dict.fromkeys(row.get("tier") for row in rule["limits"])
    return [tiers[name] for name in named if name in tiers]
