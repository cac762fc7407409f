"""What the pages that edit rows share: no save silently undoes another."""

import re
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
from ratelimit_app.rules.rule import MAX_LIMITS
from ratelimit_app.rules.text import digest

VERSION = "version"
_ROWS = "limits"  # The prefix of a rule's limit rows in its form.
_ROW_FIELDS = ("tier", "rate", "burst", "algorithm", "concurrent", "overage")


def version_of(row: Any) -> str:
    """Changes with anything that the row's form shows."""
    stored = model_to_dict(row)
    for field in row._meta.many_to_many:
        stored[field.name] = sorted(str(each.pk) for each in stored[field.name])
    return digest(str([stored, row.as_data() if isinstance(row, models.Rule) else None]))


class HistoryLine(NamedTuple):
    """One line of a history."""

    at: datetime
    who: object
    text: str
    restore: str = ""  # The page that restores the version which it made.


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
    """For a rule or a tier that has come from a file: what an import will do with an edit."""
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
    """Refuses once to save over a change that was made since the form was opened."""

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
        rows = model.objects.using(alias := router.db_for_write(model))
        is_saving = connections[alias].in_atomic_block
        return (rows.select_for_update() if is_saving else rows).get(pk=self.instance.pk)


class EditingAdmin(BaseAdmin):
    """For a `VersionedForm`. It gives the form its request, and the page its version."""

    change_form_template = "admin/ratelimit_app/change_form.html"
    object_history_template = "admin/ratelimit_app/object_history.html"

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form: Any = super().get_form(request, *args, **kwargs)
        form.request = request  # Safe: Django builds a new form class for each request.
        return form

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        response: Any = super().history_view(request, object_id, extra_context)
        if context := getattr(response, "context_data", None):
            context["changes"] = self.happenings(request, context["object"])
        return response

    def happenings(self, request: HttpRequest, row: Any) -> list[HistoryLine]:
        """The row's history, newest first."""
        return list(logged(row).values())[::-1]

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if (row := kwargs.get("obj")) and row.pk:
            context[VERSION] = version_of(stored := type(row).objects.get(pk=row.pk))
            context["origin"] = isinstance(stored, Renamable) and origin_of(stored)
        return super().render_change_form(request, context, *args, **kwargs)


def with_current_rows(sent: Any, stored: list[str]) -> Any:
    """A rule's form, with its limit rows given the ids of those that are stored now.

    Another admin or an import may have replaced the rows, and Django would then refuse the form
    for an id that it does not show. A copy of the rule has no stored rows, and so no way to show
    a tick in "Delete"; there, ticked rows are left out.
    """
    total, initial = (sent.get(f"{_ROWS}-{name}_FORMS", "") for name in ("TOTAL", "INITIAL"))
    if not (total.isdecimal() and initial.isdecimal()) or int(total) > 2 * MAX_LIMITS:
        return sent
    numbers = range(int(total))
    is_copy = "_saveasnew" in sent
    if not is_copy and [sent.get(f"{_ROWS}-{n}-id") for n in numbers[: int(initial)]] == stored:
        return sent
    rows = [
        row
        for n in numbers
        if any((row := {f: sent.get(f"{_ROWS}-{n}-{f}", "") for f in _ROW_FIELDS}).values())
        and f"{_ROWS}-{n}-DELETE" not in sent
    ]
    ids = [] if is_copy else stored
    rows += [{"DELETE": "on"} for _ in ids[len(rows) :]]
    data = sent.copy()
    for name in [name for name in data if re.match(rf"{_ROWS}-\d", name)]:
        del data[name]
    for n, values in enumerate(rows):
        values["id"] = ids[n] if n < len(ids) else ""
        data.update({f"{_ROWS}-{n}-{name}": value for name, value in values.items()})
    data[f"{_ROWS}-TOTAL_FORMS"], data[f"{_ROWS}-INITIAL_FORMS"] = str(len(rows)), str(len(ids))
    return data


class ClientRowsAdmin(EditingAdmin):
    """For rows that are each about one client. A tenant's staff see those about their own."""

    is_open_to_tenants = True

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Support can see what it adds: Django's own "Recent actions" links to it."""
        is_support = request.user.has_perm("ratelimit_app.view_dashboard")
        may_view = super().has_view_permission(request, obj)
        return may_view or (
            is_support and request.user.has_perm(f"ratelimit_app.add_{self.opts.model_name}")
        )

    def get_queryset(self, request: HttpRequest) -> Any:
        rows, tenant = super().get_queryset(request), tenants.current()
        return rows.filter(client__startswith=scoped(tenant, "")) if tenant else rows
