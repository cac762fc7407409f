"""The allow and deny list."""

from typing import Any

from django.contrib import admin, messages
from django.db.models import Max, QuerySet
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.utils import timezone
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from ratelimit_app.admin.base import has_other_clients
from ratelimit_app.admin.editing import ClientRowsAdmin
from ratelimit_app.features.lists import conflicts, listing
from ratelimit_app.features.lists.entries import Verdict
from ratelimit_app.features.lists.entry_form import AccessForm, shuts_out
from ratelimit_app.features.lists.models import AccessEntry
from ratelimit_app.features.lists.networks import containing

_NAMED = 20  # Of the entries that a message is about.
_SHUTS_OUT = _("Your own access: without this entry you would be denied.")


class AccessAdmin(ClientRowsAdmin):
    """The admin pages for the allow and deny list."""

    form = AccessForm
    actions = ["delete_selected"]
    list_display = ["target", "action", "note", "ends", "in_force"]
    list_filter = ["action"]
    list_select_related = ["user"]
    raw_id_fields = ["user"]

    class Media:
        js = ["ratelimit_app/entries.js"]

    def get_queryset(self, request: HttpRequest) -> Any:
        return listing.with_overruling(super().get_queryset(request))

    def get_search_fields(self, request: HttpRequest) -> list[str]:
        username = f"user__{request.user.USERNAME_FIELD}"  # type: ignore[union-attr]
        return ["network", "note", "who", "client", username]

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        """An address also finds the networks that it is in."""
        found, has_repeats = super().get_search_results(request, queryset, search_term)
        return found | queryset.filter(network__in=containing(search_term)), has_repeats

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        if obj and not self.has_change_permission(request, obj):
            return ["action", "target", "note", "ends"]
        other = ["other_client"] if has_other_clients() else []
        return ["action", "addresses", "file", "user", *other, "note", "length", "ends"]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["target"] if obj and not self.has_change_permission(request, obj) else []

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        first = form.entries[0]
        obj.network, obj.user, obj.client, obj.who = (
            first.network,
            first.user,
            first.client,
            first.who,
        )
        entries = [obj, *form.entries[1:]]
        obj.is_from_list = first.is_from_list  # An entry that is edited is no longer a list's.
        repeated = listing.put(entries)
        if len(entries) > max(1, repeated):
            n = len(entries) - repeated
            self.message_user(
                request, ngettext("%d entry was saved.", "%d entries were saved.", n) % n
            )
        if repeated:
            message = _("Already listed: %d. Any that would have ended sooner were extended.")
            self.message_user(request, message % repeated)
        if left_out := form.left_out:
            message = _(
                "Left out, because they hold private addresses or this site’s proxies: %s. "
                "To deny one all the same, add it alone."
            )
            named = ", ".join(left_out[:_NAMED]) + (", …" if left_out[_NAMED:] else "")
            self.message_user(request, message % named, messages.WARNING)
        if found := conflicts.conflicts_of(entries):
            self.message_user(request, conflicts.in_words(found), messages.WARNING)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        *rest, protected = super().get_deleted_objects(objs, request)
        is_needed = shuts_out(request, [], [entry.pk for entry in objs])
        return *rest, [*protected, *([str(_SHUTS_OUT)] if is_needed else [])]

    @admin.action(description=_("Delete selected entries"), permissions=["delete"])
    def delete_selected(self, request: HttpRequest, entries: QuerySet[AccessEntry]) -> Any:
        """Django's own sends each entry's id back, and so fails at over 1,000."""
        is_confirmed, newest = "post" in request.POST, request.POST.get("newest", "")
        if newest.isdecimal():  # Not those that were added after the question was asked.
            entries = entries.filter(pk__lte=int(newest))
        allowing = set(entries.filter(action=Verdict.ALLOW).values_list("pk", flat=True))
        count, is_needed = entries.count(), shuts_out(request, [], allowing)
        if is_confirmed and not is_needed:
            self.log_deletions(request, entries)
            pks = list(entries.values_list("pk", flat=True))
            listing.delete(pks)
            message = ngettext("%d entry was deleted.", "%d entries were deleted.", len(pks))
            self.message_user(request, message % len(pks))
            return None
        context = {
            **self.admin_site.each_context(request),
            "title": _("Delete entries"),
            "problem": _SHUTS_OUT if is_needed else "",
            "count": count,
            "named": entries[:_NAMED],
            "more": max(0, count - _NAMED),
            "newest": entries.aggregate(newest=Max("pk"))["newest"],
            "selected": request.POST.getlist("_selected_action"),
            "across": request.POST.get("select_across", "0"),
        }
        request.current_app = self.admin_site.name
        return TemplateResponse(request, "admin/ratelimit_app/delete_entries.html", context)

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
