"""What a client has used outlasts a change of tier, a rename and an upgrade."""

from dataclasses import replace

import pytest
from django.contrib.auth.models import AnonymousUser

from ratelimit_app.api import Limiter
from ratelimit_app.features.history.counting import History, Outcome
from ratelimit_app.features.history.saving import follow_renames
from ratelimit_app.features.usage import carry_over
from ratelimit_app.models import Count, Marker, Record, Rule, Tier
from ratelimit_app.process import runtime
from ratelimit_app.rules.limits import Algorithm
from ratelimit_app.rules.text import digest
from ratelimit_app.stores.base import Call, Op
from ratelimit_app.wsgi import RateLimitMiddleware
from tests.helpers import NO, act, commands_sent, find, passed, publish, stats
from tests.servers import wait_until
from tests.stores.harness import meters

PATH = "/api/items/"
COUNTING = [algorithm.value for algorithm in Algorithm if algorithm is not Algorithm.LEAKY_BUCKET]


@pytest.fixture
def ada(member):
    Tier.objects.create(name="pro")
    return member("ada")


def plans(free, pro, algorithm):
    return {"rate": free, "algorithm": algorithm}, {
        "tier": "pro",
        "rate": pro,
        "algorithm": algorithm,
    }


def rename(model, before, after):
    row = model.objects.get(name=before)
    row.name = after
    row.save()


@pytest.mark.usefixtures("each_store")
@pytest.mark.parametrize("algorithm", COUNTING)
@pytest.mark.parametrize("key", [["user"], ["user", "route"]])
def test_an_upgrade_adds_only_the_difference_and_a_downgrade_nothing(
    client, rule, ada, algorithm, key
):
    rule(*plans("5/month", "10/month", algorithm), key=key)
    assert passed(client, PATH, 7, headers=ada.headers) == 5
    ada.ratelimit_tiers.set(Tier.objects.all())
    assert passed(client, PATH, 3, headers=ada.headers) == 3
    ada.ratelimit_tiers.clear()
    assert passed(client, PATH, 3, headers=ada.headers) == 0
    ada.ratelimit_tiers.set(Tier.objects.all())
    assert passed(client, PATH, 3, headers=ada.headers) == 2


@pytest.mark.usefixtures("each_store")
def test_a_smaller_bucket_erases_nothing_and_waits_one_period_at_most(rule, ada, clock):
    rule(*plans("5/hour", "100/hour", "token_bucket"))
    limiter = Limiter(rule="api")
    assert limiter.spend(ada, cost=90, tier="pro")
    assert limiter.spend(ada).retry_after == 3600
    clock.sleep(900)
    assert not limiter.spend(ada)
    assert limiter.peek(ada, tier="pro").remaining == 35
    clock.sleep(2700)
    assert limiter.spend(ada)


@pytest.mark.usefixtures("each_store")
@pytest.mark.parametrize("key", ["user", "ip"])
def test_renames_keep_counters_locks_and_history(client, rule, ada, key):
    ada.ratelimit_tiers.set(Tier.objects.all())
    rule({"tier": "pro", "rate": "3/hour"}, key=[key], lockout=["1d"])
    assert passed(client, PATH, 2, headers=ada.headers) == 2
    runtime.catch_up()
    rename(Rule, "api", "plans"), rename(Tier, "pro", "gold"), rename(Tier, "gold", "plus")
    assert passed(client, PATH, 2, headers=ada.headers) == 1
    runtime.catch_up()
    rename(Rule, "plans", "quota")
    assert client.get(PATH, headers=ada.headers)["Retry-After"] == "86400"
    assert stats() == {"quota": (3, 2, 0)}
    assert set(Record.objects.values_list("rule", "tier")) == {("quota", "plus")}
    assert set(Count.objects.values_list("tier", flat=True)) == {"plus"}


