"""The parts of a key that come from the request itself."""

import copy
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from io import BytesIO
from typing import Any

from django.core.exceptions import BadRequest, SuspiciousOperation
from django.core.files.uploadhandler import MemoryFileUploadHandler
from django.http import HttpRequest

from ratelimit_app.core.callers import field_text
from ratelimit_app.services import drf, routing
from ratelimit_app.stores.steps import Steps

MAX_BODY_BYTES = 10 * 1024 * 1024


def read(request: HttpRequest, parts: Iterable[str]) -> Steps[dict[str, str | None]]:
    values: dict[str, str | None] = {}
    bodies = None
    for part in parts:
        kind, _, name = part.partition(":")
        if kind == "field":
            bodies = (yield lambda: _bodies(request)) if bodies is None else bodies
            values[part] = next((field_text(body[name]) for body in bodies if name in body), None)
        else:
            values[part] = _from_head(request, kind, name)
    return values


def _from_head(request: HttpRequest, kind: str, name: str) -> str | None:
    if kind == "header":
        return request.headers.get(name, "").strip()
    if kind == "query":
        with suppress(SuspiciousOperation, BadRequest):
            return request.GET.get(name, "").strip()
        return None
    match = routing.resolved(request)
    if kind == "route":
        return routing.route_of(match)
    value = match.kwargs.get(name) if match else None
    return None if value is None else str(value)


def _bodies(request: HttpRequest) -> list[Mapping[str, Any]]:
    """The body as the view may read it. A copy is parsed, so the view meets its own errors."""
    found: list[Any] = []
    with suppress(Exception):  # Whatever a parser makes of a broken body, the field is missing.
        twin = _twin(request)
        match = routing.resolved(request)
        if twin is None:
            found.append(vars(request).get("_post"))
        elif match and drf.is_api_view(match.func):
            found.append(drf.instance_of(match, twin)[1].data)
        else:
            with suppress(Exception):
                found.append(twin.POST)
            found.append(json.loads(twin.body))
    return [body for body in found if isinstance(body, Mapping)]


def _twin(request: Any) -> Any:
    """A copy with the body unread. None if the body is gone, or too large to hold.

    Django offers no way to peek: `request.body` refuses large uploads, and `request.POST`
    spoils `body` and the upload handlers.
    """
    if hasattr(request, "_body"):
        body = request._body
    elif request._read_started or int(request.META.get("CONTENT_LENGTH") or 0) > MAX_BODY_BYTES:
        return None
    elif request._stream.seekable():  # Under ASGI, where the body is a file of unstated length.
        body = request._stream.read(MAX_BODY_BYTES)
        request._stream.seek(0)
    else:
        body = request._stream.read()
        request._stream = BytesIO(body)
    twin = copy.copy(request)
    for name in ("_post", "_files"):
        vars(twin).pop(name, None)
    twin._body, twin._stream, twin._read_started = body, BytesIO(body), False
    twin._upload_handlers = [MemoryFileUploadHandler(twin)]  # The site's own must run only once.
    return twin
