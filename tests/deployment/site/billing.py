"""Views that are priced in tokens, and a receiver that notes each `quota_reached` in a file."""

import asyncio
import time
from pathlib import Path

from django.dispatch import receiver
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

from ratelimit_app import api
from ratelimit_app.signals import quota_reached
from tests.deployment.site import urls

PIECES, TOKENS_A_PIECE, PAUSE = 100, 10, 0.05


@receiver(quota_reached)
def note(client, quota, **kwargs):
    with Path("reached").open("a") as file:
        file.write(f"{client} {client.groups.count()} {quota.share}\n")


def priced(request):
    api.charge(request, 100, unit="tokens")
    api.settle(request, int(request.GET["cost"]), unit="tokens")
    return HttpResponse()


def stream(request):
    def body():
        used = 0
        try:
            for _ in range(PIECES):
                time.sleep(PAUSE)
                used += TOKENS_A_PIECE
                yield "piece\n"
        finally:
            api.settle(request, used, unit="tokens")

    api.charge(request, 1, unit="tokens")
    return StreamingHttpResponse(body())


async def async_stream(request):
    async def body():
        used = 0
        try:
            for _ in range(PIECES):
                await asyncio.sleep(PAUSE)
                used += TOKENS_A_PIECE
                yield "piece\n"
        finally:
            await api.asettle(request, used, unit="tokens")

    await api.acharge(request, 1, unit="tokens")
    return StreamingHttpResponse(body())


urlpatterns = [
    path("limited/priced/", priced),
    path("limited/stream/", stream),
    path("limited/async-stream/", async_stream),
    *urls.urlpatterns,
]
