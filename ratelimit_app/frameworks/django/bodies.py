"""Reads fields from a request's body, and leaves the body whole for the view.

Django has no public way to do that: `request.body` refuses large uploads, and `request.POST`
spoils `body` and the upload handlers. So the private state of a request's body is used, here only.
"""

import copy
import json
import os
import shutil
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from tempfile import SpooledTemporaryFile
from typing import Any

import msgspec
from django.conf import settings
from django.core.files.uploadhandler import FileUploadHandler, MemoryFileUploadHandler
from django.http.multipartparser import MultiPartParser

from ratelimit_app.callers.drf import has_only_known, instance_of, is_api_view
from ratelimit_app.frameworks.django import routing
from ratelimit_app.frameworks.django.body_fields import Fields, calls_in, paths_of
from ratelimit_app.frameworks.django.large_bodies import (
    PastBounds,
    form_fields,
    json_fields,
    text_of,
)
from ratelimit_app.rules.keys import field_text

# Parsing can take forty times a body's size in memory, so a larger body is scanned instead.
MAX_PARSED_BYTES = 64 * 1024
_MAX_HELD_BYTES = 1024 * 1024  # The rest waits for the view in a temporary file.


class _SkipFiles(FileUploadHandler):
    """An upload handler that keeps nothing."""

    def receive_data_chunk(self, raw_data: bytes, start: int) -> None:
        return None

    def file_complete(self, file_size: int) -> None:
        return None


def is_large(request: Any) -> bool:
    stream = getattr(request, "_stream", None)
    if hasattr(request, "_body"):
        return len(request._body) > MAX_PARSED_BYTES
    if stream and not request._read_started and stream.seekable():
        size = stream.seek(0, os.SEEK_END)  # Under ASGI, a body need not state its length.
        stream.seek(0)
        return bool(size > MAX_PARSED_BYTES)
    with suppress(ValueError):
        return int(request.META.get("CONTENT_LENGTH") or 0) > MAX_PARSED_BYTES
    return False


def calls(request: Any, names: Collection[str], api_view: Any = None) -> list[Fields]:
    """The named fields of each call in the body, as the view might read them.

    A view may parse its body as JSON whatever its stated type, so one body can hold two values.
    Raises `PastBounds`.
    """
    parsed = []
    readings, is_exhaustive = _readings(request, names, api_view)
    for reading in readings:
        try:
            parsed.append(reading())
        except RecursionError:  # The view may get a little deeper than we do.
            raise PastBounds("The body is nested too deeply.") from None
        except PastBounds:
            raise
        except msgspec.DecodeError:  # Python's `json` takes more, and may find any field in it.
            is_exhaustive = False
        except Exception:  # The view will meet the same error, and answer for it.
            continue
    return calls_in(parsed, names, is_exhaustive)


def field_holding(request: Any, text: str, api_view: Any = None) -> str:
    """The name of the only field that has this value. Empty otherwise, or if the body is large."""
    if is_large(request):
        return ""
    readings, _ = _readings(request, (), api_view)
    for reading in readings:
        with suppress(Exception):
            # Of two, either could be a decoy.
            (name,) = (name for name, value in _flattened(reading()) if field_text(value) == text)
            return name
    return ""


def _flattened(body: Any, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in body.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _readings(request: Any, names: Collection[str], api_view: Any) -> tuple[list[Any], bool]:
    """Functions that each read the body in one way that the view might.

    Also whether a field that none of them finds is sure to be missing.
    """
    match = routing.resolved(request)
    in_api_view = bool(match and is_api_view(match.func))
    if getattr(request, "_read_started", True) and not hasattr(request, "_body"):
        # The site has consumed the body, so all that is left is what it parsed.
        return [partial(_parsed_form, request), lambda: api_view.request.data], True
    if is_large(request):
        encoding = request.encoding if in_api_view else None
        scans = [partial(_scan_form, request, names), partial(_scan_json, request, names, encoding)]
        # An upload's files are skipped, and a site's own parser may read anything.
        has_own_parser = match and in_api_view and not has_only_known(match.func, "parser_classes")
        return scans, request.content_type != "multipart/form-data" and not has_own_parser

    with suppress(Exception), _stream_of(request) as stream:
        if not (body := stream.read()):
            return [dict], True

        def as_its_type() -> Any:
            twin = _unread_copy(request, body)
            return instance_of(match, twin)[1].data if match and in_api_view else _form(twin)

        return [as_its_type, partial(json.loads, body)], True
    return [], False


def _form(twin: Any) -> Any:
    twin.method = "POST"  # Django parses only a POST's form, but a view can parse any.
    _ = twin.POST
    return _parsed_form(twin)


def _parsed_form(request: Any) -> Any:
    """The fields and files that Django has parsed. None if the body is not a form."""
    if request.content_type not in ("multipart/form-data", "application/x-www-form-urlencoded"):
        return None
    form = request._post.copy()
    form.update(request._files)
    return form


def _unread_copy(request: Any, body: bytes) -> Any:
    _text_encoding(request.encoding)
    twin = copy.copy(request)
    for name in ("_post", "_files"):
        vars(twin).pop(name, None)
    twin._body = body
    twin._stream = BytesIO(body)
    twin._read_started = False
    twin.upload_handlers = [MemoryFileUploadHandler(twin)]  # The site's own must run only once.
    return twin


def _scan_form(request: Any, names: Collection[str]) -> object:
    encoding = _text_encoding(request.encoding)
    with _stream_of(request) as stream:
        if request.content_type == "multipart/form-data":
            return MultiPartParser(request.META, stream, [_SkipFiles()], encoding).parse()[0]
        if request.content_type == "application/x-www-form-urlencoded":
            return form_fields(text_of(stream, encoding), names, encoding)
    return None


def _scan_json(request: Any, names: Collection[str], encoding: str | None) -> object:
    with _stream_of(request) as stream:
        encoding = _text_encoding(encoding or json.detect_encoding(stream.read(4)))
        stream.seek(0)
        return json_fields(text_of(stream, encoding), [p for n in names for p in paths_of(n)])


def _text_encoding(name: str | None) -> str:
    """The charset to use. Raises LookupError for one like bz2, which could unpack to any size."""
    "".encode(name := name or settings.DEFAULT_CHARSET)
    return name


@contextmanager
def _stream_of(request: Any) -> Iterator[Any]:
    """The body from its start. Afterwards, the request reads from the start again."""
    if hasattr(request, "_body"):
        yield BytesIO(request._body)
        return
    if not request._stream.seekable():
        source = request._stream
        request._stream = SpooledTemporaryFile(_MAX_HELD_BYTES)  # noqa: SIM115
        weakref.finalize(request, request._stream.close)
        if "wsgi.input" in request.META:  # For a view that passes the request on to a WSGI app.
            request.META["wsgi.input"] = request._stream
        try:
            shutil.copyfileobj(source, request._stream)
        finally:
            request._stream.seek(0)
    try:
        yield request._stream
    finally:
        request._stream.seek(0)
