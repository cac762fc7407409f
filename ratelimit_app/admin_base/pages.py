"""Base classes for this app's admin pages."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from django import forms
from django.apps import apps
from django.contrib import admin
from django.contrib.admin.widgets import AutocompleteSelect, AutocompleteSelectMultiple
from django.contrib.auth import get_user_model
from django.core.exceptions import PermissionDenied
from django.db import models
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from ratelimit_app.admin_base.fields import UsersField
from ratelimit_app.admin_base.notices import notices
from ratelimit_app.callers import tenants
from ratelimit_app.process import runtime
from ratelimit_app.process.site import Runtime

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
    TabularInline = admin.TabularInline[Any, Any]
else:
    # django-unfold's templates work only with admin classes that inherit from its own.
    _theme = import_module("unfold.admin") if apps.is_installed("unfold") else admin
    ModelAdmin = _theme.ModelAdmin
    TabularInline = _theme.TabularInline


class BaseAdmin(ModelAdmin):
    """The base of all our pages. A tenant's staff change nothing, and see only some pages."""

    is_open_to_tenants = False
    # One labelled input, where the admin's own widget has two without labels.
    formfield_overrides = {
        models.DateTimeField: {
            "form_class": forms.DateTimeField,
            "widget": forms.DateTimeInput({"type": "datetime-local"}, "%Y-%m-%dT%H:%M"),
        }
    }

    class Media:
        css = {"all": ["ratelimit_app/admin.css"]}
        js = ["ratelimit_app/forms.js", "ratelimit_app/headings.js"]

    def is_closed(self) -> bool:
        return not self.is_open_to_tenants and bool(tenants.current())

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not self.is_closed() and super().has_view_permission(request, obj)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return not tenants.current() and super().has_add_permission(request)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not tenants.current() and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not tenants.current() and super().has_delete_permission(request, obj)

    def url_of(self, page: str, *args: Any) -> str:
        """The URL of one of this app's pages, such as `rule_change`, on the same admin site."""
        return reverse(f"admin:ratelimit_app_{page}", args=args, current_app=self.admin_site.name)

    def get_autocomplete_fields(self, request: HttpRequest) -> list[str]:
        """Autocomplete user fields if the site allows searching users; otherwise ask for names."""
        user_model = get_user_model()
        if not self.admin_site.is_registered(user_model):
            return []
        users = self.admin_site.get_model_admin(user_model)
        can_search = users.search_fields and users.has_view_permission(request)
        return list(self.raw_id_fields) if can_search else []

    def formfield_for_dbfield(self, db_field: Any, request: Any, **kwargs: Any) -> Any:
        if db_field.name in self.raw_id_fields and not self.get_autocomplete_fields(request):
            advice = _("Give usernames or e-mail addresses.")
            help_text = f"{kwargs.get('help_text', '')} {advice}"
            label = capfirst(db_field.verbose_name)
            return UsersField(many=db_field.many_to_many, label=label, help_text=help_text)
        if db_field.name in self.raw_id_fields:  # Unfold's default widget would ask for ids.
            widget = AutocompleteSelectMultiple if db_field.many_to_many else AutocompleteSelect
            kwargs["widget"] = widget(db_field, self.admin_site)
        return super().formfield_for_dbfield(db_field, request, **kwargs)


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
        """Check that the user may see the page, and return the runtime with the latest rules."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        return runtime.up_to_date()

    def page(self, request: HttpRequest, name: str, title: Any, context: Any) -> TemplateResponse:
        request.current_app = self.admin_site.name
        common = {"title": title, "notices": list(notices(request)), "tenant": tenants.current()}
        context = {**self.admin_site.each_context(request), **common, **context}
        return TemplateResponse(request, f"admin/ratelimit_app/dashboard/{name}.html", context)
