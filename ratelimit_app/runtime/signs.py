"""What a request's headers show of its credentials. Nothing here is verified."""

from django.conf import settings
from django.http import HttpRequest, parse_cookie

from ratelimit_app.core.addresses import meta_key
from ratelimit_app.core.callers import CREDENTIAL_HEADERS
from ratelimit_app.integrations import api_keys

_META_KEYS = tuple(map(meta_key, CREDENTIAL_HEADERS))


def tokens(request: HttpRequest) -> list[str]:
    meta = request.META
    return [meta[key] for key in (*_META_KEYS, api_keys.header()) if key in meta]


def session(request: HttpRequest) -> str | None:
    # Not `request.COOKIES`, which would be cached before the site has finished with `META`.
    return parse_cookie(request.META.get("HTTP_COOKIE") or "").get(settings.SESSION_COOKIE_NAME)
