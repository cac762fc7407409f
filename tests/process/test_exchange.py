"""Publishing rules, and passing batches to the keeper, one step at a time."""

import json
import time
from datetime import date
from zoneinfo import ZoneInfoNotFoundError

import pytest
import time_machine
from django.db import connection
from redis import ConnectionPool

from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.features.history import counting
from ratelimit_app.features.usage import ledger
from ratelimit_app.features.usage.ledger import Account, Customer
from ratelimit_app.features.usage.steps import Metering
from ratelimit_app.models import DailyUsage, LedgerWriter, Rule
from ratelimit_app.process import exchange, outbox, runtime, site_ids, snapshot, timing
from ratelimit_app.process.exchange import Exchange, Rank
from ratelimit_app.process.publication import RulebookReader
from ratelimit_app.process.service import Service
from ratelimit_app.rules.rates import DAY
from ratelimit_app.stores.connections import Connections
from ratelimit_app.stores.redis import RedisStore
from tests.helpers import failing_on, publish, save_what_waits, stats


@pytest.fixture
def service(on_redis, rule):
    """A process that has no threads, and follows the site."""
    rule("2/hour")
    publish()
    redis = RedisStore(Connections(ConnectionPool.from_url(on_redis.url), 5))
    process = Service(redis, Proxies(), threads=False)
    process.get_ready()
    yield process
    process.close()


def rate_in(process):
    process.check_in()
    return str(process.rulebook.rules["api"].limits[0].rate)


def use(process, units, client="u1", rule="api"):
    customer = Customer(f"user:{client[1:]}")
    account = Account(client, rule, "requests")
    process.feature(Metering).ledger.add(account, date(2031, 3, 1), customer, units)


def billed():
    save_what_waits()
    return dict(DailyUsage.objects.values_list("client", "used"))


@pytest.mark.parametrize("is_same_address", [True, False])
def test_a_process_that_starts_without_the_database_takes_the_rules_from_redis(
    on_redis, rule, is_same_address
):
    rule("2/hour", key=["field:username"])
    publish()
    runtime.reset()
    if not is_same_address:
        on_redis.client.delete(*on_redis.client.keys("*place:*"))
    active = runtime.current()
    with failing_on("ratelimit_app"):
        active.keeper.publish()
        active.check_in()
    assert active.rulebook.rules["api"].key == ("field:username",)
    assert active.send() == is_same_address  # The site that leads the services may be another.

    Rule.objects.all().delete()
    assert runtime.up_to_date().rulebook.rules == {}


def test_an_edit_by_sql_is_published_at_the_next_whole_reading(service, monkeypatch):
    connection.cursor().execute("UPDATE ratelimit_app_limit SET rate = '3/hour'")
    publish()
    assert rate_in(service) == "2/hour"
    monkeypatch.setattr(timing, "REREAD_SECONDS", 0)
    publish()
    assert rate_in(service) == "3/hour"


def test_an_older_reading_does_not_replace_a_newer_one(service):
    site = runtime.current()
    before, older = site.exchange.published(), site.snapshot.read()
    connection.cursor().execute("UPDATE ratelimit_app_limit SET rate = '3/hour'")
    assert site.exchange.publish(snapshot.Snapshot(site.config).read(), before)
    assert not site.exchange.publish(older, before)
    publish()  # By a keeper that has seen no marker change.
    assert rate_in(service) == "3/hour"


def test_an_edit_of_a_rule_leaves_the_lists_as_they_are(service, rule):
    access = service.rulebook.lists["access"]
    rule("3/hour")
    publish()
    assert (rate_in(service), service.rulebook.lists["access"] is access) == ("3/hour", True)


def test_a_service_keeps_its_rules_when_the_site_is_of_a_newer_release(service, on_redis, caplog):
    on_redis.client.hset("rl:{site}rules", mapping={"version": exchange.VERSION + 1, "site": "x"})
    assert [rate_in(service), rate_in(service)] == ["2/hour", "2/hour"]
    assert caplog.text.count("newer release") == 1


