"""The rules that `@limit` has put on a view."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from types import FunctionType
from typing import Any

from ratelimit_app.frameworks.code.inline import Named
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook

_METHODS = ("get", "post", "put", "patch", "delete")


def handlers_of(view: Any) -> dict[str, list[Any]]:
    """For each method that the view takes, the functions that its requests pass through."""
    view_class = getattr(view, "cls", None) or getattr(view, "view_class", None)
    if view_class is None:
        return {method.upper(): [view] for method in _METHODS}
    names = getattr(view, "actions", None) or {method: method for method in _METHODS}
    return {
        method.upper(): [view, view_class.dispatch, getattr(view_class, name)]
        for method, name in names.items()
        if method in _METHODS and hasattr(view_class, name)
    }


def rules_in_code(view: Any, rulebook: Rulebook) -> Iterator[Rule]:
    """The rules of the view's decorators, each narrowed to the methods on which it applies."""
    methods: dict[Rule, list[str]] = {}
    for method, functions in handlers_of(view).items():
        for given in _limits_in(functions, set()):
            is_named = isinstance(given, Named)
            rule: Any = rulebook.rules.get(given.name, given.fallback) if is_named else given
            if rule and rule.covers_method(method):
                methods.setdefault(rule, []).append(method)
    for rule, own in methods.items():
        is_unnamed = rule.source and rule.name == "view"
        yield replace(rule, name="@limit" if is_unnamed else rule.name, methods=tuple(own))


def _limits_in(held: Any, seen: set[int]) -> Iterator[Any]:
    """Search closures for our decorators. A wrapper holds its decorator and the view below it."""
    if id(held) in seen:
        return
    seen.add(id(held))
    if type(held).__module__ == "ratelimit_app.decorators":
        yield held.rule
    elif type(held) is list:  # `method_decorator` holds a list of decorators.
        for item in held:
            yield from _limits_in(item, seen)
    elif type(held) is FunctionType:
        for cell in held.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                yield from _limits_in(cell.cell_contents, seen)
