"""Keeps a tenant's users and groups from being taken for the public schema's.

Our rows refer to users and groups by number, and each tenant has numbers of its own.
"""

from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.db.models.signals import m2m_changed, post_delete, pre_delete

from ratelimit_app.callers import tenants
from ratelimit_app.models.rules import Tier

_KEPT = "ratelimit_public_rows"


def watch() -> None:
    if not tenants.are_in_use():
        return
    for through in (Tier.users.through, Tier.groups.through):
        m2m_changed.connect(_refuse_tenants_members, through)
    for model in (get_user_model(), Group):
        pre_delete.connect(_keep_public_rows, model)
        post_delete.connect(_restore_public_rows, model)


def _refuse_tenants_members(sender: Any, action: str, **kwargs: Any) -> None:
    members = Group if sender is Tier.groups.through else get_user_model()
    if action.startswith("pre_") and tenants.owning(members):
        raise ValueError(
            "A tier's users and groups are those of the public schema. Put a tenant's user in a "
            "group that has the same name as one of the tier's, or use the user's admin page."
        )


def _keep_public_rows(sender: Any, instance: Any, using: str, **kwargs: Any) -> None:
    """Copy our rows that Django is about to delete. They refer to the public schema's row."""
    if not tenants.owning(sender):
        return
    relation: Any = Tier.groups if sender is Group else Tier.users
    referring = [(relation.through, relation.field.m2m_reverse_field_name())]
    referring += [
        (model, field.name)
        for model in apps.get_app_config("ratelimit_app").get_models()
        for field in model._meta.fields
        if field.related_model is sender
    ]
    vars(instance)[_KEPT] = [
        (model, list(model.objects.using(using).filter(**{field: instance.pk})))
        for model, field in referring
    ]


def _restore_public_rows(instance: Any, using: str, **kwargs: Any) -> None:
    for model, rows in vars(instance).pop(_KEPT, ()):
        if rows:
            model.objects.using(using).bulk_create(rows, ignore_conflicts=True)
