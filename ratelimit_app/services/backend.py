"""Builds the store that the settings describe."""

import re
from typing import Any

from django.conf import settings
from django.db import connections
from django.utils.module_loading import import_string
from django_redis.cache import RedisCache
from django_redis.pool import get_connection_factory
from redis import ConnectionPool

from ratelimit_app import signals
from ratelimit_app.conf import Config, SettingsError, read_config
from ratelimit_app.core.meters import MICROSECONDS
from ratelimit_app.engine.engine import Clock
from ratelimit_app.stores.base import Store
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.connections import Connections, own_options
from ratelimit_app.stores.memory import MemoryStore
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.shared import SharedStore


def build_store(config: Config, clock: Clock) -> Store:
    if config.store == "memory" or not config.enabled:
        return MemoryStore(lambda: round(clock.time() * MICROSECONDS))
    prefix = settings.CACHES.get(config.cache, {}).get("KEY_PREFIX", "")
    return SharedStore(RedisStore(_connections(config), str(prefix)), _announce)


def check_store() -> None:
    """Raise if the settings are wrong, as far as that shows without connecting."""
    build_store(read_config(), Clock())


def _connections(config: Config) -> Connections | ClusterConnections:
    try:
        if config.cluster_url:
            return ClusterConnections(config.cluster_url, config.timeout)
        return Connections(_pool(settings.CACHES[config.cache], config.timeout), config.timeout)
    except (TypeError, ValueError, ImportError) as error:
        hint = "Check the cache's LOCATION and OPTIONS, or CLUSTER_URL."
        raise SettingsError([(f"The Redis settings cannot be used: {error}", hint)]) from error


def _announce(fault: str | None) -> None:
    try:
        signals.outage_changed.send_robust(None, down=fault is not None, reason=fault)
    finally:
        connections.close_all()  # Any that a receiver opened on this short-lived thread.


def _pool(cache: dict[str, Any], timeout: float) -> ConnectionPool:
    """A new pool, so that the site's own keeps its settings. The first location is the primary."""
    location = cache["LOCATION"]
    is_django_redis = issubclass(import_string(cache["BACKEND"]), RedisCache)
    if isinstance(location, str):
        location = re.split("," if is_django_redis else "[;,]", location)
    url = next(iter(location))
    options = dict(cache.get("OPTIONS", {}))
    if not is_django_redis:
        for name in ("serializer", "pool_class", "parser_class", "timeout"):
            options.pop(name, None)
        return ConnectionPool.from_url(url, **options)
    if "SENTINELS" in options:
        options["SENTINEL_KWARGS"] = (options.get("SENTINEL_KWARGS") or {}) | own_options(timeout)
    factory = get_connection_factory(options)
    pool: ConnectionPool = factory.get_connection_pool(factory.make_connection_params(url))
    return pool
