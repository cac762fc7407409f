"""django-allauth."""

from importlib import import_module
from typing import Any

from django.apps import apps


def login_fields(view_class: type) -> list[str] | None:
    """The fields that can name the account, if this is one of allauth's login views."""
    paths = {f"{cls.__module__}.{cls.__name__}" for cls in view_class.__mro__}
    if "allauth.account.views.LoginView" in paths:
        return ["login"]
    if "allauth.headless.account.views.LoginView" in paths:
        return login_methods()
    return None


def login_methods() -> list[str] | None:
    """Of `username`, `email` and `phone`, those that users log in with. None without allauth."""
    if not apps.is_installed("allauth.account"):
        return None
    options = import_module("allauth.account.app_settings")
    # Before 65.4, there is one setting, such as "username_email".
    methods = getattr(options, "LOGIN_METHODS", None) or [options.AUTHENTICATION_METHOD]
    words = (word for each in methods for word in getattr(each, "value", each).split("_"))
    return sorted(words, reverse=True)


def email_addresses() -> Any:
    """Every account's e-mail addresses, which allauth also logs in with. None without allauth."""
    if not apps.is_installed("allauth.account"):
        return None
    return import_module("allauth.account.models").EmailAddress.objects.all()
