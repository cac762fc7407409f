"""What a request's headers show of its credentials. Nothing here is verified."""

from django.conf import settings
from django.http import HttpRequest, parse_cookie

from ratelimit_app.callers import api_keys
from ratelimit_app.callers.addresses import CREDENTIAL_HEADERS, meta_key

_META_KEYS = tuple(map(meta_key, CREDENTIAL_HEADERS))


def tokens(request: HttpRequest) -> list[str]:
    keys = (*_META_KEYS, api_keys.header() or "") if api_keys.models() else _META_KEYS
    return list(filter(None, map(request.META.get, keys)))


def _session(request: HttpRequest) -> str | None:
    # Reading `request.COOKIES` would cache it before the site has finished with `META`.
    cookies = vars(request).get("COOKIES") or parse_cookie(request.META["HTTP_COOKIE"])
    return cookies.get(settings.SESSION_COOKIE_NAME)


def key(request: HttpRequest, tenant: str) -> int | None:
    """A hash of the request's credentials, or None if it has none. It holds no secret."""
    sent = tokens(request)
    if request.META.get("HTTP_COOKIE") and (session := _session(request)):
        sent.append(session)
    return hash((tenant, *sent)) if sent else None
