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
from ratelimit_app.admin.confirmation import ConfirmingFormSet
from ratelimit_app.admin.forms import FIELDSETS, UNPICKED, RuleForm
from ratelimit_app.admin.limits import LimitForm, LimitFormSet, with_current_rows
from ratelimit_app.admin.prefill import rows_asked_for, rule_asked_for
from ratelimit_app.admin.rule_list import RuleListAdmin
from ratelimit_app.admin.summary import summary, warnings
from ratelimit_app.admin.versions import version_asked_for
from ratelimit_app.admin_base import sentences
from ratelimit_app.admin_base.editing import VERSION
from ratelimit_app.admin_base.notices import notices
from ratelimit_app.admin_base.pages import TabularInline
from ratelimit_app.admin_base.parsing import read
from ratelimit_app.features.history import resetting, standing
from ratelimit_app.features.history.figures import PERIODS, Figures
from ratelimit_app.features.learning.pages import Filling, learnt
from ratelimit_app.features.shedding.pages import early_refusals_advice
from ratelimit_app.frameworks.code import inline
from ratelimit_app.frameworks.django.coverage import site_routes
from ratelimit_app.process import runtime
from ratelimit_app.rules.rule import Mode, Rule
from ratelimit_app.rules.rulefile import write_file
from ratelimit_app.transfer.difference import rule_difference
from ratelimit_app.transfer.files import import_file

# Parts of the form's page that are often empty. A site's context processors must not fill them in.
_OPTIONAL_PARTS = ("companions", "existing", "figures", "filled", "learnt", "locked_out")


class LimitInline(TabularInline):
    """The table of limit rows in a rule's form. It uses the rule's permissions."""

    model = models.Limit
    form = LimitForm
    formset = ConfirmingFormSet
    template = "admin/ratelimit_app/rule/limits.html"
    table_template = TabularInline.template

    def get_extra(self, request: HttpRequest, obj: Any = None, **kwargs: Any) -> int:
        _changed, added = rows_asked_for(request, obj)
        return len(added)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return True  # Anyone who may open the rule's page may see its limits.

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm(f"ratelimit_app.{'change' if obj else 'add'}_rule")

    has_add_permission = has_delete_permission = has_change_permission


