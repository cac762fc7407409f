"""Base classes for this app's admin pages."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth import get_user_model
from django.core.exceptions import PermissionDenied
from django.db import models
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.utils.translation import gettext_lazy as _

from ratelimit_app import runtime
from ratelimit_app.admin.notices import notices
from ratelimit_app.console import clients
from ratelimit_app.core.clients import scoped
from ratelimit_app.integrations import tenants
from ratelimit_app.runtime.process import Runtime


class SiteWideAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """The base of all our pages. Those about all tenants are closed to a tenant's staff."""

    is_open_to_tenants = False

    def is_closed(self) -> bool:
        return not self.is_open_to_tenants and bool(tenants.current())

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not self.is_closed() and super().has_view_permission(request, obj)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return not self.is_closed() and super().has_add_permission(request)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not self.is_closed() and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not self.is_closed() and super().has_delete_permission(request, obj)


class BaseAdmin(SiteWideAdmin):
    """A `ModelAdmin` with this app's stylesheet, date-time input and user search."""

    # One labelled input, where the admin's own widget has two without labels.
    formfield_overrides = {
        models.DateTimeField: {
            "form_class": forms.DateTimeField,
            "widget": forms.DateTimeInput({"type": "datetime-local"}, "%Y-%m-%dT%H:%M"),
        }
    }

    class Media:
        css = {"all": ["ratelimit_app/admin.css"]}

    def get_autocomplete_fields(self, request: HttpRequest) -> list[str]:
        """Autocomplete user fields if the site allows searching users; otherwise ask for the id."""
        user_model = get_user_model()
        if not self.admin_site.is_registered(user_model):
            return []
        users = self.admin_site.get_model_admin(user_model)
        can_search = users.search_fields and users.has_view_permission(request)
        return list(self.raw_id_fields) if can_search else []


class ClientRowsAdmin(BaseAdmin):
    """For rows that are each about one client. A tenant's staff get those about their own."""

    is_open_to_tenants = True

    def get_queryset(self, request: HttpRequest) -> models.QuerySet[Any]:
        rows, tenant = super().get_queryset(request), tenants.current()
        return rows.filter(client__startswith=scoped(tenant, "")) if tenant else rows


class ClientField(forms.CharField):
    """Takes a client's name or id, and gives its `Subject`."""

    def __init__(self, **kwargs: Any) -> None:
        help_text = _(
            "An organisation, API key or the like: its whole name, or an id such as "
            "<code>organisation:7</code>."
        )
        widget = forms.TextInput({"class": "vTextField", "aria-label": kwargs["label"]})
        super().__init__(help_text=help_text, widget=widget, **kwargs)

    def clean(self, value: Any) -> Any:
        try:
            return (text := super().clean(value)) and clients.one_client(text, runtime.up_to_date())
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None


def has_other_clients() -> bool:
    """Whether the site has any clients but its own users."""
    return len(runtime.current().kinds.by_name) > 1 or tenants.are_in_use()


class ConsoleAdmin(BaseAdmin):
    """The base of the read-only pages, which need the `view_dashboard` permission."""

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not self.is_closed() and request.user.has_perm("ratelimit_app.view_dashboard")

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    def runtime_for(self, request: HttpRequest) -> Runtime:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return runtime.up_to_date()

    def page(self, request: HttpRequest, name: str, title: Any, context: Any) -> TemplateResponse:
        request.current_app = self.admin_site.name
        common = {"title": title, "notices": list(notices(request)), "tenant": tenants.current()}
        context = {**self.admin_site.each_context(request), **common, **context}
        return TemplateResponse(request, f"admin/ratelimit_app/dashboard/{name}.html", context)
