"""The rule list and the rule's page."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import OuterRef, QuerySet, Subquery, Sum
from django.db.models.functions import Coalesce
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext
from django.views.decorators.http import require_POST

from ratelimit_app import history, models, runtime
from ratelimit_app.admin import confirmation, sentences
from ratelimit_app.admin.base import SiteWideAdmin
from ratelimit_app.admin.figures import PERIODS, Figures
from ratelimit_app.admin.forms import RuleForm
from ratelimit_app.admin.limits import LimitInline, preset_of, preset_rules
from ratelimit_app.admin.notices import notices, proxy_advice
from ratelimit_app.admin.summary import field_warnings, read, summary
from ratelimit_app.console import presets
from ratelimit_app.console.coverage import coverage_warning
from ratelimit_app.console.transfer import difference, import_file
from ratelimit_app.core.rates import DAY
from ratelimit_app.core.rulefile import write_file
from ratelimit_app.core.rules import REQUESTS, Mode, Rule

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


class RuleAdmin(SiteWideAdmin):
    """The admin pages for rules: the list, the form with its live summary, and the history."""

    form = RuleForm
    inlines = [LimitInline]
    list_display = ["name", "mode", "covers", "limits_in_words", "blocked"]
    list_filter = ["mode", TierFilter]
    search_fields = ["name", "paths", "views", "scopes"]
    actions = ["switch_on", "switch_off"]
    save_as = True
    fieldsets = [
        (None, {"fields": ["name", "mode", "paths", "methods", "key"]}),
        (
            _("More ways to choose requests"),
            {
                "fields": ["exclude", "views", "scopes", "hosts", "only_with"],
                "classes": ["collapse"],
            },
        ),
        (_("Against abuse"), {"fields": ["count", "lockout", "headers"], "classes": ["collapse"]}),
        (
            _("Special cases"),
            {"fields": ["unit", "cost", "adaptive", "on_outage"], "classes": ["collapse"]},
        ),
    ]

    class Media:
        css = {"all": ["ratelimit_app/admin.css"]}
        js = ["ratelimit_app/rule.js"]

    def get_urls(self) -> list[URLPattern]:
        preview = self.admin_site.admin_view(require_POST(self.preview))
        return [path("preview/", preview, name="ratelimit_app_rule_preview"), *super().get_urls()]

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        """Expand each collapsed section in which a field has a value other than its default."""
        used = obj.as_data([]) if obj else preset_of(request)
        return [
            (title, {"fields": options["fields"]} if used.keys() & options["fields"] else options)
            for title, options in super().get_fieldsets(request, obj)
        ]

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return preset_of(request)

    def get_formset_kwargs(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        # Not on a POST: rows that equal their initial values would count as left blank.
        rows = preset_of(request).get("limits") if request.method == "GET" else None
        own = {"initial": rows, "request": request}
        return super().get_formset_kwargs(request, *args, **kwargs) | own

    def get_queryset(self, request: HttpRequest) -> Rules:
        own = history.since(DAY).filter(rule=OuterRef("name")).order_by().values("rule")
        blocked = Subquery(own.annotate(total=Sum("blocked")).values("total"))
        rules = super().get_queryset(request).prefetch_related("limits")
        return rules.annotate(blocked_today=Coalesce(blocked, 0))  # type: ignore[no-any-return]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = {"notices": list(notices(request)), **(extra_context or {})}
        return super().changelist_view(request, context)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        row = kwargs.get("obj")
        shown = read(row or preset) if row or (preset := preset_of(request)) else None
        context["notices"] = list(notices(request))
        if warning := context["inline_admin_formsets"][0].formset.proxy_warning:
            context["proxy_question"] = proxy_advice(warning, request)
            context["notices"] = [n for n in context["notices"] if n != context["proxy_question"]]
        if row and request.user.has_perm("ratelimit_app.view_dashboard"):
            query = {"period": request.GET.get("period"), "rule": row.name}
            context |= {"figures": Figures(query, runtime.current()), "periods": PERIODS}
        if not row:
            others = map(read, presets.companions(preset_rules(request), {}))
            context["companions"] = [sentences.in_brief(r) for r in others if isinstance(r, Rule)]
        context["summary"] = summary(shown if request.method == "GET" else None)
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        form.before = self.model.objects.get(pk=obj.pk).as_data() if change else None
        super().save_model(request, obj, form, change)

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        after = self.model.objects.get(pk=form.instance.pk).as_data()
        return "\n".join(difference("rule", form.before, after))

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        response: Any = super().history_view(request, object_id, extra_context)
        if context := getattr(response, "context_data", None):
            logged = context["action_list"].paginator.object_list
            changes = [(e.action_time, e.user, e.get_change_message()) for e in logged]
            changes += context["object"].changes.values_list("at", "command", "text")
            context["changes"] = sorted(changes, key=lambda change: change[0], reverse=True)
        return response

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        rule = formsets[0].rule
        for warning in filter(None, [coverage_warning(rule), *field_warnings(rule)]):
            self.message_user(request, warning, messages.WARNING)
        if not change and (others := presets.companions(preset_rules(request), rule.as_data())):
            import_file(write_file([], others).encode(), command="the admin's preset")
            names = ", ".join(other["name"] for other in others)
            self.message_user(request, _("These rules were added with it: %s.") % names)

    def preview(self, request: HttpRequest) -> HttpResponse:
        """The summary of a form that is still being filled in."""
        if not (self.has_add_permission(request) or self.has_change_permission(request)):
            raise PermissionDenied
        data = request.POST.copy()
        data["name"] = "preview"
        data["limits-INITIAL_FORMS"] = "0"
        for field in [name for name in data if name.endswith(("-id", "-rule"))]:
            del data[field]
        form = RuleForm(data)
        form.validate_unique = lambda: None  # type: ignore[method-assign]
        formset_class = LimitInline(self.model, self.admin_site).get_formset(request, extra=0)
        formset: Any = formset_class(data, instance=form.instance) if form.is_valid() else None
        if formset is not None and formset.is_valid():
            return HttpResponse(summary(formset.rule))
        forms = [form] if formset is None else formset.forms
        problems = [
            f"{field.label}: {error}" for each in forms for field in each for error in field.errors
        ]
        return HttpResponse(summary(" ".join(problems)))

    @admin.display(description=_("Covers"))
    def covers(self, row: models.Rule) -> SafeString:
        rule = read(row)
        if not isinstance(rule, Rule):
            return SafeString()
        targets = format_html_join(
            " ", "<code>{}</code>", ((name,) for name in rule.paths + rule.views + rule.scopes)
        )
        return format_html("{} {}", " ".join(rule.methods), targets)

    @admin.display(description=_("Limits"))
    def limits_in_words(self, row: models.Rule) -> SafeString:
        rule = read(row)
        if not isinstance(rule, Rule):
            return format_html('<strong class="rl-bad">{}</strong> {}', _("Not valid."), rule)
        rows = ((who, "; ".join(limits)) for who, limits in sentences.rows_in_words(rule))
        unit = [] if rule.unit == REQUESTS else [(_("Unit"), rule.unit)]
        return format_html_join("", "<div><b>{}:</b> {}</div>", [*unit, *rows])

    @admin.display(description=_("Blocked, 24 hours"), ordering="blocked_today")
    def blocked(self, row: Any) -> int:
        return int(row.blocked_today)

    @admin.action(description=_("Switch selected rules on"), permissions=["change"])
    def switch_on(self, request: HttpRequest, rules: Rules) -> None:
        self.switch(request, rules, Mode.ENFORCE)

    @admin.action(description=_("Switch selected rules off"), permissions=["change"])
    def switch_off(self, request: HttpRequest, rules: Rules) -> None:
        self.switch(request, rules, Mode.OFF)

    def switch(self, request: HttpRequest, rules: Rules, mode: Mode) -> None:
        changed = 0
        for row in rules.exclude(mode=mode):
            before, row.mode = row.as_data(), mode.value
            if mode is not Mode.OFF and (obstacle := self._obstacle(request, row)):
                self.message_user(request, obstacle, messages.ERROR)
                continue
            row.save(update_fields=["mode"])
            self.log_change(request, row, "\n".join(difference("rule", before, row.as_data())))
            changed += 1
        done = ngettext("%d rule was changed.", "%d rules were changed.", changed)
        self.message_user(request, done % changed)

    def _obstacle(self, request: HttpRequest, row: models.Rule) -> str | None:
        """Why this rule cannot be switched on from the list."""
        if isinstance(rule := read(row), str):
            return f"{row.name}: {rule}"
        if not confirmation.proxy_warning(request, rule, row.pk):
            return None
        page = reverse(
            "admin:ratelimit_app_rule_change", args=[row.pk], current_app=self.admin_site.name
        )
        message = _(
            "{name} counts by address, and clients seem to share a proxy’s address. "
            'To enforce it anyway, <a href="{page}">change its mode on its page</a>.'
        )
        return format_html(str(message), name=row.name, page=page)
