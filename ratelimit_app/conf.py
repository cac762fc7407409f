"""The `RATELIMIT` setting."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import iscoroutinefunction
from typing import Any

from django.conf import settings
from django.core.exceptions import FieldError, ImproperlyConfigured
from django.db.models import Model, Q
from django.http import HttpRequest
from django.utils.module_loading import import_string

from ratelimit_app.callers.addresses import FORWARDED_FOR, Proxies, header_name
from ratelimit_app.clients import ClientKind, Users
from ratelimit_app.rules import values
from ratelimit_app.rules.keys import KINDS, USER
from ratelimit_app.rules.thresholds import Thresholds
from ratelimit_app.stores.platforms import runs_between_requests

MIDDLEWARE = "ratelimit_app.middleware.RateLimitMiddleware"
MEMORY_WARNING = (
    'RATELIMIT["STORE"] is "memory", so each process counts by itself, and a site with N processes '
    "admits N times each limit."
)
Hook = Callable[[HttpRequest], object]
_CACHE_BACKENDS = {
    "django.core.cache.backends.redis.RedisCache": "django",
    "django_redis.cache.RedisCache": "django-redis",
    "django_valkey.cluster_cache.cache.ClusterValkeyCache": "django-valkey cluster",
    "django_valkey.base.BaseValkeyCache": "django-valkey",
}


@dataclass(frozen=True)
class AlertSettings:
    """`RATELIMIT["ALERTS"]`: when to raise an alert, and where to send it."""

    block_share: float = 0.3
    min_requests: int = 100
    quota_share: float = 0.9
    mail_admins: bool = False
    webhook: str | None = None
    site_url: str | None = None


@dataclass(frozen=True)
class Config:
    """The `RATELIMIT` setting, checked and with its defaults."""

    enabled: bool = True
    cache: str = "default"
    store: str = "redis"
    cluster_url: str | None = None
    timeout: float = 0.25
    threads: bool = field(default_factory=runs_between_requests)
    trusted_proxies: int | Iterable[str] | None = None
    address_header: str = FORWARDED_FOR
    keys: Mapping[str, Hook | ClientKind] = field(default_factory=dict)
    users: Users | None = None  # The site's own subclass, if `KEYS` names one.
    tier: Hook | None = None
    load: Callable[[], float] | None = None
    load_thresholds: Thresholds = field(default_factory=Thresholds)
    history_days: int = 30
    usage_days: int = 400
    quota_warnings: tuple[float, ...] | None = None  # None for the default.
    alerts: AlertSettings = field(default_factory=AlertSettings)
    metrics_token: str | None = None
    is_cache_swapped: bool = False  # A test has put another kind of cache in place of Redis.

    @cached_property
    def proxies(self) -> Proxies:
        return Proxies(self.trusted_proxies, self.address_header)


class SettingsError(ImproperlyConfigured):
    """What is wrong with the settings, as pairs of a message and a hint."""

    def __init__(self, problems: list[tuple[str, str]]) -> None:
        super().__init__(" ".join(f"{message} {hint}" for message, hint in problems))
        self.problems = problems


def read_config() -> Config:
    given = getattr(settings, "RATELIMIT", {})
    if not isinstance(given, Mapping):
        raise SettingsError([("RATELIMIT must be a dictionary.", 'Example: {"TIMEOUT": 0.25}.')])
    fields = {}
    problems = []
    for name, value in given.items():
        if name not in _READERS:
            problems.append((f"RATELIMIT has no key {name!r}.", f"It has: {', '.join(_READERS)}."))
            continue
        read, hint = _READERS[name]
        try:
            fields[name.lower()] = read(value)
        except (TypeError, ValueError, ImportError) as error:
            problems.append((f"RATELIMIT[{name!r}]: {error}", hint))
    if problems:
        raise SettingsError(problems)
    config = Config(users=fields.get("keys", {}).pop(USER, None), **fields)
    if not _lacks_redis(config):
        return config
    # Tests often swap the cache, for reasons that have nothing to do with rate limits.
    if in_tests() and settings.is_overridden("CACHES"):  # type: ignore[misc]
        return replace(config, store="memory", is_cache_swapped=True)
    raise _no_redis(config.cache)


def in_tests() -> bool:
    """Whether `setup_test_environment` is in effect, as under Django's runner and pytest-django."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def middleware_position(path: str) -> int | None:
    """Where the middleware at `path`, or a subclass of it, stands in `MIDDLEWARE`."""
    for position, listed in enumerate(settings.MIDDLEWARE or ()):
        if path in _ancestry(listed):
            return position
    return None


