"""The rule list, and its actions."""

import time
from collections.abc import Iterator
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import OuterRef, QuerySet, Subquery, Sum
from django.db.models.functions import Coalesce
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils.formats import date_format
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.text import Truncator
from django.utils.timesince import timesince
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext
from django.views.decorators.http import require_POST

from ratelimit_app import models
from ratelimit_app.admin import plans
from ratelimit_app.admin.confirmation import proxy_warning
from ratelimit_app.admin.offers import Edit, Offer, offers
from ratelimit_app.admin.versions import VersionsAdmin
from ratelimit_app.admin_base import sentences
from ratelimit_app.admin_base.formats import moment
from ratelimit_app.admin_base.notices import notices
from ratelimit_app.admin_base.parsing import read
from ratelimit_app.features.coverage.mistakes import admin_login_warning
from ratelimit_app.features.coverage.pages import coverage_context
from ratelimit_app.features.history import totals
from ratelimit_app.models.database import primary
from ratelimit_app.process import runtime
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.rule import Mode, Rule
from ratelimit_app.transfer.storing import store_mode, store_rule

Rules = QuerySet[models.Rule]


class TierFilter(admin.SimpleListFilter):
    """A list filter for the rules that have limit rows for a given tier."""

    title = _("tier with its own limits")
    parameter_name = "tier"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        tiers = models.Limit.objects.exclude(tier="").order_by("tier")
        return [(tier, tier) for tier in tiers.values_list("tier", flat=True).distinct()]

    def queryset(self, request: HttpRequest, queryset: Rules) -> Rules:
        rules = models.Limit.objects.filter(tier=self.value() or "").values("rule")
        return queryset.filter(pk__in=rules) if self.value() else queryset


