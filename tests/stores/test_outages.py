"""What rules do while Redis is away. `deployment/test_faults.py` has the faults themselves."""

import asyncio
import logging

import pytest
from redis import ConnectionPool

from ratelimit_app import signals
from ratelimit_app.api import Limiter
from ratelimit_app.process import runtime
from ratelimit_app.stores import redis as redis_store
from ratelimit_app.stores.base import Call, Op
from ratelimit_app.stores.connections import Connections
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.scripts import Script
from ratelimit_app.stores.shared import SharedStore
from tests.helpers import NO, OK, command, passed, stats, statuses, without_middleware
from tests.servers import RedisServer, wait_until
from tests.stores.harness import meters


@pytest.fixture
def server(settings, db):
    with RedisServer() as server:
        backend = "django_redis.cache.RedisCache"
        settings.CACHES = {"default": {"BACKEND": backend, "LOCATION": server.url}}
        settings.RATELIMIT = {}
        yield server


def wait_for_recovery():
    wait_until(lambda: runtime.current().engine.store.fault is None)


@pytest.mark.parametrize(
    ("on_outage", "expected"), [("local", [OK, OK, NO]), ("allow", [OK] * 3), ("deny", [503] * 3)]
)
@pytest.mark.parametrize("path", ["/page/", "/api/items/"])
def test_each_rule_follows_its_setting(either_client, rule, server, on_outage, expected, path):
    rule("2/hour", on_outage=on_outage)
    server.kill()
    assert statuses(either_client, path, 3) == expected
    assert stats() == {"api": (expected.count(OK), 3 - expected.count(OK), 0)}
    server.start()
    wait_for_recovery()
    assert statuses(either_client, path, 3) == [OK, OK, NO]


def test_a_denial_spends_from_no_local_limit_and_a_shadow_rule_denies_nothing(client, rule, server):
    rule("2/hour")
    rule("9/hour", name="strict", on_outage="deny", paths=["/hook/"])
    rule("9/hour", name="trial", on_outage="deny", mode="shadow")
    server.kill()
    refusal = client.get("/hook/")
    assert refusal.json()["type"].endswith("#temporary-reduced-capacity")
    assert (refusal.json()["violated-policies"], refusal["Retry-After"]) == (["strict"], "5")
    assert "Not available" in client.get("/hook/", headers={"Accept": "text/html"}).text
    assert passed(client, "/page/", 3) == 2


@pytest.mark.parametrize("alone", [False, True])
def test_one_log_line_and_signal_per_change_and_no_mail(
    client, rule, server, settings, caplog, alone
):
    if alone:
        without_middleware(settings)
    heard = []
    rule("9/hour", on_outage="deny")

    def receiver(down, **kwargs):
        heard.append(down)

    signals.outage_changed.connect(receiver)
    server.kill()
    assert statuses(client, "/api/items/", 20) == [503] * 20
    server.start()
    wait_until(lambda: len(heard) == 2)
    assert heard == [True, False]
    # Django mails the admins for each error that `django.request` logs.
    assert [r.levelno for r in caplog.records if r.name in ("ratelimit_app", "django.request")] == [
        logging.ERROR,
        logging.WARNING,
    ]


def test_the_admin_says_that_redis_is_down(admin_client, client, rule, server):
    rule("9/hour")
    server.kill()
    client.get("/page/")
    page = admin_client.get("/admin/ratelimit_app/dashboard/").text
    assert "Redis is not answering" in page
    assert "Not known while Redis is down" in page
    assert command("explain", "GET", "/page/").startswith("Not known")


def test_slots_taken_before_or_during_a_freeze_come_back_after_it(client, rule, server):
    rule({"concurrent": 2})
    streaming = client.get("/stream/")
    server.freeze()
    assert client.get("/page/").status_code == OK
    streaming.getvalue()
    server.thaw()
    wait_for_recovery()
    wait_until(lambda: client.get("/page/")["X-RateLimit-Remaining"] == "1", seconds=5)


