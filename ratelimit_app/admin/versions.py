"""A rule's history, restoring a version of it, and where a rule or tier has come from."""

from typing import Any, NamedTuple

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

RESTORE = (
    "restore"  # In the query, and then in the form: the id of the version that fills in the form.
)
_DELETED_SHOWN = 200


def version_asked_for(request: HttpRequest, row: models.Rule | None) -> models.Change | None:
    """For the form of a new rule, that is a version of a deleted one."""
    if request.method != "GET" or RESTORE not in request.GET:
        return None
    if found := _version(request.GET[RESTORE], row):
        return found
    raise Http404(_("There is no such version."))


def _version(asked: str, row: models.Rule | None) -> models.Change | None:
    versions = row.changes.all() if row and row.pk else models.Change.of_deleted_rules()
    return versions.filter(pk=asked[:18], data__isnull=False).first() if asked.isdecimal() else None


def fields_of(version: Data) -> Data:
    """Every field, so that what the version lacks goes back to its default."""
    fields = (f for f in models.Rule._meta.fields if f.editable and not f.primary_key)
    return {field.name: version.get(field.name, field.get_default()) for field in fields}


class RestoredLimits(NamedTuple):
    """What to show in a form's limit rows, in place of the stored ones."""

    changed: dict[int, Data]  # By the row's number.
    added: list[Data]


def rows_of(version: Data, stored: int) -> RestoredLimits:
    fields = (f for f in models.Limit._meta.fields if not (f.primary_key or f.is_relation))
    blank = {field.name: field.get_default() for field in fields}
    rows = [blank | row for row in version["limits"]]
    changed = [*rows, *[{"DELETE": True}] * stored][:stored]
    return RestoredLimits(dict(enumerate(changed)), rows[stored:])


class VersionsAdmin(EditingAdmin):
    """The history's part of `RuleAdmin`. Each change that the admin logs keeps a version."""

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
        last = (
            object_id.isdecimal()
            and models.Change.of_deleted_rules().filter(rule_id=object_id[:18]).last()
        )
        if not (last and last.data):
            return super().history_view(request, object_id, extra_context)
        row = models.Rule(pk=last.rule_id, name=last.data["name"])
        context = {
            "object": row,
            "changes": self.happenings(request, row),
            "module_name": _("Rules"),
        }
        title = _("History of the deleted rule %s") % row.name
        return self._page(request, self.object_history_template, title, context)

    def happenings(self, request: HttpRequest, row: Any) -> list[HistoryLine]:
        is_deleted = row._state.adding
        page = self.url_of("rule_add") if is_deleted else self.url_of("rule_change", row.pk)
        now = None if is_deleted else row.as_data()
        may = (
            self.has_add_permission(request) if is_deleted else self.has_change_permission(request)
        )
        changes = models.Change.objects.filter(rule_id=row.pk).order_by("pk")
        by_entry = logged(row, changes.exclude(logged=None).values("logged"))
        others = []
        for change in changes:
            link = f"{page}?{RESTORE}={change.pk}" if may and change.data not in (None, now) else ""
            if change.logged in by_entry:
                by_entry[change.logged] = by_entry[change.logged]._replace(restore=link)
            else:
                whole = (
                    "\n".join([_("The rule was:"), *difference("rule", None, change.data)[1:]])
                    if not change.text
                    else ""
                )
                others.append(HistoryLine(change.at, change.command, change.text or whole, link))
        return sorted([*by_entry.values(), *others], key=lambda each: each.at)[::-1]

    def deleted_view(self, request: HttpRequest) -> HttpResponse:
        last = (
            models.Change.of_deleted_rules().order_by().values("rule_id").annotate(last=Max("pk"))
        )
        latest = sorted(last.values_list("last", flat=True))[-_DELETED_SHOWN:]
        deleted = models.Change.objects.filter(pk__in=latest, data__isnull=False).order_by("-pk")
        entries = LogEntry.objects.filter(pk__in=deleted.values("logged")).select_related("user")
        users = {entry.pk: entry.user for entry in entries}
        rows = [(change, users.get(change.logged or 0, change.command)) for change in deleted]
        context = {"deleted": rows, "may_restore": self.has_add_permission(request)}
        template = "admin/ratelimit_app/rule/deleted.html"
        return self._page(request, template, _("Deleted rules"), context)

    def _page(self, request: HttpRequest, template: Any, title: str, context: Data) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        request.current_app = self.admin_site.name
        common = {**self.admin_site.each_context(request), "title": title, "opts": self.opts}
        return TemplateResponse(request, template, common | context)
