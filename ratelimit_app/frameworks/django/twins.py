"""Tells apart decorated views that have the same module and name, so that each has its counters.

Such twins come from factories, lambdas, `as_view()`, and wrappers that hide a name. They are
numbered in the order in which their module defines them, which is the same in every worker. The
first has no number, so a view keeps its counters whether or not it gains a twin.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from weakref import WeakSet

from ratelimit_app.frameworks import drf

_families: defaultdict[Hashable, WeakSet["Twin"]] = defaultdict(WeakSet)
_births: Counter[tuple[Hashable, str]] = Counter()


class Twin:
    """One decorated function, among all those that would share its counters."""

    def __init__(self, family: Hashable) -> None:
        self._family = family
        self._birth: tuple[str, int] | None = None
        # A view that is decorated anew for each request must not get new counters each time.
        if (module := _module_being_run()) is not None:
            _births[family, module] += 1
            self._birth = (module, _births[family, module])
            _families[family].add(self)

    @cached_property
    def suffix(self) -> str:
        """What tells it from its twins. Read it at the first request, when all are defined."""
        if self._birth is None:
            return ""
        births = [twin._birth for twin in _families[self._family] if twin._birth]
        return "" if self._birth == min(births) else " {} {}".format(*self._birth)


def class_suffix(view_class: type) -> str:
    """What tells a class from the others of its name that have the same root class."""
    name = (view_class.__module__, view_class.__name__)
    relatives = dict.fromkeys(_with_subclasses(view_class.__mro__[-2]))
    twins = [cls for cls in relatives if (cls.__module__, cls.__name__) == name]
    return f" {twins.index(view_class)}" if twins[0] is not view_class else ""


def _with_subclasses(cls: type[object]) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _module_being_run() -> str | None:
    """The module whose top-level code has led here, or None if a request has."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        names, _, _, values = inspect.getargvalues(frame)
        # By type, since `isinstance` would evaluate a lazy argument.
        if any(drf.is_request_type(type(values.get(name))) for name in names):
            return None
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else ""
