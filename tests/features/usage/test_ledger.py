"""What the ledger keeps, and quotas that are restored from it."""

import json
from datetime import date

import pytest
from django.core.cache import cache
from django.db import OperationalError, connection
from django.http import HttpResponse

from ratelimit_app import api, signals
from ratelimit_app.api import Limiter
from ratelimit_app.callers import members
from ratelimit_app.clients import Users
from ratelimit_app.decorators import limit
from ratelimit_app.features.usage import stored_ledger
from ratelimit_app.features.usage.saving import SavedUsage
from ratelimit_app.models import AccessEntry, DailyUsage, Rule, Tier, Usage
from ratelimit_app.process import runtime, saving
from ratelimit_app.process.exchange import Parcel
from tests.features.usage.test_usage_follows import spend_as_released
from tests.helpers import NO, act, command, find, keep_rules_for_threads, passed, stats, statuses

PATH = "/api/items/"


@pytest.fixture(autouse=True)
def _site(on_redis, rule, ada):
    rule("10/month", {"tier": "pro", "rate": "unlimited"}, paths=["/api/**"])


@pytest.fixture
def use(client, ada):
    return lambda times: passed(client, PATH, times, headers=ada.headers)


def billed(client, **dates):
    return {row["rule"]: row["used"] for row in api.usage(client, **dates)}


def failing(*args, **kwargs):
    raise OperationalError("The database is down.")


@pytest.mark.parametrize(
    ("rate", "fields", "is_kept"),
    [
        ("50/day", {}, True),
        ("50/day", {"count": ["2xx"]}, True),
        ("50/hour", {}, False),
        ("50/day", {"mode": "shadow"}, False),
        ("50/day", {"key": ["ip"]}, False),
        ("50/day", {"key": ["user", "route"]}, False),
        ("50/day", {"count": ["4xx"]}, False),
    ],
)
@pytest.mark.parametrize("is_allowed", [False, True])
def test_which_rules_it_covers(client, rule, ada, use, rate, fields, is_kept, is_allowed):
    rule(rate, cost=2, **fields)
    if is_allowed:
        AccessEntry.objects.create(action="allow", network="127.0.0.1")
    use(3)
    statuses(client, PATH, 2)
    assert billed(ada) == ({"api": 6} if is_kept else {})
    assert DailyUsage.objects.count() == is_kept


def test_refusals_and_hand_backs_are_not_in_it(client, ada, use, rule, serve):
    assert client.get("/api/items", headers=ada.headers, follow=True).status_code == 200
    assert use(12) == 9
    assert billed(ada) == {"api": 10}
    rule("50/month")
    serve(limit("0/hour")(lambda request: HttpResponse()))
    assert client.get("/", headers=ada.headers).status_code == NO
    assert billed(ada) == {"api": 10}


def test_a_rule_in_code_is_kept_too(ada):
    mail = Limiter("5/month", name="mail")
    assert [bool(mail.spend(key, cost=3)) for key in (ada, ada, "opaque")] == [True, False, True]
    cache.clear()
    assert (billed(ada), mail.peek(ada).remaining, DailyUsage.objects.count()) == (
        {"mail": 3},
        2,
        1,
    )


def test_a_save_that_is_retried_counts_once(use, ada, monkeypatch):
    use(1)
    save = saving.save
    monkeypatch.setattr(saving, "save", lambda *args: failing(save(*args)))
    use(3)
    monkeypatch.undo()
    assert (billed(ada), stats()) == ({"api": 4}, {"api": (4, 0, 0)})


def test_a_repeat_caller_costs_one_call_and_no_sql(client, use, ada, on_redis, monkeypatch):
    use(1)
    keep_rules_for_threads()
    monkeypatch.setattr(runtime.current(), "save_now", lambda: None)
    on_redis.client.config_resetstat()
    queries = []
    with connection.execute_wrapper(lambda run, *args: queries.append(args[0]) or run(*args)):
        assert use(5) == 5
    assert [query for query in queries if "authtoken" not in query] == []
    assert on_redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 5


def test_usage_outlasts_its_rule_and_its_client(use, ada, load):
    use(2)
    row = Rule.objects.get()
    row.name = "plans"
    row.save()
    use(1)
    assert billed(ada) == {"plans": 3}
    load('[[tiers]]\nname = "pro"', prune=True)
    pk = ada.pk
    ada.delete()
    assert (
        command("usage").splitlines()[1]
        == f"user,{pk},,api,requests,3,2031-03-01,2031-03-31,api,0,0"
    )
    assert "ada" not in str([*Usage.objects.values(), *DailyUsage.objects.values()])


