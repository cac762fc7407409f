"""The preset against scanners."""

from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.urls import get_script_prefix


def scanners_preset() -> dict[str, Any]:
    """A page can ask for any number of missing files, so those count little or not at all."""
    prefixes = (urlsplit(url or "").path for url in (settings.MEDIA_URL, settings.STATIC_URL))
    own = (prefix.removeprefix(get_script_prefix()).strip("/") for prefix in prefixes)
    return {
        "name": "scanners",
        "mode": "shadow",
        "paths": ["/**"],
        "exclude": [*(f"/{prefix}/**" for prefix in own if prefix), "/favicon.ico"],
        "key": ["ip"],
        "count": ["404"],
        "distinct": ["probed_path"],
        "prefetch": True,
        "lockout": ["10m", "1h", "1d"],
        "limits": [{"rate": "60/10 minutes"}],
    }
