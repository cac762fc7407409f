"""Throttles for Django REST framework.

When a view has several of our throttles, the first decides for them all, in one call to the store.
"""

import time
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.cache import caches
from django.core.cache.backends.base import default_key_func
from django.core.cache.backends.dummy import DummyCache
from rest_framework import throttling
from rest_framework.settings import api_settings

from ratelimit_app.conf import in_tests
from ratelimit_app.frameworks import drf
from ratelimit_app.frameworks.code import inline
from ratelimit_app.frameworks.django.ending import end
from ratelimit_app.frameworks.django.joining import join_or_begin, visit_of
from ratelimit_app.frameworks.django.refusals import as_exception
from ratelimit_app.frameworks.django.visit import Visit
from ratelimit_app.process.runtime import current
from ratelimit_app.request.decide import Terms
from ratelimit_app.request.decision import Decision
from ratelimit_app.rules.limits import Algorithm, Limit
from ratelimit_app.rules.meters import MICROSECONDS
from ratelimit_app.rules.rates import Period, Rate
from ratelimit_app.rules.rule import Rule

if TYPE_CHECKING:  # DRF imports its default throttles while it imports its views.
    from rest_framework.request import Request
    from rest_framework.views import APIView

_REAL_TIMER = time.time


class Throttle(throttling.BaseThrottle):
    """The base of our throttles. It passes the request to its visit."""

    _decision: Decision | None = None

    def allow_request(self, request: "Request", view: "APIView") -> bool:
        request.user  # noqa: B018  A view may have put off authentication.
        visit, must_answer = join_or_begin(request, view)
        try:
            self._decide(request, view, visit, is_alone=must_answer)
        finally:
            if must_answer:  # A test, or a site's own code, has called the throttle directly.
                visit.runtime.engine.drive(end(visit, None))
        self._decision = visit.ticket.decision
        if self._decision.status not in (200, 429):
            raise as_exception(self._decision, in_api_view=True)
        return self._decision.allowed

    def _decide(self, request: "Request", view: "APIView", visit: Visit, is_alone: bool) -> None:
        """Decide for this throttle. The first of a view's throttles decides for the others too."""
        throttles: list[Any] = [self]
        if view is not visit.api_view and not is_alone and hasattr(view, "get_throttles"):
            throttles += view.get_throttles()
        visit.api_view = view
        with_rules = False
        has_others = False
        together = []
        for throttle in throttles:
            if type(throttle) is RuleThrottle:
                with_rules = True
                continue
            has_others |= not isinstance(throttle, Throttle)
            if throttle is self or drf.is_ours(throttle):
                with_rules |= isinstance(throttle, RuleThrottle)
                if isinstance(throttle, SimpleRateThrottle) and not _has_own_timer(throttle):
                    together.append(throttle)
        if has_others:
            _refund_if_throttled(view, visit)
        own = rules_of(together, request, view) if together else {}
        if own and in_tests():  # Tests expect `cache.clear()` to reset DRF's throttles at once.
            visit.runtime.engine.refusal_cache.clear()
        visit.throttle(with_rules, own)
        if isinstance(self, SimpleRateThrottle) and _has_own_timer(self):
            now = round(self.timer() * MICROSECONDS)
            visit.throttle(False, rules_of([self], request, view), Terms(now=now))

    def wait(self) -> float | None:
        return None if self._decision is None else self._decision.true_wait


class RuleThrottle(Throttle):
    """Applies the admin's rules to the user that DRF has authenticated."""


class SimpleRateThrottle(Throttle, throttling.SimpleRateThrottle):
    """A stand-in for DRF's class of this name. It is an exact sliding log."""

    num_requests: Any
    duration: Any

    def get_ident(self, request: "Request") -> str:
        if api_settings.NUM_PROXIES is not None:
            return super().get_ident(request)
        return visit_of(request).ticket.caller.origin.name

    def rule_and_key(self, request: "Request", view: "APIView") -> tuple[Rule, str] | None:
        if self.rate is None or (key := self.get_cache_key(request, view)) is None:
            return None
        # The cache may keep tenants apart, for example. The first test spares building the cache.
        if _any_key_function() and self.cache.key_func is not default_key_func:
            key = self.cache.make_key(key)
        scope = self.scope or type(self).__name__
        return _rule(str(scope), self.num_requests, self.duration), key


class AnonRateThrottle(SimpleRateThrottle, throttling.AnonRateThrottle):
    """Limits anonymous callers by address, at the rate of the scope `anon`."""


class UserRateThrottle(SimpleRateThrottle, throttling.UserRateThrottle):
    """Limits each user, or anonymous address, at the rate of the scope `user`."""


class ScopedRateThrottle(SimpleRateThrottle, throttling.ScopedRateThrottle):
    """Limits each caller at the rate of the view's `throttle_scope`."""

    def rule_and_key(self, request: "Request", view: "APIView") -> tuple[Rule, str] | None:
        self.scope = getattr(view, self.scope_attr, None)
        if not self.scope:
            return None
        self.rate = self.get_rate()
        self.num_requests, self.duration = self.parse_rate(self.rate)
        return super().rule_and_key(request, view)


def rules_of(throttles: list[Any], request: "Request", view: "APIView") -> dict[Rule, str]:
    """The rule and cache key of each DRF-style throttle that applies to the request."""
    rules: dict[Rule, str] = {}
    config = current().config
    if config.is_cache_swapped and isinstance(caches[config.cache], DummyCache):
        return rules  # That is how a site's tests switch DRF's throttles off.
    for each in throttles:
        if isinstance(each, SimpleRateThrottle) and (found := each.rule_and_key(request, view)):
            rules[found[0]] = found[1]
    return rules


def _any_key_function() -> bool:
    return any(cache.get("KEY_FUNCTION") for cache in settings.CACHES.values())


def _has_own_timer(throttle: Any) -> bool:
    return getattr(throttle, "timer", _REAL_TIMER) is not _REAL_TIMER


@lru_cache(maxsize=1024)
def _rule(scope: str, amount: int, seconds: float) -> Rule:
    limit = Limit("", Rate(amount, Period.of(max(1, round(seconds)))), Algorithm.SLIDING_LOG)
    name = inline.as_name(f"drf-{scope}")
    return Rule(name, key=(f"{name} {amount}/{seconds}",), limits=(limit,), source=scope)


def _refund_if_throttled(view: Any, visit: Visit) -> None:
    """Refund the request if a throttle that is not ours refuses it."""
    throttled = view.throttled

    def refund_first(request: "Request", wait: float) -> None:
        if visit.ticket.decision.allowed:
            visit.runtime.engine.drive(visit.ticket.cancel())
        throttled(request, wait)

    view.throttled = refund_first
