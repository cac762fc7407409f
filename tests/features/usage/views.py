"""Views that charge `?charge=` and settle `?settle=` in tokens, in every way that a site might."""

from importlib.util import find_spec

from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from ninja import NinjaAPI
from rest_framework.decorators import api_view
from rest_framework.response import Response

from ratelimit_app import api
from tests.site import urls


def amounts(request, name):
    return [(int(each), request.GET.get("unit", "tokens")) for each in request.GET.getlist(name)]


def charge(request):
    for amount in amounts(request, "charge"):
        api.charge(request, *amount)


def settle(request):
    for amount in amounts(request, "settle"):
        api.settle(request, *amount)


async def acharge(request):
    for amount in amounts(request, "charge"):
        await api.acharge(request, *amount)


async def asettle(request):
    for amount in amounts(request, "settle"):
        await api.asettle(request, *amount)


def plain(request):
    charge(request)
    settle(request)
    return HttpResponse()


async def asynchronous(request):
    await acharge(request)
    await asettle(request)
    return HttpResponse()


@api_view()
def drf(request):
    plain(request)
    return Response()


def body(request):
    try:
        yield from "abc"
    finally:
        settle(request)


def streamed(request):
    charge(request)
    return StreamingHttpResponse(body(request))


async def async_streamed(request):
    async def async_body():
        try:
            for letter in "abc":
                yield letter
        finally:
            await asettle(request)

    await acharge(request)
    return StreamingHttpResponse(async_body())


ninja = NinjaAPI(urls_namespace="priced")


@ninja.exception_handler(Exception)
def as_many_sites_do(request, error):
    return HttpResponse(status=500)


@ninja.get("/sync")
def sync_operation(request):
    plain(request)


@ninja.get("/async")
async def async_operation(request):
    await asynchronous(request)


NINJA_STREAMS = []
if find_spec("ninja.streaming"):  # Older releases have no streams.
    from ninja.streaming import JSONL

    NINJA_STREAMS = ["ninja/stream"]

    @ninja.get("/stream", response=JSONL[str])
    def streamed_operation(request):
        charge(request)
        yield from body(request)


urlpatterns = [
    path("v/plain", plain),
    path("v/async", asynchronous),
    path("v/drf", drf),
    path("v/drf-streamed", api_view()(lambda request: streamed(request))),
    path("v/streamed", streamed),
    path("v/async-streamed", async_streamed),
    path("v/ninja/", ninja.urls),
    *urls.urlpatterns,
]
