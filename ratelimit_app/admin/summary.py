"""The plain-language summary of a rule, either stored or still being typed."""

from typing import Any

from django.template.loader import render_to_string
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from ratelimit_app import models
from ratelimit_app.admin import plans
from ratelimit_app.admin_base import sentences
from ratelimit_app.features.coverage.mistakes import admin_login_warning, coverage_warnings
from ratelimit_app.features.logins.pages import field_warnings
from ratelimit_app.features.shedding.advice import order_of_shedding, shedding_warnings
from ratelimit_app.frameworks.django import routing
from ratelimit_app.frameworks.django.coverage import UrlRoute, covered_routes
from ratelimit_app.process import runtime
from ratelimit_app.process.snapshot import settings_of
from ratelimit_app.rules.conflicts import prefetch_conflicts
from ratelimit_app.rules.keys import GLOBAL
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.rule import BUILT_IN_TIERS, Rule
from ratelimit_app.stores.shared import SharedStore

_ROUTES_SHOWN = 12
_ROUTES_COMPARED = 500


def warnings(rule: Rule) -> list[str]:
    found = [*coverage_warnings(rule), *field_warnings(rule), *shedding_warnings(rule)]
    found += plans.warnings_for_rule(rule, plans.stored_ranks())
    return list(filter(None, [*found, admin_login_warning(rule)]))


def summary(rule: Rule | str | None, stored_name: str = "") -> SafeString:
    """The summary as HTML. In place of a rule, it takes an error message, or None for no input."""
    context: dict[str, Any] = {"problem": rule}
    if isinstance(rule, Rule):
        routes = covered_routes(rule)
        naming = Naming(settings_of(runtime.current().config).kinds)
        tiers = [*BUILT_IN_TIERS, *models.Tier.objects.values_list("name", flat=True)]
        context = {
            "rule": rule,
            "rows": [
                (who, list(map(sentences.limit_in_words, limits)))
                for who, limits in sentences.rows_by_tier(rule)
            ],
            "remarks": [
                *sentences.remarks(rule),
                sentences.about_the_ledger(rule, naming),
                *_prefetch_advice(rule),
            ],
            "unlimited": [tier for tier in tiers if rule.limits and rule.is_unlimited_for(tier)],
            "shed_order": order_of_shedding() if rule.shed_load else (),
            "warnings": warnings(rule),
            "others": _others_on(routes, rule, stored_name),
            "routes": routes[:_ROUTES_SHOWN],
            "more_routes": routes[_ROUTES_SHOWN:],
        }
    return render_to_string("admin/ratelimit_app/rule/summary.html", context)


def _prefetch_advice(rule: Rule) -> list[str]:
    store = runtime.current().engine.store
    is_one_counter = rule.key == (GLOBAL,) and isinstance(store, SharedStore) and store.has_slots
    if rule.prefetch or not is_one_counter or any(prefetch_conflicts(rule)):
        return []
    return [
        _(
            "On a Cluster, this one counter is on one node, and costs each request a round trip "
            "of its own. To spare most of those, tick “Prefetch”, under “Under load”."
        )
    ]


def _others_on(routes: list[UrlRoute], rule: Rule, stored_name: str) -> list[str]:
    """The names of the other rules in force that cover some of the same requests."""
    rulebook = runtime.current().rulebook
    found = set()
    for route in routes[:_ROUTES_COMPARED]:
        for method in rule.methods or ("GET", "POST", "PUT", "PATCH", "DELETE"):
            covering = rulebook.covering((route.pattern,), routing.view_of(route.match, method))
            found |= {other.name for other in covering if other.covers_method(method)}
    return sorted(found - {stored_name})
