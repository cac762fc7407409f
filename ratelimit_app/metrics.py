"""Prometheus metrics. They need the `prometheus` extra.

Request counts are read from the history, so any worker reports the totals of all workers.
"""

from collections.abc import Iterator

from django.http import HttpRequest, HttpResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ratelimit_app.features.history import totals
from ratelimit_app.features.history.models import Count
from ratelimit_app.features.shedding import overloads
from ratelimit_app.features.shedding.steps import Shedding
from ratelimit_app.models.database import primary
from ratelimit_app.process import runtime


class RateLimitCollector(Collector):
    """A Prometheus collector for request counts, Redis's health and the load."""

    def describe(self) -> list[Metric]:
        return []  # Without this method, registering the collector would query the database.

    def collect(self) -> Iterator[Metric]:
        runtime.catch_up()
        requests = CounterMetricFamily(
            "ratelimit_requests", "Requests by rule and outcome.", labels=["rule", "outcome"]
        )
        for rule, figures in totals.by_rule(Count.objects.using(primary())).items():
            for outcome, count in figures.items():
                requests.add_metric([rule, outcome], count)
        yield requests
        active = runtime.current()
        if (latency := active.engine.store.latency()) is not None:
            yield GaugeMetricFamily("ratelimit_redis_seconds", "Redis call latency.", latency)
        yield GaugeMetricFamily(
            "ratelimit_outage", "1 during a Redis outage, else 0.", bool(active.engine.store.fault)
        )
        yield GaugeMetricFamily(
            "ratelimit_load_share",
            "Share of each adaptive limit that is available, 0 to 1.",
            active.feature(Shedding).load.share,
        )
        yield from _overload()


def _overload() -> Iterator[Metric]:
    current = overloads.current()
    yield GaugeMetricFamily("ratelimit_overloaded", "1 while load is shed, else 0.", bool(current))
    tiers = GaugeMetricFamily(
        "ratelimit_shedding",
        "1 for each tier that a rule has shed in the last 10 seconds.",
        labels=["rule", "mode", "cause", "tier"],
    )
    for each in current:
        for tier in each.tiers:
            mode = "shadow" if each.is_shadow else "enforce"
            tiers.add_metric([each.rule, mode, each.symptom, tier], 1)
    yield tiers


@never_cache
def metrics(request: HttpRequest) -> HttpResponse:
    """Serve the metrics to a scraper with `METRICS_TOKEN`, or staff who may see the dashboard."""
    token = runtime.current().config.metrics_token
    given = request.headers.get("Authorization", "")
    has_token = token and constant_time_compare(given, f"Bearer {token}")
    user = getattr(request, "user", None)
    permission = "ratelimit_app.view_dashboard"
    if not (has_token or (user and user.is_active and user.has_perm(permission))):
        return HttpResponse(status=401, headers={"WWW-Authenticate": "Bearer"})
    registry = CollectorRegistry()
    registry.register(RateLimitCollector())
    return HttpResponse(generate_latest(registry), content_type=CONTENT_TYPE_LATEST)


metrics.login_required = False  # type: ignore[attr-defined]
