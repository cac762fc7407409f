"""The stand-ins for DRF's own throttles, and the view of one's limits."""

import gc
import weakref

import pytest
from django.core.cache import cache
from rest_framework import throttling as theirs
from rest_framework.request import Request
from rest_framework.response import Response

from ratelimit_app import throttling as ours
from ratelimit_app.process import runtime
from tests.helpers import NO, OK, passed, stats, statuses, without_middleware
from tests.site.views import Echo

pytestmark = pytest.mark.usefixtures("each_store")
RATES = {"anon": "2/min", "user": "3/min", "uploads": "1/day", "day": "4/day"}


@pytest.fixture(autouse=True, params=["with the middleware", "alone"])
def _site(request, settings, monkeypatch):
    monkeypatch.setattr(theirs.SimpleRateThrottle, "THROTTLE_RATES", RATES)
    if request.param == "alone":
        without_middleware(settings)


def view(*throttles, **attributes):
    return type("View", (Echo,), {"throttle_classes": throttles, **attributes}).as_view()


@pytest.mark.parametrize("module", [theirs, ours])
def test_they_decide_as_drfs_do(client, serve, member, module):
    class ByHeader(module.SimpleRateThrottle):
        rate = "1/hour"

        def get_cache_key(self, request, view):
            return request.headers.get("X-Key")

    scoped = module.ScopedRateThrottle
    serve(
        view(module.AnonRateThrottle),
        view(module.UserRateThrottle),
        view(scoped, throttle_scope="uploads"),
        view(scoped),
        view(ByHeader),
    )
    callers = [{}, member("ada").headers | {"X-Key": "k"}]
    assert [[passed(client, f"/{n}/", 5, headers=h) for n in range(5)] for h in callers] == [
        [2, 3, 1, 5, 5],
        [5, 3, 1, 5, 1],
    ]


class Daily(ours.UserRateThrottle):
    scope = "day"


def test_a_views_throttles_are_one_call_and_all_or_nothing(client, serve, rule, monkeypatch):
    serve(view(Daily, ours.AnonRateThrottle, ours.RuleThrottle))
    rule("9/hour")
    store, trips = runtime.current().engine.store, []
    monkeypatch.setattr(store, "ask", lambda call, ask=store.ask: trips.append(call) or ask(call))
    monkeypatch.setattr(store, "run", None)
    assert statuses(client, "/", 2) == [OK, OK]
    assert len(trips) == 2
    refused = [client.get("/") for _ in range(3)][-1]
    assert (refused.status_code, refused["Retry-After"]) == (NO, "60")
    assert '"drf-day";r=2;' in refused["RateLimit"]
    assert stats() == {"api": (2, 0, 0), "drf-anon": (2, 3, 0), "drf-day": (2, 0, 0)}


def test_a_finished_request_leaves_nothing_for_the_garbage_collector(client, serve):
    visits = []

    def get(self, request):
        visits.append(weakref.ref(request.ratelimit_visit))
        return Response()

    serve(view(Daily, get=get))
    client.get("/")  # The first call to Redis meets errors, whose tracebacks are cycles.
    gc.disable()
    try:
        assert client.get("/").status_code == OK
        assert visits[1]() is None
    finally:
        gc.enable()


class UnlessAsked(ours.AnonRateThrottle):
    def allow_request(self, request, view):
        return "free" in request.GET or super().allow_request(request, view)


class Foreign(theirs.BaseThrottle):
    def allow_request(self, request, view):
        return "deny" not in request.GET


@pytest.mark.parametrize("order", [1, -1])
def test_overridden_and_foreign_throttles_are_respected(client, serve, order):
    serve(view(*[Daily, UnlessAsked, Foreign][::order]))
    assert statuses(client, "/?deny", 5) == [NO] * 5
    assert statuses(client, "/", 4) == [OK, OK, NO, NO]
    assert statuses(client, "/?free", 3) == [OK, OK, NO]


@pytest.mark.parametrize(("proxies", "admitted"), [(None, 2), (1, 5)])
def test_a_clients_own_header_counts_only_with_num_proxies(
    client, serve, settings, proxies, admitted
):
    settings.REST_FRAMEWORK = {**settings.REST_FRAMEWORK, "NUM_PROXIES": proxies}
    serve(view(ours.AnonRateThrottle))
    sent = [{"X-Forwarded-For": f"203.0.113.{n}"} for n in range(5)]
    assert sum(passed(client, "/", 1, headers=headers) for headers in sent) == admitted


