"""A site's rules, lists and settings as plain data, and the rulebook that a process makes of it."""

import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.rule import Mode, Rule, Tier
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.text import digest
from ratelimit_app.rules.validation import RuleError, Site, read_rule
from ratelimit_app.rules.words import in_english

logger = logging.getLogger("ratelimit_app")

# The parts of a publication. Any other part is one of the rulebook's lists. Add none: a process of
# release 0.3 fails if a part that it has seen is missing from the next publication.
RULES = "rules"
SETTINGS = "settings"
CALLERS = "callers"
QUOTA_WARNINGS = "quota_warnings"  # A setting, which requests find among the rulebook's lists.
DEFAULT_WARNINGS = (0.9, 1.0)
Digests = dict[str, str]  # By the name of a part.


class Part(NamedTuple):
    """A part of a publication. Each is sent alone, so an edit of a rule moves no long list."""

    data: Any
    digest: str

    @classmethod
    def of(cls, data: Any) -> "Part":
        return cls(data, digest(json.dumps(data)))


Publication = Mapping[str, Part]


class PublishedSettings(NamedTuple):
    """What a service must know of the site's settings."""

    zone: str = "UTC"
    languages: Collection[str] = ()
    keys: Collection[str] = ()
    kinds: Collection[str] = ()  # Those of `keys` that are kinds of client.
    near_share: float = 0.9
    has_billing_days: bool = False  # For users.
    quota_warnings: Sequence[float] = DEFAULT_WARNINGS  # In rising order.

    def as_data(self) -> dict[str, Any]:
        """The settings as they are published."""
        data = self._asdict()
        # A service of release 0.3 fails on a setting that it does not know.
        if self.quota_warnings == DEFAULT_WARNINGS:
            del data[QUOTA_WARNINGS]
        return data


def digests_of(publication: Publication) -> Digests:
    return {name: part.digest for name, part in publication.items()}


def read_stored(data: dict[str, Any], site: Site) -> Rule:
    """Read a rule that is in force. Rows for a tier that has gone just apply to nobody."""
    named = {row["tier"] for row in data["limits"] if "tier" in row}
    return read_rule(data, replace(site, tiers=named))


def tidied(data: dict[str, Any], site: Site) -> dict[str, Any]:
    """A stored rule in normalised form, so that the diff shows only changes of meaning."""
    try:
        return read_stored(data, site).as_data()
    except RuleError:
        return data


class RulebookReader:
    """Reads one publication after another. `adapt` may change a rule, or leave it out.

    `knows_members` is False in a service, which can put a client in any tier by itself.
    """

    def __init__(
        self, adapt: Callable[[Rule], Rule | None] = lambda rule: rule, knows_members: bool = True
    ) -> None:
        self._adapt = adapt
        self._knows_members = knows_members
        self._source: tuple[str, PublishedSettings] | None = None
        self._stored: dict[str, dict[str, Any]] = {}
        self._rulebook = Rulebook()

    def read(self, publication: Publication, settings: PublishedSettings) -> Rulebook:
        if (source := (publication[RULES].digest, settings)) != self._source:
            self._rulebook = self._read_rules(publication[RULES].data, settings)
            self._source = source
        names = publication.keys() - {RULES, SETTINGS, CALLERS}
        lists = {name: publication[name].data for name in names}
        return self._rulebook.with_lists(lists | {QUOTA_WARNINGS: list(settings.quota_warnings)})

    def _read_rules(self, part: dict[str, Any], settings: PublishedSettings) -> Rulebook:
        stored = {data.get("name", ""): data for data in part["rules"]}
        rules = [rule for name in stored if (rule := self._rule(name, stored[name], settings))]
        self._stored = stored
        by_address = part.get("address_tiers", ()) if self._knows_members else ()
        rules = [rule.with_address_tiers(by_address) for rule in rules]
        tiers = [Tier(name, rank=rank) for name, rank in part["ranks"].items()]
        naming = Naming(settings.kinds, **part["counted_as"])
        rulebook = Rulebook(rules, tiers, ZoneInfo(settings.zone), settings.languages, naming)
        # A keeper of release 0.3 knows nothing of named lists, and must not end them.
        rulebook.address_lists = part.get("address_lists", self._rulebook.address_lists)
        return rulebook

    def _rule(self, name: str, data: dict[str, Any], settings: PublishedSettings) -> Rule | None:
        last_good = self._rulebook.rules.get(name)
        if data == self._stored.get(name):
            return last_good
        try:
            with in_english():
                return self._adapt(read_stored(data, Site(keys=list(settings.keys))))
        except RuleError as error:
            if data.get("mode") == Mode.OFF:
                return None
            outcome = "its last good form stays in force" if last_good else "it is not applied"
            logger.error("Rule %r is not valid, so %s: %s", name, outcome, error)
            return last_good
