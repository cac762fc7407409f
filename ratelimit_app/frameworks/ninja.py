"""Support for django-ninja, which is imported only if the site has imported it."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any, NoReturn

from django.http import HttpRequest, HttpResponse
from django.urls import ResolverMatch

from ratelimit_app.callers.ninja import has_ninja, is_ninja_request
from ratelimit_app.process.runtime import current
from ratelimit_app.request.decide import ASYNC, SYNC, Terms
from ratelimit_app.request.decision import Decision, RateLimited
from ratelimit_app.stores.steps import Steps

Decide = Callable[[Terms], Steps[HttpResponse | None]]

_WAITING = "ratelimit_after_authentication"  # The request's attribute for what is to be decided.


def around_operation(function: Any, decorator: Callable[[Any], Any]) -> Any:
    """If `function` becomes an operation, decorate all of that, from request to response."""
    return import_module("ninja.decorators").decorate_view(decorator)(function)


def after_authentication(request: HttpRequest, decide: Decide) -> bool:
    """Have `decide` run if Ninja's authentication succeeds. A response from it stops the operation.

    Returns False, and does nothing, if no such authentication lies ahead of this request.
    """
    if "auth" in vars(request) or not getattr(_operation_of(request), "auth_callbacks", None):
        return False
    vars(request).setdefault(_WAITING, []).append(decide)
    return True


def let_refusals_through(request: HttpRequest) -> None:
    """Have Ninja raise `RateLimited`. Under `DEBUG` or a catch-all handler, it would send 500."""
    if operation := _operation_of(request):
        operation.api._exception_handlers.setdefault(RateLimited, _raise)


def _raise(request: HttpRequest, error: Exception) -> NoReturn:
    raise error


def _operation_of(request: HttpRequest) -> Any:
    match = request.resolver_match
    if not has_ninja() or not isinstance(match, ResolverMatch) or not is_ninja_request(request):
        return None
    operations = _watched_operations(match.func) if inspect.isroutine(match.func) else ()
    return next((each for each in operations if request.method in each.methods), None)


@lru_cache(maxsize=4096)
def _watched_operations(view: Any) -> Sequence[Any]:
    """The view's operations, each given a hook after authentication, which Ninja lacks."""
    with suppress(AttributeError, KeyError):  # If Ninja has changed, we decide before it.
        inner = inspect.unwrap(view)  # Before 1.5, it is a method and not a closure.
        owner = getattr(inner, "__self__", None) or inspect.getclosurevars(inner).nonlocals["self"]
        operations: list[Any] = owner.operations
        for operation in operations:
            operation._run_checks = _then_decide(operation._run_checks)
        return operations
    return ()


def _then_decide(run_checks: Any) -> Any:
    def checks(request: HttpRequest) -> Any:
        return run_checks(request) or current().engine.drive(_decide(request, SYNC))

    async def async_checks(request: HttpRequest) -> Any:
        error = await run_checks(request)
        return error or await current().engine.adrive(_decide(request, ASYNC))

    return async_checks if inspect.iscoroutinefunction(run_checks) else checks


def _decide(request: HttpRequest, terms: Terms) -> Steps[HttpResponse | None]:
    for decide in vars(request).pop(_WAITING, ()):
        if (refusal := (yield from decide(terms))) is not None:
            return refusal  # type: ignore[no-any-return]
    return None


def as_exception(decision: Decision) -> Exception:
    """A refusal for an operation to raise. Ninja might paginate one that was returned."""
    error: Exception = import_module("ninja.errors").HttpError(decision.status, decision.detail)
    return error
