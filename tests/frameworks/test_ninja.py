"""`@limit` on django-ninja's operations, which return data and not responses."""

from __future__ import annotations

from importlib.util import find_spec

import ninja
import pytest
from django.urls import path
from django.utils.version import get_version_tuple
from ninja import NinjaAPI, Router, Schema
from ninja.decorators import decorate_view
from ninja.pagination import paginate
from ninja.testing import TestClient

from ratelimit_app.decorators import limit
from tests.helpers import NO, OK, stats, without_middleware

pytestmark = pytest.mark.usefixtures("each_store")
twice, router = limit("2/hour", key="ip"), Router()


class Item(Schema):
    n: int


@router.post("/schema")
@twice
@limit(concurrent=1)
def takes_a_schema(request, item: Item):
    return {"n": item.n}


@router.post("/async")
@twice
async def is_async(request, item: Item):
    return {"n": item.n}


@router.post("/pages", response=list[Item])
@paginate
@twice
def pages(request):
    return [{"n": 7}]


@router.post("/async-pages", response=list[Item])
@paginate
@twice
async def async_pages(request):
    return [{"n": 7}]


STREAMS = []
if find_spec("ninja.streaming"):  # Older releases have no streams.
    from ninja.streaming import JSONL

    STREAMS = ["stream", "async-stream"]

    @router.post("/stream", response=JSONL[Item])
    @twice
    def stream(request):
        yield {"n": 7}

    @router.post("/async-stream", response=JSONL[Item])
    @twice
    async def async_stream(request):
        yield {"n": 7}


@router.post("/whole")
@decorate_view(twice)
def whole(request):
    return {"n": 7}


api = NinjaAPI(urls_namespace="limited")
api.add_router("", router)
urlpatterns = [path("", api.urls)]


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(
    "operation", ["schema", "async", "pages", "async-pages", *STREAMS, "whole"]
)
def test_every_kind_of_operation(either_client, settings, operation, alone):
    if alone:
        without_middleware(settings)
    settings.ROOT_URLCONF, settings.DEBUG = __name__, True
    responses = [
        either_client.post(f"/{operation}", {"n": 7}, content_type="application/json")
        for _ in range(3)
    ]
    assert [response.status_code for response in responses] == [OK, OK, NO]
    assert b'"n": 7' in b"".join(responses[0])
    assert responses[1]["X-RateLimit-Remaining"] == "0"
    assert (responses[2]["Retry-After"], responses[2]["Cache-Control"]) == (
        "1800",
        "no-store, private",
    )
    assert list(stats().values()) == [(2, 1, 0)]


if get_version_tuple(ninja.__version__) >= (1, 5):  # Older test clients send a mock with no path.

    def test_ninjas_own_test_client():
        client = TestClient(api)
        assert [client.post("/schema", json={"n": 7}).status_code for _ in range(3)] == [OK, OK, NO]
