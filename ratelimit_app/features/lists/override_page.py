"""The admin pages of overrides, and the client page's forms for overrides and entries."""

from copy import copy
from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models
from ratelimit_app.admin_base.editing import ClientRowsAdmin, VersionedForm
from ratelimit_app.admin_base.fields import LengthField, end_of, say_zone
from ratelimit_app.features.lists import overriding
from ratelimit_app.process import runtime
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.rule import BUILT_IN_TIERS

_LENGTHS = [
    (3600, _("1 hour")),
    (DAY, _("1 day")),
    (7 * DAY, _("1 week")),
    (30 * DAY, _("30 days")),
]


class OverrideForm(VersionedForm):
    """The form that edits an override's multiplier, tier and rules."""

    tier = forms.ChoiceField(label=_("Treat as tier"), required=False)
    rules = forms.MultipleChoiceField(
        label=_("On rules"),
        required=False,
        help_text=_(
            "If you choose none, the override applies to all of the client’s own limits, "
            "but not to login rules or to limits shared with other clients."
        ),
    )

    class Meta:
        model = models.Override
        fields = ["multiplier", "tier", "rules", "note"]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        fields: Any = self.fields
        tiers = [*models.Tier.objects.values_list("name", flat=True), *BUILT_IN_TIERS]
        rules = {*models.Rule.objects.values_list("name", flat=True), *self.instance.rules}
        fields["tier"].choices = [("", _("(keep current tier)")), *((name, name) for name in tiers)]
        fields["rules"].choices = [(name, name) for name in sorted(rules)]

    def clean(self) -> None:
        data = super().clean()
        if self.errors:
            return
        override = copy(self.instance)
        override.multiplier = data["multiplier"]
        override.tier = data["tier"]
        override.rules = data["rules"]
        for field, message in overriding.problems_of(override, runtime.up_to_date().rulebook):
            self.add_error(field, message)


class EditOverrideForm(OverrideForm):
    """The form that edits a saved override, and also its end."""

    length = LengthField(label=_("Or extend by"))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        say_zone(self.fields["ends"])

    def clean(self) -> None:
        ends = end_of(self, extends=True)
        super().clean()
        if not self.errors:
            self.cleaned_data["ends"] = ends


class QuickOverrideForm(OverrideForm):
    """The form on the client page that adds an override for a chosen duration."""

    seconds = forms.TypedChoiceField(label=_("Duration"), choices=_LENGTHS, coerce=int, initial=DAY)
    field_order = ["multiplier", "tier", "seconds"]


class QuickEntryForm(forms.Form):
    """The form on the client page that adds the client to the allow or deny list."""

    seconds = forms.TypedChoiceField(
        label=_("Duration"), choices=[*_LENGTHS, (0, _("Permanently"))], coerce=int, initial=DAY
    )
    note = forms.CharField(label=_("Note"), max_length=200, required=False)


class OverrideAdmin(ClientRowsAdmin):
    """The admin pages that list and edit overrides. Adding one redirects to the client search."""

    form = EditOverrideForm
    readonly_fields = ["who", "on_rules"]
    list_display = ["who", "multiplier", "tier", "on_rules", "ends", "in_force", "note"]
    search_fields = ["who", "note"]

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        self.message_user(request, _("Find the client first, then grant the override on its page."))
        return redirect(self.url_of("dashboard_client"))

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        if not self.has_change_permission(request, obj):
            return ["who", "multiplier", "tier", "on_rules", "ends", "note"]
        return ["who", "multiplier", "tier", "rules", "ends", "length", "note"]

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        listing = super().get_changelist_instance(request)
        rulebook = runtime.up_to_date().rulebook
        others = list(overriding.unexpired())
        for each in listing.result_list:
            each.effect = overriding.effect(each, rulebook, others)
        return listing

    def get_form(self, request: HttpRequest, obj: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self.has_change_permission(request, obj):
            kwargs["form"] = forms.ModelForm  # Nothing to edit, so no choices to fill.
        return super().get_form(request, obj, *args, **kwargs)

    @admin.display(description=_("On rules"))
    def on_rules(self, override: models.Override) -> str:
        return ", ".join(override.rules) or str(_("the client’s own limits"))

    @admin.display(description=_("In force"))
    def in_force(self, override: Any) -> Any:
        if override.ends <= timezone.now():
            return _("No: it has ended.")
        return in_words(override.effect)


def in_words(effect: overriding.Effect) -> Any:
    if not effect.replaced_on:
        return _("Yes.") if effect.changes else _("It changes none of the admin’s rules.")
    if not effect.changes:
        return _("No: a newer override replaces it.")
    return _("A newer override replaces it on %s.") % ", ".join(effect.replaced_on)
