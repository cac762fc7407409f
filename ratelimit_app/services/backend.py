"""Builds the store that the settings describe."""

import re
from typing import Any

from django.conf import settings
from django.utils.module_loading import import_string
from django_redis.cache import RedisCache
from django_redis.pool import get_connection_factory
from redis import ConnectionPool

from ratelimit_app.conf import Config
from ratelimit_app.core.meters import MICROSECONDS
from ratelimit_app.engine.engine import Clock
from ratelimit_app.stores.base import Store
from ratelimit_app.stores.connections import Connections, own_options
from ratelimit_app.stores.failover import Failover
from ratelimit_app.stores.memory import MemoryStore
from ratelimit_app.stores.redis import RedisStore


def build_store(config: Config, clock: Clock) -> Store:
    if config.store == "memory" or not config.enabled:
        return MemoryStore(lambda: round(clock.time() * MICROSECONDS))
    cache: dict[str, Any] = settings.CACHES[config.cache]
    connections = Connections(_pool(cache, config.timeout), config.timeout)
    return Failover(RedisStore(connections, cache.get("KEY_PREFIX", "")))


def _pool(cache: dict[str, Any], timeout: float) -> ConnectionPool:
    """A new pool, so that the site's own keeps its settings. The first location is the primary."""
    location = cache["LOCATION"]
    url = re.split("[;,]", location)[0] if isinstance(location, str) else next(iter(location))
    options = dict(cache.get("OPTIONS", {}))
    if not issubclass(import_string(cache["BACKEND"]), RedisCache):
        for name in ("serializer", "pool_class", "parser_class", "timeout"):
            options.pop(name, None)
        return ConnectionPool.from_url(url, **options)
    if "SENTINELS" in options:
        options["SENTINEL_KWARGS"] = (options.get("SENTINEL_KWARGS") or {}) | own_options(timeout)
    factory = get_connection_factory(options)
    pool: ConnectionPool = factory.get_connection_pool(factory.make_connection_params(url))
    return pool
