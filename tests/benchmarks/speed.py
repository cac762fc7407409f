"""The time that each limiter adds to a whole request."""

import asyncio
import itertools
import multiprocessing
import statistics
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

from django.conf import settings
from django.contrib.auth.models import Group, User
from django.core.handlers.asgi import ASGIHandler
from django.test import override_settings
from rest_framework.authentication import TokenAuthentication
from rest_framework.authtoken.models import Token
from rest_framework.throttling import UserRateThrottle

from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.models import AccessEntry
from ratelimit_app.process import runtime
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.stores.connections import Connections
from ratelimit_app.throttling import RuleThrottle
from tests.benchmarks import peers, site, timing
from tests.benchmarks.site import OURS, ROOMY, Caller, rule
from tests.benchmarks.timing import judge, judge_at_least, report
from tests.deployment.sites import redis_caches
from tests.deployment.slow_proxy import SlowProxy
from tests.servers import RedisCluster

THREE = ["1000/minute", "10000/hour", "100000/day"]
PEERS = "tests.benchmarks.peers"
# It stays open, because `limits` offers no way to close its connections.
LOOP = asyncio.new_event_loop()


class ViewCaller(Caller):
    """For limiters that are part of the view."""

    def __init__(self, view, **options):
        super().__init__(path="/view/", **options)
        self.view = view

    def before_round(self):
        peers.chosen_view = self.view


def compare(pairs):
    """`pairs` maps a name to a caller and its twin with no limiter. Returns µs added."""
    callers = {caller: caller for pair in pairs.values() for caller in pair}
    for caller in callers:
        caller.before_round()
        for _ in site.ADDRESSES:
            caller()
    rounds, added = timing.time_rounds(callers), {}
    for name, (caller, bare) in pairs.items():
        low, added[name], high = timing.added_time(rounds[caller], rounds[bare])
        whole = statistics.median(rounds[bare])
        print(f"  {name:<20}{added[name]:+7.1f} µs ({low:.1f} to {high:.1f}) on {whole:.1f}")
    # A limiter that had given up on Redis would look fast.
    assert runtime.current().engine.store.fault is None
    return added


def against_peers(rates):
    settings.BENCHMARK_RATES = rates
    site.use_rules(rule(*rates))
    bare, ours = Caller(), Caller(OURS)
    assert ours()["RateLimit"].count(";r=") == len(rates)
    added = compare(
        {
            "ours": (ours, bare),
            "floor": (Caller(f"{PEERS}.floor_middleware"), bare),
            "limits": (Caller(f"{PEERS}.limits_middleware"), bare),
            "limits, with headers": (Caller(f"{PEERS}.limits_with_headers_middleware"), bare),
            "trafficwatch": (Caller(f"{PEERS}.trafficwatch_middleware"), bare),
            "django-ratelimit": (
                ViewCaller(peers.django_ratelimit_view()),
                ViewCaller(peers.plain_view),
            ),
            "DRF": (
                ViewCaller(peers.drf_view(peers.drf_throttles())),
                ViewCaller(peers.drf_view()),
            ),
        }
    )
    ours, floor = added.pop("ours"), added.pop("floor")
    report(ours / added["limits, with headers"], "of limits with headers")
    return ours / min(added.values()), ours / floor, ours / added["limits"]


def one_limit():
    """by address, every request admitted"""
    _, _, of_limits = against_peers(THREE[:1])
    judge(of_limits, "of limits", 1.25)


def three_limits():
    """by address, every request admitted"""
    of_peer, of_floor, of_limits = against_peers(THREE)
    report(of_limits, "of limits")
    report(of_floor, "of the floor")
    judge(of_peer, "of the fastest peer", 0.6)


