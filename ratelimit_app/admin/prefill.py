"""What a link fills in on a rule's form: a preset, an earlier version, or a suggested rate."""

from django.db.models import Model
from django.http import HttpRequest

from ratelimit_app import models
from ratelimit_app.admin import presets
from ratelimit_app.admin.versions import version_asked_for
from ratelimit_app.features.learning.pages import Filling
from ratelimit_app.transfer.difference import Data


def rule_asked_for(request: HttpRequest, row: models.Rule | None) -> Data:
    """The version or, for a new rule, the preset that the link names. Empty if it names none."""
    if version := version_asked_for(request, row):
        return version.data or {}
    return {} if row else next(iter(presets.asked_for(request)), {})


def fields_asked_for(request: HttpRequest, row: models.Rule) -> Data:
    """The values to show in place of a stored rule's own fields."""
    version = rule_asked_for(request, row)
    return version and _with_defaults(models.Rule, version)


def rows_asked_for(
    request: HttpRequest, row: models.Rule | None
) -> tuple[dict[int, Data], list[Data]]:
    """The values to show in place of stored limit rows, by the row's number, and rows to add."""
    if row is None or row.pk is None:
        return {}, rule_asked_for(request, None).get("limits", [{}])
    if version := rule_asked_for(request, row):
        stored = row.limits.count()
        limits = [_with_defaults(models.Limit, limit) for limit in version["limits"]]
        limits += [{"DELETE": True}] * (stored - len(limits))
        return dict(enumerate(limits[:stored])), limits[stored:]
    filling = Filling(request, row)
    return filling.changed, filling.added


def _with_defaults(model: type[Model], data: Data) -> Data:
    """Every field, so that one which a version lacks goes back to its default."""
    fields = (f for f in model._meta.fields if f.editable and not (f.primary_key or f.is_relation))
    return {field.name: data.get(field.name, field.get_default()) for field in fields}
