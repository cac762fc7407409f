"""This process's copy of the rules."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.utils import timezone

from ratelimit_app import models
from ratelimit_app.clients import ClientKind
from ratelimit_app.conf import MIDDLEWARE, Config, middleware_position
from ratelimit_app.features.lists.entries import AccessList
from ratelimit_app.features.lists.overrides import Override, Overrides
from ratelimit_app.models.database import primary
from ratelimit_app.process.exchange import CountedAs, Publication
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.policy import Policy
from ratelimit_app.rules.rule import Rule, Tier
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.validation import RuleError, Site, read_rule

logger = logging.getLogger("ratelimit_app")

_REREAD_SECONDS = 60  # Raw SQL and data migrations leave no marker.
_WATCHED = {models.Marker.RULES, models.Marker.ACCESS, models.Marker.OVERRIDES}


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


def stored_access() -> AccessList:
    access = AccessList()
    entries = models.AccessEntry.objects.using(primary()).order_by("pk")
    rows = entries.values_list("network", "user", "client", "action", "ends")
    for network, user, client, action, ends in rows:
        with suppress(ValueError):  # Code or SQL may have stored a network that is not valid.
            listed = client or (None if user is None else str(user))
            access.add(action, network, listed, ends.timestamp() if ends else None)
    return access


def stored_overrides() -> Overrides:
    rows = models.Override.objects.using(primary()).filter(ends__gt=timezone.now()).order_by("pk")
    return Overrides(
        Override(
            clients=[*row.clients, row.client] if row.client else row.clients,
            ends=row.ends.timestamp(),
            multiplier=row.multiplier,
            tier=row.tier,
            rules=row.rules,
            for_user=row.user_id is not None or bool(row.client),
        )
        for row in rows
    )


def read_stored(data: dict[str, Any], site: Site) -> Rule:
    """Read a rule that is in force. Rows for a tier that has gone just apply to nobody."""
    named = {row["tier"] for row in data["limits"] if "tier" in row}
    return read_rule(data, replace(site, tiers=named))


class Snapshot(Rulebook):
    """A rulebook that is read from the database. It stays as it is when a refresh fails."""

    def __init__(self, config: Config) -> None:
        self.reads = 0  # How often anything has been read from the database.
        self._config = config
        self._refreshing = threading.Lock()
        self._installing = threading.Lock()  # A second lock, because a refresh can hang.
        self.clear()

    def clear(self) -> None:
        self.install(Policy(), AccessList(), Overrides())
        self.is_loaded = False
        self.markers: dict[str, str] = {}
        self._read_at = float("-inf")
        self._stored: dict[str, dict[str, Any]] | None = None

    def refresh(self) -> None:
        """Read from the database whatever its markers say has changed."""
        with self._refreshing:
            markers = _markers()
            is_old = time.monotonic() - self._read_at > _REREAD_SECONDS
            changed = {name for name, _ in markers.items() ^ self.markers.items()}
            if due := _WATCHED if is_old else _WATCHED & changed:
                self._load(due, markers)
            self.markers = markers
            if is_old:
                self._read_at = time.monotonic()

    def adopt(self, publication: Publication) -> None:
        """Use what was published in Redis, unless the database has answered meanwhile."""
        stored = {data["name"]: data for data in publication.rules}
        naming = self._naming(publication.counted_as)
        policy = self._policy(stored, publication.tier_list(), naming)
        access, overrides = publication.access_list(), publication.override_set()
        with self._installing:
            if not self.is_loaded:
                self.install(policy, access, overrides)

    def _load(self, due: Container[str], markers: dict[str, str]) -> None:
        policy, stored = self.policy, self._stored
        if models.Marker.RULES in due:
            stored, tiers, counted_as = _stored_rules_and_tiers(markers)
            naming = self._naming(counted_as)
            if stored != self._stored or tiers != policy.tiers or naming != policy.naming:
                policy = self._policy(stored, tiers.values(), naming)
        access = stored_access() if models.Marker.ACCESS in due else self.access
        overrides = stored_overrides() if models.Marker.OVERRIDES in due else self.overrides
        with self._installing:
            self.install(policy, access, overrides)
        self._stored = stored
        self.reads += 1

    def install(self, policy: Policy, access: AccessList, overrides: Overrides) -> None:
        super().install(policy, access, overrides)
        self.is_loaded = True

    def _naming(self, counted_as: CountedAs) -> Naming:
        kinds = [name for name, key in self._config.keys.items() if isinstance(key, ClientKind)]
        return Naming(kinds, **counted_as)

    def _policy(
        self, stored: dict[str, dict[str, Any]], tiers: Iterable[Tier], naming: Naming
    ) -> Policy:
        rules = [rule for name, data in stored.items() if (rule := self._read(name, data))]
        return Policy(rules, tiers, timezone.get_default_timezone(), language_prefixes(), naming)

    def _read(self, name: str, data: dict[str, Any]) -> Rule | None:
        last_good = self.policy.rules.get(name)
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