def test_old_months_are_pruned_whole(use, ada, go_to):
    for day in ("2031-03-10", "2031-04-02", "2031-04-20"):
        go_to(day)
        use(1)
    stored_ledger.prune(30, date(2031, 5, 10))
    assert [row.day.day for row in DailyUsage.objects.order_by("day")] == [2, 20]
    assert Usage.objects.get().used == 2


@pytest.mark.parametrize("loss", ["flush", "eviction", "restart of a site without Redis"])
def test_a_lost_counter_is_restored_once(use, on_redis, loss, configure):
    if "without" in loss:
        configure(STORE="memory")
    assert use(4) == 4
    for _ in range(2):
        if loss == "eviction":
            on_redis.client.delete(*on_redis.client.keys("*{u*"))
        else:
            cache.clear() if loss == "flush" else runtime.reset()
        assert use(1) == 1
    assert use(9) == 4


def test_each_window_gets_its_own_days(use, rule, go_to, ada):
    rule("3/day", "10/month")
    for day, admitted in (("2031-03-30", 3), ("2031-03-31", 3), ("2031-04-01", 3)):
        go_to(f"{day} 23:59")
        assert use(2) == 2
        cache.clear()
        assert 2 + use(3) == admitted
    assert [r.remaining for r in Limiter(rule="api").peek(ada).readings] == [0, 7]


@pytest.mark.parametrize("how", ["tier", "allow list"])
def test_a_time_without_limits_counts(use, ada, how):
    use(2)
    if how == "tier":
        ada.ratelimit_tiers.set(Tier.objects.all())
    else:
        AccessEntry.objects.create(action="allow", user=ada)
    assert use(5) == 5
    ada.ratelimit_tiers.clear(), AccessEntry.objects.all().delete()
    assert use(9) == 3


def test_estimates_are_restored_with_a_counter_and_then_refunded(
    client, rule, ada, settings, on_redis
):
    settings.ROOT_URLCONF = "tests.features.usage.views"
    rule("10000/month", unit="tokens")

    def call():
        return client.get("/v/streamed?charge=4500&settle=500", headers=ada.headers)

    running = [call(), call()]
    assert billed(ada) == {"api": 9000}
    on_redis.client.delete(*on_redis.client.keys("*{u*"))
    assert call().status_code == NO
    for response in running:
        list(response)
    assert (billed(ada), Limiter(rule="api").peek(ada).remaining) == ({"api": 1000}, 9000)


@pytest.mark.parametrize("store", ["redis", "memory"])
def test_a_counter_that_a_check_has_raised_too_far_is_lowered_once_it_is_quiet(
    ada, configure, clock, store
):
    configure(STORE=store)
    limiter = Limiter(rule="api")
    limiter.spend(ada, cost=8)
    runtime.reset() if store == "memory" else cache.clear()
    assert limiter.peek(ada).remaining == 2
    DailyUsage.objects.update(used=3, counted=3)  # Another process's refund has been saved.
    assert limiter.peek(ada).remaining == 2
    clock.sleep(2)
    assert limiter.peek(ada).remaining == 7


def test_a_quota_that_comes_back_has_counted_the_time_between(use, rule, clock):
    assert use(4) == 4
    rule("100/day", paths=["/api/**"])
    assert use(5) == 5
    clock.sleep(1)
    rule("10/month", paths=["/api/**"])
    assert use(5) == 1


def test_without_the_database_it_admits_and_restores_later(use, monkeypatch):
    use(9)
    cache.clear()
    monkeypatch.setattr(stored_ledger, "counted", failing)
    assert use(3) == 3
    monkeypatch.undo()
    assert use(1) == 0


def test_a_counter_from_before_the_ledger_is_not_lowered(use, ada):
    spend_as_released("api", f"u{ada.pk}", "", "10/month", "fixed_window", 7)
    assert use(1) == 1
    ada.ratelimit_tiers.set(Tier.objects.all())
    use(1)
    ada.ratelimit_tiers.clear()
    assert use(5) == 2


@pytest.mark.parametrize("way", ["page", "command", "code"])
def test_a_reset_is_for_good_and_leaves_the_bill(use, ada, admin_client, way):
    use(10)
    if way == "page":
        act(admin_client, find(admin_client, "ada"), "reset")
    else:
        command("reset", "--user", "ada") if way == "command" else Limiter(rule="api").reset(ada)
    assert use(3) == 3
    cache.clear()
    assert (use(10), billed(ada)) == (7, {"api": 20})


