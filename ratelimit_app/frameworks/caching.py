"""What shared caches, such as nginx's or a CDN's, may do with a response."""

import re
from collections.abc import Mapping

QUOTA_HEADERS = frozenset(
    [
        "ratelimit",
        "ratelimit-policy",
        "x-ratelimit-limit",
        "x-ratelimit-remaining",
        "x-ratelimit-reset",
    ]
)
# A proxy or CDN obeys these before `Cache-Control`.
_FOR_PROXIES = (
    "cdn-cache-control",
    "cloudflare-cdn-cache-control",
    "surrogate-control",
    "x-accel-expires",
)
CACHING_HEADERS = frozenset(["cache-control", "expires", *_FOR_PROXIES])
_FORBIDS = re.compile(r"\b(no-store|no-cache|private)\b(?!=)|^0$")
_ALLOWS = re.compile(r'\bpublic\b|\b(max-age|s-maxage)="?0*[1-9]')


def may_be_shared(headers: Mapping[str, str]) -> bool:
    """Whether these headers let a cache give the response to other callers."""
    said = {
        name.lower(): headers[name].lower() for name in headers if name.lower() in CACHING_HEADERS
    }
    if not said:
        return False
    if any(not _FORBIDS.search(said[name]) for name in _FOR_PROXIES if name in said):
        return True
    control = said.get("cache-control", "")
    if _FORBIDS.search(control):
        return False
    return bool(_ALLOWS.search(control)) or ("expires" in said and "max-age" not in control)