class RuleListAdmin(VersionsAdmin):
    """The list pages of `RuleAdmin`: the rules with their actions and offers, and Coverage."""

    list_display = ["name", "mode", "covers", "limits_in_words", "blocked"]
    list_filter = ["mode", TierFilter]
    search_fields = ["name", "paths", "views", "scopes", "exclude", "hosts", "only_with"]
    actions = ["switch_on", "switch_off", "enforce"]

    def get_urls(self) -> list[URLPattern]:
        guarded = self.admin_site.admin_view
        return [
            path("coverage/", guarded(self.coverage_view), name="ratelimit_app_rule_coverage"),
            path("accept/", guarded(require_POST(self.accept)), name="ratelimit_app_rule_accept"),
            *super().get_urls(),
        ]

    def get_queryset(self, request: HttpRequest) -> Rules:
        own = totals.since(DAY).filter(rule=OuterRef("name")).order_by().values("rule")
        blocked = Subquery(own.annotate(total=Sum("blocked")).values("total"))
        rules = super().get_queryset(request).prefetch_related("limits")
        latest = models.Count.objects.filter(rule=OuterRef("name"), start__gt=0).order_by("-start")
        times = {f"matched_{n}": Subquery(latest.values(n)[:1]) for n in ("start", "span")}
        return rules.annotate(blocked_today=Coalesce(blocked, 0), **times)  # type: ignore[no-any-return]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = {"notices": list(notices(request)), "offers": [], **(extra_context or {})}
        if request.method == "GET" and self.has_view_permission(request):
            context["offers"] = [(each, self._may_accept(request, each)) for each in offers()]
        return super().changelist_view(request, context)

    def coverage_view(self, request: HttpRequest) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        context = coverage_context(runtime.up_to_date().rulebook)
        context |= {"notices": list(notices(request)), "may_add": self.has_add_permission(request)}
        template = "admin/ratelimit_app/rule/coverage.html"
        return self.page(request, template, str(_("Coverage")), context)

    def accept(self, request: HttpRequest) -> HttpResponse:
        """Make the edits of an offer. After a second click, there is none left to make."""
        if not self.has_change_permission(request):
            raise PermissionDenied
        with transaction.atomic(primary()):
            models.Marker.revise(models.Marker.RULES)  # Its row lock puts two clicks in order.
            for offer in (each for each in offers() if each.id == request.POST.get("offer")):
                if not self._may_accept(request, offer):
                    raise PermissionDenied
                if warning := _proxy_warning_for(request, offer):
                    self.message_user(request, warning, messages.ERROR)
                    continue
                saved = [self._make(request, edit) for edit in offer.edits]
                names = ", ".join(f"{row.name} ({row.get_mode_display()})" for row in saved)
                self.message_user(request, _("These rules were saved: %s.") % names)
        return redirect(self.url_of("rule_changelist"))

    def _may_accept(self, request: HttpRequest, offer: Offer) -> bool:
        may_add = self.has_add_permission(request) or all(edit.row for edit in offer.edits)
        return may_add and self.has_change_permission(request)

    def _make(self, request: HttpRequest, edit: Edit) -> models.Rule:
        row = store_rule(edit.data)
        log = self.log_change if edit.row else self.log_addition
        log(request, row, edit.text)
        return row

    @admin.display(description=_("Covers"))
    def covers(self, row: Any) -> SafeString:
        rule = read(row)
        if not isinstance(rule, Rule):
            return SafeString()
        targets = format_html_join(
            " ", "<code>{}</code>", ((name,) for name in rule.paths + rule.views + rule.scopes)
        )
        label = _("Except paths")
        excepted = [f"{label}: {', '.join(rule.exclude)}"] if rule.exclude else []
        narrowed = format_html_join(
            "",
            '<div title="{}">{}</div>',
            ((text, Truncator(text).chars(90)) for text in [*sentences.only_for(rule), *excepted]),
        )
        parts = " ".join(rule.methods), targets, narrowed, _last_matched(row)
        return format_html('<div>{} {}{}<div class="rl-matched">{}</div></div>', *parts)

    @admin.display(description=_("Limits"))
    def limits_in_words(self, row: models.Rule) -> SafeString:
        rule = read(row)
        if not isinstance(rule, Rule):
            return format_html('<strong class="rl-bad">{}</strong> {}', _("Not valid."), rule)
        rows = format_html_join(
            "", '<div><b>{}:</b> <span title="{}">{}</span></div>', _limits_by_tier(rule)
        )
        ranks = plans.ranks_in(runtime.current().rulebook)
        cuts = format_html_join(
            "", '<div class="rl-bad">{}</div>', zip(plans.warnings_for_rule(rule, ranks))
        )
        # One element, because on a phone Unfold sets a cell's children side by side.
        return format_html("<div>{}{}{}</div>", rows, " ".join(sentences.what_counts(rule)), cuts)

    @admin.display(description=_("Blocked, 24 hours"), ordering="blocked_today")
    def blocked(self, row: Any) -> int:
        return int(row.blocked_today)

    @admin.action(description=_("Switch selected rules on"), permissions=["change"])
    def switch_on(self, request: HttpRequest, rules: Rules) -> None:
        self.switch(request, rules.filter(mode=Mode.OFF), None)

    @admin.action(description=_("Enforce selected rules"), permissions=["change"])
    def enforce(self, request: HttpRequest, rules: Rules) -> None:
        self.switch(request, rules, Mode.ENFORCE)

    @admin.action(description=_("Switch selected rules off"), permissions=["change"])
    def switch_off(self, request: HttpRequest, rules: Rules) -> None:
        self.switch(request, rules, Mode.OFF)

    def switch(self, request: HttpRequest, rules: Rules, mode: Mode | None) -> None:
        """Give the rules this mode, or with None the mode that each had before it was off."""
        changed = 0
        for row in rules.exclude(mode=mode or ""):
            new_mode = mode.value if mode else row.last_mode
            rule = read(row.as_data() | {"mode": new_mode})
            if mode is not Mode.OFF and (obstacle := self._obstacle(request, row, rule)):
                self.message_user(request, obstacle, messages.ERROR)
                continue
            self.log_change(request, row, store_mode(row, new_mode))
            changed += 1
            if isinstance(rule, Rule) and (warning := admin_login_warning(rule)):
                self.message_user(request, warning, messages.WARNING)
        done = ngettext("%d rule was changed.", "%d rules were changed.", changed)
        self.message_user(request, done % changed)

    def _obstacle(self, request: HttpRequest, row: models.Rule, rule: Rule | str) -> str | None:
        """Why the list cannot switch `row` on, which would make it `rule`."""
        if isinstance(rule, str):
            return f"{row.name}: {rule}"
        if not proxy_warning(request, rule, row):
            return None
        page = self.url_of("rule_change", row.pk)
        message = _(
            "{name} counts by address, and clients seem to share a proxy’s address. "
            'To enforce it anyway, <a href="{page}">change its mode on its page</a>.'
        )
        return format_html(str(message), name=row.name, page=page)


def _proxy_warning_for(request: HttpRequest, offer: Offer) -> str | None:
    for row, data in offer.edits:
        if isinstance(rule := read(data), Rule) and (warning := proxy_warning(request, rule, row)):
            return warning
    return None


def _limits_by_tier(rule: Rule) -> Iterator[tuple[str, str, str]]:
    """For each tier with rows: its name, its limits as sentences, and its limits in short."""
    for who, limits in sentences.rows_by_tier(rule):
        in_words = "; ".join(map(sentences.limit_in_words, limits))
        yield who, in_words, ", ".join(map(sentences.rate_of, limits))


def _last_matched(row: Any) -> Any:
    """Say when the rule last matched. Older counts are kept by the hour, and then by the day."""
    if row.matched_start is None:
        return _("No match on record")
    at = moment(row.matched_start)
    if row.matched_span == DAY:
        return _("Last matched on %s") % date_format(at, "SHORT_DATE_FORMAT")
    if time.time() - row.matched_start < 2 * totals.MINUTE:
        return _("Matched just now")
    return _("Last matched %s ago") % timesince(at, depth=1)
