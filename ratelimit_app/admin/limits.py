"""The limit rows on a rule's page."""

from typing import Any

from django.http import HttpRequest

from ratelimit_app import models
from ratelimit_app.admin import presets, versions
from ratelimit_app.admin.forms import LimitForm, LimitFormSet
from ratelimit_app.admin_base.pages import TabularInline
from ratelimit_app.features.learning.pages import Filling


def preset_rules(request: HttpRequest) -> list[dict[str, Any]]:
    make = presets.PRESETS.get(request.GET.get("preset", ""))
    return make() if make else []


def preset_of(request: HttpRequest) -> dict[str, Any]:
    """What fills in the form of a new rule: a preset, or a version of a deleted rule."""
    version = versions.version_asked_for(request, None)
    first: Any = version.data if version else next(iter(preset_rules(request)), {})
    return first and first | {"name": presets.free_name(first["name"])}  # type: ignore[no-any-return]


def rows_to_show(request: HttpRequest, row: models.Rule | None) -> versions.RestoredLimits:
    """What a preset, a version or a suggested rate puts in the form's limit rows."""
    if row is None or row.pk is None:
        return versions.RestoredLimits({}, preset_of(request).get("limits", [{}]))
    if version := versions.version_asked_for(request, row):
        return versions.rows_of(version.data or {}, row.limits.count())
    filling = Filling(request, row)
    return versions.RestoredLimits(filling.changed, filling.added)


class LimitInline(TabularInline):
    """The table of limit rows in a rule's form. It uses the rule's permissions."""

    model = models.Limit
    form = LimitForm
    formset = LimitFormSet
    template = "admin/ratelimit_app/rule/limits.html"
    table_template = TabularInline.template

    def get_extra(self, request: HttpRequest, obj: Any = None, **kwargs: Any) -> int:
        return len(rows_to_show(request, obj).added)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return True  # Anyone who may open the rule's page may see its limits.

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm(f"ratelimit_app.{'change' if obj else 'add'}_rule")

    has_add_permission = has_delete_permission = has_change_permission
