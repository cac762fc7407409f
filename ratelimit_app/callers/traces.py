"""Takes back the traces that authentication leaves on a request.

Reading the session adds `Vary: Cookie` to the response, and deletes a cookie that has expired. A
response must not change in this way because the limiter has asked who the caller is.
"""

from copy import copy
from functools import partial
from typing import Any

from django.http import HttpRequest
from django.utils.functional import SimpleLazyObject

_CSRF_COOKIE_IS_DUE = "CSRF_COOKIE_NEEDS_UPDATE"


class BeforeAuthentication:
    """A request as it is before anything has authenticated it."""

    def __init__(self, request: HttpRequest) -> None:
        self._state = vars(request)
        self._user = self._state.get("user")
        self._sets_csrf_cookie = request.META.get(_CSRF_COOKIE_IS_DUE, False)
        session = self._state.get("session")
        self._unread: Any = None
        if session is not None and getattr(session, "accessed", True) is False:
            # Reading a session drops its key if that is not valid. Without one, it changes nothing.
            self._unread = copy(session) if session.session_key else session

    def hide_reading(self) -> None:
        """Make the session count as unread until the site reads it, or asks for the user."""
        state = self._state
        session = state.get("session")
        if self._unread is None or session is None or not session.accessed or session.modified:
            return
        if session.session_key != self._unread.session_key:  # Its key was not valid.
            session = self._unread
            state["session"] = session
        session.accessed = False
        state.pop("_cached_user", None)
        if type(user := state.get("user")) is SimpleLazyObject:
            state["user"] = SimpleLazyObject(partial(_after_reading, session, user))

    def restore(self) -> None:
        """For a refusal: leave nothing that tells right credentials from wrong ones."""
        state = self._state
        state.pop("auth", None)
        if self._user is not None:
            state["user"] = self._user
        state["META"][_CSRF_COOKIE_IS_DUE] = self._sets_csrf_cookie
        self.hide_reading()


def _after_reading(session: Any, user: Any) -> Any:
    session.keys()
    return user
