"""Who DRF finds a caller to be. DRF is imported only if the view is one of its."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from django.conf import settings
from django.contrib.auth.models import AnonymousUser
from django.http import HttpRequest
from django.urls import ResolverMatch

ViewFunction = Callable[..., Any]

_KNOWN_PACKAGES = ("rest_framework", "rest_framework_simplejwt", "oauth2_provider")

# True while we run a view's authentication classes, which the view will run again.
is_authenticating_early = ContextVar("ratelimit_early", default=False)


def is_api_view(view: ViewFunction) -> bool:
    return hasattr(getattr(view, "cls", None), "check_throttles")


def setting_of(view: Any, name: str) -> Any:
    """A class attribute, as `as_view()` or `@action` may have overridden it."""
    return view.initkwargs.get(name, getattr(view.cls, name, None))


def has_only_known(view: Any, setting: str) -> bool:
    """Whether the classes that this attribute of the view lists are all from known packages."""
    classes = setting_of(view, setting)
    return isinstance(classes, list | tuple) and all(
        getattr(each, "__module__", "").partition(".")[0] in _KNOWN_PACKAGES for each in classes
    )


def failed_authentication(response: Any) -> bool:
    """Whether a 403 means bad credentials. DRF sends that if its first class has no challenge."""
    request = (getattr(response, "renderer_context", None) or {}).get("request")
    if request is None or response.status_code != 403 or not response.exception:
        return False
    detail = response.data.get("detail") if isinstance(response.data, dict) else None
    other_cause = getattr(detail, "code", None) in ("not_authenticated", "permission_denied")
    with suppress(Exception):  # It authenticates now, if the view raised before doing so.
        return not other_cause and request.successful_authenticator is None
    return False


def instance_of(match: ResolverMatch, request: HttpRequest) -> tuple[Any, Any]:
    """The view and DRF's request, as they are just before the view authenticates."""
    function: Any = match.func
    view = function.cls(**function.initkwargs)
    view.action_map = getattr(function, "actions", {})
    view.request = request
    view.args = match.args
    view.kwargs = match.kwargs
    view.request = view.initialize_request(request, *match.args, **match.kwargs)
    return view, view.request


def could_tell_more(request: HttpRequest) -> bool:
    """Whether DRF might know a caller that `request.user` does not. It sets `auth` as it runs."""
    match = request.resolver_match
    return "auth" not in vars(request) and (
        (match is not None and is_api_view(match.func)) or _bears_token(request)
    )


@contextmanager
def authenticated(request: HttpRequest) -> Iterator[None]:
    """Inside the block, `request.user` is whoever DRF's authentication classes find."""
    match = request.resolver_match
    state = vars(request)
    in_api_view = match is not None and is_api_view(match.func)
    borrowed = ("user", "auth", "csrf_processing_done")
    before = {name: state[name] for name in borrowed if name in state}
    try:
        state["csrf_processing_done"] = True  # DRF's CSRF check would consume the body.
        was_early = is_authenticating_early.set(True)
        with suppress(Exception):  # The view will meet the same failure, and answer for it.
            _ = (instance_of(match, request)[1] if match and in_api_view else _plain(request)).user
        is_authenticating_early.reset(was_early)
        if not getattr(state.get("user") if "auth" in state else None, "is_authenticated", False):
            state["user"] = AnonymousUser() if in_api_view else before.get("user", AnonymousUser())
        yield
    finally:
        for name in borrowed:
            state.pop(name, None)
        state.update(before)


def _bears_token(request: HttpRequest) -> bool:
    """Whether to try DRF's default authentication, for a URL that has no DRF view.

    Basic is left out, because it would turn every page into a place to try passwords.
    """
    scheme = request.META.get("HTTP_AUTHORIZATION", "").lower().split()[:1]
    if not scheme or scheme == ["basic"]:
        return False
    return bool(getattr(settings, "REST_FRAMEWORK", {}).get("DEFAULT_AUTHENTICATION_CLASSES"))


def _plain(request: HttpRequest) -> Any:
    from rest_framework.views import APIView

    return APIView().initialize_request(request)
