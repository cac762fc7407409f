"""System checks for the settings, the middleware's position, the routers and the stored rules."""

from collections.abc import Collection
from importlib import metadata
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core import checks
from django.db import router
from django.db.models import Model
from django.utils import timezone
from django.utils.version import get_version_tuple

from ratelimit_app.callers import tenants, versions
from ratelimit_app.conf import (
    MEMORY_WARNING,
    MIDDLEWARE,
    Config,
    SettingsError,
    middleware_position,
    read_config,
)
from ratelimit_app.features.history import links
from ratelimit_app.models.database import primary
from ratelimit_app.process import trial
from ratelimit_app.process.backend import check_store

# Middleware that must come before ours: its path, the check's level and id, and what goes wrong.
_ABOVE = (
    (
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        checks.ERROR,
        "E002",
        "signed-in users can be taken for anonymous",
    ),
    (
        "django_tenants.middleware.main.TenantMainMiddleware",
        checks.ERROR,
        "E003",
        "one tenant's clients can be taken for another's",
    ),
    (
        "method_override.middleware.MethodOverrideMiddleware",
        checks.WARNING,
        "W006",
        "rules do not see the method that views see",
    ),
    (
        "corsheaders.middleware.CorsMiddleware",
        checks.WARNING,
        "W001",
        "preflights are counted, and browsers cannot read a 429",
    ),
    (
        "django.middleware.locale.LocaleMiddleware",
        checks.WARNING,
        "W002",
        "refusals are not translated, and translated routes are not recognised",
    ),
)
_PAGE_CACHE = "django.middleware.cache.FetchFromCacheMiddleware"
_PROXIES_HINT = "Set it to the number of proxies in front of the site, to their networks, or to 0."


@checks.register("ratelimit_app")
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    try:
        check_store()
    except SettingsError as error:
        return [checks.Error(text, hint, id="ratelimit_app.E001") for text, hint in error.problems]
    return []


@checks.register("ratelimit_app")
def check_rules_can_be_built(**kwargs: Any) -> list[checks.CheckMessage]:
    if not (config := _config_in_force()):
        return []
    try:
        timezone.get_default_timezone()
    except Exception as error:
        return [_cannot_build(error, 'Set TIME_ZONE to the name of a zone, such as "UTC".')]
    try:
        trial.try_settings(config)
    except Exception as error:
        return [_cannot_build(error, "Correct the setting that causes this error.")]
    return []


@checks.register(checks.Tags.database)
def check_stored_rules(
    databases: Collection[str] | None = None, **kwargs: Any
) -> list[checks.CheckMessage]:
    """Build the stored rules. Django names `databases` only where a check may query them."""
    config = _config_in_force()
    if not config or primary() not in (databases or ()) or check_rules_can_be_built():
        return []
    try:
        left_out = trial.try_stored_rules(config)
    except Exception as error:
        return [_cannot_build(error, "Correct or delete the stored rule, entry or override.")]
    # The other rules still apply, so this does not stop a deployment's `migrate`.
    return [
        checks.Warning(
            f"The rule {name!r} is not valid, so a process that starts now does not apply it.",
            hint="Open it in the admin, and correct it or switch it off.",
            id="ratelimit_app.W008",
        )
        for name in left_out
    ]


@checks.register("ratelimit_app")
def check_routers(**kwargs: Any) -> list[checks.CheckMessage]:
    ours = apps.get_app_config("ratelimit_app").get_models()
    apart = [model._meta.label for model in ours if not _is_beside_users(model)]
    if not apart:
        return []
    message = (
        f"DATABASE_ROUTERS keeps {apart[0]} out of the users' database. This app's tables refer "
        "to users and to each other, so deleting a user or saving a tier can fail."
    )
    hint = "Route all of ratelimit_app to the database that has the users, and migrate it there."
    return [checks.Error(message, hint, id="ratelimit_app.E007")]


def _cannot_build(error: Exception, hint: str) -> checks.Error:
    message = f"The rules cannot be built, so nothing would be limited: {error!r}"
    return checks.Error(message, hint, id="ratelimit_app.E006")


def _is_beside_users(model: type[Model]) -> bool:
    users = get_user_model()
    alias = router.db_for_write(users)
    # A site may run all its migrations under another alias, with a login that has more rights.
    can_migrate = router.allow_migrate_model
    lacks_table = can_migrate(alias, users) and not can_migrate(alias, model)
    return router.db_for_write(model) == alias and not lacks_table