def _busy(rates):
    """For ten clients that send all the requests: ours, as a share of `limits`."""
    settings.BENCHMARK_RATES = rates
    site.use_rules(rule(*rates, prefetch=True))

    def caller(*middleware):
        return Caller(*middleware, addresses=itertools.cycle(site.ADDRESSES[:10]))

    bare, ours = caller(), caller(OURS)
    added = compare({"ours": (ours, bare), "limits": (caller(f"{PEERS}.limits_middleware"), bare)})
    before = site.script_calls()
    for _ in range(20_000):
        ours()
    judge_at_least(20_000 / (site.script_calls() - before), "requests to a call of Redis", 20)
    return added["ours"] / added["limits"]


def prefetch():
    """ten busy clients, by address: one limit, and then three"""
    judge(_busy(ROOMY[:1]), "of limits, with one", 0.5)
    judge(_busy(ROOMY), "of limits, with three", 0.23)


def _relay(port, delay, ports):
    with SlowProxy(port, delay) as proxy:
        ports.put(proxy.port)
        time.sleep(600)


@contextmanager
def _redis_behind(delay):
    """The relay has a process of its own, so that it does not wait for ours."""
    ports = (context := multiprocessing.get_context("fork")).Queue()
    relay = context.Process(target=_relay, args=(site.redis.port, delay, ports), daemon=True)
    relay.start()
    url = f"redis://127.0.0.1:{(port := ports.get())}/0"
    try:
        with (
            mock.patch.multiple(site.redis, url=url, port=port),
            override_settings(CACHES=redis_caches(url)),
        ):
            yield
    finally:
        relay.terminate()


def distant_redis():
    """ten busy clients and one limit, with 0.5 ms of delay to Redis"""
    settings.BENCHMARK_RATES, clients = ROOMY[:1], site.ADDRESSES[:10]
    # Long rounds, since a client that has been idle for a second is no longer busy.
    with _redis_behind(0.0005), mock.patch.multiple(timing, ROUNDS=3, CALLS_PER_ROUND=3000):
        pairs, bare = {}, Caller()
        for name, prefetches in (("ours", False), ("ours, prefetching", True)):
            site.use_rules(rule(ROOMY[0], prefetch=prefetches))
            pairs[name] = WithRoutes(), bare
        for name in ("floor", "limits", "trafficwatch"):
            pairs[name] = Caller(f"{PEERS}.{name}_middleware"), bare
        for name, view, plain in (
            ("django-ratelimit", peers.django_ratelimit_view(), peers.plain_view),
            ("DRF", peers.drf_view(peers.drf_throttles()), peers.drf_view()),
        ):
            pairs[name] = ViewCaller(view), ViewCaller(plain)
        for caller, _ in pairs.values():
            caller.addresses = itertools.cycle(clients)
        added = compare(pairs)
    report(added["ours, prefetching"] / added["limits"], "of limits")


def prefetch_on_cluster():
    """ten busy clients under a global limit and one by address, on three primaries"""
    with (
        RedisCluster() as cluster,
        override_settings(RATELIMIT={"CLUSTER_URL": cluster.nodes[0].url}),
    ):
        everyone, each = rule(ROOMY[0], name="everyone", key=["global"]), rule(ROOMY[0])
        callers = {}
        for name, rules in {
            "neither prefetches": (everyone, each),
            "the global one does": (everyone | {"prefetch": True}, each),
            "both do": (everyone | {"prefetch": True}, each | {"prefetch": True}),
        }.items():
            site.use_rules(*rules)
            callers[name] = WithRoutes()
            callers[name].addresses = itertools.cycle(site.ADDRESSES[:10])
        bare = Caller()
        compare({name: (caller, bare) for name, caller in callers.items()})


class Stranger(Caller):
    """Each request has an address and a path that have not been seen, so no cache helps."""

    numbers = itertools.count()

    def __call__(self):
        number = next(self.numbers)
        self.addresses = iter([f"20.{number >> 16}.{number >> 8 & 255}.{number & 255}"])
        self.path = f"{site.PATH}{number}/"
        return super().__call__()


