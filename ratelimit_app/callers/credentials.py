"""What a request's credentials prove. Nothing is believed until something has verified it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import SimpleLazyObject

from ratelimit_app.callers import api_keys, drf, oauth, signs
from ratelimit_app.callers.directory import Directory
from ratelimit_app.callers.ninja import is_ninja_request
from ratelimit_app.callers.verified import Reread
from ratelimit_app.request.events import Credentials

_NOBODY = ("", "anon", "anonymous", "guest", "public")  # What optional authentication returns.
_ID_CLAIMS = ("sub", "user_id", "client_id", "id")

# A model, a secret, the function that verifies the secret, and the one that reads its row again.
_Presented = tuple[Any, str, Callable[[], Any], Reread]


def proven(request: HttpRequest, directory: Directory) -> tuple[Any, Any]:
    """The request's user and its credential. Either may be None. It may block."""
    credential = vars(request).get("auth")  # DRF and Ninja set it once they have authenticated.
    if credential is None and (api_keys.models() or oauth.token_model()):
        credential = _verified(request, directory)
    if is_user(credential):
        return credential, credential
    return signed_in(request) or _user_of(credential, directory), credential


def owner_of(credential: Any, request: HttpRequest) -> Any:
    """Whom a credential with no user stands for: a row, some text, or None if it does not say."""
    if credential is None or isinstance(credential, Model):
        return oauth.application_of(credential) or credential
    match = request.resolver_match
    if not (is_ninja_request(request) or (match and drf.is_api_view(match.func))):
        return None  # Other code has set `request.auth`, perhaps to something unverified.
    read = credential.get if isinstance(credential, Mapping) else partial(_attribute, credential)
    for value in (credential, *map(read, _ID_CLAIMS)):
        if isinstance(value, str | int | UUID) and not isinstance(value, bool):
            return None if str(value).lower() in _NOBODY else str(value)
    return None


def are_bad(request: HttpRequest, directory: Directory) -> bool:
    """Whether the request has an API key or an access token, and none is valid. It may block."""
    if vars(request).get("auth") is not None or not any(_presented(request)):
        return False
    return _verified(request, directory) is None


def signed_in(request: HttpRequest) -> Any:
    user = getattr(request, "user", None)
    try:
        return user if getattr(user, "is_authenticated", False) else None
    except Exception:  # The session's database or cache is down; a view without it still works.
        return None


def already_signed_in(request: HttpRequest) -> Any:
    """The user that DRF, Ninja or the view has found. Unlike `signed_in`, it runs no query."""
    found = map(vars(request).get, ("auth", "user", "_cached_user"))
    return next((u for u in found if type(u) is not SimpleLazyObject and is_user(u)), None)


def shown(request: HttpRequest) -> Credentials:
    """Whether a request that counts as anonymous had credentials, and if they were verified."""
    state = vars(request)
    if "auth" not in state:
        return Credentials.UNCHECKED if signs.tokens(request) else Credentials.NONE
    is_nobody = state["auth"] is None or (
        type(state["auth"]) is str and state["auth"].lower() in _NOBODY
    )
    return Credentials.NONE if is_nobody else Credentials.VERIFIED


def is_user(value: object) -> bool:
    return getattr(value, "is_authenticated", False) is True


def can_hold(value: object) -> bool:
    """Whether this can have credentials of its own: a user, an API key or an application."""
    return is_user(value) or isinstance(value, api_keys.models()) or oauth.is_application(value)


def _user_of(credential: Any, directory: Directory) -> Any:
    """The user of a token. A key, an application or the like is a client, whoever owns it."""
    if credential is None or directory.kinds.id_of(credential):
        return None
    user = _attribute(credential, "user")
    return user if is_user(user) else None


def _attribute(credential: Any, name: str) -> Any:
    with suppress(Exception):  # It may be a relation, and the database may be down.
        return getattr(credential, name, None)
    return None


def _verified(request: HttpRequest, directory: Directory) -> Any:
    """The request's valid API key or access token. The view checks these without telling us."""
    with suppress(Exception):  # The view will meet the same failure, and answer for it.
        for presented in _presented(request):
            if row := directory.verified.get(*presented, may_ask=directory.database_answers):
                return row
    return None


def _presented(request: HttpRequest) -> Iterator[_Presented]:
    match = request.resolver_match
    view = match.func if match and drf.is_api_view(match.func) else None
    if api_keys.models():
        permissions = drf.setting_of(view, "permission_classes") if view else ()
        listed = permissions if isinstance(permissions, list | tuple) else ()
        for model, key in api_keys.presented(request, listed):
            yield model, key, partial(api_keys.verify, model, key), api_keys.reread
    # A DRF view has tried its own authentication classes.
    if oauth.token_model() and view is None and (token := oauth.presented(request)):
        yield oauth.token_model(), token, partial(oauth.verify, request), oauth.reread
