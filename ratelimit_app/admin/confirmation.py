"""Warnings that the user must confirm before a rule is saved."""

from django.http import HttpRequest

from ratelimit_app import models
from ratelimit_app.admin_base.notices import advice_on_proxy
from ratelimit_app.admin_base.parsing import read
from ratelimit_app.frameworks.django.coverage import site_routes
from ratelimit_app.frameworks.django.path_warnings import LikelyMistake, entry_doubts, form_doubts
from ratelimit_app.rules.keys import BY_ADDRESS, USER
from ratelimit_app.rules.rule import ANONYMOUS, Mode, Rule

_REACH = ("key", "paths", "views", "scopes", "exclude", "methods")


def new_doubts(rule: Rule, pk: int | None) -> list[LikelyMistake]:
    """Those that the stored row `pk` does not raise already."""
    stored = models.Rule.objects.filter(pk=pk or 0).first()
    before, routes = read(stored) if stored else None, site_routes()

    def doubts_of(each: Rule) -> list[LikelyMistake]:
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


def refuses_by_address(rule: Rule) -> bool:
    """Whether a hidden proxy would make this rule refuse clients for what others have sent."""
    if rule.mode is not Mode.ENFORCE or rule.edge:  # Envoy names the client at the edge.
        return False
    limits_anonymous = not rule.is_unlimited_for(ANONYMOUS)
    return not BY_ADDRESS.isdisjoint(rule.key) or (USER in rule.key and limits_anonymous)
