"""Passes Django's login signals to the request that they concern."""

from typing import Any

from django.contrib.auth.signals import user_logged_in, user_login_failed

from ratelimit_app.features.logins.steps import LoginAttempt, current_attempt
from ratelimit_app.frameworks.django.visit import open_visit


def watch() -> None:
    user_login_failed.connect(_failed)
    user_logged_in.connect(_succeeded)


def _attempt_of(request: Any) -> LoginAttempt | None:
    # The visit may have no attempt yet: a rule that needs the user is applied after authentication.
    visit = open_visit(request)
    return visit.login_attempt() if visit else current_attempt()


def _failed(request: Any = None, **kwargs: Any) -> None:
    if attempt := _attempt_of(request):
        attempt.note_failure()


def _succeeded(user: Any, request: Any = None, **kwargs: Any) -> None:
    if attempt := _attempt_of(request):
        attempt.note_login(user)
