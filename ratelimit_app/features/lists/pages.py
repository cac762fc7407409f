"""The admin pages of allow and deny entries."""

from typing import Any

from django.contrib import admin, messages
from django.http import HttpRequest
from django.utils import timezone
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from ratelimit_app.admin_base.editing import ClientRowsAdmin
from ratelimit_app.admin_base.pages import has_other_clients
from ratelimit_app.features.lists import conflicts, listing
from ratelimit_app.features.lists.entry_form import AccessForm
from ratelimit_app.features.lists.models import AccessEntry, Override
from ratelimit_app.features.lists.networks import containing
from ratelimit_app.features.lists.override_page import OverrideAdmin
from ratelimit_app.features.lists.shutting_out import obstacles_to_deleting

_NAMED = 5  # The most entries that one message names.


class AccessAdmin(ClientRowsAdmin):
    """The admin pages for the allow and deny list."""

    form = AccessForm
    list_display = ["target", "action", "note", "ends", "in_force"]
    list_filter = ["action"]
    list_select_related = ["user"]
    raw_id_fields = ["user"]

    def get_queryset(self, request: HttpRequest) -> Any:
        return listing.with_overruling(super().get_queryset(request))

    def get_search_fields(self, request: HttpRequest) -> list[str]:
        username = f"user__{request.user.USERNAME_FIELD}"  # type: ignore[union-attr]
        return ["network", "note", "who", "client", username]

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        """Search as usual. An address also finds the networks that it is in."""
        found, has_repeats = super().get_search_results(request, queryset, search_term)
        return found | queryset.filter(network__in=containing(search_term)), has_repeats

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        if obj and not self.has_change_permission(request, obj):
            return ["action", "target", "note", "ends"]
        other = ["other_client"] if has_other_clients() else []
        return ["action", "addresses", "user", *other, "note", "length", "ends"]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["target"] if obj and not self.has_change_permission(request, obj) else []

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        for field in ("network", "user", "client", "who"):
            setattr(obj, field, getattr(form.entries[0], field))
        entries = [obj, *form.entries[1:]]
        repeated = listing.put(entries)
        if len(entries) > max(1, repeated):
            n = len(entries) - repeated
            self.message_user(
                request, ngettext("%d entry was saved.", "%d entries were saved.", n) % n
            )
        if repeated:
            message = _("Already listed: %d. Any that would have ended sooner were extended.")
            self.message_user(request, message % repeated)
        if form.left_out:
            self.message_user(request, form.left_out, messages.WARNING)
        if longer := listing.outlasting(entries, form.cleaned_data["ends"]):
            self.message_user(request, " ".join(longer[:_NAMED]), messages.WARNING)
        if found := conflicts.conflicts_of(entries):
            self.message_user(request, conflicts.in_words(found), messages.WARNING)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        *rest, protected = super().get_deleted_objects(objs, request)
        own_access = _("Your own access: without this entry you would be denied.")
        return *rest, [*protected, *obstacles_to_deleting(request, list(objs), str(own_access))]

    @admin.display(description=_("Who"), ordering="network")
    def target(self, entry: AccessEntry) -> str:
        return entry.target

    @admin.display(description=_("In force"))
    def in_force(self, entry: Any) -> Any:
        if entry.ends and entry.ends <= timezone.now():
            return _("No: it has ended.")
        winner = entry.overruled_by and AccessEntry.objects.filter(pk=entry.overruled_by).first()
        if not winner:
            return _("Yes.")
        link = self.url_of("accessentry_change", winner.pk), conflicts.described(winner)
        return format_html('{} <a href="{}">{}</a>', _("No: overruled by"), *link)


def register(site: admin.AdminSite) -> None:
    site.register(AccessEntry, AccessAdmin)
    site.register(Override, OverrideAdmin)