def test_spends_that_another_worker_saves_after_a_reset_stay_forgiven(use, ada, monkeypatch):
    use(1)
    usage = runtime.current().feature(SavedUsage)
    with monkeypatch.context() as patch:
        patch.setattr(runtime.current(), "save_now", lambda: None)
        use(6)
    elsewhere = usage.ledger.take()
    Limiter(rule="api").reset(ada)
    saving.save([Parcel("other", 1, json.dumps(elsewhere).encode())], [usage])
    cache.clear()
    assert (use(11), billed(ada)) == (10, {"api": 17})


class Subscribers(Users):
    anchor = None

    def billing_anchor(self, client):
        return Subscribers.anchor


@pytest.fixture
def anchor(configure, monkeypatch):
    configure(KEYS={"user": Subscribers})
    return lambda value: monkeypatch.setattr(Subscribers, "anchor", value)


def months(ada):
    return [(str(row["since"]), str(row["until"]), row["used"]) for row in api.usage(ada)]


@pytest.mark.parametrize("store", ["redis", "memory"])
def test_a_quota_renews_on_the_billing_day(client, use, ada, go_to, anchor, configure, store):
    configure(STORE=store)
    anchor(date(2020, 1, 31))
    go_to("2031-04-29 23:00")
    assert use(10) == 10
    assert client.get(PATH, headers=ada.headers)["Retry-After"] == "3600"
    assert months(ada) == [("2031-03-31", "2031-04-29", 10)]
    go_to("2031-04-30 00:00")
    assert client.get(PATH, headers=ada.headers)["RateLimit"] == f'"api";r=9;t={31 * 86400}'


@pytest.mark.parametrize("forgets", [False, True])
@pytest.mark.parametrize("key", [["user"], ["user", "route"]])
def test_a_changed_anchor_waits_for_the_month_to_end(use, ada, go_to, anchor, rule, forgets, key):
    rule("10/month", key=key)
    steps = [("03-10", 6, 6), ("03-15", 9, 4), ("04-01", 9, 9), ("04-14", 9, 1), ("05-13", 1, 0)]
    for day, times, admitted in [*steps, ("05-14", 11, 10), ("06-14", 1, 1)]:
        go_to(f"2031-{day} 12:00")
        if forgets:
            runtime.catch_up()
            runtime.current().feature(SavedUsage).forget()
            cache.clear() if key == ["user"] else None
        assert (day, use(times)) == (day, admitted)
        anchor(date(2030, 3, 14))
        if day == "05-13" and key == ["user"]:
            assert months(ada) == [("2031-04-01", "2031-05-13", 10)]
            assert command("usage", "--period", "previous").endswith(
                "10,2031-03-01,2031-03-31,api,0,0\n"
            )


@pytest.mark.parametrize("store", ["redis", "memory"])
def test_a_subscription_starts_a_month_on_its_day(use, ada, go_to, anchor, configure, store):
    configure(STORE=store)
    assert use(7) == 7
    go_to("2031-03-14 09:00")
    assert use(2) == 2
    anchor(date(2031, 3, 14))
    assert use(11) == 8  # The day's earlier use belongs to the new month.
    assert months(ada) == [("2031-03-14", "2031-04-13", 10)]
    assert command("usage", "--period", "previous").endswith("7,2031-03-01,2031-03-13,api,0,0\n")
    for day, admitted in (("04-01", 0), ("04-13", 0), ("04-14", 10)):
        go_to(f"2031-{day} 12:00")
        assert (day, use(11)) == (day, admitted)


def test_a_quota_of_several_months_renews_from_the_anchors_month(use, go_to, anchor, rule):
    rule("10/12 months", paths=["/api/**"])
    anchor(date(2029, 7, 20))
    for day, admitted in (
        ("2031-03-10", 10),
        ("2031-07-19", 0),
        ("2031-07-20", 10),
        ("2032-01-01", 0),
    ):
        go_to(f"{day} 12:00")
        cache.clear()
        assert (day, use(11)) == (day, admitted)
    anchor(date(2032, 1, 1))
    assert use(11) == 10


def test_the_site_hears_of_90_and_100_percent_once_a_period(use, ada, go_to):
    heard = []

    def receive(client, quota, **kwargs):
        heard.append((client, quota.rule, quota.share, quota.limit, str(quota.renews_at)))

    signals.quota_reached.connect(receive)
    assert (use(8), heard) == (8, [])
    assert (use(1), heard) == (1, [(ada, "api", 0.9, 10, "2031-03-31 22:00:00+00:00")])
    runtime.current().feature(SavedUsage).forget()  # As another worker would be.
    use(5)
    Limiter(rule="api").reset(ada)
    use(10)
    assert [each[2] for each in heard] == [0.9, 1]
    go_to("2031-04-01 00:00")
    Limiter(rule="api").spend(ada, cost=10)
    assert [each[2] for each in heard] == [0.9, 1, 0.9, 1]