@checks.register("ratelimit_app")
def check_middleware(**kwargs: Any) -> list[checks.CheckMessage]:
    ours = middleware_position(MIDDLEWARE)
    if ours is None:
        return []
    messages = [
        checks.CheckMessage(
            level,
            f"RateLimitMiddleware comes before {path}, so {consequence}.",
            hint=f"Move {MIDDLEWARE!r} below it in MIDDLEWARE.",
            id=f"ratelimit_app.{number}",
        )
        for path, level, number, consequence in _ABOVE
        if (middleware_position(path) or 0) > ours
    ]
    if (page_cache := middleware_position(_PAGE_CACHE)) is not None and page_cache < ours:
        messages.append(
            checks.Warning(
                f"RateLimitMiddleware comes after {_PAGE_CACHE}, so cached pages are not limited.",
                hint=f"Move {MIDDLEWARE!r} above it in MIDDLEWARE.",
                id="ratelimit_app.W003",
            )
        )
    return messages


@checks.register("ratelimit_app", checks.Tags.urls)
def check_admin_site(**kwargs: Any) -> list[checks.CheckMessage]:
    if not links.admin_sites() or links.dashboard_path():
        return []
    message = "No AdminSite in the URLconf has the rate limiter's pages."
    hint = "Call ratelimit_app.admin.register(site) with your AdminSite, before you use site.urls."
    return [checks.Warning(message, hint=hint, id="ratelimit_app.W009")]


@checks.register("ratelimit_app")
def check_tenants(**kwargs: Any) -> list[checks.CheckMessage]:
    if not tenants.are_in_use():
        return []
    needed = dict.fromkeys(["ratelimit_app", "auth", get_user_model()._meta.app_label])
    problems = [
        (f"The app {label!r} is not in the public schema.", "Add it to SHARED_APPS.")
        for label in needed
        if not tenants.is_shared(label)
    ]
    if tenants.is_per_tenant("ratelimit_app"):
        message = "Tenants cannot have rules of their own, so ratelimit_app cannot be a tenant app."
        hint = "Keep it in SHARED_APPS only. A rule's `hosts` can narrow it to one tenant."
        problems.append((message, hint))
    return [checks.Error(text, hint, id="ratelimit_app.E004") for text, hint in problems]


@checks.register("ratelimit_app")
def check_versions(**kwargs: Any) -> list[checks.CheckMessage]:
    return [
        checks.Error(
            f"{name} {installed.version} is too old, so its callers could be counted wrongly.",
            hint=f"Upgrade it to {lowest} or newer.",
            id="ratelimit_app.E005",
        )
        for name, lowest in versions.REQUIRED.items()
        for installed in metadata.distributions(name=name)
        if get_version_tuple(installed.version) < get_version_tuple(lowest)
    ]


@checks.register("ratelimit_app", checks.Tags.security, deploy=True)
def check_proxies_are_stated(**kwargs: Any) -> list[checks.CheckMessage]:
    if not _lacks_trusted_proxies():
        return []
    message = (
        'RATELIMIT["TRUSTED_PROXIES"] is not set. Behind a proxy, load balancer or CDN, all '
        "clients would share one address, and so one counter."
    )
    return [checks.Warning(message, hint=_PROXIES_HINT, id="ratelimit_app.W004")]


@checks.register("ratelimit_app", deploy=True)
def check_store_is_shared(**kwargs: Any) -> list[checks.CheckMessage]:
    if not ((config := _config_in_force()) and config.store == "memory"):
        return []
    hint = "Use Redis. If the site really has one process, silence this check."
    return [checks.Warning(MEMORY_WARNING, hint=hint, id="ratelimit_app.W007")]


@checks.register("ratelimit_app")
def check_address_header(**kwargs: Any) -> list[checks.CheckMessage]:
    if not _lacks_trusted_proxies() or "ADDRESS_HEADER" not in getattr(settings, "RATELIMIT", {}):
        return []
    message = 'RATELIMIT["ADDRESS_HEADER"] is ignored, because TRUSTED_PROXIES is not set.'
    return [checks.Warning(message, hint=_PROXIES_HINT, id="ratelimit_app.W005")]


def _lacks_trusted_proxies() -> bool:
    return bool((config := _config_in_force()) and not config.proxies.is_stated)


def _config_in_force() -> Config | None:
    try:
        config = read_config()
    except SettingsError:  # `check_settings` reports it.
        return None
    return config if config.enabled else None
