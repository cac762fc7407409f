"""`@limit`, for function, class-based and async views."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any, TypeVar, Unpack

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.http import HttpRequest

from ratelimit_app.callers.ninja import has_ninja, is_ninja_request
from ratelimit_app.frameworks import drf, ninja
from ratelimit_app.frameworks.code import inline
from ratelimit_app.frameworks.code.inline import Named
from ratelimit_app.frameworks.django import twins
from ratelimit_app.frameworks.django.decorated import DecoratedCall
from ratelimit_app.rules.keys import EQUALS
from ratelimit_app.rules.rule import Rule

V = TypeVar("V", bound=Callable[..., Any])
# Given a method's `self`, or None for a function.
RuleFinder = Callable[[Any], Rule | Named | None]


def limit(
    rate: str | None = None,
    /,
    *,
    rule: str | None = None,
    name: str | None = None,
    **options: Unpack[inline.RuleOptions],
) -> Callable[[V], V]:
    """Limit a view by `rate`, or by the admin's rule of the name `rule`.

    With both, the rate applies while there is no such rule.
    Each view has counters of its own; views that give the same `name` share theirs.
    """
    keys = getattr(settings, "RATELIMIT", {}).get("KEYS", ())
    if rule:
        return _Decorator(inline.named(rule, rate, name, options, keys), shared=True)
    return _Decorator(inline.inline_rule(name or "view", rate, options, keys), shared=bool(name))


class _Decorator:
    """One `limit(...)`, which may be put on any number of views."""

    def __init__(self, rule: Rule | Named, shared: bool) -> None:
        self.rule = rule
        self._shared = shared
        self._for_method: Callable[[type, str], Rule | Named] = cache(self._rule_for_method)

    def __call__(self, view: Any) -> Any:
        if isinstance(view, type):
            view.dispatch = self(view.dispatch)  # type: ignore[attr-defined]
            return view
        bound_to = _bound_to(view)
        name = getattr(view, "__name__", "view")
        own_rule = self._rule_for_function(view, name) if bound_to is None else None

        def rule_for(instance: Any) -> Rule | Named:
            instance = bound_to if instance is None else instance
            if own_rule and instance is None:
                return own_rule()
            return self._for_method(type(instance), name)

        if bound_to is None and has_ninja():
            return _limited_for_ninja(view, rule_for)
        return _limited(view, rule_for)

    def _rule_for_function(self, view: Any, name: str) -> Callable[[], Rule | Named]:
        if view_class := getattr(view, "view_class", None):
            rule = self._named(_label(view_class, name), view_class.__module__)
        else:
            rule = self._named(name, getattr(view, "__module__", ""))
        if isinstance(rule, Named) or self._shared:
            return lambda: rule
        twin = twins.Twin(rule.identity)
        return cache(lambda: replace(rule, source=rule.source + twin.suffix))

    def _rule_for_method(self, view_class: type, name: str) -> Rule | Named:
        module = view_class.__module__ + twins.class_suffix(view_class)
        return self._named(_label(view_class, name), module)

    def _named(self, name: str, module: str) -> Rule | Named:
        """The rule for one view. Its source and name are what its counters' keys are made of."""
        rule = self.rule
        if isinstance(rule, Named):
            return rule
        # Stacked decorators that differ in key, methods or values must not share a counter.
        source = f"code {rule.key} {rule.methods}"
        if self._shared:
            return replace(rule, source=source)
        values = "".join(f" {entry}" for entry in rule.only_with if EQUALS in entry)
        return replace(rule, name=inline.as_name(name), source=f"{source} {module}{values}")


def _limited_for_ninja(view: Any, rule_for: RuleFinder) -> Any:
    """Limit a view that Ninja may make an operation of. If it does not, this is `_limited`."""
    if inspect.isgeneratorfunction(view) or inspect.isasyncgenfunction(view):
        # A streamed operation's function runs after the response has begun: too late to refuse.
        return ninja.around_operation(view, lambda run: _limited(run, rule_for))
    is_operation = False

    def answering(run: Any) -> Any:
        nonlocal is_operation
        is_operation = True
        return _limited(run, lambda instance: None)

    limited = _limited(view, rule_for, lambda request: is_operation and is_ninja_request(request))
    # Ninja would look up hints that are text among this module's names, and not the view's.
    with suppress(Exception):  # A hint may name something that exists only for type checkers.
        limited.__signature__ = inspect.signature(view, eval_str=True)
    return ninja.around_operation(limited, answering)


def _limited(
    view: Any, rule_for: RuleFinder, returns_data: Callable[[Any], bool] = lambda request: False
) -> Any:
    def prepare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[DecoratedCall, Any]:
        instance, request = _instance_and_request(args, kwargs)
        call = partial(view, *args, **kwargs)
        return DecoratedCall(rule_for(instance), request, call, returns_data(request)), instance

    @wraps(view)
    def limited(*args: Any, **kwargs: Any) -> Any:
        call, instance = prepare(args, kwargs)
        # An async class's `dispatch` is a plain method that returns a coroutine.
        owner = _bound_to(view) if instance is None else instance
        is_dispatch = getattr(view, "__name__", "") == "dispatch"
        return call.arun() if is_dispatch and getattr(owner, "view_is_async", False) else call.run()

    @wraps(view)
    async def limited_async(*args: Any, **kwargs: Any) -> Any:
        return await prepare(args, kwargs)[0].arun()

    return limited_async if iscoroutinefunction(view) else limited


def _bound_to(view: Any) -> Any:
    """The view's `self`, if it is the partial that `method_decorator` makes for each request."""
    return getattr(getattr(view, "func", None), "__self__", None)


def _label(view_class: type, method: str) -> str:
    is_whole_class = method in ("dispatch", "view")
    return view_class.__name__ if is_whole_class else f"{view_class.__name__}.{method}"


def _instance_and_request(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A call's `self`, if it is a method's, and its request."""
    for position, argument in enumerate([*args[:2], kwargs.get("request")]):
        if isinstance(drf.django_request(argument), HttpRequest):
            return args[0] if position else None, argument
    raise TypeError("@limit goes on a view, which takes a request. Elsewhere, use api.Limiter.")
