"""The limit rows on a rule's page."""

from typing import Any

from django.http import HttpRequest

from ratelimit_app import models
from ratelimit_app.admin import presets
from ratelimit_app.admin.base import TabularInline
from ratelimit_app.admin.forms import LimitForm, LimitFormSet
from ratelimit_app.features.learning.pages import Filling


def preset_rules(request: HttpRequest) -> list[dict[str, Any]]:
    make = presets.PRESETS.get(request.GET.get("preset", ""))
    return make() if make else []


def preset_of(request: HttpRequest) -> dict[str, Any]:
    """The rule that fills in the form."""
    first = next(iter(preset_rules(request)), {})
    return first and first | {"name": presets.free_name(first["name"])}


class LimitInline(TabularInline):
    """The table of limit rows in a rule's form. It uses the rule's permissions."""

    model = models.Limit
    form = LimitForm
    formset = LimitFormSet
    template = "admin/ratelimit_app/rule/limits.html"
    table_template = TabularInline.template

    def get_extra(self, request: HttpRequest, obj: Any = None, **kwargs: Any) -> int:
        return len(Filling(request, obj).added if obj else preset_of(request).get("limits", [None]))

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return True  # Anyone who may open the rule's page may see its limits.

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm(f"ratelimit_app.{'change' if obj else 'add'}_rule")

    has_add_permission = has_delete_permission = has_change_permission
