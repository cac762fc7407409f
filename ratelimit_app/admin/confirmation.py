"""Asks for confirmation before a rule is enforced by address, if a hidden proxy was detected."""

from django.http import HttpRequest

from ratelimit_app import models
from ratelimit_app.admin.summary import read
from ratelimit_app.process import runtime
from ratelimit_app.process.proxy_watch import refuses_by_address
from ratelimit_app.rules.rule import Rule

_REACH = ("key", "paths", "views", "scopes", "exclude", "methods")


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
    runtime.catch_up()
    return runtime.current().proxy_watch.warning(request)
