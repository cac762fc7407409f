"""Other limiters, each in the least Django code that makes it limit by address."""

import limits
from django.conf import settings
from django.http import HttpResponse


def limits_middleware(get_response):
    """One fixed-window `hit` for each of BENCHMARK_RATES. It sets no headers."""
    storage = limits.storage.RedisStorage(settings.CACHES["default"]["LOCATION"])
    limiter = limits.strategies.FixedWindowRateLimiter(storage)
    rates = [limits.parse(rate) for rate in settings.BENCHMARK_RATES]

    def middleware(request):
        address = request.META["REMOTE_ADDR"]
        for rate in rates:
            if not limiter.hit(rate, address):
                return HttpResponse(status=429)
        return get_response(request)

    return middleware
