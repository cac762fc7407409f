from django import forms
from django.contrib import admin
from rest_framework_api_key.admin import APIKeyModelAdmin

from project.shop.models import Organisation, OrganisationKey
from ratelimit_app.models import Tier


def plans() -> list[tuple[str, str]]:
    return [("", "(none)"), *Tier.objects.values_list("name", "name")]


class OrganisationForm(forms.ModelForm):
    """A plan is chosen from the tiers, so it cannot be mistyped."""

    plan = forms.ChoiceField(choices=plans, required=False)


admin.site.register(
    Organisation,
    form=OrganisationForm,
    list_display=["name", "plan"],
    filter_horizontal=["members"],
)
admin.site.register(OrganisationKey, APIKeyModelAdmin)
