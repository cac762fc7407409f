"""The rule's page."""

import json
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.forms import inlineformset_factory
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern, path
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext
from django.views.decorators.http import require_POST

from ratelimit_app import models
from ratelimit_app.admin import presets
from ratelimit_app.admin.forms import UNPICKED, LimitForm, LimitFormSet, RuleForm
from ratelimit_app.admin.limits import LimitInline, preset_of, preset_rules, rows_to_show
from ratelimit_app.admin.rule_list import RuleListAdmin
from ratelimit_app.admin.summary import summary, warnings
from ratelimit_app.admin.versions import version_asked_for
from ratelimit_app.admin_base import sentences
from ratelimit_app.admin_base.editing import VERSION, with_current_rows
from ratelimit_app.admin_base.notices import notices, proxy_advice
from ratelimit_app.admin_base.parsing import read
from ratelimit_app.features.history import standing
from ratelimit_app.features.history.figures import PERIODS, Figures
from ratelimit_app.features.learning.pages import Filling, learnt
from ratelimit_app.features.shedding.pages import early_refusals_advice
from ratelimit_app.frameworks.code import inline
from ratelimit_app.frameworks.django.coverage import site_routes
from ratelimit_app.process import runtime
from ratelimit_app.rules.rule import Mode, Rule
from ratelimit_app.rules.rulefile import write_file
from ratelimit_app.transfer.difference import difference
from ratelimit_app.transfer.files import import_file


