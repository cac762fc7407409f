import os

from asgiref.sync import iscoroutinefunction
from django.utils.decorators import sync_and_async_middleware


@sync_and_async_middleware
def name_the_worker(get_response):
    """Say which process answered, so that a test can be sure that it reached them all."""

    def named(response):
        response["X-Worker"] = os.getpid()
        return response

    async def async_middleware(request):
        return named(await get_response(request))

    def middleware(request):
        return named(get_response(request))

    return async_middleware if iscoroutinefunction(get_response) else middleware


def sync_only(get_response):
    """Below ours, this makes Django run ours in a thread even under ASGI."""
    return lambda request: get_response(request)
