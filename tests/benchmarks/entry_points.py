"""The time added through each way in but the middleware, and by a quota that the ledger keeps."""

import asyncio
import itertools

import limits
from django.conf import settings
from django.contrib.auth.models import User

from ratelimit_app import asgi, wsgi
from ratelimit_app.api import Limiter
from ratelimit_app.decorators import limit
from ratelimit_app.process import runtime
from tests.benchmarks import peers, site
from tests.benchmarks.site import OURS, Caller, rule
from tests.benchmarks.speed import LOOP, PEERS, THREE, ViewCaller, compare
from tests.benchmarks.timing import report


class Function:
    """Each call passes the next address to a function."""

    def __init__(self, function):
        self.function, self.addresses = function, itertools.cycle(site.ADDRESSES)

    def before_round(self):
        pass

    def __call__(self):
        assert self.function(next(self.addresses))


def hit_with_limits(rate):
    limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.RedisStorage(site.redis.url))
    item = limits.parse(rate)
    return Function(lambda address: limiter.hit(item, address))


def signed_in_middleware(get_response):
    users = itertools.cycle(list(User.objects.filter(username__startswith="payer")))

    def middleware(request):
        request.user = next(users)
        return get_response(request)

    return middleware


def quota():
    """a monthly quota for each of 1,000 users, with the ledger"""
    settings.BENCHMARK_RATES = ["1000000/month"]
    site.use_rules(rule(*settings.BENCHMARK_RATES, key=["user"]))
    User.objects.bulk_create(User(username=f"payer{n}") for n in range(1000))
    sign_in = f"{__name__}.signed_in_middleware"
    bare, theirs = Caller(sign_in), Caller(sign_in, f"{PEERS}.limits_middleware")
    added = compare({"ours": (Caller(sign_in, OURS), bare), "limits": (theirs, bare)})
    report(added["ours"] / added["limits"], "of limits, which keeps no ledger")


def decorator():
    """`@limit` with one limit by address, and no middleware"""
    settings.BENCHMARK_RATES = THREE[:1]
    site.use_rules()
    bare, ours = (
        ViewCaller(v) for v in (peers.plain_view, limit(THREE[0], key="ip")(peers.plain_view))
    )
    theirs = ViewCaller(peers.django_ratelimit_view())
    added = compare({"ours": (ours, bare), "django-ratelimit": (theirs, bare)})
    report(added["ours"] / added["django-ratelimit"], "of django-ratelimit's decorator")


def limiter():
    """`Limiter.spend` with one limit"""
    site.use_rules()
    ours, bare = Function(Limiter(THREE[0], name="bench").spend), Function(bool)
    added = compare({"ours": (ours, bare), "limits": (hit_with_limits(THREE[0]), bare)})
    report(added["ours"] / added["limits"], "of limits")


def through_wsgi(app):
    def call(address):
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": site.PATH, "REMOTE_ADDR": address}
        return b"".join(app(environ, lambda status, headers: None)) == b"ok"

    return Function(call)


def through_asgi(app):
    async def call(address):
        scope = {"type": "http", "method": "GET", "path": site.PATH, "client": (address, 1)}
        sent = asyncio.Queue()
        await app(scope | {"headers": []}, sent.get, sent.put)
        return sent.get_nowait()["status"] == 200

    return Function(lambda address: LOOP.run_until_complete(call(address)))


def wsgi_app(environ, start_response):
    start_response("200 OK", [])
    return [b"ok"]


async def asgi_app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"ok"})


def wrappers():
    """one limit by address on a bare WSGI and a bare ASGI application, one request at a time"""
    site.use_rules(rule(THREE[0]))
    runtime.current().keeper.publish(5)
    on_wsgi = wsgi.RateLimitMiddleware(wsgi_app, site.redis.url)
    on_asgi = asgi.RateLimitMiddleware(asgi_app, site.redis.url)
    added = compare(
        {
            "WSGI": (through_wsgi(on_wsgi), through_wsgi(wsgi_app)),
            "ASGI": (through_asgi(on_asgi), through_asgi(asgi_app)),
            "limits": (hit_with_limits(THREE[0]), Function(bool)),
        }
    )
    for name, wrapper in (("WSGI", on_wsgi), ("ASGI", on_asgi)):
        assert wrapper.process.rulebook.rules
        wrapper.process.close()
        report(added[name] / added["limits"], f"of a sync `hit` of limits, under {name}")


CASES = [quota, decorator, limiter, wrappers]
