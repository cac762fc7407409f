"""Throttles for Django REST framework.

The first of ours that a view asks decides for all of ours, in one call to the store.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from rest_framework import throttling
from rest_framework.settings import api_settings

from ratelimit_app.core.decision import Decision
from ratelimit_app.core.rates import Period, Rate
from ratelimit_app.core.rules import Algorithm, Limit, Rule
from ratelimit_app.services import drf, inline
from ratelimit_app.services.refusals import as_exception
from ratelimit_app.services.visit import Visit

if TYPE_CHECKING:  # DRF imports its default throttles while it imports its views.
    from rest_framework.request import Request
    from rest_framework.views import APIView


class Throttle(throttling.BaseThrottle):
    _decision: Decision | None = None

    def allow_request(self, request: "Request", view: "APIView") -> bool:
        request.user  # noqa: B018  A view may have put off authentication.
        visit = Visit.of(request)
        deciding, with_rules = [self], isinstance(self, RuleThrottle)
        if visit.api_view is not view:
            visit.enter_api_view(view)
            has_foreign = False
            for throttle in view.get_throttles() if hasattr(view, "get_throttles") else ():
                if not isinstance(throttle, Throttle):
                    has_foreign = True
                elif drf.is_ours(throttle):
                    deciding.append(throttle)
                    with_rules |= isinstance(throttle, RuleThrottle)
            if has_foreign:
                _hand_back_if_throttled(view, visit)
        own = rules_of(deciding, request, view)
        visit.runtime.engine.perform(visit.throttle(view, with_rules, own))
        self._decision = visit.ticket.decision
        if self._decision.status not in (200, 429):
            raise as_exception(self._decision, in_api_view=True)
        return self._decision.allowed

    def wait(self) -> float | None:
        return None if self._decision is None else self._decision.retry_after


class RuleThrottle(Throttle):
    """Applies the admin's rules to the user that DRF has authenticated."""


class SimpleRateThrottle(Throttle, throttling.SimpleRateThrottle):
    """DRF's class of this name, as an exact sliding log."""

    num_requests: Any
    duration: Any

    def get_ident(self, request: "Request") -> str:
        if api_settings.NUM_PROXIES is not None:
            return super().get_ident(request)
        return Visit.of(request).ticket.caller.origin.name

    def rule_and_key(self, request: "Request", view: "APIView") -> tuple[Rule, str] | None:
        if self.rate is None or (key := self.get_cache_key(request, view)) is None:
            return None
        scope = self.scope or type(self).__name__
        return _rule(str(scope), self.num_requests, self.duration), key


class AnonRateThrottle(SimpleRateThrottle, throttling.AnonRateThrottle):
    pass


class UserRateThrottle(SimpleRateThrottle, throttling.UserRateThrottle):
    pass


class ScopedRateThrottle(SimpleRateThrottle, throttling.ScopedRateThrottle):
    def rule_and_key(self, request: "Request", view: "APIView") -> tuple[Rule, str] | None:
        self.scope = getattr(view, self.scope_attr, None)
        if not self.scope:
            return None
        self.rate = self.get_rate()
        self.num_requests, self.duration = self.parse_rate(self.rate)
        return super().rule_and_key(request, view)


def rules_of(throttles: list[Any], request: "Request", view: "APIView") -> dict[Rule, str]:
    """The rule and cache key of each DRF-style throttle that applies to the request."""
    rules = {}
    for each in throttles:
        if isinstance(each, SimpleRateThrottle) and (found := each.rule_and_key(request, view)):
            rules[found[0]] = found[1]
    return rules


@lru_cache(maxsize=1024)
def _rule(scope: str, amount: int, seconds: float) -> Rule:
    limit = Limit("", Rate(amount, Period.of(max(1, round(seconds)))), Algorithm.SLIDING_LOG)
    name = inline.as_name(f"drf-{scope}")
    return Rule(name, key=(f"{name} {amount}/{seconds}",), limits=(limit,), source=scope)


def _hand_back_if_throttled(view: Any, visit: Visit) -> None:
    """A request that someone else's throttle refuses spends nothing of ours."""
    throttled = view.throttled

    def hand_back_first(request: "Request", wait: float) -> None:
        if visit.ticket.decision.allowed:
            visit.runtime.engine.drive(visit.ticket.void())
        throttled(request, wait)

    view.throttled = hand_back_first