@pytest.mark.usefixtures("each_store")
def test_a_new_rule_under_a_freed_name_counts_apart(client, rule):
    rule("3/hour", paths=["/page/"])
    passed(client, "/page/", 2)
    runtime.catch_up()
    rename(Rule, "api", "old")
    rule("3/hour", paths=["/hook/"])
    assert [passed(client, path, 4) for path in ("/hook/", "/page/")] == [3, 1]
    runtime.catch_up()
    follow_renames()
    assert stats() == {"api": (3, 1, 0), "old": (3, 3, 0)}


def test_counts_that_are_saved_just_after_a_rename_follow_it(rule, clock):
    rule("3/hour")
    tally = runtime.up_to_date().feature(History).tally
    tally.add(Outcome(int(clock.time()) // 60 * 60, "", "", ("api",), (), ()), 1)
    rename(Rule, "api", "plans")
    runtime.catch_up()
    follow_renames()
    assert stats() == {"plans": (1, 0, 0)}


@pytest.mark.real_clock
def test_a_wrapper_follows_a_rename(rule, on_redis):
    def status():
        publish()
        service = RateLimitMiddleware(lambda environ, start: start("200 OK", []), on_redis.url)
        heard = []
        service({"REQUEST_METHOD": "GET"}, lambda status, headers: heard.append(int(status[:3])))
        service.process.close()
        return heard[0]

    rule("1/month", key=["ip"])
    assert status() == 200
    rename(Rule, "api", "plans")
    assert status() == NO


def spend_as_released(name, client, tier, rate, algorithm, cost, source=""):
    """Under the name that release 0.1.1 gave a counter."""
    (meter,) = meters({"rate": rate, "algorithm": algorithm})
    counter = digest(f"{source} {name} {tier} {meter.period.label}.{algorithm}", size=6)
    call = Call(Op.SPEND, [(replace(meter, counter=counter, cost=cost), client)])
    assert not runtime.up_to_date().engine.store.ask(call).readings[0].short


def upgrade(redis):
    """Start a worker on what an earlier release has left in Redis."""
    Marker.put(carry_over.HAD_FIRST_RELEASE, "")
    for flag in redis.client.keys("*{site}moved:*"):
        redis.client.delete(flag)
    runtime.reset()


@pytest.mark.parametrize("algorithm", COUNTING)
@pytest.mark.parametrize("as_free", [0, 2])
def test_quotas_that_were_kept_for_each_tier_carry_over(rule, ada, on_redis, algorithm, as_free):
    ada.ratelimit_tiers.set(Tier.objects.all())
    rule(*plans("5/month", "10/month", algorithm))
    if as_free:
        spend_as_released("api", f"u{ada.pk}", "", "5/month", algorithm, as_free)
    spend_as_released("api", f"u{ada.pk}", "pro", "10/month", algorithm, 3)
    upgrade(on_redis)
    limiter = Limiter(rule="api")
    assert [limiter.spend(ada).remaining for _ in "12"] == [6 - as_free, 5 - as_free]
    (key,) = on_redis.client.keys(f"*{{u{ada.pk}}}*")
    assert on_redis.client.ttl(key) > 0
    assert [limiter.reset(ada).remaining, limiter.peek(ada).remaining] == [10, 10]


def test_a_new_site_scans_nothing(client, rule, ada, on_redis):
    with commands_sent(on_redis) as commands:
        rule(*plans("5/month", "10/month", "fixed_window"))
        assert passed(client, PATH, 2, headers=ada.headers) == 2
        assert Limiter("9/month", name="mail").spend("text")
    assert "SCAN" not in [words[0] for words in commands]


def test_the_move_happens_once_and_is_no_part_of_a_request(client, rule, ada, on_redis):
    tiers = [{"tier": tier, "rate": "9/day"} for tier in ("anonymous", "authenticated", "pro")]
    rule(*tiers)
    upgrade(on_redis)
    client.get(PATH, headers=ada.headers)
    runtime.reset()
    with commands_sent(on_redis) as commands:
        assert passed(client, PATH, 2, headers=ada.headers) == 2
    assert "SCAN" not in [words[0] for words in commands]
    assert {words[2] for words in commands if words[0] == "EVALSHA"} == {"1"}


@pytest.mark.real_clock
def test_a_second_pass_finds_what_old_workers_spend_meanwhile(rule, ada, on_redis, monkeypatch):
    monkeypatch.setattr(carry_over, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(carry_over, "_SECOND_PASS_SECONDS", 3600)
    ada.ratelimit_tiers.set(Tier.objects.all())
    rule(*plans("5/month", "10/month", "fixed_window"))
    spend_as_released("api", f"u{ada.pk}", "pro", "10/month", "fixed_window", 3)
    active, limiter = runtime.current(), Limiter(rule="api")
    moves = dict(carry_over._moves([active.rulebook.rules["api"]], active.rulebook))
    sweep = carry_over._Sweep(active.engine.store.redis, "flag", "stamp", moves)
    sweep.start(active.engine.background)
    assert limiter.peek(ada).remaining == 7
    spend_as_released("api", f"u{ada.pk}", "pro", "10/month", "fixed_window", 1)
    sweep._again_at = 0
    wait_until(lambda: sweep.is_done)
    assert limiter.peek(ada).remaining == 6


@pytest.mark.parametrize("key", [7, "text"])
def test_an_inline_limiters_quota_carries_over(on_redis, db, key):
    client = "u7" if key == 7 else "#" + digest("user=text")
    spend_as_released("mail", client, "", "9/month", "fixed_window", 4, source="code")
    upgrade(on_redis)
    assert Limiter("9/month", name="mail").spend(key).remaining == 4


@pytest.mark.usefixtures("each_store")
def test_code_gets_the_tier_of_the_hook_and_of_a_primary_key(rule, ada, member, configure):
    rule(*plans("5/hour", "10/hour", "token_bucket"))
    bob, limiter = member("bob", "pro"), Limiter(rule="api")
    assert [each.limit for each in limiter.spend_many([ada.pk, bob.pk, "nobody"])] == [5, 10, 5]
    configure(TIER=lambda request: "pro" if request.user.username == "ada" else None)
    assert [limiter.peek(key).limit for key in (ada, ada.pk, bob)] == [10, 10, 10]


@pytest.mark.usefixtures("each_store")
def test_an_inline_limiters_key_is_nobody_and_is_never_shown(admin_client, ada, caplog):
    act(admin_client, find(admin_client, "ada"), "override", multiplier=9, seconds=3600)
    mail = Limiter("1/hour", name="mail")
    assert [mail.spend(key).limit for key in (ada, ada.pk)] == [9, 1]
    assert not mail.spend(ada.pk)
    assert [bool(mail.spend("sk_live_secret")) for _ in "12"] == [True, False]
    with pytest.raises(ValueError, match="anonymous"):
        mail.spend(AnonymousUser())

    assert not find(admin_client, "ada").context["records"]
    logged = [vars(record) for record in caplog.records]
    assert "sk_live" not in f"{logged} {list(Record.objects.values())}"
    for key in ("sk_live_secret", ada.pk):
        page = find(admin_client, str(key))
        assert page.context["subject"].label.startswith("key #")
        act(admin_client, page, "reset")
        assert mail.spend(key)


@pytest.mark.real_clock
def test_the_move_waits_until_the_database_has_been_read(rule, ada, on_redis, monkeypatch):
    ada.ratelimit_tiers.set(Tier.objects.all())
    rule(*plans("5/month", "10/month", "fixed_window"))
    spend_as_released("api", f"u{ada.pk}", "pro", "10/month", "fixed_window", 3)
    active, markers = runtime.current(), {}
    monkeypatch.setattr(type(active), "has_threads", True)
    monkeypatch.setattr(type(active), "is_awake", True)
    monkeypatch.setattr(type(active.snapshot), "markers", markers)
    carry_over.CarryOver(active).follow(active.rulebook)
    markers[carry_over.HAD_FIRST_RELEASE] = ""
    wait_until(lambda: on_redis.client.keys("*moved:rules"))
    assert Limiter(rule="api").peek(ada).remaining == 7