def test_an_estimate_that_is_refunded_announces_nothing(client, rule, ada, settings):
    settings.ROOT_URLCONF, heard = "tests.features.usage.views", []
    rule("1000/month", unit="tokens")

    def receive(quota, **kwargs):
        heard.append(quota.share)

    signals.quota_reached.connect(receive)
    for query in ("charge=1000&settle=5", "charge=5&settle=900"):
        assert heard == []
        list(client.get(f"/v/streamed?{query}", headers=ada.headers))
        runtime.catch_up()
    assert heard == [0.9]


def test_a_larger_plan_has_milestones_of_its_own(use, ada, rule):
    heard = []

    def receive(quota, **kwargs):
        heard.append((quota.limit, quota.share))

    signals.quota_reached.connect(receive)
    rule("10/month", {"tier": "pro", "rate": "30/month"}, paths=["/api/**"])
    use(10)
    Tier.objects.get().users.add(ada)
    use(20)
    assert heard == [(10, 0.9), (10, 1), (30, 0.9), (30, 1)]


def test_a_refund_of_last_months_estimate_is_a_credit_and_restores_no_extra_quota(ada, go_to):
    limiter = Limiter(rule="api")
    limiter.spend(ada, cost=8)
    go_to("2031-04-01 00:10")
    limiter.spend(ada, cost=2)
    limiter.settle(ada, 1, reserved=8)
    assert billed(ada) == {"api": -5}
    assert limiter.spend(ada, cost=9).remaining == 1
    cache.clear()
    assert limiter.peek(ada).remaining == 1


def test_a_key_that_bills_nobody_is_logged(ada, caplog):
    Limiter(rule="api").spend(ada.pk)
    assert caplog.messages == []
    Limiter(rule="api").spend("ada")
    assert "nobody is billed" in caplog.text


@pytest.mark.parametrize("source", ["membership", "TIER"])
@pytest.mark.parametrize("algorithm", ["fixed_window", "token_bucket", "sliding_log"])
def test_while_a_tier_cannot_be_looked_up_quotas_count_but_do_not_refuse(
    use, ada, rule, configure, monkeypatch, source, algorithm
):
    quota = {"rate": "3/month" if algorithm == "fixed_window" else "3/day", "algorithm": algorithm}
    rule(
        quota, "6/minute", {**quota, "tier": "pro", "rate": f"1{quota['rate']}"}, paths=["/api/**"]
    )
    ada.ratelimit_tiers.set(Tier.objects.all())
    if source == "TIER":
        configure(TIER=failing)
        ada.ratelimit_tiers.clear()
    else:
        monkeypatch.setattr(members, "memberships", failing)
    assert use(9) == 6  # Short limits still hold.
    monkeypatch.undo()
    configure(TIER=lambda request: "pro")
    assert (use(9), billed(ada)) == (7, {"api": 13})


def test_a_charge_is_not_refused_by_the_quota_of_an_assumed_tier(
    client, rule, ada, settings, monkeypatch
):
    settings.ROOT_URLCONF = "tests.features.usage.views"
    rule("100/month", "9000/hour", {"tier": "pro", "rate": "5000/month"}, unit="tokens")
    ada.ratelimit_tiers.set(Tier.objects.all())
    with monkeypatch.context() as patch:
        patch.setattr(members, "memberships", failing)
        for _ in range(2):
            response = client.get("/v/streamed?charge=400&settle=300", headers=ada.headers)
            assert (response.status_code, bool(list(response))) == (200, True)
    assert (billed(ada), Limiter(rule="api").peek(ada).remaining) == ({"api": 600}, 4400)


def test_checks_keep_what_the_ledger_does_not_know_of(use, ada, rule, clock):
    def remaining_after_checks():
        for _ in range(2):
            clock.sleep(5)
            remaining = Limiter(rule="api").peek(ada).remaining
        return remaining

    spend_as_released("api", f"u{ada.pk}", "", "10/month", "fixed_window", 3)
    assert (use(1), remaining_after_checks()) == (1, 6)
    rule("10/month", paths=["/api/**"], mode="shadow")
    use(2)
    rule("10/month", paths=["/api/**"])
    assert remaining_after_checks() == 4
