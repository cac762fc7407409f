"""The preset against scanners."""

from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.urls import get_script_prefix


def file_folders() -> list[str]:
    """Path patterns for the site's media and static files."""
    paths = (urlsplit(url or "").path for url in (settings.MEDIA_URL, settings.STATIC_URL))
    folders = (path.removeprefix(get_script_prefix()).strip("/") for path in paths)
    return [f"/{folder}/**" for folder in folders if folder]


def scanners_preset() -> dict[str, Any]:
    """A rule on 404s. Missing files count little or not at all, since a page can ask for many."""
    return {
        "name": "scanners",
        "mode": "shadow",
        "paths": ["/**"],
        "exclude": [*file_folders(), "/favicon.ico"],
        "key": ["ip"],
        "count": ["404"],
        "distinct": ["probed_path"],
        "prefetch": True,
        "lockout": ["10m", "1h", "1d"],
        "limits": [{"rate": "60/10 minutes"}],
    }
