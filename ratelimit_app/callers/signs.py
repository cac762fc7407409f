"""What a request's headers show of its credentials. Nothing here is verified."""

from django.conf import settings
from django.http import HttpRequest, parse_cookie

from ratelimit_app.callers import api_keys
from ratelimit_app.callers.addresses import meta_key
from ratelimit_app.request.caller import CREDENTIAL_HEADERS

_META_KEYS = tuple(map(meta_key, CREDENTIAL_HEADERS))


def tokens(request: HttpRequest) -> list[str]:
    meta = request.META
    return [meta[key] for key in (*_META_KEYS, api_keys.header()) if key in meta]


def session(request: HttpRequest) -> str | None:
    # Not `request.COOKIES`, which would be cached before the site has finished with `META`.
    return parse_cookie(request.META.get("HTTP_COOKIE") or "").get(settings.SESSION_COOKIE_NAME)
