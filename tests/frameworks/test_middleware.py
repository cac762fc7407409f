"""Requests through the middleware and the throttle, on each store."""

import time

import http_sf
import pytest
from asgiref.sync import async_to_sync
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from ratelimit_app.conf import MIDDLEWARE
from ratelimit_app.models import Limit, Rule
from tests.helpers import NO, OK, passed, stats, statuses, without_middleware

pytestmark = pytest.mark.usefixtures("each_store")


@pytest.mark.parametrize("key", ["ip", "user", "global"])
@pytest.mark.parametrize("path", ["/page/", "/async/", "/api/items/", "/api/unthrottled/"])
def test_a_limit_admits_what_it_says(client, rule, key, path):
    rule("3/hour", key=[key])
    assert statuses(client, path, 5) == [OK, OK, OK, NO, NO]
    assert stats() == {"api": (3, 2, 0)}


@pytest.mark.parametrize("key", ["ip", "user"])
@pytest.mark.parametrize("path", ["/page/", "/async/", "/api/items/"])
def test_async_requests_are_limited_alike(async_client, rule, member, key, path):
    rule("2/hour", key=[key])
    async_client.force_login(member("ada"))
    assert [async_to_sync(async_client.get)(path).status_code for _ in range(3)] == [OK, OK, NO]


def test_a_refused_request_spends_from_no_limit(client, rule, member):
    rule("2/hour", name="each")
    rule("10/hour", name="all", key=["global"])
    assert passed(client, "/api/items/", 20, headers=member("a").headers) == 2
    for name in "bcde":
        assert passed(client, "/api/items/", 2, headers=member(name).headers) == 2
    assert stats() == {"each": (10, 18, 0), "all": (10, 0, 0)}


@pytest.mark.parametrize("accept", ["application/json", "text/html"])
@pytest.mark.parametrize("key", ["ip", "user"])
def test_middleware_and_throttle_together_charge_once(client, rule, accept, key):
    rule("3/hour", key=[key])
    responses = [client.get("/api/items/", headers={"Accept": accept}) for _ in range(4)]
    assert [(r.status_code, r["X-RateLimit-Remaining"]) for r in responses] == [
        (OK, "2"),
        (OK, "1"),
        (OK, "0"),
        (NO, "0"),
    ]


def test_the_throttle_works_alone(client, rule, settings):
    without_middleware(settings)
    rule("1/hour")
    allowed, refused = client.get("/api/items/"), client.get("/api/items/")
    assert (allowed.status_code, allowed["RateLimit"]) == (OK, '"api";r=0;t=3600')
    assert (refused.status_code, refused["Retry-After"]) == (NO, "3600")
    assert statuses(client, "/page/", 2) == [OK, OK]


def handler(exception, context):
    from rest_framework.response import Response

    return Response({"kind": type(exception).__name__, "wait": exception.wait}, status=429)


def test_a_refusal_in_drf_goes_through_the_sites_handler(client, rule, settings):
    settings.REST_FRAMEWORK = {**settings.REST_FRAMEWORK, "EXCEPTION_HANDLER": handler}
    rule("1/minute")
    client.get("/api/items/")
    refused = client.get("/api/items/")
    assert refused.json() == {"kind": "Throttled", "wait": 60}
    assert refused["Retry-After"] == "60"


def test_headers_name_every_limit_and_the_tightest(client, rule):
    rule({"rate": "60/minute", "burst": 5}, "3/hour")
    rule("100/hour", name="all", key=["global"])
    response = client.get("/page/")
    assert http_sf.parse(response["RateLimit-Policy"].encode(), tltype="list") == [
        ("all", {"q": 100, "w": 3600}),
        ("api.1m", {"q": 60, "w": 60, "rl-burst": 5}),
        ("api.1h", {"q": 3, "w": 3600}),
    ]
    assert http_sf.parse(response["RateLimit"].encode(), tltype="list") == [
        ("all", {"r": 99, "t": 36}),
        ("api.1m", {"r": 4, "t": 1}),
        ("api.1h", {"r": 2, "t": 1200}),
    ]
    assert (response["X-RateLimit-Limit"], response["X-RateLimit-Remaining"]) == ("3", "2")
    assert int(response["X-RateLimit-Reset"]) == pytest.approx(time.time() + 1200, abs=30)
    assert "Retry-After" not in response


def test_a_refusal_is_a_problem_document_with_the_longest_wait(client, rule):
    rule("1/minute", "1/hour")
    client.get("/page/")
    response = client.get("/page/")
    assert response["Content-Type"] == "application/problem+json"
    assert response["Retry-After"] == "3600"
    assert response.json() == {
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "Try again in 3600 seconds.",
        "retry_after": 3600,
        "violated-policies": ["api.1m", "api.1h"],
    }