@pytest.mark.parametrize("noticed_by", ["check-in", "next batch"])
@pytest.mark.parametrize("loss", ["flush", "eviction", "end of the stream"])
def test_batches_that_redis_loses_are_sent_again_in_order(service, on_redis, loss, noticed_by):
    for units in (1, 10):
        use(service, units)
        assert service.send()
    (key,) = on_redis.client.keys("*:batches")
    if loss == "end of the stream":  # As on a replica that was behind.
        on_redis.client.xdel(key, service.outbox.last_sent.id)
    else:
        on_redis.client.flushall() if loss == "flush" else on_redis.client.delete(key)
    if noticed_by == "check-in":
        service.check_in()
    use(service, 100)
    assert service.send()
    assert billed() == {"u1": 111}
    service.check_in()
    assert not service.outbox


@pytest.mark.parametrize("step", ["leave", "confirm"])
def test_a_batch_counts_once_when_redis_or_its_reply_fails(service, monkeypatch, step):
    def fail(self, *arguments, leave=Exchange.leave):
        if step == "leave":
            leave(self, *arguments)
        raise TimeoutError

    use(service, 7)
    with monkeypatch.context() as patch:
        patch.setattr(Exchange, step, fail)
        service.send()
        assert billed() == {"u1": 7}
    service.check_in()
    assert (service.send(), billed()) == (True, {"u1": 7})


def test_what_cannot_be_saved_holds_up_nothing_else(service, caplog):
    for client, units in (("u1", 1), ("u2", 10**30), ("u3", 3)):
        use(service, units, client)
    service.collector.make_batches()
    minute = int(time.time()) // 60 * 60
    service.outbox.add({"usage": ["nonsense"], "counts": [[[minute, "", "", ["api"], [], []], 4]]})
    use(service, 1)
    service.send()
    assert billed() == {"u1": 2, "u3": 3}
    assert stats()["api"] == (4, 0, 0)
    assert f"Not saved to the ledger: 'user:2' used {10**30} requests of api" in caplog.text


def test_names_that_differ_only_in_case_are_both_billed(service):
    for name in ("API", "api", "API"):
        use(service, 1, rule=name)
        service.send()
        save_what_waits()
    assert sum(DailyUsage.objects.values_list("used", flat=True)) == 3


def test_without_a_keeper_what_waits_is_bounded(service, on_redis, monkeypatch, caplog):
    monkeypatch.setattr(exchange, "MAX_WAITING_BYTES", 1000)
    monkeypatch.setattr(outbox, "MAX_BYTES", 5000)
    monkeypatch.setattr(ledger, "MAX_ENTRIES", 50)
    for number in range(200):
        use(service, 1, f"u{number}")
        service.send()
        service.exchange_job.run()
    (key,) = on_redis.client.keys("*:batches")
    assert 1000 < sum(len(fields[b"body"]) for _, fields in on_redis.client.xrange(key)) < 1200
    assert len(service.feature(Metering).ledger.entries) == 50

    for _ in range(5):
        save_what_waits()
        service.check_in()
        service.send()
    assert len(billed()) + caplog.text.count("Not saved to the ledger") == 200


def test_a_large_backlog_goes_in_several_batches(service, monkeypatch):
    monkeypatch.setattr(ledger, "ENTRIES_A_BATCH", 4)
    for number in range(10):
        use(service, 1, f"u{number}")
    service.send()
    sizes = [len(json.loads(parcel.body)["usage"]) for parcel in service.outbox.unsaved()]
    assert (sizes, len(billed())) == ([4, 4, 2], 10)


