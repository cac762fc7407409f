"""The tier list and the tier's page."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Count, QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.safestring import SafeString
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models
from ratelimit_app.admin.base import BaseAdmin, has_other_clients
from ratelimit_app.admin.forms import TierForm

_MEMBERS_LISTED = 100


class PlacingForm(forms.Form):
    """The form on the client page that puts the client in a tier."""

    assigned = forms.ModelChoiceField(
        models.Tier.objects.all(),
        label=_("Member of"),
        to_field_name="name",
        required=False,
        empty_label=_("(none)"),
    )


class TierAdmin(BaseAdmin):
    """The admin pages for tiers. A tier that has limit rows cannot be deleted."""

    form = TierForm
    list_display = ["name", "rank", "group_names", "single_users"]
    search_fields = ["name"]
    filter_horizontal = ["groups"]
    raw_id_fields = ["users"]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["other_members"] if has_other_clients() else []

    def get_queryset(self, request: HttpRequest) -> QuerySet[models.Tier]:
        tiers = super().get_queryset(request).prefetch_related("groups")
        return tiers.annotate(user_count=Count("users"))  # type: ignore[no-any-return]

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        *rest, protected = super().get_deleted_objects(objs, request)
        rules = models.Rule.objects.filter(limits__tier__in=[tier.name for tier in objs]).distinct()
        return *rest, [*protected, *(_("Limits in rule “%s”") % rule.name for rule in rules)]

    @admin.display(description=_("Groups"))
    def group_names(self, tier: models.Tier) -> str:
        return ", ".join(group.name for group in tier.groups.all())

    @admin.display(description=_("Single users"), ordering="user_count")
    def single_users(self, tier: Any) -> int:
        return int(tier.user_count)

    @admin.display(description=_("Other members"))
    def other_members(self, tier: models.Tier) -> SafeString:
        page = reverse("admin:ratelimit_app_dashboard_client", current_app=self.admin_site.name)
        members = tier.members.all() if tier.pk else models.Member.objects.none()
        links = ((page, urlencode({"id": m.client}), m) for m in members[:_MEMBERS_LISTED])
        more = max(0, members.count() - _MEMBERS_LISTED)
        return format_html(
            '{} {} <a href="{}">{}</a>',
            format_html_join("", '<div><a href="{}?{}">{}</a></div>', links),
            _("And %d more.") % more if more else "",
            page,
            _("To add or remove an organisation, API key or the like, find its page."),
        )
