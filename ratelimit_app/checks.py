"""System checks for the settings and the middleware's place."""

from typing import Any

from django.core import checks

from ratelimit_app.conf import MIDDLEWARE, SettingsError, middleware_position
from ratelimit_app.services.backend import check_store

# Middleware that must stand above ours: its path, the check's level and number, and why.
_ABOVE = (
    (
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        checks.ERROR,
        "E002",
        "signed-in users can be taken for anonymous",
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


@checks.register("ratelimit_app")
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    try:
        check_store()
    except SettingsError as error:
        return [checks.Error(text, hint, id="ratelimit_app.E001") for text, hint in error.problems]
    return []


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
                f"RateLimitMiddleware comes after {_PAGE_CACHE}, so cached pages are not limited "
                "and repeat an earlier caller's headers.",
                hint=f"Move {MIDDLEWARE!r} above it in MIDDLEWARE.",
                id="ratelimit_app.W003",
            )
        )
    return messages