def test_counts_that_are_held_for_long_keep_their_totals(monkeypatch):
    monkeypatch.setattr(counting, "MAX_OUTCOMES", 10)
    tally = counting.Tally()
    for minute in range(100):
        tally.add(counting.Outcome(minute * 60, "", f"route{minute}", ("api",), (), ()), 2)
        tally.trim()
    counts = tally.take()
    assert (len(counts) <= 10, sum(counts.values())) == (True, 200)


def test_a_pause_in_the_middle_of_a_check_in_does_not_make_it_fresh(service, monkeypatch):
    def fetch_and_pause(fetch=service.fetch_news):
        news = fetch()
        clock.shift(4)
        return news

    with time_machine.travel(time.time(), tick=False) as clock:
        service.get_ready()
        assert service.ready
        monkeypatch.setattr(service, "fetch_news", fetch_and_pause)
        service.exchange_job.run()
        assert not service.ready


def test_the_lease_goes_to_a_higher_rank_and_otherwise_stays(service):
    def keeper_after(name, rank):
        return service.exchange.check_in(name, None, rank, "").keeper

    assert keeper_after("script", Rank.SCRIPT) == "script"
    assert keeper_after("first", Rank.WEB_WORKER) == "first"
    assert keeper_after("second", Rank.WEB_WORKER) == "first"
    assert keeper_after("first", Rank.FAILING) == "first"
    assert keeper_after("script", Rank.SCRIPT) == "script"
    assert keeper_after("first", Rank.FAILING) == "script"
    assert keeper_after("script", None) == ""


def reach_database_at(address, monkeypatch):
    monkeypatch.setattr(site_ids, "address_of_database", lambda: address)
    runtime.reset()
    publish()


def test_batches_left_at_another_address_count_once_even_when_it_returns_much_later(
    service, on_redis, monkeypatch
):
    first_address = site_ids.address_of_database()
    use(service, 7)
    service.send()
    (stream,) = on_redis.client.keys("*:batches")
    with time_machine.travel(time.time() + 3):
        service.exchange.check_in("keeper", None, Rank.FAILING, "")
        reach_database_at("elsewhere", monkeypatch)
        assert billed() == {}
        service.exchange.check_in("keeper", None, None, "")
        assert (billed(), on_redis.client.xlen(stream)) == ({"u1": 7}, 1)

    LedgerWriter.objects.all().delete()
    with time_machine.travel(time.time() + 8 * DAY):
        assert billed() == {"u1": 7}
        reach_database_at(first_address, monkeypatch)
        assert (billed(), on_redis.client.xlen(stream)) == ({"u1": 7}, 0)


@pytest.mark.parametrize("error", [ZoneInfoNotFoundError, IsADirectoryError])
def test_rules_that_cannot_be_built_are_logged_as_an_error_and_stop_no_batch(
    service, rule, monkeypatch, caplog, error
):
    def fail(*arguments):
        raise error

    rule("3/hour")
    publish()
    use(service, 7)
    with monkeypatch.context() as patch:
        patch.setattr(RulebookReader, "read", fail)
        assert [rate_in(service), rate_in(service), service.send()] == ["2/hour", "2/hour", True]
    assert [(each.levelname, each.exc_info[0]) for each in caplog.records] == [("ERROR", error)]
    assert (rate_in(service), billed()) == ("3/hour", {"u1": 7})


@pytest.mark.parametrize("redis_fails", [True, False])
def test_at_a_stop_batches_that_were_sent_are_logged_only_if_redis_has_failed(
    service, monkeypatch, caplog, redis_fails
):
    def fail(*arguments):
        raise TimeoutError

    use(service, 40)
    service.send()
    use(service, 5)
    if redis_fails:
        monkeypatch.setattr(Connections, "send_for", fail)
    service.leave()
    logged = [each.args[1] for each in caplog.records if each.msg.startswith("Not saved")]
    assert logged == ([5, 40] if redis_fails else [])
    assert ("may have been saved" in caplog.text) == redis_fails
    monkeypatch.undo()
    assert billed() == {"u1": 40 if redis_fails else 45}