def test_a_browser_gets_a_page_that_the_site_can_replace(client, rule, settings, tmp_path):
    rule("1/minute")
    browser = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
    client.get("/page/")
    assert "again in 60 seconds" in client.get("/page/", headers=browser).text
    (tmp_path / "ratelimit_app").mkdir()
    (tmp_path / "ratelimit_app/429.html").write_text("Ours: {{ retry_after }} {{ request.path }}")
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    assert client.get("/page/", headers=browser).text == "Ours: 60 /page/"
    settings.TEMPLATES = []
    assert client.get("/page/", headers=browser).json()["status"] == NO


def test_zero_admits_nobody_and_unlimited_everybody(client, rule, member):
    rule({"tier": "anonymous", "rate": "0/minute"}, {"tier": "authenticated", "rate": "unlimited"})
    assert client.get("/page/").json()["detail"] == "This limit admits no requests."
    response = client.get("/api/items/", headers=member("ada").headers)
    assert response.status_code == OK
    assert "RateLimit" not in response
    assert stats() == {"api": (1, 1, 0)}


def test_rules_that_are_off_and_the_off_switch_limit_nothing(client, rule, configure):
    rule("0/hour", mode="off")
    assert client.get("/page/").status_code == OK
    rule("0/hour")
    configure(ENABLED=False)
    assert statuses(client, "/page/", 1) + statuses(client, "/api/items/", 1) == [OK, OK]


def test_a_rule_by_address_touches_no_session(client, rule, member):
    rule("5/hour", key=["ip"])
    client.force_login(member("ada"))
    with CaptureQueriesContext(connection) as queries:
        response = client.get("/page/")
    assert "Cookie" not in response.get("Vary", "")
    assert not queries


def test_unknown_urls_and_csrf_failures_pay_on_the_way_out(rule):
    client = Client(enforce_csrf_checks=True)
    rule("2/hour")
    assert statuses(client, "/nowhere/", 1) + statuses(client, "/page/", 2, "post") == [
        404,
        403,
        NO,
    ]


def test_a_write_that_was_carried_out_keeps_its_response(client, rule):
    rule("1/hour")
    assert statuses(client, "/api/skips-checks/", 1, "post") == [201]
    served = client.post("/api/skips-checks/")
    assert (served.status_code, served["X-RateLimit-Remaining"]) == (201, "0")
    assert "Retry-After" not in served
    assert client.get("/api/skips-checks/").status_code == NO
    assert stats() == {"api": (2, 1, 0)}


def test_preflights_cost_nothing_and_a_refusal_has_cors_headers(client, rule, settings):
    settings.MIDDLEWARE = ["corsheaders.middleware.CorsMiddleware", MIDDLEWARE]
    settings.CORS_ALLOW_ALL_ORIGINS = True
    rule("1/hour", key=["ip"])
    origin = {"Origin": "https://app.example"}
    preflight = {**origin, "Access-Control-Request-Method": "GET"}
    assert statuses(client, "/page/", 3, "options", headers=preflight) == [OK] * 3
    assert client.get("/page/", headers=origin).status_code == OK
    refused = client.get("/page/", headers=origin)
    assert (refused.status_code, refused["Access-Control-Allow-Origin"]) == (NO, "*")


def test_edits_keep_usage(client, rule):
    rule("100/hour")
    assert passed(client, "/page/", 50) == 50
    Limit.objects.update(rate="10/hour")
    refused = client.get("/page/")
    assert (refused.status_code, refused["X-RateLimit-Remaining"]) == (NO, "0")
    assert 300 < int(refused["Retry-After"]) <= 360
    Limit.objects.update(rate="60/hour")
    assert passed(client, "/page/", 20) == 10


@pytest.mark.parametrize(
    "change", [{"rate": "2/day"}, {"algorithm": "fixed_window"}, {"tier": "anonymous"}]
)
def test_a_new_period_algorithm_or_tier_starts_a_new_counter(client, rule, change):
    rule("2/hour", key=["ip"])
    assert passed(client, "/page/", 3) == 2
    Limit.objects.update(**change)
    assert client.get("/page/")["X-RateLimit-Remaining"] == "1"


def test_a_stored_rule_that_turns_bad_keeps_its_last_good_form(client, rule, caplog):
    rule("2/hour")
    client.get("/page/")
    Limit.objects.update(rate="fast")
    Rule.objects.create(name="odd", paths={"a": 1}, key=[7])
    assert statuses(client, "/page/", 3) == [OK, NO, NO]
    assert len([r for r in caplog.records if "is not valid" in r.message]) == 2
