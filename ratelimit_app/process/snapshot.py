"""This process's copy of the rules."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.utils import timezone

from ratelimit_app import features, models
from ratelimit_app.clients import ClientKind
from ratelimit_app.conf import MIDDLEWARE, Config, middleware_position
from ratelimit_app.models.database import primary
from ratelimit_app.process.exchange import CountedAs, Publication
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.rule import Rule, Tier
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.validation import RuleError, Site, read_rule

logger = logging.getLogger("ratelimit_app")

_REREAD_SECONDS = 60  # Raw SQL and data migrations leave no marker.


def site_of(config: Config) -> Site:
    tiers = models.Tier.objects.using(primary()).values_list("name", flat=True)
    return Site(list(tiers), list(config.keys), middleware_position(MIDDLEWARE) is not None)


def language_prefixes() -> frozenset[str]:
    urlconf = getattr(settings, "ROOT_URLCONF", None)
    if not urlconf or not is_language_prefix_patterns_used(urlconf)[0]:
        return frozenset()
    return frozenset(prefix for code, _ in settings.LANGUAGES for prefix in (code, code.lower()))


def stored_rules() -> list[dict[str, Any]]:
    limits = defaultdict(list)
    for limit in models.Limit.objects.using(primary()).all():
        limits[limit.rule_id].append(limit)
    return [rule.as_data(limits[rule.pk]) for rule in models.Rule.objects.using(primary()).all()]


def read_stored(data: dict[str, Any], site: Site) -> Rule:
    """Read a rule that is in force. Rows for a tier that has gone just apply to nobody."""
    named = {row["tier"] for row in data["limits"] if "tier" in row}
    return read_rule(data, replace(site, tiers=named))


class Snapshot:
    """Reads the rulebook from the database, and keeps the last one when that fails."""

    def __init__(
        self, config: Config, on_change: Callable[[Rulebook], None] = lambda rulebook: None
    ) -> None:
        self.reads = 0  # How often anything has been read from the database.
        self.rulebook = Rulebook()
        self.is_loaded = False
        self.markers: dict[str, str] = {}
        self._config, self._on_change = config, on_change
        classes = features.classes(has_django=True)
        self._lists = {name: read for cls in classes for name, read in cls.stored_lists.items()}
        self._read_at = float("-inf")
        self._stored: dict[str, dict[str, Any]] | None = None
        self._refreshing = threading.Lock()
        self._installing = threading.Lock()  # A second lock, because a refresh can hang.

    def clear(self) -> None:
        if self.is_loaded:
            self._install(Rulebook())
        self.is_loaded, self.markers, self._read_at, self._stored = False, {}, float("-inf"), None

    def refresh(self) -> None:
        """Read from the database whatever its markers say has changed."""
        with self._refreshing:
            markers, watched = _markers(), {models.Marker.RULES, *self._lists}
            is_old = time.monotonic() - self._read_at > _REREAD_SECONDS
            changed = {name for name, _ in markers.items() ^ self.markers.items()}
            if due := watched if is_old else watched & changed:
                self._load(due, markers)
            self.markers = markers
            if is_old:
                self._read_at = time.monotonic()

    def adopt(self, publication: Publication) -> None:
        """Use what was published in Redis, unless the database has answered meanwhile."""
        stored = {data["name"]: data for data in publication.rules}
        naming = self._naming(publication.counted_as)
        rulebook = self._rulebook(stored, publication.tier_list(), naming)
        with self._installing:
            if not self.is_loaded:
                self._install(rulebook.with_lists(publication.lists))

    def _load(self, due: Container[str], markers: dict[str, str]) -> None:
        rulebook, stored, lists = self.rulebook, self._stored, dict(self.rulebook.lists)
        if models.Marker.RULES in due:
            stored, tiers, counted_as = _stored_rules_and_tiers(markers)
            naming = self._naming(counted_as)
            if stored != self._stored or tiers != rulebook.tiers or naming != rulebook.naming:
                rulebook = self._rulebook(stored, tiers.values(), naming)
        lists |= {name: read() for name, read in self._lists.items() if name in due}
        with self._installing:
            if rulebook is not self.rulebook or lists != rulebook.lists:
                self._install(rulebook.with_lists(lists))
        self._stored = stored
        self.reads += 1

    def _install(self, rulebook: Rulebook) -> None:
        self._on_change(rulebook)
        self.rulebook, self.is_loaded = rulebook, True

    def _naming(self, counted_as: CountedAs) -> Naming:
        kinds = [name for name, key in self._config.keys.items() if isinstance(key, ClientKind)]
        return Naming(kinds, **counted_as)

    def _rulebook(
        self, stored: dict[str, dict[str, Any]], tiers: Iterable[Tier], naming: Naming
    ) -> Rulebook:
        rules = [rule for name, data in stored.items() if (rule := self._read(name, data))]
        return Rulebook(rules, tiers, timezone.get_default_timezone(), language_prefixes(), naming)

    def _read(self, name: str, data: dict[str, Any]) -> Rule | None:
        last_good = self.rulebook.rules.get(name)
        if self._stored and data == self._stored.get(name):
            return last_good
        try:
            return read_stored(data, Site(keys=list(self._config.keys)))
        except RuleError as error:
            if data.get("mode") == "off":
                return None
            outcome = "its last good form stays in force" if last_good else "it is not applied"
            logger.error("Rule %r is not valid, so %s: %s", name, outcome, error)
            return last_good


def _stored_rules_and_tiers(
    markers: dict[str, str],
) -> tuple[dict[str, dict[str, Any]], dict[str, Tier], CountedAs]:
    for _ in range(3):  # Read again if an edit commits between two of these queries.
        before = markers
        rows = models.Tier.objects.using(primary()).values_list("name", "rank")
        tiers = {name: Tier(name, rank=rank) for name, rank in rows}
        stored = {data.get("name", ""): data for data in stored_rules()}
        counted_as = {"rules": _counted_as(models.Rule), "tiers": _counted_as(models.Tier)}
        markers = _markers()
        if markers.get(models.Marker.RULES) == before.get(models.Marker.RULES):
            break
    return stored, tiers, counted_as


def _counted_as(model: type[models.Rule | models.Tier]) -> dict[str, str]:
    rows = model.objects.using(primary()).exclude(counted_as="")
    return dict(rows.values_list("name", "counted_as"))


def _markers() -> dict[str, str]:
    return dict(models.Marker.objects.using(primary()).values_list("name", "value"))