def cache_library(alias: str) -> str | None:
    """Whose backend the cache has: a value of `_CACHE_BACKENDS`, or None for any other."""
    backend = settings.CACHES.get(alias, {}).get("BACKEND")
    ancestry = _ancestry(backend) if backend else []
    return next((_CACHE_BACKENDS[path] for path in ancestry if path in _CACHE_BACKENDS), None)


def _ancestry(path: str) -> list[str]:
    """The dotted paths of a class and of its bases, which need not be imported to compare."""
    classes = getattr(import_string(path), "__mro__", ())
    return [f"{cls.__module__}.{cls.__name__}" for cls in classes]


def _lacks_redis(config: Config) -> bool:
    if not config.enabled or config.store != "redis" or config.cluster_url:
        return False
    return not (cache_library(config.cache) and settings.CACHES[config.cache].get("LOCATION"))


def _no_redis(alias: str) -> SettingsError:
    message = f"CACHES[{alias!r}] is not a Redis cache, and rate limits are kept in Redis."
    hint = (
        f'Either set CACHES["{alias}"] = {{"BACKEND": "django_redis.cache.RedisCache", '
        '"LOCATION": "redis://127.0.0.1:6379/1"} (RATELIMIT["CACHE"] can name another alias), '
        'or, for one process, set RATELIMIT = {"STORE": "memory"}.'
    )
    return SettingsError([(message, hint)])


def _valid(test: Callable[[Any], bool]) -> Callable[[Any], Any]:
    def read(value: object) -> object:
        if not test(value):
            raise ValueError(f"{value!r} is not valid.")
        return value

    return read


def _function(path: object) -> Callable[..., Any] | None:
    if path is None:
        return None
    function = import_string(path) if isinstance(path, str) else path
    if not callable(function) or iscoroutinefunction(function):
        raise ValueError(f"{path!r} is not a plain function.")
    return function  # type: ignore[no-any-return]


def _keys(paths: object) -> dict[str, Any]:
    if not isinstance(paths, Mapping) or None in paths.values():
        raise ValueError(f"{paths!r} does not map names to functions or classes.")
    keys = {values.slug(name): _function(path) for name, path in paths.items()}
    keys = {name: _kind(key) if isinstance(key, type) else key for name, key in keys.items()}
    for name, key in keys.items():
        if name == USER and not isinstance(key, Users):
            raise ValueError("'user' is a built-in key. Only a subclass of Users can replace it.")
        if name != USER and name in KINDS:
            raise ValueError(f"{name!r} is a built-in key.")
    return keys


def _kind(cls: type) -> Any:
    if not issubclass(cls, ClientKind):
        raise ValueError(f"{cls.__name__} is neither a function nor a subclass of ClientKind.")
    kind = cls()
    if not isinstance(model := getattr(kind, "model", None), type) or not issubclass(model, Model):
        raise ValueError(f"{cls.__name__}.model must be a model class.")
    if cls.from_request is ClientKind.from_request:
        raise ValueError(f"{cls.__name__} needs a from_request method.")
    if any(map(iscoroutinefunction, (kind.from_request, kind.tier, kind.billing_anchor))):
        raise ValueError(f"The methods of {cls.__name__} must not be async.")
    if isinstance(kind.search_fields, str):
        raise ValueError(f"{cls.__name__}.search_fields must be a list.")
    try:
        model._base_manager.filter(*(Q((f"{name}__iexact", "x")) for name in kind.search_fields))
    except FieldError as error:
        raise ValueError(f"{cls.__name__}.search_fields: {error}") from None
    return kind


