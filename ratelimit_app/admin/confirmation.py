"""Warnings that the user must confirm before a rule is saved."""

from django.conf import settings
from django.http import HttpRequest

from ratelimit_app import models
from ratelimit_app.admin.summary import read
from ratelimit_app.callers.hidden_proxy import Arrival, advice
from ratelimit_app.frameworks.django.coverage import site_routes
from ratelimit_app.frameworks.django.path_warnings import Doubt, entry_doubts, form_doubts
from ratelimit_app.process import runtime
from ratelimit_app.rules.keys import BY_ADDRESS, USER
from ratelimit_app.rules.rule import ANONYMOUS, Mode, Rule

_REACH = ("key", "paths", "views", "scopes", "exclude", "methods")


def new_doubts(rule: Rule, pk: int | None) -> list[Doubt]:
    """Those that the stored row `pk` does not raise already."""
    stored = models.Rule.objects.filter(pk=pk or 0).first()
    before, routes = read(stored) if stored else None, site_routes()

    def doubts_of(each: Rule) -> list[Doubt]:
        return entry_doubts(each, routes) + form_doubts(each, routes)

    known = doubts_of(before) if isinstance(before, Rule) else []
    return [doubt for doubt in doubts_of(rule) if doubt not in known]


def proxy_warning(request: HttpRequest, rule: Rule, pk: int | None) -> str | None:
    """The warning to show before `rule` replaces the stored row `pk`, or None if there is none."""
    if not refuses_by_address(rule):
        return None
    stored = models.Rule.objects.filter(pk=pk).first() if pk else None
    before = read(stored) if stored else None
    # Do not ask an operator who only changes the rate of a rule that is already enforced.
    is_in_force = isinstance(before, Rule) and refuses_by_address(before)
    if is_in_force and all(getattr(before, name) == getattr(rule, name) for name in _REACH):
        return None
    return advice_on_proxy(request)


def advice_on_proxy(request: HttpRequest) -> str | None:
    """The admin's own request comes through the same proxies as those of the site's clients."""
    config = runtime.current().config
    version = getattr(request, "scope", {}).get("http_version")  # ASGI keeps it out of META.
    arrival = Arrival({"SERVER_PROTOCOL": f"HTTP/{version}"} | request.META, config.proxies)
    is_hidden = config.enabled and arrival.shows_proxy(is_development=settings.DEBUG)
    return advice(arrival.finding()) if is_hidden else None


def refuses_by_address(rule: Rule) -> bool:
    """Whether a hidden proxy would make this rule refuse clients for what others have sent."""
    if rule.mode is not Mode.ENFORCE or rule.edge:  # Envoy names the client at the edge.
        return False
    limits_anonymous = not rule.is_unlimited_for(ANONYMOUS)
    return not BY_ADDRESS.isdisjoint(rule.key) or (USER in rule.key and limits_anonymous)