def test_no_reply_reaches_the_wrong_request_after_a_timeout_or_a_cancellation(server):
    store = SharedStore(RedisStore(Connections(ConnectionPool.from_url(server.url), 0.5)))
    calls = {n: [Call(Op.SPEND, [(meters(f"{n}/day")[0], str(n))])] for n in (10, 20, 30, 40, 50)}

    async def cancel_one():
        server.freeze()
        abandoned = asyncio.ensure_future(store.arun(calls[40]))
        await asyncio.sleep(0.05)
        abandoned.cancel()
        server.thaw()
        return await store.arun(calls[50])

    store.run(calls[10])
    server.freeze()
    assert store.ask(*calls[20]).local
    server.thaw()
    wait_until(lambda: store.fault is None)
    assert store.ask(*calls[30]).readings[0].remaining == 29
    assert asyncio.run(cancel_one())[0].readings[0].remaining == 49
    (timed_out,) = store.run([Call(Op.LOOK, calls[20][0].charges)])
    assert timed_out.readings[0].remaining >= 19  # Charged once at most.
    store.close()


def test_callers_still_see_all_their_limits(client, rule, server):
    rule("2/hour", paths=["/page/"])
    rule("2/hour", name="strict", paths=["/page/"], on_outage="deny")
    server.kill()
    limits = client.get("/api/limits/").json()["limits"]
    assert [(limit["name"], limit["remaining"]) for limit in limits] == [("api", 2), ("strict", 0)]


ALGORITHMS = ["token_bucket", "fixed_window", "sliding_window", "sliding_log", "leaky_bucket"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("was_refused", [False, True])
def test_a_client_who_has_used_up_a_limit_gains_nothing(
    either_client, rule, server, algorithm, was_refused
):
    allowed = 1 if algorithm == "leaky_bucket" else 3
    rule({"rate": "3/week", "algorithm": algorithm}, key=["query:who"])
    assert passed(either_client, "/page/?who=ada", allowed + was_refused) == allowed
    wait = Limiter(rule="api").peek("ada").retry_after if was_refused else None
    server.kill()
    runtime.current().engine.refusal_cache.clear()
    refusal = either_client.get("/page/?who=ada")
    assert refusal.status_code == NO
    assert wait is None or int(refusal["Retry-After"]) == wait
    assert passed(either_client, "/page/?who=bob", 4) == allowed


def test_a_spent_bucket_refills_at_its_own_pace(rule, server, clock):
    limiter = Limiter("100/day", name="day", algorithm="token_bucket")
    assert limiter.spend(cost=100)
    server.kill()
    clock.sleep(864)
    assert [bool(limiter.spend()) for _ in range(2)] == [True, False]


def test_a_client_who_is_locked_out_stays_so(client, rule, server):
    rule("1/second", lockout=["1h"])
    assert statuses(client, "/page/", 2) == [OK, NO]
    server.kill()
    assert int(client.get("/page/")["Retry-After"]) == 3600


def test_a_client_who_was_reset_or_refunded_is_not_held_to_what_was_spent(client, rule, server):
    rule("1/day", name="reset", paths=["/page/"], key=["ip"])
    rule("1/day", name="refunded", paths=["/hook/"], count="failed_logins")
    assert [client.get(path).status_code for path in ("/page/", "/hook/")] == [OK, OK]
    Limiter(rule="reset").reset("127.0.0.1")
    server.kill()
    assert [client.get(path).status_code for path in ("/page/", "/hook/")] == [OK, OK]


def test_a_reset_lifts_the_lockout_of_an_earlier_outage(client, rule, server):
    rule("1/day", key=["ip"], lockout=["1h"])
    for _ in range(2):
        server.kill()
        assert statuses(client, "/page/", 3) == [OK, NO, NO]
        server.start()
        wait_for_recovery()
        Limiter(rule="api").reset("127.0.0.1")


@pytest.mark.parametrize(
    "reply", ["{'1.5', 0, 0, 1, 0}", "{1, 0, 0, {1}, 0}", "{1, 0}", "{}", "'text'", "7", "nil"]
)
def test_a_reply_of_another_shape_is_an_outage(either_client, rule, server, monkeypatch, reply):
    monkeypatch.setattr(redis_store, "SCRIPT", Script(f"return {reply}".encode()))
    rule("2/hour")
    assert statuses(either_client, "/page/", 3) == [OK, OK, NO]
    assert "InvalidResponse" in runtime.current().engine.store.fault
