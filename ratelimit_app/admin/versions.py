"""A rule's history, the list of deleted rules, and restoring a version."""

from typing import Any

from django.contrib.admin.models import LogEntry
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Max
from django.http import Http404, HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from ratelimit_app import models
from ratelimit_app.admin_base.editing import EditingAdmin, HistoryLine, logged
from ratelimit_app.models.database import primary
from ratelimit_app.transfer.difference import Data, difference

RESTORE = "restore"  # The link's parameter, and then the form's field, that has a version's id.
_DELETED_SHOWN = 200


def version_asked_for(request: HttpRequest, row: models.Rule | None) -> models.Change | None:
    """The version that the link names. With no `row`, it is a version of a deleted rule."""
    if request.method != "GET" or RESTORE not in request.GET:
        return None
    if found := _version(request.GET[RESTORE], row):
        return found
    raise Http404(_("There is no such version."))


def _version(asked: str, row: models.Rule | None) -> models.Change | None:
    versions = row.changes.all() if row and row.pk else models.Change.of_deleted_rules()
    return versions.filter(pk=asked[:18], data__isnull=False).first() if asked.isdecimal() else None


def _whole_rule(data: Data | None) -> str:
    _heading, *lines = difference("rule", None, data)
    return "\n".join([_("The rule was:"), *lines])


class VersionsAdmin(EditingAdmin):
    """The history pages of `RuleAdmin`. Each change that the admin logs keeps a version."""

    def get_urls(self) -> list[URLPattern]:
        deleted = self.admin_site.admin_view(self.deleted_view)
        return [path("deleted/", deleted, name="ratelimit_app_rule_deleted"), *super().get_urls()]

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        version = _version(request.POST.get(RESTORE, ""), obj)
        super().save_model(request, obj, form, change)
        if version:
            version.hand_over_to(obj)

    def delete_model(self, request: HttpRequest, obj: Any) -> None:
        # Django has logged the deletion just before.
        models.Change.delete_rule(obj, logged=next(reversed(logged(obj)), None))

    def delete_queryset(self, request: HttpRequest, queryset: Any) -> None:
        with transaction.atomic(primary()):
            for row in queryset:
                self.delete_model(request, row)

    def log_addition(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        entry = super().log_addition(request, obj, message)
        models.Change.keep(obj, logged=entry.pk)
        return entry

    def log_change(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        entry = super().log_change(request, obj, message)
        models.Change.keep(obj, logged=entry.pk)
        return entry

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        of_deleted = models.Change.of_deleted_rules()
        last = object_id.isdecimal() and of_deleted.filter(rule_id=object_id[:18]).last()
        if not (last and last.data):
            return super().history_view(request, object_id, extra_context)
        row = models.Rule(pk=last.rule_id, name=last.data["name"])
        changes = self.history_of(request, row)
        context = {"object": row, "changes": changes, "module_name": _("Rules")}
        title = _("History of the deleted rule %s") % row.name
        return self.page(request, self.object_history_template, title, context)

    def history_of(self, request: HttpRequest, row: Any) -> list[HistoryLine]:
        if row._state.adding:  # It has been deleted, so restoring it adds a rule.
            page = self.url_of("rule_add")
            may_restore = self.has_add_permission(request)
            present = None
        else:
            page = self.url_of("rule_change", row.pk)
            may_restore = self.has_change_permission(request)
            present = row.as_data()
        changes = models.Change.objects.filter(rule_id=row.pk).order_by("pk")
        by_entry = logged(row, changes.exclude(logged=None).values("logged"))
        unlogged = []
        for change in changes:
            can_restore = may_restore and change.data not in (None, present)
            link = f"{page}?{RESTORE}={change.pk}" if can_restore else ""
            if change.logged in by_entry:
                by_entry[change.logged] = by_entry[change.logged]._replace(restore=link)
            else:
                text = change.text or _whole_rule(change.data)
                unlogged.append(HistoryLine(change.at, change.command, text, link))
        return sorted([*by_entry.values(), *unlogged], key=lambda line: line.at)[::-1]

    def deleted_view(self, request: HttpRequest) -> HttpResponse:
        by_rule = models.Change.of_deleted_rules().order_by().values("rule_id")
        last_ids = by_rule.annotate(last=Max("pk")).values_list("last", flat=True)
        latest = sorted(last_ids)[-_DELETED_SHOWN:]
        deleted = models.Change.objects.filter(pk__in=latest, data__isnull=False).order_by("-pk")
        entries = LogEntry.objects.filter(pk__in=deleted.values("logged")).select_related("user")
        users = {entry.pk: entry.user for entry in entries}
        rows = [(change, users.get(change.logged or 0, change.command)) for change in deleted]
        context = {"deleted": rows, "may_restore": self.has_add_permission(request)}
        context |= {"notices": [], "tenant": ""}
        template = "admin/ratelimit_app/rule/deleted.html"
        return self.page(request, template, _("Deleted rules"), context)

    def page(self, request: HttpRequest, template: Any, title: str, context: Data) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        request.current_app = self.admin_site.name
        common = {**self.admin_site.each_context(request), "title": title, "opts": self.opts}
        return TemplateResponse(request, template, common | context)
