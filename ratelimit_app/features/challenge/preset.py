"""The preset "Challenge crowds"."""

from typing import Any

from django.contrib.syndication.views import Feed

from ratelimit_app.features.challenge.passes import HAS_PASS
from ratelimit_app.features.suspects.preset import file_folders
from ratelimit_app.frameworks.django.coverage import site_routes
from ratelimit_app.rules.rule import ANONYMOUS, VERIFIED_BROWSER

SEARCH_ENGINES = "search-engines"  # The site must have this tier before the rules are saved.
FOR_PROGRAMS = (
    *("/robots.txt", "/sitemap.xml", "/favicon.ico", "/.well-known/**"),
    *("/feed/**", "/feeds/**", "/rss/**", "/feed.xml", "/rss.xml", "/atom.xml"),
)


def crowds_preset() -> list[dict[str, Any]]:
    """One rate for all anonymous visitors, one for each pass, and one for an address's passes.

    Only reads are covered, because a form or a webhook cannot be sent again after a challenge.
    """
    pages = {"mode": "shadow", "paths": ["/**"], "exclude": _left_out(), "methods": ["GET"]}
    crowds = {
        "name": "crowds",
        "key": ["global"],
        "challenge": True,
        "prefetch": True,
        "limits": [
            {"tier": ANONYMOUS, "rate": "1200/minute", "burst": 200},
            {"tier": VERIFIED_BROWSER, "rate": "120/minute"},
            {"tier": SEARCH_ENGINES, "rate": "1200/minute"},
        ],
    }
    by_address = {
        "name": "crowds-by-address",
        "key": ["ip"],
        # An address is too quiet to prefetch for, so without this each page would ask Redis.
        "only_with": [HAS_PASS],
        "limits": [{"tier": ANONYMOUS, "rate": "600/minute"}],
    }
    return [pages | crowds, pages | by_address]


def _left_out() -> list[str]:
    """The paths of files, and of what programs fetch. Neither can answer a challenge."""
    patterns = (route.pattern for route in site_routes() if isinstance(route.match.func, Feed))
    # A pattern of wildcards alone would leave out pages too.
    feeds = [pattern for pattern in patterns if pattern.strip("/*")]
    return list(dict.fromkeys([*file_folders(), *FOR_PROGRAMS, *feeds]))
