"""What can be learnt of a DRF view from outside it. DRF is imported only if the view is one."""

import sys
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest
from django.urls import ResolverMatch

from ratelimit_app.callers.drf import is_api_view, setting_of


def django_request(request: Any) -> Any:
    """Django's own request, which DRF's wraps."""
    return getattr(request, "_request", request)


def is_request_type(cls: type) -> bool:
    """Whether this is Django's request class or DRF's, or a subclass."""
    api_requests = sys.modules.get("rest_framework.request")
    return issubclass(cls, (HttpRequest, api_requests.Request) if api_requests else HttpRequest)


def view_of(request: Any) -> Any:
    """The view that a DRF request is in. None for Django's own request."""
    return getattr(request, "parser_context", {}).get("view")


def is_dispatching(view: Any) -> bool:
    """Whether DRF is running this view, so that it will end as `after_view` expects."""
    has_begun = hasattr(view, "finalize_response") and hasattr(view, "headers")
    return has_begun and not hasattr(view, "response")


def after_view(view: Any, done: Callable[[Any], None]) -> None:
    """Call `done` once with the running view's response, or with None if the view raises."""
    finalize = view.finalize_response
    handle = view.handle_exception

    def finalize_response(*args: Any, **kwargs: Any) -> Any:
        del view.finalize_response, view.handle_exception
        response = None
        try:
            response = finalize(*args, **kwargs)
            return response
        finally:
            done(response)

    def handle_exception(error: Exception) -> Any:
        try:
            return handle(error)
        except BaseException:
            del view.finalize_response, view.handle_exception
            done(None)
            raise

    view.finalize_response = finalize_response
    view.handle_exception = handle_exception


def is_ours(throttle: Any) -> bool:
    """Whether this is one of our throttles, and has not overridden how it decides."""
    method = getattr(throttle, "allow_request", None)
    return getattr(method, "__module__", "") == "ratelimit_app.throttling"


def will_run_throttle(view: Any) -> bool:
    """Whether the view is sure to hand the decision to one of our throttles."""
    if not is_api_view(view):
        return False
    from rest_framework.views import APIView

    throttles = setting_of(view, "throttle_classes")
    return (
        view.cls.get_throttles is APIView.get_throttles
        and view.cls.check_throttles is APIView.check_throttles
        and isinstance(throttles, list | tuple)
        and any(map(is_ours, throttles))
    )


def scopes_of(view: Any, method: str) -> tuple[str, ...]:
    if not is_api_view(view):
        return ()
    actions = {"options": "metadata", **getattr(view, "actions", {})}
    action = actions.get(method.lower()) or (method == "HEAD" and actions.get("get"))
    return _scopes(setting_of(view, "throttle_scope"), setting_of(view, "basename"), action)


def live_scopes_of(view: Any) -> tuple[str, ...]:
    """The scopes of a running view, which may have worked out its own."""
    basename = getattr(view, "basename", None)
    action = getattr(view, "action", None)
    return _scopes(getattr(view, "throttle_scope", None), basename, action)


def _scopes(scope: object, basename: object, action: object) -> tuple[str, ...]:
    scopes = (scope, basename and action and f"{basename}.{action}")
    return tuple(scope for scope in scopes if isinstance(scope, str))


def has_format_suffix(match: ResolverMatch, suffix: str) -> bool:
    if not is_api_view(match.func):
        return False
    return match.kwargs.get(match.func.cls.settings.FORMAT_SUFFIX_KWARG) == suffix  # type: ignore[attr-defined]
