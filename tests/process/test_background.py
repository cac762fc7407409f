"""The jobs that run off the request path."""

import asyncio
import itertools
import math
import sys
import threading
from types import SimpleNamespace

import pytest
from django.db import OperationalError, connection
from django.db.models import F
from redis import ConnectionPool

from ratelimit_app.api import Limiter
from ratelimit_app.features.history.counting import History
from ratelimit_app.models import Alert, Count, Record, Rule
from ratelimit_app.process import runtime, snapshot
from ratelimit_app.process.exchange import Exchange
from ratelimit_app.request import leases
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Op
from ratelimit_app.stores.connections import Connections
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.shared import SharedStore
from tests.helpers import passed, stats
from tests.servers import free_port, wait_until
from tests.stores.harness import meters


@pytest.fixture
def background():
    yield (background := Background())
    background.stop()


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
def test_a_job_outlives_its_errors_and_logs_a_run_of_them_once(background, caplog, error):
    turns = itertools.count(1)

    def work():
        if next(turns) <= 3:
            raise error

    job = background.add("test", work, 0.001)
    wait_until(lambda: job.run_and_wait(5))
    assert next(turns) > 4
    assert [record.levelname for record in caplog.records] == ["ERROR"]


def test_a_job_that_is_stuck_holds_up_neither_its_caller_nor_another_job(background):
    freed = threading.Event()
    stuck, other = background.add("stuck", freed.wait, 60), background.add("other", list, 60)
    assert not stuck.run_and_wait(0.01)
    assert other.run_and_wait(5)
    freed.set()


def refuse_to_start(thread):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("server", ["out of threads", "uWSGI without threads"])
def test_without_threads_it_warns_once_and_requests_do_the_work(
    background, monkeypatch, caplog, server
):
    if server == "out of threads":
        monkeypatch.setattr(threading.Thread, "start", refuse_to_start)
    else:
        monkeypatch.setitem(sys.modules, "uwsgi", SimpleNamespace(has_threads=0))
    done = []
    for name in "ab":
        background.add(name, lambda name=name: done.append(name), 60).start()
    background.add("never started", lambda: done.append("c"), 60)
    for _ in range(2):
        background.run_jobs_without_threads()
    assert done == ["a", "b"]
    assert caplog.text.count("does not let the rate limiter start threads") == 1


def test_async_calls_go_on_after_one_has_raised(redis_server, background):
    pool = ConnectionPool.from_url(redis_server.url)
    store = SharedStore(RedisStore(Connections(pool, 5)), background)
    charges = [(meters("5/hour")[0], "after-an-error")]

    async def scenario():
        with pytest.raises(Exception, match="not a float"):
            await asyncio.wait_for(store.arun([Call(Op.SPEND, charges, None, "no number")]), 5)
        return await asyncio.wait_for(store.arun([Call(Op.SPEND, charges)]), 5)

    assert asyncio.run(scenario())[0].readings[0].remaining == 4


def test_an_endless_timeout_during_an_outage(settings):
    location = f"redis://127.0.0.1:{free_port()}"
    settings.CACHES = {
        "default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": location}
    }
    settings.RATELIMIT = {}
    paced = Limiter("100/second", name="paced", algorithm="leaky_bucket", burst=5)

    async def scenario():
        return [bool(await paced.await_turn(timeout=math.inf)) for _ in range(3)]

    assert asyncio.run(asyncio.wait_for(scenario(), 10)) == [True] * 3
    assert paced.wait(timeout=math.inf)
    with pytest.raises(ValueError, match="NaN"):
        paced.wait(timeout=math.nan)


def test_slots_are_renewed_after_a_renewal_has_failed(on_redis, db, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0)
    with Limiter(concurrent=1, name="one").hold():
        engine, (key,) = runtime.current().engine, on_redis.client.keys()
        with monkeypatch.context() as patch:
            patch.setattr(engine.store, "run", None)
            assert not engine.leases.job.run_and_wait(5)
        on_redis.client.expire(key, 10)
        assert engine.leases.job.run_and_wait(5)
        assert on_redis.client.ttl(key) > 10


@pytest.mark.parametrize("text", ["\ud800", "a\0b", "x" * 5000], ids=["surrogate", "NUL", "long"])
def test_no_text_of_a_callers_stops_the_history(db, text):
    limiter = Limiter("1/hour", name="mail")
    for key, tier in [(text, ""), ("ada", text)] * 2:
        limiter.spend(key, tier=tier)
    assert stats() == {"mail": (2, 2, 0)}
    assert Record.objects.filter(event="blocked").count() == 2


def test_a_count_that_cannot_be_stored_is_dropped_alone(client, rule):
    rule("1/hour")
    passed(client, "/page/", 2)
    runtime.current().feature(History).tally.merge({(60, "", "", ("huge",), (), ()): 10**30})
    assert stats() == {"api": (1, 1, 0)}


