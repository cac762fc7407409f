"""The Django site's side of the exchange through Redis."""

from contextlib import closing, suppress

from django.db import Error
from django.utils import timezone

from ratelimit_app.conf import Config, read_config
from ratelimit_app.process.backend import build_store
from ratelimit_app.process.exchange import FAULTS, Exchange, Publication
from ratelimit_app.process.feature import Batch
from ratelimit_app.process.snapshot import Snapshot
from ratelimit_app.request.engine import Clock
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Store
from ratelimit_app.stores.shared import SharedStore


class Publisher:
    """Keeps a copy of the rules in Redis, for services and for workers that lack the database.

    It passes over Redis's faults in silence: requests will meet them, and report them.
    """

    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._config = config
        self._exchange = Exchange(store.redis) if isinstance(store, SharedStore) else None
        self._compared_read = 0

    def publish(self, snapshot: Snapshot) -> None:
        """Only a fresh read of the database may replace what another worker has published."""
        if not self._exchange or self._store.fault:
            return
        with suppress(*FAULTS):
            reads, published = snapshot.reads, self._exchange.stamp()
            if published is None or reads != self._compared_read:
                publication = _publication(snapshot, self._config)
                if publication.stamp != published:
                    self._exchange.publish(publication)
                self._compared_read = reads

    def restore(self, snapshot: Snapshot) -> None:
        """Give the published rules to a process that has none."""
        if self._exchange and not snapshot.is_loaded:
            with suppress(*FAULTS):
                if publication := self._exchange.read():
                    snapshot.adopt(publication)

    def collect(self) -> list[Batch]:
        """Take the batches that services have left."""
        if self._exchange and not self._store.fault:
            with suppress(*FAULTS):
                return self._exchange.collect()
        return []


def publish_once() -> None:
    """For commands, which change the rules and then exit."""
    config = read_config()
    snapshot = Snapshot(config)
    with closing(build_store(config, Clock(), Background())) as store, suppress(Error):
        snapshot.refresh()
        Publisher(store, config).publish(snapshot)


def _publication(snapshot: Snapshot, config: Config) -> Publication:
    rulebook = snapshot.rulebook
    return Publication(
        zone=timezone.get_default_timezone_name(),
        languages=sorted(rulebook.languages),
        tiers=list(rulebook.tiers),
        rules=[rule.as_data() for rule in rulebook.rules.values()],
        **rulebook.lists,
        near_share=config.alerts.quota_share,
        counted_as={"rules": dict(rulebook.naming.rules), "tiers": dict(rulebook.naming.tiers)},
        ranks={name: tier.rank for name, tier in rulebook.tiers.items()},
    )
