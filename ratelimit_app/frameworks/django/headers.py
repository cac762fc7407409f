"""Puts quota headers on a response, and keeps them and refusals out of caches.

`cache_page`, `cache_control` and outer middleware mark a response as cacheable after we have
handled it. So its `headers` object becomes one of a subclass that notices when they do.
"""

from typing import Any

from django.http import HttpResponseBase
from django.http.response import ResponseHeaders

from ratelimit_app.frameworks.caching import CACHING_HEADERS, QUOTA_HEADERS, may_be_shared
from ratelimit_app.request.decision import NOT_STORED, Decision


class _QuotaHeaders(ResponseHeaders):
    """Headers that lose the caller's quota once a shared cache may store the response."""

    def __setitem__(self, name: str, value: Any) -> None:
        ResponseHeaders.__setitem__(self, name, value)
        if name.lower() in CACHING_HEADERS and may_be_shared(self):
            for quota_header in QUOTA_HEADERS:
                self.pop(quota_header)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the quota, because Django's cache gives the copy to other callers."""
        kept = {name: value for name, value in self.items() if name.lower() not in QUOTA_HEADERS}
        return ResponseHeaders, (kept,)


class _RefusalHeaders(_QuotaHeaders):
    """Headers that forbid every cache to store the response, whatever is set later."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.lower() not in CACHING_HEADERS:
            ResponseHeaders.__setitem__(self, name, value)
        else:
            ResponseHeaders.__setitem__(self, "Cache-Control", NOT_STORED["Cache-Control"])


def add_to(response: HttpResponseBase, decision: Decision) -> None:
    """Give the response the decision's headers, unless a shared cache may store it."""
    headers = response.headers
    kind = type(headers)
    if decision.allowed and (kind is _RefusalHeaders or not decision.readings):
        return  # If a `Limiter` in the view has refused, its headers say why.
    caching = CACHING_HEADERS.intersection(map(str.lower, headers))
    if not decision.allowed:
        for name in caching:
            del headers[name]
        ours = decision.as_refusal[1]
    elif caching and may_be_shared(headers):
        return
    else:
        ours = decision.headers()
    for name, value in ours.items():
        headers[name] = value
    # In place, so that a reference to `response.headers` that the site holds stays valid.
    if kind is ResponseHeaders or kind is _QuotaHeaders:
        headers.__class__ = _QuotaHeaders if decision.allowed else _RefusalHeaders
