"""Cost, shadow mode, concurrency and queues, through requests."""

from contextlib import ExitStack

import pytest
from django.http import HttpResponse

from ratelimit_app.api import Limiter
from ratelimit_app.process import runtime
from ratelimit_app.request import held_slots
from ratelimit_app.rules.limits import Algorithm
from ratelimit_app.rules.rulefile import RuleFileError
from tests.deployment.sites import redis_caches
from tests.helpers import NO, OK, passed, stats, statuses, without_middleware
from tests.servers import RedisServer, wait_until

pytestmark = pytest.mark.usefixtures("each_store")


@pytest.mark.parametrize("path", ["/page/", "/api/items/"])
def test_every_algorithm_mixes_with_the_others(either_client, rule, path):
    rows = [{"rate": "7/month", "algorithm": a} for a in Algorithm if a != "leaky_bucket"]
    rule(
        *rows,
        {"rate": "1000/s", "algorithm": "leaky_bucket", "burst": 99},
        {"concurrent": 1},
        cost=2,
    )
    assert passed(either_client, path, 5) == 3
    assert either_client.get(path)["RateLimit"].count(";r=1;") == 5


def test_a_shadow_rule_changes_no_response_and_no_other_rule(either_client, rule):
    rule("3/hour")
    rule("1/hour", {"concurrent": 1}, name="trial", mode="shadow")
    responses = [either_client.get("/page/") for _ in range(4)]
    assert [response.status_code for response in responses] == [OK, OK, OK, NO]
    assert not any("trial" in str(response.headers) + response.text for response in responses)
    assert stats() == {"api": (3, 1, 0), "trial": (1, 0, 3)}


@pytest.mark.parametrize("path", ["/bulk/", "/async/bulk/", "/api/bulk/"])
@pytest.mark.parametrize("algorithm", ["token_bucket", "fixed_window", "sliding_log"])
def test_a_view_charges_the_rest_and_a_refusal_refunds_all(either_client, rule, path, algorithm):
    rule({"rate": "60/month", "algorithm": algorithm}, cost=2)
    responses = [either_client.get(path, {"n": n}) for n in (50, 11, 0, 8)]
    assert [(r.status_code, r["X-RateLimit-Remaining"]) for r in responses] == [
        (OK, "10"),
        (NO, "10"),
        (OK, "8"),
        (OK, "0"),
    ]
    assert stats() == {"api": (3, 1, 0)}


@pytest.mark.parametrize("path", ["/bulk/", "/api/bulk/"])
@pytest.mark.parametrize("cost", [11, 10**400], ids=["11", "huge"])
def test_a_cost_that_can_never_fit_says_so(client, rule, path, cost):
    rule("10/hour")
    response = client.get(path, {"n": cost})
    assert (response.status_code, response["X-RateLimit-Remaining"]) == (NO, "10")
    assert "at most 10 at once. Waiting will not help" in response.json()["detail"]
    assert ("Retry-After" in response, response.json().get("retry_after")) == (False, None)


@pytest.mark.parametrize("has_middleware", [True, False])
def test_a_limit_of_zero_sends_no_wait(client, rule, settings, has_middleware):
    if not has_middleware:
        without_middleware(settings)
    rule("0/month")
    response = client.get("/api/items/")
    assert (response.status_code, "Retry-After" in response) == (NO, False)
    assert "available in" not in response.text


def test_a_charge_works_with_the_throttle_alone(client, rule, settings):
    without_middleware(settings)
    rule("10/hour")
    assert client.get("/api/bulk/?n=7")["X-RateLimit-Remaining"] == "3"
    assert client.get("/api/bulk/?n=7")["Retry-After"] == "1440"


def test_a_charge_in_a_leaky_bucket_delays_those_behind(client, rule):
    rule({"rate": "60/hour", "algorithm": "leaky_bucket"})
    assert client.get("/bulk/?n=5").status_code == OK
    assert client.get("/bulk/?n=1")["Retry-After"] == "300"


def test_a_charge_that_only_a_shadow_rule_would_refuse(client, rule):
    rule("10/hour", mode="shadow")
    assert [client.get("/bulk/", {"n": n}).status_code for n in (6, 6, 4)] == [OK] * 3
    assert stats() == {"api": (2, 0, 1)}


