"""Turns the ORM's signals into markers, which the workers poll."""

import contextlib
from typing import Any

from django.apps import apps
from django.contrib.auth.models import Group
from django.db import DatabaseError, transaction
from django.db.models.signals import m2m_changed, post_delete, post_save

from ratelimit_app.callers.members import groups_field
from ratelimit_app.models.markers import Marker, Watched
from ratelimit_app.models.rules import Tier


def watch() -> None:
    for model in apps.get_app_config("ratelimit_app").get_models():
        if issubclass(model, Watched):
            post_save.connect(_edited, model)
    memberships = [Tier.users.through, Tier.groups.through]
    if field := groups_field():
        memberships.append(field.remote_field.through)  # type: ignore[arg-type]
    for through in memberships:
        m2m_changed.connect(_members_changed, through)
    post_delete.connect(_members_changed, Group)


def _edited(sender: Any, using: str, **kwargs: Any) -> None:
    Marker.revise(sender.marker, using)


def _members_changed(using: str, action: str = "post_delete", **kwargs: Any) -> None:
    # After the commit, so that a site's sign-ups do not queue for the marker's row.
    if action.startswith("post_"):
        transaction.on_commit(_revise_members, using)


def _revise_members() -> None:
    with contextlib.suppress(DatabaseError):  # Our tables may not exist yet.
        Marker.revise(Marker.MEMBERS)
