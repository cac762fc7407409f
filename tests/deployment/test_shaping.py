"""Queues and concurrency slots across real workers."""

import contextlib

import httpx
import pytest

from tests.deployment.responses import tally
from tests.deployment.sites import rule
from tests.deployment.web_servers import Gunicorn, Uvicorn
from tests.servers import wait_until

SYNC_ONLY = [
    "tests.deployment.site.middleware.name_the_worker",
    "ratelimit_app.middleware.RateLimitMiddleware",
    "tests.deployment.site.middleware.sync_only",
]


def only(**row):
    return rule("", key=["ip"], limits=[row])


def test_waiting_requests_start_evenly_across_workers(site):
    site.import_rules(only(rate="5/second", algorithm="leaky_bucket", burst=20))
    with Uvicorn(site) as server:
        responses = server.flood("/limited/started/", 12, at_once=12)
    starts = sorted(response.json()["started"] for response in responses)
    assert len({response.headers["X-Worker"] for response in responses}) == 2
    # A busy machine can start one late, but none can start before its turn.
    first_turn = min(start - turn * 0.2 for turn, start in enumerate(starts))
    assert starts[0] - first_turn < 0.3


def test_few_sync_requests_wait_and_the_rest_are_refused(site):
    site.import_rules(only(rate="1/second", algorithm="leaky_bucket", burst=20))
    with Gunicorn(site) as server:
        assert tally(server.flood("/limited/started/", 8, at_once=8)) == {200: 3, 429: 5}


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_no_more_are_in_flight_than_the_limit(site, server_class):
    site.import_rules(only(concurrent=3))
    with server_class(site) as server:
        assert tally(server.flood("/limited/started/?seconds=2", 8, at_once=8)) == {200: 3, 429: 5}
        assert server.client().get("/limited/sync/").headers["X-RateLimit-Remaining"] == "2"


@pytest.mark.parametrize(
    ("server_class", "settings", "stream"),
    [
        (Gunicorn, {}, "sync-stream"),
        (Uvicorn, {}, "async-stream"),
        (Uvicorn, {"MIDDLEWARE": SYNC_ONLY}, "async-stream"),
    ],
    ids=["wsgi", "asgi", "asgi in a thread"],
)
def test_a_slot_comes_back_when_the_client_goes(site, server_class, settings, stream):
    site.import_rules(only(concurrent=1))
    with server_class(site.but(**settings)) as server:
        other = server.client()

        def is_free():
            return other.get("/limited/sync/").status_code == 200

        with server.client().stream("GET", f"/limited/{stream}/") as response:
            parts = response.iter_raw()
            next(parts)
            assert not is_free()
        wait_until(is_free, seconds=5)

        with contextlib.suppress(httpx.ReadTimeout):
            server.client().get("/limited/started/?seconds=2", timeout=0.5)
        wait_until(is_free, seconds=5)


def test_a_killed_workers_slot_expires_within_a_minute(site, site_redis):
    site.import_rules(only(concurrent=1))
    with Gunicorn(site) as server, server.client().stream("GET", "/limited/sync-stream/"):
        server.kill()
    (key,) = site_redis.client.keys("rl:{127.0.0.1}*")
    assert 0 < site_redis.client.ttl(key) <= 45
