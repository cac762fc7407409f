"""Notes who is deleted, while their name and e-mail address can still be read."""

import os
from contextlib import suppress
from functools import cache, partial
from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.db import Error
from django.db.models.signals import post_delete, pre_delete

from ratelimit_app.callers import api_keys, oauth
from ratelimit_app.conf import in_tests
from ratelimit_app.features.history import erasing
from ratelimit_app.process import edits, exits

_MARKS = "ratelimit_marks"


def watch() -> None:
    """Listen for the deletion of users, API keys and OAuth clients.

    Django never uses its fast delete for these. A receiver would slow the deletes of other models.
    """
    watched = (get_user_model(), *api_keys.models(), *(k.model for k in oauth.kinds().values()))
    for model in apps.get_models():
        if issubclass(model, watched):  # A proxy model sends signals in its own name.
            pre_delete.connect(_gather, model)
            post_delete.connect(_note, model)


def _gather(instance: Any, origin: Any, **kwargs: Any) -> None:
    """Keep the row's marks on the origin of the delete, so that many rows make one note."""
    holder = instance if origin is None else origin
    vars(holder).setdefault(_MARKS, []).extend(erasing.marks_of(instance))


def _note(instance: Any, origin: Any, using: str, **kwargs: Any) -> None:
    if marks := vars(instance if origin is None else origin).pop(_MARKS, None):
        edits.write_on_commit(partial(erasing.note, marks), using)
        if not (in_tests() or exits.is_serving()):
            _erase_at_exit_of(os.getpid())


@cache
def _erase_at_exit_of(pid: int) -> None:
    """Have a script erase as it exits, because a site without requests has no keeper."""

    def erase() -> None:
        with suppress(Error):
            erasing.Eraser().run()

    exits.call_at_exit(erase)
