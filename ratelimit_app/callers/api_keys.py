"""djangorestframework-api-key. It checks keys in a permission, so DRF takes them for anonymous."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db.models import Model
from django.http import HttpRequest

from ratelimit_app.clients import ClientKind

KIND = "api_key"


class ApiKeys(ClientKind):
    """The keys of one model."""

    search_fields = ("name", "prefix")

    def __init__(self, model: type[Model]) -> None:
        self.model = model


@cache
def models() -> tuple[Any, ...]:
    """The models of API keys: the package's own, and the site's."""
    if not (package := sys.modules.get("rest_framework_api_key.models")):
        return ()
    own = (m for m in apps.get_models() if issubclass(m, package.AbstractAPIKey))
    return tuple(model for model in own if not model._meta.proxy)


def kinds() -> dict[str, ClientKind]:
    labels = {model._meta.label_lower: model for model in models()}
    return {
        KIND if label == "rest_framework_api_key.apikey" else label: ApiKeys(model)
        for label, model in labels.items()
    }


def id_field(model: type[Model]) -> str:
    """The field that names a client. An API key's primary key holds a hash of its secret."""
    return "prefix" if issubclass(model, models()) else "pk"


def presented(request: HttpRequest, permission_classes: Iterable[Any]) -> list[tuple[Any, str]]:
    """Each model and key that the view would check. If it checks none, those of all models."""
    package = import_module("rest_framework_api_key.permissions")
    own = [
        cls() for cls in _flattened(permission_classes) if issubclass(cls, package.BaseHasAPIKey)
    ]
    found = [(permission.model, permission.get_key(request)) for permission in own]
    found = found or [(model, package.KeyParser().get(request)) for model in models()]
    return [(model, key) for model, key in found if key]


def header() -> str | None:
    """The site's own header for keys, as Django's `META` names it."""
    return getattr(settings, "API_KEY_CUSTOM_HEADER", None) if models() else None


def verify(model: Any, key: str) -> Any:
    try:
        found = model.objects.get_from_key(key)
    except model.DoesNotExist:
        return None
    return None if found.has_expired else found


def find(model: Any, key: str) -> Any:
    """The row of this key, even if it is revoked or has expired."""
    found = model.objects.filter(prefix=key.partition(".")[0]).first()
    return found if found and found.is_valid(key) else None


def reread(model: Any, pk: Any, using: str) -> Any:
    return model.objects.get_usable_keys().using(using).filter(pk=pk).first()


def _flattened(classes: Iterable[Any]) -> Iterator[type]:
    """Permission classes, also those that `|`, `&` and `~` have combined."""
    for cls in classes:
        if isinstance(cls, type):
            yield cls
        else:
            operands = (getattr(cls, name, None) for name in ("op1_class", "op2_class"))
            yield from _flattened(filter(None, operands))
