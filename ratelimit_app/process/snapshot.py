"""Reads the site's publication from its database."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used

from ratelimit_app import features, models
from ratelimit_app.callers import hooks
from ratelimit_app.clients import ClientKind
from ratelimit_app.conf import MIDDLEWARE, Config, middleware_position
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import timing
from ratelimit_app.process.publication import (
    CALLERS,
    DEFAULT_WARNINGS,
    RULES,
    SETTINGS,
    Digests,
    Part,
    Publication,
    PublishedSettings,
)
from ratelimit_app.rules.validation import Site


def site_of(config: Config, tiers: Iterable[str] | None = None) -> Site:
    """What validation must know of the site. Without `tiers`, it reads them from the database."""
    if tiers is None:
        tiers = models.Tier.objects.using(primary()).values_list("name", flat=True)
    functions = [name for name, key in config.keys.items() if not isinstance(key, ClientKind)]
    has_middleware = middleware_position(MIDDLEWARE) is not None
    return Site(list(tiers), list(config.keys), has_middleware, functions)


def settings_of(config: Config) -> PublishedSettings:
    return PublishedSettings(
        settings.TIME_ZONE,
        sorted(language_prefixes()),
        sorted(config.keys),
        sorted(name for name, key in config.keys.items() if isinstance(key, ClientKind)),
        config.alerts.quota_share,
        bool(config.users and hooks.has_billing_days(config.users)),
        DEFAULT_WARNINGS if config.quota_warnings is None else config.quota_warnings,
    )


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


class Snapshot:
    """Remembers each part, and reads it again when its marker has changed."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._readers = {RULES: self._rules}
        for cls in features.classes(has_django=True):
            self._readers |= cls.stored_lists
        # One value and no lock, because several threads read, and any of them can hang.
        self._last: tuple[Publication, dict[str, str]] = ({}, {})
        self._read_at = float("-inf")

    @property
    def markers(self) -> dict[str, str]:
        return self._last[1]

    def expire(self) -> None:
        """Have the next reading be a whole one."""
        self._read_at = float("-inf")

    def read(self, published: Digests | None = None) -> Publication:
        """Read the parts that were edited, or that differ from the `published` ones."""
        markers = _markers()
        parts, markers_before = self._last
        parts = dict(parts)
        if is_old := not 0 <= time.time() - self._read_at < timing.REREAD_SECONDS:
            parts[SETTINGS] = Part.of(settings_of(self._config).as_data())
        for name, read in self._readers.items():
            watched = _markers_of(name, parts.get(name))
            is_edited = is_old or any(markers.get(m) != markers_before.get(m) for m in watched)
            if is_edited or (published and published.get(name) != parts[name].digest):
                parts[name] = Part.of(read())
        parts[CALLERS] = Part.of({name: markers.get(name) for name in Marker.OF_CALLERS})
        self._last = parts, markers
        if is_old:
            self._read_at = time.time()
        return parts

    def _rules(self) -> Any:
        data = _rules()
        for read in features.functions("publishing", "published_with_rules"):
            data |= read(self._config)
        return data


def _markers_of(name: str, last: Part | None) -> list[str]:
    """The markers that tell of a change to this part."""
    if name != RULES:
        return [name]
    members = [Marker.MEMBERS] if last and last.data.get("address_tiers") else []
    return [Marker.RULES, Marker.ADDRESS_LISTS, *members]


def _rules() -> Any:
    marker = _markers().get(Marker.RULES)
    for _ in range(3):  # Read again if an edit commits between two of these queries.
        tiers = models.Tier.objects.using(primary()).order_by("name")
        ranks = dict(tiers.values_list("name", "rank"))
        rules = stored_rules()
        counted_as = {"rules": _counted_as(models.Rule), "tiers": _counted_as(models.Tier)}
        before = marker
        marker = _markers().get(Marker.RULES)
        if marker == before:
            break
    return {"rules": rules, "ranks": ranks, "counted_as": counted_as}


def _counted_as(model: type[models.Rule | models.Tier]) -> dict[str, str]:
    rows = model.objects.using(primary()).exclude(counted_as="").order_by("name")
    return dict(rows.values_list("name", "counted_as"))


def _markers() -> dict[str, str]:
    return dict(Marker.objects.using(primary()).values_list("name", "value"))
