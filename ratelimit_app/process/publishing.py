"""The Django site's side of the exchange through Redis."""

from contextlib import closing, suppress

from django.db import Error
from django.utils import timezone

from ratelimit_app.conf import Config, read_config
from ratelimit_app.process.backend import build_store
from ratelimit_app.process.exchange import FAULTS, Exchange, Publication
from ratelimit_app.process.snapshot import Snapshot
from ratelimit_app.request.engine import Clock, Engine
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.shared import SharedStore


class Publisher:
    """Keeps a copy of the rules in Redis, for services and for workers that lack the database.

    It passes over Redis's faults in silence: requests will meet them, and report them.
    """

    def __init__(self, engine: Engine, config: Config) -> None:
        self._engine = engine
        self._config = config
        store = engine.store
        self._exchange = Exchange(store.redis) if isinstance(store, SharedStore) else None
        self._compared_read = 0

    def publish(self, snapshot: Snapshot) -> None:
        """Only a fresh read of the database may replace what another worker has published."""
        if not self._exchange or self._engine.store.fault:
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

    def collect_counts(self) -> None:
        """Take up the counts that services have left."""
        if self._exchange and not self._engine.store.fault:
            with suppress(*FAULTS):
                for counts, entries, lessons in self._exchange.collect():
                    self._engine.tally.merge(counts)
                    self._engine.journal.merge(entries)
                    self._engine.learner.receive(lessons)


def publish_once() -> None:
    """For commands, which change the rules and then exit."""
    config = read_config()
    snapshot = Snapshot(config)
    with closing(Engine(build_store(config, Clock(), Background()))) as engine, suppress(Error):
        snapshot.refresh()
        Publisher(engine, config).publish(snapshot)


def _publication(snapshot: Snapshot, config: Config) -> Publication:
    policy = snapshot.policy
    return Publication(
        zone=timezone.get_default_timezone_name(),
        languages=sorted(policy.languages),
        tiers=list(policy.tiers),
        rules=[rule.as_data() for rule in policy.rules.values()],
        access=snapshot.access.entries,
        overrides=[vars(override) for override in snapshot.overrides.all],
        near_share=config.alerts.quota_share,
        counted_as={"rules": dict(policy.naming.rules), "tiers": dict(policy.naming.tiers)},
        ranks={name: tier.rank for name, tier in policy.tiers.items()},
    )
