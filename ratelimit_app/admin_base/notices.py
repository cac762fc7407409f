"""Warnings about the set-up and health of the limiter, shown above this app's admin pages."""

import time
from collections.abc import Iterator
from contextlib import suppress

from django.conf import settings
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from ratelimit_app import features
from ratelimit_app.callers import tenants
from ratelimit_app.callers.hidden_proxy import Arrival, advice
from ratelimit_app.conf import MIDDLEWARE, middleware_position
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import runtime
from ratelimit_app.process.exchange import FAULTS, Exchange
from ratelimit_app.process.health import idle_edge_rules
from ratelimit_app.rules.rates import DAY
from ratelimit_app.stores.shared import SharedStore


def notices(request: HttpRequest) -> Iterator[str]:
    if tenants.current():  # They are about the whole site.
        return
    active = runtime.up_to_date()
    if not active.config.enabled:
        yield _('Nothing is limited: RATELIMIT["ENABLED"] is False in the settings.')
    rules = active.rulebook.rules.values()
    idle = [rule.name for rule in rules if rule.needs_response and rule.covers_requests]
    if idle and middleware_position(MIDDLEWARE) is None:
        yield _("These rules need RateLimitMiddleware, which is missing: %s") % ", ".join(idle)
    if fault := active.engine.store.fault:
        yield _("Redis is not answering, so each rule follows its outage setting. %s") % fault
    if idle := idle_edge_rules(active):
        yield _(
            "These edge rules limit nothing, because no Envoy service has reported for a minute: "
            "%s. Run “python -m ratelimit_app.envoy” on this site’s Redis, or switch off "
            "“At the edge”."
        ) % ", ".join(idle)
    if evicted := _recent_evictions(active.engine.store):
        yield _(
            "Redis is evicting keys: %(count)d since it started. Calendar quotas are restored from "
            "the ledger, but other counters start again. Give Redis more memory, or give the rate "
            "limiter a Redis of its own."
        ) % {"count": evicted}
    for feature_notices in features.functions("pages", "notices"):
        yield from feature_notices(request, active)
    if warning := proxy_notice(request):
        yield warning


def _recent_evictions(store: object) -> int:
    """How many keys Redis has evicted since it started; 0 if that has not changed for a day."""
    evicted = 0
    if isinstance(store, SharedStore) and not store.fault:
        with suppress(*FAULTS):
            evicted = Exchange(store.redis).evicted_keys()
    if not evicted:
        return 0
    marker = Marker.objects.using(primary()).filter(name=Marker.EVICTIONS).first()
    before, seen_at = map(int, marker.value.split()) if marker else (0, 0)
    if evicted != before:
        Marker.put(Marker.EVICTIONS, f"{evicted} {int(time.time())}")
    return evicted if evicted != before or time.time() - seen_at < DAY else 0


def proxy_notice(request: HttpRequest) -> SafeString | None:
    """A warning, with the settings to add, if the request came through an untrusted proxy.

    The admin's own request comes through the same proxies as those of the site's clients.
    """
    config = runtime.current().config
    version = getattr(request, "scope", {}).get("http_version")  # ASGI keeps it out of META.
    arrival = Arrival({"SERVER_PROTOCOL": f"HTTP/{version}"} | request.META, config.proxies)
    if not (config.enabled and arrival.shows_proxy(is_development=settings.DEBUG)):
        return None
    sentence, *lines = advice(arrival.finding()).split("\n")
    code = format_html_join("", '<code class="rl-line">{}</code>', ((line,) for line in lines))
    otherwise = _("If there is no proxy, set TRUSTED_PROXIES to 0.")
    text = format_html("{} {} {}", sentence, code, otherwise)
    match = request.resolver_match
    if not match or not request.user.has_perm("ratelimit_app.view_dashboard"):
        return text
    page = reverse("admin:ratelimit_app_dashboard_address", current_app=match.namespace)
    return format_html('{} <a href="{}">{}</a>', text, page, _("See how your request arrived."))
