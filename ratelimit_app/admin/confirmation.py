"""Warnings that the user must confirm before a rule is saved."""

from collections.abc import Sequence

from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.utils.translation import gettext as _

from ratelimit_app import models
from ratelimit_app.admin.limits import LimitFormSet
from ratelimit_app.admin_base.notices import proxy_notice
from ratelimit_app.admin_base.parsing import read
from ratelimit_app.features.coverage.mistakes import mistakes_in
from ratelimit_app.features.coverage.paths import LikelyMistake
from ratelimit_app.frameworks.django.coverage import site_routes
from ratelimit_app.rules.keys import BY_ADDRESS, USER
from ratelimit_app.rules.rule import ANONYMOUS, Mode, Rule

_REACH = ("key", "paths", "views", "scopes", "exclude", "methods")


class ConfirmingFormSet(LimitFormSet):
    """Limit rows that refuse to save a valid rule until each warning about it is confirmed.

    A confirmed warning is still shown on a refused form, since its tick must be sent again.
    """

    proxy_warning: str | None = None
    mistakes: Sequence[LikelyMistake] = ()

    def clean(self) -> None:
        super().clean()
        if self.rule is None:
            return
        self.proxy_warning = proxy_warning(self.request, self.rule, self.instance)
        self.mistakes = _new_mistakes(self.rule, self.instance)
        if self.proxy_warning and "despite_proxy" not in self.data:
            raise ValidationError(
                _("Nothing was saved, because there seems to be a proxy. See the top of the page.")
            )
        confirmed = self.request.POST.getlist("despite_path")
        if any(mistake.path not in confirmed for mistake in self.mistakes):
            raise ValidationError(
                _("Nothing was saved, because something may be wrong. See the top of the page.")
            )


def proxy_warning(request: HttpRequest, rule: Rule, row: models.Rule | None) -> str | None:
    """The warning about a hidden proxy to show before `rule` is saved over `row`, if any."""
    if not _refuses_by_address(rule):
        return None
    before = _as_stored(row)
    # Do not ask an operator who only changes the rate of a rule that is already enforced.
    is_in_force = before and _refuses_by_address(before)
    if is_in_force and all(getattr(before, name) == getattr(rule, name) for name in _REACH):
        return None
    return proxy_notice(request)


def _new_mistakes(rule: Rule, row: models.Rule) -> list[LikelyMistake]:
    """The rule's likely mistakes, without those that its stored version has too."""
    routes = site_routes()
    before = _as_stored(row)
    known = mistakes_in(before, routes) if before else []
    return [mistake for mistake in mistakes_in(rule, routes) if mistake not in known]


def _as_stored(row: models.Rule | None) -> Rule | None:
    """The row's rule as the database has it. None if it is new, or not valid."""
    stored = row and row.pk and models.Rule.objects.filter(pk=row.pk).first()
    return rule if stored and isinstance(rule := read(stored), Rule) else None


def _refuses_by_address(rule: Rule) -> bool:
    """Whether a hidden proxy would make this rule refuse clients for what others have sent."""
    if rule.mode is not Mode.ENFORCE or rule.edge:  # Envoy names the client at the edge.
        return False
    limits_anonymous = not rule.is_unlimited_for(ANONYMOUS)
    return not BY_ADDRESS.isdisjoint(rule.key) or (USER in rule.key and limits_anonymous)
