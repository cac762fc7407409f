"""Turns the ORM's signals into markers, and has an edit published once it is committed."""

import contextlib
from collections.abc import Callable
from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.db import DatabaseError, transaction
from django.db.models.signals import m2m_changed, post_delete, post_save
from django.db.transaction import TransactionManagementError

from ratelimit_app import features
from ratelimit_app.callers import api_keys, oauth
from ratelimit_app.callers.members import groups_field
from ratelimit_app.callers.verified import has_expired
from ratelimit_app.conf import in_tests
from ratelimit_app.models.markers import Marker, Watched, revised
from ratelimit_app.models.rules import Tier
from ratelimit_app.process import runtime


def watch() -> None:
    revised.connect(_publish_on_commit)
    for model in apps.get_app_config("ratelimit_app").get_models():
        if issubclass(model, Watched):
            post_save.connect(_edited, model)
    memberships = [Tier.users.through, Tier.groups.through]
    if field := groups_field():
        memberships.append(field.remote_field.through)  # type: ignore[arg-type]
    for through in memberships:
        m2m_changed.connect(_members_changed, through)
    post_delete.connect(_members_changed, Group)
    for model in api_keys.models():
        post_save.connect(_credential_changed, model)
        post_delete.connect(_credential_deleted, model)
    if token := oauth.token_model():
        # A cached token holds its application and its user, whose fields may decide the tier.
        for model in (token, oauth.Applications().model, get_user_model()):
            post_save.connect(_credential_changed, model)
        post_delete.connect(_credential_deleted, token)
    for watch_deletions in features.functions("deletions", "watch"):
        watch_deletions()


def _publish_on_commit(name: str, using: str, **kwargs: Any) -> None:
    """Publish an edit at its commit. Changes of callers are frequent, and left to the keeper."""
    if name not in Marker.OF_CALLERS and not in_tests():
        with contextlib.suppress(TransactionManagementError):  # Commits are manual on this site.
            transaction.on_commit(_publish, using, robust=True)


def _publish() -> None:
    runtime.current().note_edit()


def _edited(sender: Any, using: str, **kwargs: Any) -> None:
    Marker.revise(sender.marker, using)


def _members_changed(using: str, action: str = "post_delete", **kwargs: Any) -> None:
    if action.startswith("post_"):
        _revise_on_commit(Marker.MEMBERS, using)


def _credential_changed(using: str, created: bool, update_fields: Any, **kwargs: Any) -> None:
    if not created and update_fields != {"last_login"}:
        _revise_on_commit(Marker.CREDENTIALS, using)


def _credential_deleted(instance: Any, using: str, **kwargs: Any) -> None:
    if not has_expired(instance):
        _revise_on_commit(Marker.CREDENTIALS, using)


def _revise_on_commit(name: str, using: str) -> None:
    """Change a marker after the commit, so that a site's sign-ups do not queue for its row."""
    write_on_commit(lambda: Marker.revise(name), using)


def write_on_commit(write: Callable[[], None], using: str) -> None:
    """Write to our tables once the site's own transaction is committed."""

    def try_to_write() -> None:
        with contextlib.suppress(DatabaseError):  # Our tables may not exist yet.
            write()

    try:
        transaction.on_commit(try_to_write, using)
    except TransactionManagementError:
        try_to_write()