def strangers():
    """three limits, every request from a new address and for a new path"""
    settings.BENCHMARK_RATES = THREE
    site.use_rules(rule(*THREE))
    bare, stacks = Stranger(), {name: f"{PEERS}.{name}_middleware" for name in ("floor", "limits")}
    added = compare(
        {name: (Stranger(each), bare) for name, each in ({"ours": OURS} | stacks).items()}
    )
    report(added["ours"] / added["limits"], "of limits")


class Without(Caller):
    """Ours, with one method replaced for the length of a round."""

    patch = ExitStack()

    def __init__(self, *replacement):
        super().__init__(OURS)
        self.replacement = replacement

    def before_round(self):
        self.patch.close()
        if self.replacement:
            self.patch.enter_context(mock.patch.object(*self.replacement))


def profile():
    """three limits: the time that is left with one part taken out"""
    site.use_rules(rule(*THREE))
    reply = [time.time_ns() // 1000, 0, *[0, 99_999, 1] * 3]

    def answer_decisions(connections, commands, send=Connections.send):
        return [reply] if commands[0][0] == b"EVALSHA" else send(connections, commands)

    parts = {
        "nothing": (),
        "the call to Redis": (Connections, "send", answer_decisions),
        "the headers": (Decision, "headers", lambda *args: {}),
        "the history": (Ticket, "record", lambda *args: None),
    }
    bare = Caller()
    compare({name: (Without(*replacement), bare) for name, replacement in parts.items()})
    Without.patch.close()
    settings.BENCHMARK_RATES = THREE
    for name, caller in [
        ("our", Caller(OURS)),
        ("the floor's", Caller(f"{PEERS}.floor_middleware")),
    ]:
        site.redis.client.config_resetstat()
        for _ in range(5000):
            caller()
        inside = site.redis.client.info("commandstats")["cmdstat_evalsha"]["usec_per_call"]
        print(f"  {name} script takes {inside:.1f} µs inside Redis")


def refused():
    """a client that is over its limit keeps sending"""
    site.use_rules(rule("1/hour"))
    Caller(OURS, addresses=["10.9.9.9"])()
    flooder, bare = Caller(OURS, addresses=itertools.repeat("10.9.9.9"), status=429), Caller()
    before, start = site.script_calls(), time.monotonic()
    rounds = timing.time_rounds({"refused": flooder, "bare": bare})
    scripts = (site.script_calls() - before) / (time.monotonic() - start)
    print(f"  {scripts:.1f} scripts a second, with those of the background jobs")
    print(f"  {statistics.median(rounds['refused']):.1f} µs for the whole request")
    ratios = (a / b for a, b in zip(rounds["refused"], rounds["bare"], strict=True))
    judge(statistics.median(ratios), "of an empty view with no limiter", 1.5)


def no_rule():
    """no rule matches"""
    settings.BENCHMARK_RATES = THREE[:1]
    site.use_rules(rule(*THREE))
    bare = Caller(path="/free/")
    floor = Caller(f"{PEERS}.floor_middleware", path="/free/")
    added = compare({"ours": (Caller(OURS, path="/free/"), bare), "floor": (floor, bare)})
    report(added["ours"] / added["floor"], "of the floor for one limit")


class WithRoutes(Caller):
    """Keeps the routes that are in force now, whatever is edited later."""

    def __init__(self):
        super().__init__(OURS)
        process = runtime.up_to_date()
        self.engine, self.routes = process.engine, process.engine.routes
        self.lists = process.feature(Lists)
        self.access = self.lists.access

    def before_round(self):
        self.engine.routes, self.lists.access = self.routes, self.access


def many_rules():
    """three limits, among 10,000 rules and among 10"""
    site.use_rules(rule(*THREE), others=9)
    few = WithRoutes()
    site.use_rules(rule(*THREE), others=9999)
    many, bare = WithRoutes(), Caller()
    added = compare({"10 rules": (few, bare), "10,000 rules": (many, bare)})
    judge(added["10,000 rules"] / added["10 rules"], "of the time with 10", 1.1)


def long_list():
    """three limits, with 50,000 allow and deny entries and with none"""
    site.use_rules(rule(*THREE))
    empty = WithRoutes()
    networks = (f"11.{n // 250}.{n % 250}.0/{24 + n % 9}" for n in range(50_000))
    AccessEntry.objects.bulk_create(AccessEntry(network=network) for network in networks)
    full, bare = WithRoutes(), Caller()
    added = compare({"no entries": (empty, bare), "50,000 entries": (full, bare)})
    judge(added["50,000 entries"] / added["no entries"], "of the time with none", 1.1)
    AccessEntry.objects.all().delete()


def throttle():
    """`RuleThrottle`, token users with a tier, two limits"""
    settings.BENCHMARK_RATES = THREE[:2]
    limits = [{"tier": "pro", "rate": rate} for rate in THREE[:2]]
    tiers = [{"name": "pro", "groups": ["pro"]}]
    site.use_rules(rule(paths=["/view/"], key=["user"], limits=limits), tiers=tiers)
    users = User.objects.bulk_create(User(username=f"user{n}") for n in range(1000))
    Group.objects.get(name="pro").user_set.add(*users)
    tokens = Token.objects.bulk_create(Token(key=Token.generate_key(), user=u) for u in users)
    headers = [{"HTTP_AUTHORIZATION": f"Token {token.key}"} for token in tokens]
    settings.DATABASES["default"]["CONN_MAX_AGE"] = None

    def caller(*throttles):
        return ViewCaller(peers.drf_view(throttles, [TokenAuthentication]), headers=headers)

    bare, ours, theirs = (
        caller(),
        caller(RuleThrottle),
        caller(*peers.drf_throttles(UserRateThrottle)),
    )
    ours.before_round()
    assert ours()["RateLimit"].count(";r=") == 2
    floor = caller(peers.floor_throttle())
    added = compare(
        {"ours": (ours, bare), "floor": (floor, bare), "two DRF throttles": (theirs, bare)}
    )
    report(added["ours"] / added["two DRF throttles"], "of DRF's")


async def asgi_request(handler, address):
    scope = {"type": "http", "method": "GET", "path": "/api/async/", "client": (address, 1)}
    messages = [{"type": "http.request"}]

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        assert message.get("status", 200) == 200

    await handler(scope, receive, send)


def asgi():
    """CPU time of the process, three limits, 64 requests at once"""
    settings.BENCHMARK_RATES = THREE
    site.use_rules(rule(*THREE))
    stacks = {"bare": [], "limits.aio": [f"{PEERS}.async_limits_middleware"], "ours": [OURS]}
    handlers, addresses = {}, itertools.cycle(site.ADDRESSES)
    for name, settings.MIDDLEWARE in stacks.items():
        handlers[name] = ASGIHandler()

    async def client(handler):
        for _ in range(2):
            await asgi_request(handler, next(addresses))

    async def measure():
        rounds = {name: [] for name in handlers}
        for _ in range(timing.ROUNDS):
            for name, handler in handlers.items():
                start = time.process_time()
                await asyncio.gather(*(client(handler) for _ in range(64)))
                rounds[name].append((time.process_time() - start) / 128 * 1e6)
        return rounds

    before, rounds = site.script_calls(), LOOP.run_until_complete(measure())
    assert site.script_calls() - before >= timing.ROUNDS * 128 * 4 - 3
    bare = rounds.pop("bare")
    added = {name: timing.added_time(times, bare)[1] for name, times in rounds.items()}
    for name, cpu in added.items():
        print(f"  {name:<20}{cpu:+7.1f} µs on {statistics.median(bare):.1f}")
    report(added["ours"] / added["limits.aio"], "of what limits.aio adds")


CASES = [
    one_limit,
    three_limits,
    prefetch,
    distant_redis,
    prefetch_on_cluster,
    strangers,
    profile,
    refused,
    no_rule,
    long_list,
    throttle,
    asgi,
    many_rules,
]
