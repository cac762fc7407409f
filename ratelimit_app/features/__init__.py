"""The features. Each has one folder, with its steps, models, saving, pages and commands."""

from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, NamedTuple


class Listed(NamedTuple):
    """A feature's folder, and its `Feature` class for each kind of process that has it."""

    name: str
    in_django: str = ""
    in_service: str = ""  # The wrappers and the Envoy service. It must not import Django.


# Steps run in this order.
FEATURES = (
    Listed("address_lists", "publishing:SavedAddressLists", "following:AddressLists"),
    Listed("lists", "saving:SavedLists", "steps:Lists"),
    Listed("shedding", "site:SiteShedding", "steps:Shedding"),
    Listed("challenge", "steps:Challenges"),
    Listed("distinct", "steps:SiteDistinct", "steps:Distinct"),
    Listed("coverage", "steps:Coverage"),
    Listed("logins", "steps:Logins"),
    Listed("suspects", "steps:SiteSuspects", "steps:Suspects"),
    Listed("usage", "saving:SavedUsage", "steps:Metering"),
    Listed("history", "saving:SavedHistory", "counting:History"),
    Listed("learning", "saving:SavedLearning", "learner:Learning"),
    Listed("tracing", "spans:Tracing", "spans:Tracing"),
    Listed("replay"),
)


def classes(has_django: bool) -> list[Any]:
    paths = ((each.name, each.in_django if has_django else each.in_service) for each in FEATURES)
    return [resolve_name(f"{__name__}.{name}.{path}") for name, path in paths if path]


def functions(module: str, name: str) -> list[Any]:
    """The functions of this name in the features' modules of this name, such as `pages`."""
    paths = (f"{__name__}.{each.name}.{module}" for each in FEATURES)
    modules = (import_module(path) for path in paths if find_spec(path))
    return [getattr(each, name) for each in modules if hasattr(each, name)]
