"""Builds the store that the settings describe."""

import re
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.core.cache import caches
from django.core.cache.backends.locmem import LocMemCache
from django_redis.pool import get_connection_factory
from redis import ConnectionPool

from ratelimit_app import signals
from ratelimit_app.conf import Config, SettingsError, cache_library, read_config
from ratelimit_app.request.engine import Clock
from ratelimit_app.rules.meters import MICROSECONDS
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Reply, Store
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.connections import Connections, own_options
from ratelimit_app.stores.memory import MemoryStore
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.shared import SharedStore

_VALKEY_OPTIONS = ("PASSWORD", "CONNECTION_POOL_KWARGS", "SENTINELS", "SENTINEL_KWARGS")


class _BesideTestCache(MemoryStore):
    """Counters that `cache.clear()` empties, as it would empty those in Redis."""

    def __init__(self, clock: Callable[[], int], alias: str) -> None:
        super().__init__(clock)
        self._alias = alias

    def ask(self, call: Call) -> Reply:
        if caches[self._alias].add("ratelimit_app.counters", True, timeout=None):
            self.close()
        return super().ask(call)


def build_store(config: Config, clock: Clock, background: Background) -> Store:
    def microseconds() -> int:
        return round(clock.time() * MICROSECONDS)

    cache = settings.CACHES.get(config.cache, {})
    if config.is_cache_swapped and cache and isinstance(caches[config.cache], LocMemCache):
        return _BesideTestCache(microseconds, config.cache)
    if config.store == "memory" or not config.enabled:
        return MemoryStore(microseconds)
    prefix = str(cache.get("KEY_PREFIX", ""))
    redis = RedisStore(_connections(config), prefix, None if clock.is_real else microseconds)
    return SharedStore(redis, background, _announce)


def check_store() -> None:
    """Raise if the settings are wrong, as far as that shows without connecting."""
    build_store(read_config(), Clock(), Background())


def _announce(fault: str | None) -> None:
    signals.outage_changed.send_robust(None, down=fault is not None, reason=fault)


def _connections(config: Config) -> Connections | ClusterConnections:
    try:
        if config.cluster_url:
            return ClusterConnections(ConnectionPool.from_url(config.cluster_url), config.timeout)
        library = cache_library(config.cache) or ""
        pool = _pool(settings.CACHES[config.cache], library, config.timeout)
    except (TypeError, ValueError, ImportError) as error:
        hint = "Check the cache's LOCATION and OPTIONS, or CLUSTER_URL."
        raise SettingsError([(f"The Redis settings cannot be used: {error}", hint)]) from error
    is_cluster = library == "django-valkey cluster"
    return (ClusterConnections if is_cluster else Connections)(pool, config.timeout)


def _pool(cache: dict[str, Any], library: str, timeout: float) -> ConnectionPool:
    """Make a pool for the cache's first location, the primary. The site's own is not touched."""
    location = cache["LOCATION"]
    if isinstance(location, str):
        location = re.split("[;,]" if library == "django" else ",", location)
    url = next(iter(location))
    options = dict(cache.get("OPTIONS", {}))
    if library == "django":
        for name in ("serializer", "pool_class", "parser_class", "timeout"):
            options.pop(name, None)
        return ConnectionPool.from_url(url, **options)
    if library != "django-redis":
        url = re.sub("^valkey", "redis", url)
        options = _from_valkey(options)
    if "SENTINELS" in options:
        options["SENTINEL_KWARGS"] = (options.get("SENTINEL_KWARGS") or {}) | own_options(timeout)
    factory = get_connection_factory(options=options)
    pool: ConnectionPool = factory.get_connection_pool(factory.make_connection_params(url))
    return pool


def _from_valkey(options: dict[str, Any]) -> dict[str, Any]:
    """Turn django-valkey's options into django-redis's, without those that name its classes."""
    factory = "SentinelConnectionFactory" if "SENTINELS" in options else "ConnectionFactory"
    kept = {name: options[name] for name in _VALKEY_OPTIONS if name in options}
    return kept | {"CONNECTION_FACTORY": f"django_redis.pool.{factory}"}
