"""Base classes for the pages that edit rows. They keep one save from undoing another."""

from datetime import datetime
from typing import Any, NamedTuple

from django import forms
from django.contrib.admin.models import LogEntry
from django.contrib.contenttypes.models import ContentType
from django.db import connections, router
from django.db.models import Q
from django.forms import model_to_dict
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models
from ratelimit_app.admin_base.pages import BaseAdmin
from ratelimit_app.callers import tenants
from ratelimit_app.conf import read_config
from ratelimit_app.models.names import Renamable
from ratelimit_app.process.publication import tidied
from ratelimit_app.process.snapshot import site_of
from ratelimit_app.request.clients import scoped
from ratelimit_app.rules.text import digest
from ratelimit_app.rules.validation import RuleError

VERSION = "version"  # The hidden field that says which version of the row the form was opened on.


def version_of(row: Any) -> str:
    """A digest of everything that the row's form shows."""
    stored = model_to_dict(row)
    for field in row._meta.many_to_many:
        stored[field.name] = sorted(str(each.pk) for each in stored[field.name])
    return digest(str([stored, row.as_data() if isinstance(row, models.Rule) else None]))


class HistoryLine(NamedTuple):
    """One line of a history."""

    at: datetime
    who: object
    text: str
    restore: str = ""  # The URL that restores the version after this change.


def logged(row: Any, more: Any = ()) -> dict[int | None, HistoryLine]:
    """The row's entries in the admin's log, and those whose ids are in `more`. Oldest first."""
    about_row = Q(content_type=ContentType.objects.get_for_model(row), object_id=str(row.pk))
    own = LogEntry.objects.filter(about_row | Q(pk__in=more))
    return {
        entry.pk: HistoryLine(
            entry.action_time,
            entry.user,
            entry.get_change_message() or entry.get_action_flag_display(),
        )
        for entry in own.select_related("user").order_by("action_time", "pk")
    }


def origin_of(row: Any) -> str:
    """Say which file a rule or a tier came from, and what an import will do with an edit."""
    own = models.Imported.objects.filter(kind=row._meta.model_name, name=row.name)
    if (imported := own.exclude(file="").first()) is None:
        return ""
    data = row.as_data()
    if imported.data == (tidied(data, site_of(read_config())) if "limits" in data else data):
        text = _("This came from the file “%s”. If you change it here, change it there too.")
    else:
        text = _("This came from the file “%s”, and has been edited since.")
    effect = _("An edit here stays until the file changes it too; then the import stops.")
    return f"{text % imported.file} {effect}"


class VersionedForm(forms.ModelForm):  # type: ignore[type-arg]
    """A form that refuses, once, to save over a change that was made since it was opened."""

    request: HttpRequest

    def clean(self) -> Any:
        sent = self.data.get(VERSION)
        if sent and self.instance.pk and sent != version_of(self._stored()):
            message = _(
                "Someone has changed this since you opened it, so nothing was saved. What you "
                "typed is still here. Look at the stored version in another tab, or save again to "
                "replace it."
            )
            self.add_error(None, message)
        elif sent and not self.instance.pk and "_saveasnew" not in self.data:
            message = _(
                "Someone has deleted this since you opened it, so nothing was saved. What you "
                "typed is still here. Save again to bring it back."
            )
            self.add_error(None, message)
        return super().clean()

    def _stored(self) -> Any:
        model = type(self.instance)
        alias = router.db_for_write(model)
        rows = model.objects.using(alias)
        is_saving = connections[alias].in_atomic_block
        return (rows.select_for_update() if is_saving else rows).get(pk=self.instance.pk)


class NamedForm(VersionedForm):
    """The base of the forms of rules and tiers."""

    def clean(self) -> Any:
        """Refuse a name that differs from another only in case. MySQL takes the two for one."""
        name = self.cleaned_data.get("name")
        if name and "name" in self.changed_data:
            others = type(self.instance).objects.exclude(pk=self.instance.pk)
            if alike := others.filter(name__iexact=name).exclude(name=name).first():
                self.add_error("name", _("“%s” exists already, and differs only in case.") % alike)
        return super().clean()

    def add_problems(self, error: RuleError) -> None:
        for problem in error.problems:
            # A field that Django has refused already would be reported again, as missing.
            if problem.field not in self.errors:
                self.add_error(problem.field, problem.message)


class EditingAdmin(BaseAdmin):
    """The admin for a `VersionedForm`. It gives the form its request, and the page its version."""

    change_form_template = "admin/ratelimit_app/change_form.html"
    object_history_template = "admin/ratelimit_app/object_history.html"

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form: Any = super().get_form(request, *args, **kwargs)
        form.request = request  # Safe: Django builds a new form class for each request.
        return form

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        response: Any = super().history_view(request, object_id, extra_context)
        if context := getattr(response, "context_data", None):
            context["changes"] = self.history_of(request, context["object"])
        return response

    def history_of(self, request: HttpRequest, row: Any) -> list[HistoryLine]:
        """The row's history, newest first."""
        return list(logged(row).values())[::-1]

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        # A name that is left out would be filled in by the site's context processors.
        context |= {VERSION: "", "origin": ""}
        if (row := kwargs.get("obj")) and row.pk:
            stored = type(row).objects.get(pk=row.pk)
            context[VERSION] = version_of(stored)
            context["origin"] = isinstance(stored, Renamable) and origin_of(stored)
        return super().render_change_form(request, context, *args, **kwargs)


class ClientRowsAdmin(EditingAdmin):
    """The admin for rows about one client each. A tenant's staff see those of their clients."""

    is_open_to_tenants = True

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Support staff may see the rows that they may add, since "Recent actions" links there."""
        is_support = request.user.has_perm("ratelimit_app.view_dashboard")
        may_view = super().has_view_permission(request, obj)
        return may_view or (
            is_support and request.user.has_perm(f"ratelimit_app.add_{self.opts.model_name}")
        )

    def get_queryset(self, request: HttpRequest) -> Any:
        rows = super().get_queryset(request)
        tenant = tenants.current()
        return rows.filter(client__startswith=scoped(tenant, "")) if tenant else rows
