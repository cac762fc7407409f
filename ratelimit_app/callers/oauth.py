"""django-oauth-toolkit. A token from client credentials has an application, and no user."""

from functools import cache
from importlib import import_module
from io import BytesIO
from typing import Any

from django.apps import apps
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest

from ratelimit_app.clients import ClientKind

KIND = "application"


class Applications(ClientKind):
    """OAuth applications."""

    search_fields = ("name", "client_id")

    def __init__(self) -> None:
        self.model = import_module("oauth2_provider.models").get_application_model()


@cache
def token_model() -> Any:
    """The model of access tokens, or None if the package is not installed."""
    if not apps.is_installed("oauth2_provider"):
        return None
    return import_module("oauth2_provider.models").get_access_token_model()


def kinds() -> dict[str, ClientKind]:
    return {KIND: Applications()} if token_model() else {}


def is_application(value: object) -> bool:
    return bool(token_model()) and isinstance(value, Applications().model)


def application_of(credential: object) -> Any:
    model = token_model()
    return credential.application if model and isinstance(credential, model) else None


def presented(request: HttpRequest) -> str | None:
    header: str = request.META.get("HTTP_AUTHORIZATION", "")
    return header if header[:7].lower() == "bearer " else None


def verify(request: HttpRequest) -> Any:
    """The request's access token, if it is valid."""
    # Given the request itself, the package would read the body, which belongs to the view.
    path = request.path.encode().decode("latin-1")  # As WSGI spells it.
    scheme = {"wsgi.url_scheme": request.scheme, "SCRIPT_NAME": "", "PATH_INFO": path}
    empty = {"wsgi.input": BytesIO(), "CONTENT_LENGTH": "0", "CONTENT_TYPE": "", "QUERY_STRING": ""}
    bodiless = WSGIRequest(request.META | scheme | empty | {"REQUEST_METHOD": "GET"})
    core = import_module("oauth2_provider.oauth2_backends").get_oauthlib_core()
    is_valid, checked = core.verify_request(bodiless, scopes=[])
    return checked.access_token if is_valid else None


def reread(model: Any, pk: Any, using: str) -> Any:
    token = model.objects.using(using).filter(pk=pk).select_related("application", "user").first()
    return token if token and token.is_valid() else None
