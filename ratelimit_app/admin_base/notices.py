"""Warnings about the set-up and health of the limiter, shown above this app's admin pages."""

from collections.abc import Iterator

from django.conf import settings
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from ratelimit_app import features
from ratelimit_app.admin_base.evictions import recent_evictions
from ratelimit_app.callers import tenants
from ratelimit_app.callers.hidden_proxy import Arrival, advice
from ratelimit_app.conf import MIDDLEWARE, middleware_position
from ratelimit_app.process import runtime
from ratelimit_app.process.health import idle_edge_rules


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
    if evicted := recent_evictions(active):
        yield _(
            "Redis is evicting keys: %(count)d since it started. Calendar quotas are restored from "
            "the ledger, but other counters start again. Give Redis more memory, or give the rate "
            "limiter a Redis of its own."
        ) % {"count": evicted}
    for feature_notices in features.functions("pages", "notices"):
        yield from feature_notices(request, active)
    if warning := advice_on_proxy(request):
        yield proxy_advice(warning, request)


def advice_on_proxy(request: HttpRequest) -> str | None:
    """The admin's own request comes through the same proxies as those of the site's clients."""
    config = runtime.current().config
    version = getattr(request, "scope", {}).get("http_version")  # ASGI keeps it out of META.
    arrival = Arrival({"SERVER_PROTOCOL": f"HTTP/{version}"} | request.META, config.proxies)
    is_hidden = config.enabled and arrival.shows_proxy(is_development=settings.DEBUG)
    return advice(arrival.finding()) if is_hidden else None


def proxy_advice(warning: str, request: HttpRequest) -> SafeString:
    """The proxy warning as HTML: the settings to add, and what to set if there is no proxy."""
    sentence, *lines = warning.split("\n")
    code = format_html_join("", '<code class="rl-line">{}</code>', ((line,) for line in lines))
    otherwise = _("If there is no proxy, set TRUSTED_PROXIES to 0.")
    text = format_html("{} {} {}", sentence, code, otherwise)
    match = request.resolver_match
    if not match or not request.user.has_perm("ratelimit_app.view_dashboard"):
        return text
    page = reverse("admin:ratelimit_app_dashboard_address", current_app=match.namespace)
    return format_html('{} <a href="{}">{}</a>', text, page, _("See how your request arrived."))
