"""django-tenants. Our tables are in the public schema, and a tenant's users are in its own.

A tenant is named by its schema. The public schema, and any site without tenants, is "".
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import connections
from django.db.models import Model
from django.http import HttpRequest


@cache
def _utils() -> Any:
    return import_module("django_tenants.utils") if apps.is_installed("django_tenants") else None


def are_in_use() -> bool:
    return _utils() is not None


def current() -> str:
    """The tenant whose schema this thread's queries go to."""
    return _name_of(_connection().tenant) if are_in_use() else ""


def of_request(request: HttpRequest) -> str:
    """The same as `current`, but also right on an event loop."""
    return _name_of(getattr(request, "tenant", None)) if are_in_use() else ""


def owning(model: type[Model]) -> str:
    """The current tenant, if it has rows of this model of its own."""
    return current() if are_in_use() and is_per_tenant(model._meta.app_label) else ""


@cache
def is_per_tenant(app_label: str) -> bool:
    return any(_lists(listed, app_label) for listed in _app_lists()[1])


def is_shared(app_label: str) -> bool:
    return _lists(_app_lists()[0], app_label)


def find(name: str) -> Any:
    """The tenant's row, or None."""
    if not are_in_use() or not name.isprintable():
        return None
    return _utils().get_tenant_model().objects.filter(schema_name=name).first()


def stamp(request: HttpRequest) -> None:
    """Give a request that nobody has sent its `tenant`, as the package's middleware would."""
    if are_in_use():
        vars(request)["tenant"] = _connection().tenant


@contextmanager
def entered(tenant: Any, alias: str | None = None) -> Iterator[None]:
    """Inside the block, the connection's queries go to a tenant, given as its row or its name."""
    connection = _connection(alias) if are_in_use() else None
    if connection is None or _name_of(connection.tenant) == tenant:
        yield
        return
    before = connection.tenant, connection.include_public_schema
    if isinstance(tenant, str):
        connection.set_schema(tenant or _utils().get_public_schema_name())
    else:
        connection.set_tenant(tenant)
    try:
        yield
    finally:
        connection.set_tenant(*before)


def _connection(alias: str | None = None) -> Any:
    connection = connections[alias or _utils().get_tenant_database_alias()]
    return connection if hasattr(connection, "set_tenant") else None


def _name_of(tenant: Any) -> str:
    name: str = getattr(tenant, "schema_name", "")
    return "" if name == _utils().get_public_schema_name() else name


def _app_lists() -> tuple[list[str], list[list[str]]]:
    """The public schema's apps, and those of each type of tenant."""
    if not _utils().has_multi_type_tenants():
        return getattr(settings, "SHARED_APPS", []), [getattr(settings, "TENANT_APPS", [])]
    types = {name: each["APPS"] for name, each in _utils().get_tenant_types().items()}
    return types.pop(_utils().get_public_schema_name()), list(types.values())


def _lists(listed: list[str], app_label: str) -> bool:
    router = import_module("django_tenants.routers").TenantSyncRouter()
    return bool(router.app_in_list(app_label, listed))
