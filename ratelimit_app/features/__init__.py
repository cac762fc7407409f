"""The features. Each has one folder, with its steps, models, saving, pages and commands."""

from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, NamedTuple


class FeatureEntry(NamedTuple):
    """A feature's folder, and its `Feature` class for each kind of process that has it."""

    name: str
    in_django: str = ""
    in_service: str = ""  # The wrappers and the Envoy service. It must not import Django.


# Steps run in this order.
FEATURES = (
    FeatureEntry("address_lists", "publishing:SavedAddressLists", "following:AddressLists"),
    FeatureEntry("lists", "saving:SavedLists", "steps:Lists"),
    FeatureEntry("shedding", "site:SiteShedding", "steps:Shedding"),
    FeatureEntry("challenge", "steps:Challenges"),
    FeatureEntry("distinct", "steps:SiteDistinct", "steps:Distinct"),
    FeatureEntry("coverage", "steps:Coverage"),
    FeatureEntry("logins", "steps:Logins"),
    FeatureEntry("suspects", "steps:SiteSuspects", "steps:Suspects"),
    FeatureEntry("usage", "saving:SavedUsage", "steps:Metering"),
    FeatureEntry("history", "saving:SavedHistory", "counting:History"),
    FeatureEntry("learning", "saving:SavedLearning", "learner:Learning"),
    FeatureEntry("tracing", "spans:Tracing", "spans:Tracing"),
    FeatureEntry("replay"),
)


def classes(has_django: bool) -> list[Any]:
    paths = ((each.name, each.in_django if has_django else each.in_service) for each in FEATURES)
    return [resolve_name(f"{__name__}.{name}.{path}") for name, path in paths if path]


def functions(module: str, name: str) -> list[Any]:
    """The functions of this name in the features' modules of this name, such as `pages`."""
    paths = (f"{__name__}.{each.name}.{module}" for each in FEATURES)
    modules = (import_module(path) for path in paths if find_spec(path))
    return [getattr(each, name) for each in modules if hasattr(each, name)]