class RuleAdmin(RuleListAdmin):
    """The admin pages for rules: the form with its live summary, and below it the activity."""

    form = RuleForm
    inlines = [LimitInline]
    change_form_template = "admin/ratelimit_app/rule/change_form.html"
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
        (
            _("Against abuse"),
            {
                "fields": [
                    "count",
                    "lockout",
                    "distinct",
                    "known_browsers",
                    "challenge",
                    "headers",
                ],
                "classes": ["collapse"],
            },
        ),
        (
            _("Under load"),
            {"fields": ["shed_load", "adaptive", "prefetch"], "classes": ["collapse"]},
        ),
        (
            _("Special cases"),
            {"fields": ["unit", "cost", "edge", "on_outage"], "classes": ["collapse"]},
        ),
    ]

    class Media:
        css = {"all": ["ratelimit_app/admin.css"]}
        js = ["ratelimit_app/rule.js", "ratelimit_app/paths.js"]

    def get_urls(self) -> list[URLPattern]:
        preview = self.admin_site.admin_view(require_POST(self.preview))
        lift = self.admin_site.admin_view(require_POST(self.lift_lockouts))
        return [
            path("preview/", preview, name="ratelimit_app_rule_preview"),
            path("<int:pk>/lift/", lift, name="ratelimit_app_rule_lift"),
            *super().get_urls(),
        ]

    def changeform_view(
        self, request: HttpRequest, object_id: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if request.method == "POST" and object_id:
            row = self.get_object(request, object_id)
            if not row and VERSION in request.POST and self.has_add_permission(request):
                # It was deleted meanwhile. The form comes back as that of a new rule.
                object_id, args, kwargs = None, (self.url_of("rule_add"),), {}
            stored = [str(limit.pk) for limit in row.limits.all()] if row else []
            sent = with_current_rows(request.POST, stored)
            if "_enforce" in sent:  # It saves the form as it stands, in that mode.
                sent = sent.copy()
                sent["mode"], sent["_continue"] = Mode.ENFORCE.value, ""
            request.POST = sent
        with presets.tier_on_trial(request):
            return super().changeform_view(request, object_id, *args, **kwargs)

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        """Expand each collapsed section in which a field has a value other than its default."""
        if obj and not self.has_change_permission(request, obj):
            return [(None, {"fields": ["name", "mode", "as_text"]})]
        used = obj.as_data([]) if obj else preset_of(request)
        if version := obj and version_asked_for(request, obj):
            used |= version.data or {}
        if request.method == "POST":  # A refused form must show all that was typed.
            typed = RuleForm(request.POST)
            used = dict.fromkeys(typed.changed_data)
        return [
            (title, {"fields": options["fields"]} if used.keys() & options["fields"] else options)
            for title, options in super().get_fieldsets(request, obj)
        ]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["as_text"] if obj and not self.has_change_permission(request, obj) else []

    @admin.display(description=_("Settings"))
    def as_text(self, row: models.Rule) -> SafeString:
        """For staff who may only view the rule: each field that is not at its default."""
        fields: Any = RuleForm.base_fields
        shown = {"key": row.key} | row.as_data([])
        return format_html_join(
            "",
            "<div>{}: <code>{}</code></div>",
            (
                (
                    fields[name].label,
                    ", ".join(map(str, value)) if isinstance(value, list) else value,
                )
                for name, value in shown.items()
                if name in fields and name not in ("name", "mode")
            ),
        )

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        if route := request.GET.get("paths"):  # From the page Coverage.
            name = presets.free_name(inline.as_name(request.GET.get("name", "")).lower())
            return {"name": name, "paths": [route]}
        return preset_of(request)

    def get_formset_kwargs(self, request: HttpRequest, obj: Any, *args: Any, **kwargs: Any) -> Any:
        # Not on a POST: rows that equal their initial values would count as left blank.
        changed, added = rows_to_show(request, obj) if request.method == "GET" else ({}, [])
        own = {"initial": added, "changed": changed, "request": request}
        return super().get_formset_kwargs(request, obj, *args, **kwargs) | own

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        row = kwargs.get("obj")
        shown = read(row or preset) if row or (preset := preset_of(request)) else None
        context["notices"] = list(notices(request))
        if version := version_asked_for(request, row):
            context["restored"], shown = version, read(version.data or {})
        if getattr(shown, "shed_load", False):
            context["notices"] += early_refusals_advice(request, runtime.current())
        if row or version:  # Or else the page after the save would be filled in again.
            kwargs["form_url"] = request.path
        if warning := context["inline_admin_formsets"][0].formset.proxy_warning:
            context["proxy_question"] = proxy_advice(warning, request)
            context["notices"] = [n for n in context["notices"] if n != context["proxy_question"]]
        context["doubts"] = context["inline_admin_formsets"][0].formset.doubts
        if context["doubts"]:  # A fix replaces a whole line, so show each entry on its own.
            form = context["adminform"].form
            form.data = form.data.copy()
            for name in form.cleaned_data.keys() & {"paths", "exclude", "only_with"}:
                form.data[name] = "\n".join(form.cleaned_data[name])
        context["confirmed"] = request.POST.getlist("despite_path")
        context["routes"] = json.dumps(list({r.pattern: r.name for r in site_routes()}.items()))
        if row and request.user.has_perm("ratelimit_app.view_dashboard"):
            query = {"period": request.GET.get("period"), "rule": row.name}
            context |= {"figures": Figures(query, runtime.current()), "periods": PERIODS}
            context["learnt"] = learnt(row)
        context["filled"] = Filling(request, row).rate
        if not row:
            others = map(read, presets.companions(preset_rules(request), {}))
            context["companions"] = [sentences.in_brief(r) for r in others if isinstance(r, Rule)]
        if request.method == "POST":
            formset = context["inline_admin_formsets"][0].formset
            shown = formset.rule if not context["adminform"].form.errors else None
            shown = shown or str(_("Correct the errors above to see what this rule does."))
        context["summary"] = summary(shown, row.name if row else "")
        if row and request.user.has_perm("ratelimit_app.reset_client"):
            context["locked_out"] = self._locked_out(row.name)
        if not row and (start := [version.data or {}] if version else preset_rules(request)):
            context["existing"] = models.Rule.objects.filter(name__iexact=start[0]["name"]).first()
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        form.before = self.model.objects.get(pk=obj.pk).as_data() if change else None
        if change:
            models.Change.keep(obj)
        super().save_model(request, obj, form, change)

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        after = self.model.objects.get(pk=form.instance.pk).as_data()
        return "\n".join(difference("rule", form.before, after))

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        rule = formsets[0].rule
        for warning in warnings(rule):
            self.message_user(request, warning, messages.WARNING)
        if change and (locked := self._locked_out(rule.name)):
            page = self.url_of("rule_change", form.instance.pk)
            text = ngettext(
                "{n} client stays locked out by this rule, whatever its new limits.",
                "{n} clients stay locked out by this rule, whatever its new limits.",
                locked,
            )
            offer = format_html(
                ' <a href="{}#rl-lockouts">{}</a>', page, _("Lift the lockouts on its page.")
            )
            may_lift = request.user.has_perm("ratelimit_app.reset_client")
            message = format_html("{}{}", format_html(text, n=locked), offer if may_lift else "")
            self.message_user(request, message, messages.WARNING)
        if not change and (others := presets.companions(preset_rules(request), rule.as_data())):
            import_file(write_file([], others).encode(), command="the admin's preset")
            names = ", ".join(other["name"] for other in others)
            self.message_user(request, _("These rules were added with it: %s.") % names)
        if not change and rule.mode is Mode.SHADOW and "preset" in request.GET:
            note = _("It is in shadow mode, so it refuses nobody until you enforce it.")
            self.message_user(request, note, messages.WARNING)

    def lift_lockouts(self, request: HttpRequest, pk: int) -> HttpResponse:
        if not (
            self.has_view_permission(request)
            and request.user.has_perm("ratelimit_app.reset_client")
        ):
            raise PermissionDenied
        row = get_object_or_404(models.Rule, pk=pk)
        try:
            count = standing.lift_lockouts(row.name, runtime.up_to_date())
        except ValueError as error:
            self.message_user(request, str(error), messages.ERROR)
        else:
            done = ngettext("Lifted %d lockout.", "Lifted %d lockouts.", count) % count
            self.message_user(request, done)
            self.log_change(request, row, done)
        return redirect(self.url_of("rule_change", pk))

    def _locked_out(self, rule: str) -> int:
        runtime.catch_up()
        if not (records := list(standing.locked_out(rule=rule))):
            return 0
        return sum(each.is_locked for each in standing.lockouts(records, runtime.current()))

    def preview(self, request: HttpRequest) -> HttpResponse:
        """The summary of a form that is still being filled in."""
        if not (self.has_add_permission(request) or self.has_change_permission(request)):
            raise PermissionDenied
        data = request.POST.copy()
        data["name"] = inline.as_name(data.get("name") or "this-rule")
        data["limits-INITIAL_FORMS"] = "0"
        for field in [name for name in data if name.endswith(("-id", "-rule", UNPICKED, VERSION))]:
            del data[field]
        form = RuleForm(data)
        form.validate_unique = lambda: None  # type: ignore[method-assign]
        formset_class = inlineformset_factory(
            models.Rule, models.Limit, LimitForm, LimitFormSet, extra=0
        )
        formset: Any = formset_class(data, instance=form.instance) if form.is_valid() else None
        with presets.tier_on_trial(request):
            is_valid = formset is not None and formset.is_valid()
        if is_valid:
            return HttpResponse(summary(formset.rule, request.GET.get("stored", "")))
        forms = [form] if formset is None else formset.forms
        problems = [
            f"{field.label}: {error}" for each in forms for field in each for error in field.errors
        ]
        return HttpResponse(summary(" ".join(problems)))
