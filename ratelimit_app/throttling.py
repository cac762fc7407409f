"""Throttles for Django REST framework."""

from typing import TYPE_CHECKING

from rest_framework.throttling import BaseThrottle

from ratelimit_app.core.decision import Decision
from ratelimit_app.engine.steps import drive
from ratelimit_app.services.visit import Visit

if TYPE_CHECKING:  # DRF imports its default throttles while it imports its views.
    from rest_framework.request import Request
    from rest_framework.views import APIView


class RuleThrottle(BaseThrottle):
    """Applies the admin's rules to the user that DRF has authenticated."""

    applies_rules = True
    _decision: Decision | None = None

    def allow_request(self, request: "Request", view: "APIView") -> bool:
        request.user  # noqa: B018  A view may have put off authentication.
        visit = Visit.of(request._request)
        self._decision = decision = drive(visit.throttle(view), visit.runtime.store)
        if decision is None:
            return True
        if not visit.in_middleware and hasattr(view, "headers"):
            view.headers.update(decision.headers())
        return decision.allowed

    def wait(self) -> float | None:
        return None if self._decision is None else self._decision.retry_after
