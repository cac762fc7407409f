"""Views that are priced in tokens, and a receiver that notes each `quota_reached` in a file."""

import asyncio
import os
import signal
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
        file.write(f"{client} {client and client.groups.count()} {quota.share}\n")


def priced(request):
    if "freeze" in request.GET:  # The test's own Redis, just before the charge.
        os.kill(int(request.GET["freeze"]), signal.SIGSTOP)
    api.charge(request, int(request.GET.get("estimate", 100)), unit="tokens")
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


def slow_job(request):
    """A sync view that notes how many of its kind run at once."""
    with Path("running").open("a") as file:
        file.write("+")
    time.sleep(1)
    with Path("running").open("a") as file:
        file.write("-")
    return HttpResponse()


tasks = set()


async def relayed(request):
    """A task reads the provider's stream to its end, whether or not the client stays."""

    async def read_provider():
        await asyncio.sleep(1)
        await api.asettle(request, 700, unit="tokens")

    async def body():
        while True:
            yield "piece\n"
            await asyncio.sleep(PAUSE)

    await api.acharge(request, 100, unit="tokens")
    tasks.add(asyncio.create_task(read_provider()))
    return StreamingHttpResponse(body())


urlpatterns += [path("limited/slow-job/", slow_job), path("limited/relayed/", relayed)]
