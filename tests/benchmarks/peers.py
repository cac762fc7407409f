"""Other limiters, each in the least Django code that makes it limit by BENCHMARK_RATES."""

import socket

import hiredis
import limits
import limits.aio
from django.conf import settings
from django.core.signals import setting_changed
from django.http import HttpResponse
from django.utils.decorators import async_only_middleware
from django_ratelimit.decorators import ratelimit
from rest_framework import throttling
from rest_framework.response import Response
from rest_framework.views import APIView

from tests.benchmarks import site

chosen_view = None  # What /view/ serves.

FLOOR_SCRIPT = """
local time = redis.call('TIME')
local now, levels = time[1] * 1e6 + time[2], {}
for i, key in ipairs(KEYS) do
  local amount, period, level = ARGV[2 * i - 1], ARGV[2 * i], 0
  local state = redis.call('GET', key)
  if state then
    local was, at = struct.unpack('dd', state)
    level = math.max(0, was - (now - at) * amount / period / 1e6)
  end
  if level + 1 > tonumber(amount) then return 0 end
  levels[i] = level + 1
end
for i, key in ipairs(KEYS) do
  redis.call('SET', key, struct.pack('dd', levels[i], now), 'EX', ARGV[2 * i])
end
return 1
"""


def rates():
    return [limits.parse(rate) for rate in settings.BENCHMARK_RATES]


def floor_middleware(get_response):
    """The least script for as many buckets, over a bare socket. No matching, no headers."""
    sha = site.redis.client.script_load(FLOOR_SCRIPT)
    sizes = [number for rate in rates() for number in (rate.amount, rate.get_expiry())]
    numbers = range(len(sizes) // 2)
    connection = socket.create_connection(("127.0.0.1", site.redis.port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def middleware(request):
        keys = [f"floor:{request.META['REMOTE_ADDR']}:{n}" for n in numbers]
        connection.sendall(hiredis.pack_command(("EVALSHA", sha, len(keys), *keys, *sizes)))
        admitted = connection.recv(64) == b":1\r\n"
        return get_response(request) if admitted else HttpResponse(status=429)

    return middleware


def floor_throttle():
    """The floor inside a DRF view. It goes by address, so it need not even look at the user."""
    middleware = floor_middleware(lambda request: None)

    class Floor(throttling.BaseThrottle):
        def allow_request(self, request, view):
            return middleware(request._request) is None

    return Floor


def limits_middleware(get_response):
    """One fixed-window `hit` for each rate. It sets no headers."""
    limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.RedisStorage(site.redis.url))
    own = rates()

    def middleware(request):
        address = request.META["REMOTE_ADDR"]
        for rate in own:
            if not limiter.hit(rate, address):
                return HttpResponse(status=429)
        return get_response(request)

    return middleware


def limits_with_headers_middleware(get_response):
    """The same, with quota headers for the first rate. Reading them takes another call."""
    limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.RedisStorage(site.redis.url))
    own = rates()

    def middleware(request):
        address = request.META["REMOTE_ADDR"]
        admitted = all(limiter.hit(rate, "headers", address) for rate in own)
        response = get_response(request) if admitted else HttpResponse(status=429)
        window = limiter.get_window_stats(own[0], "headers", address)
        response["X-RateLimit-Limit"] = own[0].amount
        response["X-RateLimit-Remaining"] = window.remaining
        response["X-RateLimit-Reset"] = int(window.reset_time)
        return response

    return middleware


@async_only_middleware
def async_limits_middleware(get_response):
    storage = limits.aio.storage.RedisStorage(f"async+{site.redis.url}", implementation="redispy")
    limiter, own = limits.aio.strategies.FixedWindowRateLimiter(storage), rates()

    async def middleware(request):
        address = request.META["REMOTE_ADDR"]
        for rate in own:
            if not await limiter.hit(rate, address):
                return HttpResponse(status=429)
        return await get_response(request)

    return middleware


def trafficwatch_middleware(get_response):
    from django_trafficwatch.middleware import TrafficWatchMiddleware

    rules = [{"WINDOW_SECONDS": r.get_expiry(), "MAX_REQUESTS": r.amount} for r in rates()]
    settings.TRAFFICWATCH = {"BACKEND": "redis", "PATH_RULES": {"/api/": rules}}
    setting_changed.send(None, setting="TRAFFICWATCH", value=settings.TRAFFICWATCH, enter=True)
    return TrafficWatchMiddleware(get_response)


def plain_view(request):
    return HttpResponse("ok")


def django_ratelimit_view():
    view = plain_view
    for rate in rates():
        view = ratelimit(group="bench", key="ip", rate=f"{rate.amount}/{rate.get_expiry()}s")(view)
    return view


def drf_throttles(base=throttling.AnonRateThrottle):
    return [type("T", (base,), {"rate": rate, "scope": rate}) for rate in settings.BENCHMARK_RATES]


def drf_view(throttles=(), authentication=()):
    class View(APIView):
        throttle_classes, authentication_classes = throttles, authentication

        def get(self, request):
            return Response("ok")

    return View.as_view()