def _proxies(trusted: Any) -> Any:
    Proxies(trusted)  # Raises for a bad value.
    return trusted


def _cluster_url(url: object) -> object:
    if url is not None and not str(url).startswith(("redis://", "rediss://")):
        raise ValueError("It must start with redis:// or rediss://.")  # It may hold a password.
    return url


def _thresholds(given: Any) -> Thresholds:
    thresholds = Thresholds(**given)
    for first, second in (thresholds.cpu, thresholds.memory, (thresholds.redis_ms,) * 2):
        if not 0 < first <= second:
            raise ValueError("Thresholds must be above 0, and rise.")
    return thresholds


def _alerts(given: Any) -> AlertSettings:
    alerts = AlertSettings(**given)
    if not (
        0 < alerts.block_share <= 1 and 0 < alerts.quota_share <= 1 and alerts.min_requests > 0
    ):
        raise ValueError("Shares are above 0 and up to 1, and min_requests is above 0.")
    for name, url in (("webhook", alerts.webhook), ("site_url", alerts.site_url)):
        if url and not str(url).startswith(("https://", "http://")):
            raise ValueError(f"The {name} must start with https:// or http://.")
    return replace(alerts, quota_share=float(alerts.quota_share))  # It is published as JSON.


def _shares(given: Any) -> tuple[float, ...]:
    if not isinstance(given, list | tuple | set):
        raise ValueError(f"{given!r} is not a list.")
    for share in given:
        if type(share) not in (int, float) or not 0 < share <= 1:
            raise ValueError(f"{share!r} is not a share above 0 and up to 1.")
    return tuple(sorted({float(share) for share in given}))


_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "ENABLED": (_valid(lambda value: type(value) is bool), "Use True or False."),
    "THREADS": (_valid(lambda value: type(value) is bool), "Use True or False."),
    "CACHE": (_valid(lambda value: isinstance(value, str)), "Name an alias in CACHES."),
    "STORE": (_valid(lambda value: value in ("redis", "memory")), 'Use "redis" or "memory".'),
    "CLUSTER_URL": (_cluster_url, 'Name one node, such as "redis://10.0.0.5:7000".'),
    "TIMEOUT": (
        _valid(lambda value: type(value) in (int, float) and 0 < value <= 60),
        "Give seconds, above 0 and up to 60, such as 0.25.",
    ),
    "TRUSTED_PROXIES": (_proxies, 'Examples: ["10.0.0.0/8", "127.0.0.1"], or 1 for one proxy.'),
    "ADDRESS_HEADER": (header_name, 'Examples: "CF-Connecting-IP", "X-Real-IP", "Forwarded".'),
    "KEYS": (_keys, 'Example: {"organisation": "shop.limits.Organisations"}.'),
    "TIER": (_function, 'Give a dotted path, such as "shop.limits.tier_of".'),
    "LOAD": (_function, 'Give a dotted path, such as "shop.limits.spare_capacity".'),
    "LOAD_THRESHOLDS": (
        _thresholds,
        'Example: {"cpu": [60, 80], "memory": [70, 90], "redis_ms": 10}.',
    ),
    "ALERTS": (_alerts, 'Example: {"block_share": 0.3, "mail_admins": True}.'),
    "QUOTA_WARNINGS": (_shares, "Example: [0.5, 0.9, 1.0], for 50%, 90% and 100%."),
    "METRICS_TOKEN": (_valid(lambda value: isinstance(value, str | None)), "Give a long secret."),
    "USAGE_DAYS": (
        _valid(lambda value: type(value) is int and 1 <= value <= 36_600),
        "Give a whole number of days from 1 to 36600.",
    ),
    "HISTORY_DAYS": (
        _valid(lambda value: type(value) is int and 1 <= value <= 3660),
        "Give a whole number of days from 1 to 3660.",
    ),
}