class RuleAdmin(RuleListAdmin):
    """The admin pages for rules: the form with its live summary, and below it the activity."""

    form = RuleForm
    inlines = [LimitInline]
    change_form_template = "admin/ratelimit_app/rule/change_form.html"
    save_as = True
    fieldsets = FIELDSETS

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
        self,
        request: HttpRequest,
        object_id: str | None = None,
        form_url: str = "",
        extra_context: Any = None,
    ) -> Any:
        if request.method == "POST" and object_id:
            row = self.get_object(request, object_id)
            if not row and VERSION in request.POST and self.has_add_permission(request):
                # It was deleted meanwhile. The form comes back as that of a new rule.
                object_id = None
                form_url = self.url_of("rule_add")
            stored = [str(limit.pk) for limit in row.limits.all()] if row else []
            sent = with_current_rows(request.POST, stored)
            if "_enforce" in sent:  # It saves the form as it stands, in that mode.
                sent = sent.copy()
                sent.update({"mode": Mode.ENFORCE.value, "_continue": ""})
            request.POST = sent
        return super().changeform_view(request, object_id, form_url, extra_context)

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        """Expand each collapsed section in which a field has a value other than its default."""
        if obj and not self.has_change_permission(request, obj):
            return [(None, {"fields": ["name", "mode", "as_text"]})]
        if request.method == "POST":  # A refused form must show all that was typed.
            used = set(RuleForm(request.POST).changed_data)
        else:
            used = {*rule_asked_for(request, obj), *(obj.as_data([]) if obj else ())}
        return [
            (title, {"fields": options["fields"]} if used & set(options["fields"]) else options)
            for title, options in super().get_fieldsets(request, obj)
        ]

    @admin.display(description=_("Settings"))
    def as_text(self, row: models.Rule) -> SafeString:
        """The fields that are not at their defaults, for staff who may only view the rule."""
        fields: Any = RuleForm.base_fields
        shown = {"key": row.key} | row.as_data([])
        lines = (
            (fields[name].label, ", ".join(map(str, value)) if isinstance(value, list) else value)
            for name, value in shown.items()
            if name in fields and name not in ("name", "mode")
        )
        return format_html_join("", "<div>{}: <code>{}</code></div>", lines)

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        if route := request.GET.get("paths"):  # From the page Coverage.
            name = presets.free_name(inline.as_name(request.GET.get("name", "")).lower())
            return {"name": name, "paths": [route]}
        data = rule_asked_for(request, None)
        return data and data | {"name": presets.free_name(data["name"])}

    def get_formset_kwargs(self, request: HttpRequest, obj: Any, *args: Any, **kwargs: Any) -> Any:
        # Not on a POST: rows that equal their initial values would count as left blank.
        changed, added = rows_asked_for(request, obj) if request.method == "GET" else ({}, [])
        own = {"initial": added, "changed": changed, "request": request}
        return super().get_formset_kwargs(request, obj, *args, **kwargs) | own

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        row = kwargs.get("obj")
        form = context["adminform"].form
        formset = context["inline_admin_formsets"][0].formset
        asked = rule_asked_for(request, row)
        context |= dict.fromkeys(_OPTIONAL_PARTS)
        context["restored"] = version_asked_for(request, row)
        if row or context["restored"]:  # Or else the page after the save would be filled in again.
            kwargs["form_url"] = request.path
        if row:
            context |= self._activity(request, row)
        elif asked:
            context["existing"] = models.Rule.objects.filter(name__iexact=asked["name"]).first()
            asked = asked | {"name": presets.free_name(asked["name"])}
            others = map(read, presets.companions(presets.asked_for(request), {}))
            context["companions"] = [sentences.in_brief(r) for r in others if isinstance(r, Rule)]

        shown = read(source) if (source := asked or row) else None
        # The form shows the proxy warning itself, with a box to tick.
        context["notices"] = [each for each in notices(request) if each != formset.proxy_warning]
        if getattr(shown, "shed_load", False):
            context["notices"] += early_refusals_advice(request, runtime.current())
        if request.method == "POST":
            shown = formset.rule if not form.errors else None
            shown = shown or str(_("Correct the errors above to see what this rule does."))
        if formset.mistakes:  # A fix replaces a whole line, so show each entry on its own.
            form.data = form.data.copy()
            for name in form.cleaned_data.keys() & {"paths", "exclude", "only_with"}:
                form.data[name] = "\n".join(form.cleaned_data[name])
        context |= {
            "summary": summary(shown, row.name if row else ""),
            "proxy_warning": formset.proxy_warning,
            "mistakes": formset.mistakes,
            "confirmed": request.POST.getlist("despite_path"),
            "routes": json.dumps(list({r.pattern: r.name for r in site_routes()}.items())),
        }
        return super().render_change_form(request, context, *args, **kwargs)

    def _activity(self, request: HttpRequest, row: models.Rule) -> dict[str, Any]:
        """What the page shows of a stored rule's traffic, as far as the user may see it."""
        context: dict[str, Any] = {"filled": Filling(request, row).rate}
        if request.user.has_perm("ratelimit_app.view_dashboard"):
            query = {"period": request.GET.get("period"), "rule": row.name}
            context |= {"figures": Figures(query, runtime.current()), "periods": PERIODS}
            context["learnt"] = learnt(row)
        if request.user.has_perm("ratelimit_app.reset_client"):
            context["locked_out"] = self._locked_out(row.name)
        return context

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        form.before = self.model.objects.get(pk=obj.pk).as_data() if change else None
        if change:
            models.Change.keep(obj)
        super().save_model(request, obj, form, change)

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        after = self.model.objects.get(pk=form.instance.pk).as_data()
        return rule_difference(form.before, after)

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
        preset = [] if change else presets.asked_for(request)
        if others := presets.companions(preset, rule.as_data()):
            import_file(write_file([], others).encode(), command="the admin's preset")
            names = ", ".join(other["name"] for other in others)
            self.message_user(request, _("These rules were added with it: %s.") % names)
        if preset and rule.mode is Mode.SHADOW:
            note = _("It is in shadow mode, so it refuses nobody until you enforce it.")
            self.message_user(request, note, messages.WARNING)

    def lift_lockouts(self, request: HttpRequest, pk: int) -> HttpResponse:
        may_reset = request.user.has_perm("ratelimit_app.reset_client")
        if not (may_reset and self.has_view_permission(request)):
            raise PermissionDenied
        row = get_object_or_404(models.Rule, pk=pk)
        try:
            count = resetting.lift_lockouts(row.name, runtime.up_to_date())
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
        formset_class: Any = inlineformset_factory(
            models.Rule, models.Limit, LimitForm, LimitFormSet, extra=0
        )
        if not form.is_valid():
            return HttpResponse(summary(_errors_in([form])))
        formset = formset_class(data, instance=form.instance, request=request)
        shown = formset.rule if formset.is_valid() else _errors_in(formset.forms)
        return HttpResponse(summary(shown, request.GET.get("stored", "")))


def _errors_in(forms: list[Any]) -> str:
    fields = (field for form in forms for field in form)
    return " ".join(f"{field.label}: {error}" for field in fields for error in field.errors)
