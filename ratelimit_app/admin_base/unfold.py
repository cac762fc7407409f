"""django-unfold. Its templates work only with admin classes that inherit from its own."""

from importlib import import_module
from typing import Any

from django.apps import apps
from django.contrib import admin


def _base(name: str) -> Any:
    return getattr(import_module("unfold.admin") if is_in_use() else admin, name)


def is_in_use() -> bool:
    return apps.is_installed("unfold")


def model_admin() -> Any:
    return _base("ModelAdmin")


def tabular_inline() -> Any:
    return _base("TabularInline")
