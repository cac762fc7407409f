"""The admin pages of named lists."""

from contextlib import suppress
from typing import Any

from django.contrib import admin, messages
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ratelimit_app.admin_base.editing import EditingAdmin
from ratelimit_app.features.address_lists import loading
from ratelimit_app.features.address_lists.form import ListForm
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.lists.networks import containing
from ratelimit_app.features.lists.parsing import read_networks
from ratelimit_app.features.lists.shutting_out import obstacles_to_deleting

_SHOWN = 20


class ListAdmin(EditingAdmin):
    """The admin pages for named lists."""

    form = ListForm
    list_display = ["name", "action", "tier", "last_load", "loaded_at", "ends", "in_force"]
    search_fields = ["name"]
    search_help_text = _("Give a name, or an address to find the lists that it is on.")

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).defer("networks")

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        found, has_repeats = super().get_search_results(request, queryset, search_term)
        networks = containing(search_term)
        with suppress(ValueError):  # The search is for a name.
            networks = networks or read_networks(search_term[:100])
        holding = [row.pk for row in queryset.all() if networks and row.among(networks)]
        return found | queryset.filter(pk__in=holding), has_repeats

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["name", "last_load", "loaded_at", "first_networks"] if obj else []

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        first = self.get_readonly_fields(request, obj) or ["name"]
        if obj and not self.has_change_permission(request, obj):
            return [*first, "action", "tier", "ends"]
        force = ["force"] if obj else []
        return [*first, "action", "tier", "addresses", "file", *force, "length", "ends"]

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if warning := loading.warning_about_end(obj, form.initial.get("ends")):
            self.message_user(request, warning, messages.WARNING)
        if not form.is_load:
            obj.save(update_fields=["action", "tier", "ends"])
            return
        obj.pk = loading.load(obj.name, form.networks, obj.action, obj.tier, obj.ends).pk
        obj.refresh_from_db()
        self.message_user(request, loading.last_load(obj))
        if form.left_out:
            self.message_user(request, form.left_out, messages.WARNING)

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        row = form.instance
        settings = [row.action, row.tier, row.ends and f"until {row.ends:%Y-%m-%d %H:%M %Z}"]
        loaded = loading.last_load(row) if form.is_load else ""
        return f"{' '.join(filter(None, settings))}. {loaded}".strip()

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        *rest, protected = super().get_deleted_objects(objs, request)
        own_access = _("Your own access: without this list you would be denied.")
        return *rest, [*protected, *obstacles_to_deleting(request, list(objs), str(own_access))]

    @admin.display(description=_("Size, and last change"), ordering="size")
    def last_load(self, row: AddressList) -> str:
        return loading.last_load(row)

    @admin.display(description=_("Begins with"))
    def first_networks(self, row: AddressList) -> str:
        first = row.networks.split(maxsplit=_SHOWN)[:_SHOWN]
        return ", ".join(first) + (", …" if row.size > _SHOWN else "")

    @admin.display(description=_("In force"))
    def in_force(self, row: AddressList) -> Any:
        return _("No: it has ended.") if row.ends and row.ends <= timezone.now() else _("Yes.")


def register(site: admin.AdminSite) -> None:
    site.register(AddressList, ListAdmin)
