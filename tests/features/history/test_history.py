import logging
import time

import pytest
from django.db import DataError, connection

from ratelimit_app.features.history import totals
from ratelimit_app.models import Count, Marker, Record
from ratelimit_app.process import chores, runtime
from ratelimit_app.request import engine
from tests.helpers import passed, stats

pytestmark = pytest.mark.django_db
DAY = 86_400


def record(seconds_ago, requests):
    minute = totals.start_of(time.time() - seconds_ago, 60)
    totals.save([((minute, "pro", "page", ("api",), (), ()), requests)])


def test_counts_are_kept_per_rule_tier_and_route(client, rule, member):
    rule("1/hour")
    rule("9/hour", name="wide", key=["ip"], paths=["/page/", "/api/**"])
    passed(client, "/page/", 2)
    passed(client, "/api/items/", 1, headers=member("ada", "pro").headers)
    runtime.catch_up()
    found = totals.summed(Count.objects.all(), "rule", "tier", "route")
    assert {labels: (n["allowed"], n["blocked"]) for labels, n in found.items()} == {
        ("", "anonymous", "page"): (1, 1),
        ("", "pro", "item-list"): (1, 0),
        ("api", "anonymous", ""): (1, 1),
        ("api", "pro", ""): (1, 0),
        ("wide", "anonymous", ""): (1, 0),
        ("wide", "pro", ""): (1, 0),
    }


def test_rolling_up_shrinks_history_and_changes_no_total():
    for seconds_ago in range(0, 4 * DAY, 1800):
        record(seconds_ago, 1)
        record(seconds_ago, 2)
    periods = ("10m", "1h", "3h", "24h", "2d", "7d")
    before = [stats("--since", period) for period in periods]
    for _ in range(2):
        totals.roll_up(30, time.time())
        assert [stats("--since", period) for period in periods] == before
    assert before[-1] == {"api": (3 * 192, 0, 0)}
    assert Count.objects.filter(rule="api").count() < 60


def test_old_history_is_pruned():
    record(32 * DAY, 5)
    record(29 * DAY, 7)
    totals.roll_up(30, time.time())
    assert stats("--since", "60d") == {"api": (7, 0, 0)}
    record(33 * DAY, 1)
    totals.roll_up(30, time.time())
    assert totals.by_rule(Count.objects.all())["api"]["allowed"] == 13  # For Prometheus.


def test_one_process_a_minute_rolls_up():
    Marker.put(Marker.ROLL_UP, "60")
    assert [chores.claim(Marker.ROLL_UP, "60", 60) for _ in range(2)] == [True, False]


def test_a_record_that_the_database_refuses_does_not_hold_up_the_counts(client, rule):
    def refuse_records(execute, sql, *args):
        if sql.startswith("INSERT") and "ratelimit_app_record" in sql:
            raise DataError("invalid byte sequence")
        return execute(sql, *args)

    rule("1/hour")
    passed(client, "/page/", 2)
    with connection.execute_wrapper(refuse_records):
        assert stats() == {"api": (1, 1, 0)}
    assert not Record.objects.exists()


def test_a_log_filter_that_raises_costs_no_count(client, rule, monkeypatch):
    monkeypatch.setattr(
        logging.getLogger("ratelimit_app.blocks"), "filters", [lambda record: 1 / 0]
    )
    rule("1/hour")
    process = runtime.up_to_date()
    process.engine.events_at_once = 100
    passed(client, "/page/", 3)
    process.events_job.run()
    assert stats() == {"api": (1, 2, 0)}


def test_events_that_nobody_reads_stay_bounded(client, rule, monkeypatch):
    monkeypatch.setattr(engine, "_MAX_EVENTS", 3)
    runtime.reset()
    rule("9/hour")
    runtime.up_to_date().engine.events_at_once = 100
    passed(client, "/page/", 5)
    assert len(runtime.current().engine.events) == 3
