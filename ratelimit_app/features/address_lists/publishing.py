"""Reads the named lists from the database. One process packs the networks for all the others."""

import zlib
from collections.abc import Sequence
from typing import Any

from django.dispatch import Signal

from ratelimit_app.clients import ClientKind
from ratelimit_app.conf import Config
from ratelimit_app.features.address_lists.following import AddressLists, LoadedLists
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.address_lists.table import pack
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.models.rules import Tier
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.text import digest

# Sent when the lists have been read. `config` says by which process, since one that is ending is
# no longer `runtime.current()`.
_read = Signal()


def published_with_rules(config: Config) -> dict[str, Any]:
    """The lists without their networks. Those are read only if nobody has packed this version."""
    rows = list(AddressList.objects.using(primary()).defer("networks").order_by("pk"))
    if not rows:
        return {"address_lists": {}}
    lists = [[r.name, r.action, r.tier, r.ends.timestamp() if r.ends else None] for r in rows]
    marker = Marker.objects.using(primary()).filter(name=Marker.ADDRESS_LISTS)
    loads = [(row.size, row.loaded_at.timestamp()) for row in rows]
    version = digest(repr((list(marker.values_list("value")), lists, loads)))
    _read.send(None, config=config, version=version, lists=lists)
    return {
        "address_lists": {"version": version, "lists": lists},
        "address_tiers": _given_only_by_address({row.tier for row in rows}, config),
    }


def _given_only_by_address(tiers: set[str], config: Config) -> list[str]:
    """The tiers that no known client can be in. If the site's code names tiers, there are none."""
    kinds = (kind for kind in (config.users, *config.keys.values()) if isinstance(kind, ClientKind))
    if config.tier or any(type(kind).tier is not ClientKind.tier for kind in kinds):
        return []
    empty = Tier.objects.using(primary()).filter(users=None, groups=None, members=None)
    return sorted(empty.filter(name__in=tiers).values_list("name", flat=True))


class SavedAddressLists(SiteFeature, AddressLists):
    """The named lists in a Django process."""

    def __init__(self, process: Runtime) -> None:
        super().__init__(process)
        self._packed = LoadedLists()  # Packed by this process, but not in force yet.
        _read.connect(self._on_read)

    def _on_read(self, config: Config, version: str, lists: Sequence[Any], **kwargs: Any) -> None:
        if config is self.process.config:
            self.share(version, lists)

    def share(self, version: str, lists: Sequence[Any]) -> None:
        """Unless Redis has this version of the networks, pack it, keep it and store it there."""
        process = self.process
        if process.exchange and not process.exchange.site:
            process.keeper.learn_site()
        if self.is_in_redis(version):
            return
        own = next((each for each in (self.loaded, self._packed) if each.version == version), None)
        if own is None:
            rows = AddressList.objects.using(primary()).values_list("networks", flat=True)
            texts = (rows.filter(name=name).first() or "" for name, *_ in lists)
            own = self._packed = LoadedLists(version, lists, pack(texts))
        if process.exchange and not process.engine.store.fault:
            self.ask_redis("SET", version.encode() + zlib.compress(own.table, 1), "EX", 90 * DAY)

    def fetch(self, version: str, lists: Sequence[Any]) -> LoadedLists | None:
        packed, self._packed = self._packed, LoadedLists()
        return packed if packed.version == version else super().fetch(version, lists)

    def check(self) -> None:
        """Store the networks again if Redis has evicted them, or holds an older version."""
        if published := self.published:
            self.share(**published)
            self.catch_up()