def failing_on(table):
    def execute_unless(execute, sql, *args):
        if table in sql:
            raise OperationalError("down")
        return execute(sql, *args)

    return connection.execute_wrapper(execute_unless)


def test_counts_are_kept_while_they_cannot_be_saved(client, rule):
    rule("1/hour")
    passed(client, "/page/", 2)
    with failing_on("ratelimit_app_count"):
        runtime.catch_up()
    assert not Count.objects.exists()
    assert stats() == {"api": (1, 1, 0)}


def test_a_tier_look_up_that_fails_leaves_the_sites_transaction_usable(client, rule, member):
    def break_look_up(execute, sql, params, *args):
        if "ratelimit_app_tier_users" in sql:
            return execute("SELECT nonsense", None, *args)
        return execute(sql, params, *args)

    headers = member("ada", "pro").headers
    rule("1/hour", {"tier": "pro", "rate": "9/hour"})
    with connection.execute_wrapper(break_look_up):
        assert client.get("/api/items/", headers=headers)["X-RateLimit-Limit"] == "1"
    assert Rule.objects.count() == 1  # On PostgreSQL, a failed query aborts its transaction.


def test_the_chores_job_raises_alerts_and_merges_history(client, rule, configure):
    configure(ALERTS={"min_requests": 3})
    rule("1/hour")
    passed(client, "/page/", 3)
    runtime.catch_up()
    Count.objects.update(start=F("start") - 120)
    runtime.current().chores_job.run()
    assert Alert.objects.get().kind == "blocks"
    assert set(Count.objects.values_list("span", flat=True)) == {60}


def published(server):
    return server.client.hgetall("rl:{site}rules")


def publish():
    runtime.up_to_date().exchange_job.run()


def test_a_process_that_starts_without_the_database_takes_the_rules_from_redis(on_redis, rule):
    rule("2/hour", key=["field:username"])
    publish()
    before = published(on_redis)
    runtime.reset()
    active = runtime.current()
    with failing_on("ratelimit_app"):
        active.rules_job.run()
        active.exchange_job.run()
    assert active.rulebook.rules["api"].key == ("field:username",)
    assert published(on_redis) == before

    Rule.objects.all().delete()
    active.rules_job.run()
    assert active.rulebook.rules == {}


def test_the_stamp_changes_with_an_edit_by_sql_and_only_then(on_redis, rule, monkeypatch):
    monkeypatch.setattr(snapshot, "_REREAD_SECONDS", 0)
    rule("2/hour")
    stamps = []
    for rate in ("2/hour", "2/hour", "3/hour"):
        connection.cursor().execute("UPDATE ratelimit_app_limit SET rate = %s", [rate])
        publish()
        stamps.append(published(on_redis)[b"stamp"])
    assert stamps[0] == stamps[1] != stamps[2]
    assert b"3/hour" in published(on_redis)[b"body"]


def test_a_worker_does_not_publish_old_rules_over_newer_ones(on_redis, rule):
    rule("2/hour")
    publish()
    on_redis.client.hset("rl:{site}rules", "stamp", "newer")
    publish()
    assert published(on_redis)[b"stamp"] == b"newer"


def test_a_publication_has_a_version_and_a_newer_one_is_refused(on_redis, rule):
    rule("2/hour")
    publish()
    exchange = Exchange(RedisStore(Connections(ConnectionPool.from_url(on_redis.url), 5)))
    assert published(on_redis)[b"version"] == b"1"
    on_redis.client.hdel("rl:{site}rules", "version")  # As 0.1 publishes.
    assert exchange.read().rules[0]["name"] == "api"
    on_redis.client.hset("rl:{site}rules", "version", 2)
    with pytest.raises(ValueError, match="newer release"):
        exchange.read()


def test_a_services_counts_survive_a_reply_that_is_lost(on_redis, monkeypatch):
    connections = Connections(ConnectionPool.from_url(on_redis.url), 5)
    exchange = Exchange(RedisStore(connections))
    batch = {"counts": [[[60, "", "", ["api"], [], []], 3]], "blocks": [], "samples": []}
    exchange.leave("one", batch)
    on_redis.client.hset("rl:{site}counts", "broken", "[1")

    def lose_reply(commands, send=connections.send):
        replies = send(commands)
        if commands[0][0] == "EVAL":
            raise TimeoutError
        return replies

    with monkeypatch.context() as patch:
        patch.setattr(connections, "send", lose_reply)
        with pytest.raises(TimeoutError):
            exchange.collect()
    assert [exchange.collect() for _ in range(2)] == [[batch], []]
    assert on_redis.client.keys() == []
