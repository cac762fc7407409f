"""Caches store no refusal, and replay nobody's quota."""

import pickle

import pytest
from django.core.cache import cache
from django.http import HttpResponse
from django.views.decorators.cache import cache_control, cache_page

from ratelimit_app.api import Limiter
from ratelimit_app.conf import MIDDLEWARE
from ratelimit_app.decorators import limit
from ratelimit_app.frameworks.caching import may_be_shared
from ratelimit_app.models import AccessEntry
from ratelimit_app.signals import request_blocked
from tests.helpers import NO, OK, without_middleware
from tests.site import views

PUBLIC = cache_control(public=True, max_age=60)


@pytest.fixture(params=["middleware", "throttle", "decorator"])
def view(request, settings, rule):
    """A view that one entry point alone holds to 2/hour."""
    cache.clear()
    rule("2/hour", key=["ip"])
    if request.param != "middleware":
        without_middleware(settings)
    return {
        "middleware": views.page,
        "throttle": views.Echo.as_view(),
        "decorator": limit(rule="api")(views.page),
    }[request.param]


def quota_headers(response):
    return [name for name in response.headers if "ratelimit" in name.lower()]


@pytest.mark.parametrize("caching", [cache_page(60), PUBLIC], ids=["cache_page", "public"])
def test_a_response_that_may_be_shared_shows_no_quota(either_client, serve, view, caching):
    serve(caching(view))
    for response in (either_client.get("/"), either_client.get("/")):
        assert (response.status_code, quota_headers(response)) == (OK, [])
        assert "max-age=60" in response["Cache-Control"]


def test_nor_does_one_in_the_sites_page_cache(client, serve, view, settings):
    page_cache = "django.middleware.cache.%sCacheMiddleware"
    settings.MIDDLEWARE = [page_cache % "Update", *settings.MIDDLEWARE, page_cache % "FetchFrom"]
    serve(view)
    assert [quota_headers(client.get("/")) for _ in range(2)] == [[], []]


def test_a_private_response_shows_it_but_its_pickled_copy_does_not(rf, client, serve, view):
    serve(cache_control(private=True, max_age=60)(view))
    response = client.get("/")
    assert response["X-RateLimit-Remaining"] == "1"
    copy = pickle.loads(pickle.dumps(response.headers))
    assert [name for name in copy if "ratelimit" in name.lower()] == []
    assert copy["Cache-Control"] == response["Cache-Control"]


def overwriting(view):
    def cached(request):
        response = view(request)
        response["Cache-Control"], response["X-Accel-Expires"] = "public, max-age=60", "60"
        return response

    return cached


@pytest.mark.parametrize("caching", [PUBLIC, overwriting], ids=["patched", "overwritten"])
def test_no_refusal_may_be_stored(either_client, serve, view, caching):
    serve(caching(view))
    refusal = [either_client.get("/") for _ in range(3)][-1]
    assert (refusal.status_code, refusal["Retry-After"]) == (NO, "1800")
    AccessEntry.objects.create(network="127.0.0.1")
    denial = either_client.get("/")
    assert denial.status_code == 403
    for response in (refusal, denial):
        assert response["Cache-Control"] == "no-store, private"
        assert "X-Accel-Expires" not in response


def test_nor_a_refusal_by_a_limiter_inside_the_view(client, serve, rule, settings):
    def busy(request):
        with (one := Limiter(concurrent=1, name="one")).hold(), one.hold():
            return HttpResponse()

    assert MIDDLEWARE in settings.MIDDLEWARE
    rule("9/hour")
    serve(busy)
    refusal = client.get("/")
    assert (refusal.status_code, refusal["Cache-Control"]) == (NO, "no-store, private")
    assert refusal["RateLimit"].startswith('"one"')


def test_a_refusal_that_waits_to_send_its_signal_can_be_pickled(rf, rule):
    def receiver(**kwargs):
        heard.append(kwargs["block"].rule)

    rule("0/hour")
    heard = []
    request_blocked.connect(receiver)
    refusal = views.Echo.as_view()(rf.get("/")).render()
    for closer in pickle.loads(pickle.dumps(refusal))._resource_closers + refusal._resource_closers:
        closer()
    assert heard == ["api"]


@pytest.mark.parametrize(
    ("headers", "is_shared"),
    [
        ({}, False),
        ({"Cache-Control": "max-age=60"}, True),
        ({"cache-control": "Public"}, True),
        ({"Cache-Control": "max-age=0, s-maxage=600"}, True),
        ({"Cache-Control": 'max-age=60, no-cache="Set-Cookie"'}, True),
        ({"Expires": "Thu, 01 Jan 2099 00:00:00 GMT"}, True),
        ({"Cache-Control": "no-store", "CDN-Cache-Control": "max-age=60"}, True),
        ({"Cache-Control": "max-age=0", "Expires": "Thu, 01 Jan 1970 00:00:00 GMT"}, False),
        ({"Cache-Control": "max-age=60, private"}, False),
        ({"Cache-Control": "public, no-cache"}, False),
        ({"X-Accel-Expires": "0"}, False),
    ],
)
def test_what_counts_as_shared(headers, is_shared):
    assert may_be_shared(headers) is is_shared