def test_callers_read_their_own_limits(client, rule, member, settings):
    defaults = {"DEFAULT_THROTTLE_CLASSES": ["ratelimit_app.throttling.UserRateThrottle"]}
    settings.REST_FRAMEWORK = settings.REST_FRAMEWORK | defaults
    headers = member("ada", "pro").headers
    rule("1/hour", {"tier": "pro", "rate": "60/hour", "burst": 5}, paths=["/api/items/"])
    rule("9/hour", name="all", key=["global"], paths=["/api/items/"])
    rule("9/hour", name="trial", mode="shadow", paths=["/api/items/"])
    client.get("/api/items/", headers=headers)
    for _ in range(2):
        assert client.get("/api/limits/", headers=headers).json() == {
            "tier": "pro",
            "limits": [
                {
                    "name": "api",
                    "tier": "pro",
                    "paths": ["/api/items/"],
                    "unit": "requests",
                    "used": 1,
                    "renews_at": None,
                    "limit": 60,
                    "period": 3600,
                    "burst": 5,
                    "remaining": 4,
                    "balance": None,
                    "more_in": pytest.approx(60, abs=5),
                },
                {
                    "name": "drf-user",
                    "tier": "pro",
                    "paths": [],
                    "unit": "requests",
                    "used": 0,
                    "renews_at": None,
                    "limit": 3,
                    "period": 60,
                    "burst": 3,
                    "remaining": 3,
                    "balance": None,
                    "more_in": 0,
                },
            ],
        }


def test_one_request_object_pays_for_each_call(rf):
    throttled, request = view(ours.AnonRateThrottle, Daily), rf.get("/")
    assert [throttled(request).status_code for _ in range(3)] == [OK, OK, NO]


def test_a_throttle_that_is_called_directly(rf):
    request = Request(rf.get("/"))
    throttle = ours.AnonRateThrottle()
    assert [throttle.allow_request(request, object()) for _ in range(3)] == [True, True, False]
    assert stats() == {"drf-anon": (2, 1, 0)}


@pytest.mark.parametrize("module", [theirs, ours])
def test_an_overridden_timer_is_the_clock(client, serve, module):
    timed = type("Timed", (module.AnonRateThrottle,), {})
    serve(view(timed))
    answers = []
    for now in (0, 0, 0, 30, 61, 61, 61):
        timed.timer = lambda self, now=now: now
        answers.append(client.get("/").get("Retry-After"))
    assert answers == [None, None, "60", "30", None, None, "60"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_throttle_with_a_timer_is_all_or_nothing_with_the_others(client, serve, order):
    timed = type("Timed", (ours.AnonRateThrottle,), {"timer": lambda self: 5})
    serve(view(*[timed, Daily, Foreign][::order]), view(Daily))
    assert statuses(client, "/0/?deny", 3) == [NO] * 3
    assert statuses(client, "/0/", 4) == [OK, OK, NO, NO]
    assert passed(client, "/1/", 4) == 2


def test_a_request_whose_view_raises_is_counted(client, serve):
    client.raise_request_exception = False
    serve(view(Daily, get=lambda self, request: 1 / 0))
    assert client.get("/").status_code == 500
    assert stats() == {"drf-day": (1, 0, 0)}


def test_clearing_the_cache_resets_them_at_once(client, serve, on_redis):
    serve(view(ours.AnonRateThrottle))
    assert statuses(client, "/", 3) == [OK, OK, NO]
    cache.clear()
    assert client.get("/").status_code == OK


def test_throttles_keep_apart_what_the_caches_key_function_does(client, serve, settings):
    tenant = ["a"]
    by_tenant = {"KEY_FUNCTION": lambda key, prefix, version: f"{tenant[0]}:{key}"}
    settings.CACHES = {"default": settings.CACHES["default"] | by_tenant}
    throttle = type("Twice", (ours.AnonRateThrottle,), {"rate": "2/hour"})
    serve(Echo.as_view(throttle_classes=[throttle]))
    admitted = []
    for tenant[0] in "aba":
        admitted.append(passed(client, "/", 3))
    assert admitted == [2, 2, 0]
