"""The jobs that run off the request path."""

import asyncio
import itertools
import math
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import time_machine
from django.db import connection, transaction
from django.db.models import F
from redis import ConnectionPool

from ratelimit_app.api import Limiter
from ratelimit_app.features.history.counting import History
from ratelimit_app.models import Alert, Count, Marker, Record, Rule, Tier
from ratelimit_app.process import edits, runtime
from ratelimit_app.request import held_slots
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Op
from ratelimit_app.stores.connections import Connections
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.shared import SharedStore
from tests.helpers import failing_on, keep_rules_for_threads, passed, stats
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
    monkeypatch.setattr(held_slots, "RENEW_SECONDS", 0)
    with Limiter(concurrent=1, name="one").hold():
        engine, (key,) = runtime.current().engine, on_redis.client.keys()
        with monkeypatch.context() as patch:
            patch.setattr(engine.store, "run", None)
            assert not engine.held_slots.job.run_and_wait(5)
        on_redis.client.expire(key, 10)
        assert engine.held_slots.job.run_and_wait(5)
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
    runtime.current().feature(History).tally.add((60, "", "", ("huge",), (), ()), 10**30)
    assert stats() == {"api": (1, 1, 0)}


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
    runtime.current().keeper.do_all()
    assert Alert.objects.get().kind == "blocks"
    assert set(Count.objects.values_list("span", flat=True)) == {60}


def test_a_job_that_is_not_needed_ends_its_thread_and_can_start_again(background):
    def threads():
        return [each for each in threading.enumerate() if each.name == "ratelimit-brief"]

    job = background.add("brief", list, 60, is_needed=lambda: False)
    assert all(job.run_and_wait(5) for _ in range(500))
    wait_until(lambda: not threads())


def test_a_tier_is_looked_up_again_within_a_minute(client, rule, member):
    Tier.objects.create(name="pro")
    rule("1/hour", {"tier": "pro", "rate": "9/hour"})
    ada = member("ada")

    def limit_after(seconds):
        with time_machine.travel(time.time() + seconds):
            return client.get("/api/items/", headers=ada.headers)["X-RateLimit-Limit"]

    assert limit_after(0) == "1"
    keep_rules_for_threads()
    Tier.users.through.objects.bulk_create([Tier.users.through(tier=Tier.objects.get(), user=ada)])
    assert [limit_after(5), limit_after(59)] == ["1", "9"]
    with failing_on("ratelimit_app_tier_users"):
        assert limit_after(200) == "9"  # The last known tier stands.


@pytest.mark.django_db(transaction=True)
def test_edits_work_where_commits_are_manual(monkeypatch):
    monkeypatch.setattr(edits, "in_tests", lambda: False)
    transaction.set_autocommit(False)
    try:
        Marker.objects.all().delete()
        Marker.revise(Marker.RULES)
        edits._members_changed(using="default")
        assert Marker.objects.count() == 2
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)


def test_a_turn_with_nothing_to_do_does_not_end_a_run_of_failures(background, caplog):
    outcomes = iter([ValueError, False, ValueError, True, ValueError])

    def work():
        if (outcome := next(outcomes)) is ValueError:
            raise outcome
        return outcome

    job = background.add("test", work, 60)
    assert [job.run() or len(caplog.records) for _ in range(5)] == [1, 1, 1, 1, 2]
