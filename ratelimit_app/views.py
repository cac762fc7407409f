"""A view where callers read their own limits."""

from datetime import UTC
from typing import Any

from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.settings import api_settings
from rest_framework.views import APIView

from ratelimit_app.callers import identity
from ratelimit_app.features.usage import own_limits
from ratelimit_app.frameworks.django import routing
from ratelimit_app.frameworks.django.incoming import RequestValues
from ratelimit_app.frameworks.django.joining import visit_of
from ratelimit_app.frameworks.django.visit import Visit
from ratelimit_app.request.decide import SYNC, decide
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import Owner
from ratelimit_app.rules.rule import Mode, Rule
from ratelimit_app.stores.base import Op
from ratelimit_app.stores.steps import Steps
from ratelimit_app.throttling import RuleThrottle, rules_of


class RateLimitSerializer(serializers.Serializer[own_limits.OwnLimit]):
    """One limit, and what is left of it. An unlimited plan has only what is used."""

    name = serializers.CharField()
    tier = serializers.CharField(help_text="Of the client that this limit counts.")
    paths = serializers.ListField(child=serializers.CharField(), help_text="What its rule covers.")
    unit = serializers.CharField()
    limit = serializers.IntegerField(
        allow_null=True, help_text="What the period admits, with any granted units."
    )
    period = serializers.IntegerField(
        allow_null=True, help_text="Seconds; null for a concurrency limit."
    )
    burst = serializers.IntegerField(allow_null=True)
    used = serializers.IntegerField(help_text="It can be more than the limit.")
    remaining = serializers.IntegerField(allow_null=True)
    balance = serializers.IntegerField(
        allow_null=True, help_text="Granted units that are left; null if this limit takes none."
    )
    more_in = serializers.IntegerField(allow_null=True, help_text="Seconds until there is more.")
    renews_at = serializers.DateTimeField(
        allow_null=True, default_timezone=UTC, help_text="Null for a limit that refills gradually."
    )


class RateLimitsSerializer(serializers.Serializer[Any]):
    """A caller's tier and limits."""

    tier = serializers.CharField()
    limits = RateLimitSerializer(many=True)


class LimitsView(APIView):
    """Your rate limits, and what is left of each."""

    serializer_class = RateLimitsSerializer
    throttle_classes = [RuleThrottle]

    def get(self, request: Request) -> Response:
        visit = visit_of(request)
        report = visit.runtime.engine.drive(self._report(request, visit))
        return Response(self.serializer_class(report).data)

    def _report(self, request: Request, visit: Visit) -> Steps[dict[str, Any]]:
        runtime = visit.runtime
        rulebook = runtime.rulebook
        defaults: Any = api_settings.DEFAULT_THROTTLE_CLASSES
        throttles = rules_of([throttle() for throttle in defaults], request, self)
        host = routing.host_of(visit.request)
        own = (r for r in rulebook.rules.values() if _is_callers_own(r) and r.covers_host(host))
        rules = (*own, *throttles)
        route = runtime.engine.routes.of(rules if runtime.config.enabled else (), is_request=False)
        caller = identity.unidentified(visit.request, runtime)
        caller.values = {rule.key[0]: key for rule, key in throttles.items()}
        identity.identify(visit.request, runtime, route.key_parts, caller)
        ticket = Ticket(runtime.engine, caller, Op.LOOK)
        yield from decide(ticket, route, RequestValues(visit.request), SYNC)
        limits = own_limits.report(route, caller, ticket.decision, runtime)
        return {"tier": caller.tier_by_address or caller.tier, "limits": limits}


def _is_callers_own(rule: Rule) -> bool:
    """Whether the rule counts this caller alone, whichever URL or body it sends."""
    is_counting = rule.mode is Mode.ENFORCE and rule.shows_quota and not rule.edge
    return is_counting and rule.owners <= {Owner.CALLER, Owner.CREDENTIAL}