def test_a_slot_is_held_while_the_view_runs(client, rule, serve):
    serve(
        lambda request: HttpResponse(str(client.get("/1/").status_code)), lambda r: HttpResponse()
    )
    rule({"concurrent": 1})
    response = client.get("/0/")
    assert response.text == "429"
    assert response["RateLimit-Policy"] == '"api";q=1;qu="concurrent-requests"'
    assert client.get("/1/").status_code == OK


def test_a_slot_comes_back_after_an_exception(client, rule):
    client.raise_request_exception = False
    rule({"concurrent": 1})
    assert statuses(client, "/broken/", 2) == [500, 500]


def test_a_streamed_body_keeps_its_slot_to_the_end(client, rule):
    rule({"concurrent": 1})
    streaming = client.get("/stream/")
    assert client.get("/page/").status_code == NO
    assert streaming.getvalue() == b"ab"
    assert client.get("/page/").status_code == OK


@pytest.mark.real_clock
def test_a_long_request_has_its_lease_renewed(client, rule, on_redis, monkeypatch):
    monkeypatch.setattr(held_slots, "RENEW_SECONDS", 0.05)
    rule({"concurrent": 1})
    streaming = client.get("/stream/")
    (key,) = on_redis.client.keys()
    first = on_redis.client.zrange(key, 0, -1, withscores=True)[0][1]
    assert wait_until(lambda: on_redis.client.zrange(key, 0, -1, withscores=True)[0][1] > first)
    streaming.getvalue()
    assert on_redis.client.keys() == []


def test_concurrency_is_refused_without_the_middleware(rule, settings):
    without_middleware(settings)
    with pytest.raises(RuleFileError, match="needs RateLimitMiddleware"):
        rule({"concurrent": 1})
    rule({"concurrent": 1}, paths=[])


def test_a_sync_request_waits_briefly_and_only_with_a_seat(
    either_client, client, rule, monkeypatch
):
    rule({"rate": "1/5s", "algorithm": "leaky_bucket", "burst": 2}, name="slow", paths=["/page/"])
    rule({"rate": "1/2s", "algorithm": "leaky_bucket", "burst": 2}, name="quick", paths=["/hook/"])
    engine, waits, is_sync = runtime.current().engine, [], either_client is client

    async def asleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(engine.clock, "sleep", waits.append)
    monkeypatch.setattr(engine.clock, "asleep", asleep)
    assert passed(either_client, "/page/", 4) == (1 if is_sync else 3)
    assert waits == ([] if is_sync else pytest.approx([5, 10], abs=1))
    for _ in range(4):
        assert engine.waiting_threads.acquire(blocking=False)
    assert passed(either_client, "/hook/", 2) == (1 if is_sync else 2)
    engine.waiting_threads.release()
    assert passed(either_client, "/hook/", 1) == 1


def test_a_cost_that_can_never_fit_starts_no_lockout(client, rule):
    rule("10/hour", lockout=["1d"])
    assert [client.get("/bulk/", {"n": n}).status_code for n in (50, 6, 6, 1)] == [NO, OK, NO, NO]


@pytest.mark.real_clock
@pytest.mark.parametrize("is_taken_in_outage", [False, True])
def test_a_held_slot_comes_back_after_redis_has_lost_it(
    db, settings, monkeypatch, is_taken_in_outage
):
    monkeypatch.setattr(held_slots, "RENEW_SECONDS", 0.1)
    pool = Limiter(concurrent=1, name="pool")
    with RedisServer() as server:
        settings.CACHES, settings.RATELIMIT = redis_caches(server.url), {}
        pool.peek()
        if is_taken_in_outage:
            server.kill()
        with pool.hold():
            server.kill()
            server.start()
            wait_until(
                lambda: not runtime.current().engine.store.fault and server.client.keys("*{*")
            )
            wait_until(lambda: not pool.peek())
        wait_until(pool.peek)


def test_a_slot_that_is_released_during_its_renewal_stays_released(on_redis, db, monkeypatch):
    monkeypatch.setattr(held_slots, "RENEW_SECONDS", 0)
    pool, holding = Limiter(concurrent=1, name="pool"), ExitStack()
    holding.enter_context(pool.hold())
    engine = runtime.current().engine
    run = engine.store.run

    def release_first(calls):
        monkeypatch.setattr(engine.store, "run", run)
        holding.close()
        return run(calls)

    monkeypatch.setattr(engine.store, "run", release_first)
    assert engine.held_slots.job.run_and_wait(5)
    assert pool.peek()
