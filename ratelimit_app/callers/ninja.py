"""django-ninja. It sets `request.auth` once its authentication has succeeded."""

import sys

from django.http import HttpRequest
from django.urls import ResolverMatch


def has_ninja() -> bool:
    return "ninja.operation" in sys.modules  # Plain "ninja" may be the build tool.


def is_ninja_request(request: HttpRequest) -> bool:
    """Whether the request has gone to Ninja. Its test client resolves no real URL."""
    match = request.resolver_match
    if not isinstance(match, ResolverMatch):
        return True
    return str(getattr(match.func, "__module__", "")).startswith(("ninja.", "ninja_extra."))
