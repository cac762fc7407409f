"""Top-ups, overage, receipts and ids."""

import json
from datetime import date, datetime

import pytest
from django.contrib.auth.models import User
from django.core.cache import cache
from django.http import HttpResponse
from django.test import override_settings

from ratelimit_app import api, signals
from ratelimit_app.api import Limiter
from ratelimit_app.conf import SettingsError, read_config
from ratelimit_app.models import Grant, Rule, Tier
from ratelimit_app.process import runtime
from ratelimit_app.process.publication import SETTINGS, PublishedSettings
from ratelimit_app.process.snapshot import Snapshot
from ratelimit_app.rules.validation import RuleError, Site, read_rule
from ratelimit_app.views import LimitsView
from tests.features.usage.test_ledger import Subscribers
from tests.helpers import command, passed, rule_form

PATH = "/api/items/"
OVER = {"rate": "10/month", "overage": True}
quota = Limiter(rule="api")


@pytest.fixture(autouse=True)
def _site(each_store, ada):
    pass


@pytest.fixture
def use(client, ada):
    return lambda times: passed(client, PATH, times, headers=ada.headers)


def billed(client, **dates):
    return [(row["used"], row["overage"]) for row in api.usage(client, **dates)]


def test_grants_add_up_and_end_when_the_quota_renews(use, rule, ada, member, go_to):
    rule("100/day", "10/month")
    assert use(11) == 10
    assert [api.grant(ada, "api", 3), api.grant(ada, "api", 2)] == [True, True]
    assert (use(9), quota.peek(member("bob")).remaining) == (5, 10)
    api.grant(ada, "api", 50)
    go_to("2031-04-01 00:00")
    assert use(11) == 10


def test_a_grant_outlasts_a_flush_a_rename_and_a_change_of_plan(use, rule, ada):
    rule("10/month", {"tier": "pro", "rate": "20/month"})
    api.grant(ada, "api", 5, id="evt_1")
    assert use(12) == 12
    (row := Rule.objects.get()).name = "plans"
    row.save()
    ada.ratelimit_tiers.set(Tier.objects.all())
    cache.clear()
    assert not api.grant(ada, "plans", 5, id="evt_1")
    assert use(20) == 13


@pytest.mark.parametrize(
    ("name", "units", "message"),
    [
        ("none", 1, "no rule"),
        ("short", 1, "keeps no account"),
        ("api", 0, "other than 0"),
        ("api", 1.5, "whole number"),
    ],
)
def test_a_grant_that_cannot_work_says_why(rule, ada, name, units, message):
    rule("10/month")
    rule("10/hour", name="short")
    with pytest.raises(ValueError, match=message):
        api.grant(ada, name, units)
    assert not Grant.objects.exists()


def test_reports_say_what_came_from_granted_units(use, rule, ada, admin_client, go_to):
    rule(OVER, paths=["/api/**"])
    use(12)
    api.grant(ada, "api", 5)
    use(3)
    for row in (*api.usage(ada), *api.usage(ada, since=date(2031, 3, 1))):
        assert list(row.items())[-2:] == [("overage", 2), ("granted", 3)]
    assert command("usage").splitlines()[1].endswith(",api,2,3")
    go_to("2031-04-02 12:00")
    admin_client.force_login(User.objects.get(username="admin"))
    page = admin_client.get("/admin/ratelimit_app/usage/?period=previous")
    assert ("120% of 10" in page.text, page.context["totals"][0]["from_grants"]) == (True, 3)


def test_callers_read_their_use_and_balance(client, rule, ada, serve):
    rule(OVER, "100/day", {"tier": "pro", "rate": "unlimited"}, unit="tokens")
    serve(LimitsView.as_view())

    def told():
        limits = client.get("/", headers=ada.headers).json()["limits"]
        return [[each[n] for n in ("used", "limit", "remaining", "balance")] for each in limits]

    quota.spend(ada, cost=14)
    assert told() == [[14, 10, 0, 0], [14, 100, 86, None]]
    api.grant(ada, "api", 5, rolls_over=True)
    quota.spend(ada, cost=2)
    assert told()[0] == [16, 19, 3, 3]
    ada.ratelimit_tiers.set(Tier.objects.all())
    assert told() == [[16, None, None, 3]]


@pytest.mark.parametrize(
    ("shares", "heard_at"), [([1, 0.25, 0.7], [(3, 0.25), (7, 0.7), (10, 1.0)]), ([], [])]
)
def test_the_site_chooses_its_warnings(use, rule, configure, shares, heard_at):
    configure(QUOTA_WARNINGS=shares)
    rule("10/month")
    heard = []

    def receive(quota, **kwargs):
        heard.append((used, quota.share))

    signals.quota_reached.connect(receive)
    for used in range(1, 12):  # noqa: B007
        use(1)
    assert heard == heard_at


@pytest.mark.parametrize("shares", [0.9, "0.9", [90], [0], ["0.9"], [True], None])
def test_warnings_that_are_no_shares_are_refused(shares):
    refused = pytest.raises(SettingsError, match=r"QUOTA_WARNINGS.*Example")
    with override_settings(RATELIMIT={"QUOTA_WARNINGS": shares}), refused:
        read_config()


@pytest.mark.parametrize("shares", [[0.5], [1, 0.9]])
def test_services_learn_only_of_warnings_that_are_not_the_default(configure, shares):
    configure(QUOTA_WARNINGS=shares)
    published = json.loads(json.dumps(Snapshot(read_config()).read()[SETTINGS].data))
    assert ("quota_warnings" in published) == (shares == [0.5])
    assert list(PublishedSettings(**published).quota_warnings) == sorted(shares)


def test_overage_is_admitted_reported_and_not_carried_over(client, use, rule, ada, go_to):
    rule(OVER, paths=["/api/**"])
    heard = []

    def receive(quota, **kwargs):
        heard.append(quota.share)

    signals.quota_reached.connect(receive)
    assert (use(13), heard) == (13, [0.9, 1])
    response = client.get(PATH, headers=ada.headers)
    assert (response["X-RateLimit-Remaining"], "Retry-After" in response) == ("0", False)
    assert quota.spend(ada, cost=100)
    assert billed(ada) == billed(ada, since=datetime(2031, 3, 1)) == [(114, 104)]
    assert command("usage").splitlines()[0].endswith(",rule_id,overage,granted")
    go_to("2031-04-01 00:00")
    assert quota.peek(ada).remaining == 10


def test_a_caller_who_cannot_be_billed_gets_no_overage(client, rule):
    rule(OVER)
    assert passed(client, PATH, 12) == 10


def test_overage_is_what_was_past_the_quota_at_the_time(use, rule, ada, admin_client):
    rule(OVER, {**OVER, "tier": "pro", "rate": "20/month"}, paths=["/api/**"])
    use(13)
    ada.ratelimit_tiers.set(Tier.objects.all())
    use(9)
    assert billed(ada) == [(22, 3 + 2)]
    api.grant(ada, "api", 5)
    use(6)
    assert billed(ada) == [(28, 3 + 2 + 1)]
    assert admin_client.get("/admin/ratelimit_app/usage/").context["totals"][0]["over"] == 6


def test_daily_overage_and_refunded_estimates(rule, ada, go_to):
    rule({"rate": "100/day", "overage": True}, unit="tokens")
    receipt = quota.spend(ada, cost=500).receipt
    go_to("2031-03-11 12:00")
    quota.settle(ada, 130, reserved=receipt)
    quota.spend(ada, cost=110)
    assert billed(ada) == [(240, 30 + 10)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"limits": [{"rate": "9/hour", "overage": True}]}, "Only a quota"),
        ({"limits": [{"rate": "0/day", "overage": True}]}, "Only a quota"),
        ({"limits": [OVER, {"rate": "5/day", "overage": True}]}, "already has a quota"),
        ({"key": ["ip"]}, "not exactly one client"),
        ({"key": ["country"]}, "not exactly one client"),
        ({"edge": True, "paths": ["/**"]}, "for the edge"),
        ({"limits": [{"rate": "2000000000/hour"}]}, "Only a fixed_window"),
        ({"limits": [{"rate": "1000000000001/month"}]}, "largest amount"),
    ],
)
def test_what_cannot_work_is_refused_on_save(fields, message):
    with pytest.raises(RuleError, match=message):
        read_rule(
            {"name": "api", "limits": [OVER], **fields},
            Site(keys=["country"], functions=["country"]),
        )


@pytest.mark.parametrize(
    ("row", "fields", "words"),
    [
        (OVER, {}, "The ledger keeps"),
        ({"rate": "9/hour"}, {}, "no limit of a day or longer"),
        ({"rate": "9/day"}, {"key": "ip"}, "exactly one client"),
        ({"rate": "9/day"}, {"mode": "shadow"}, "not enforced"),
    ],
)
def test_the_form_says_whether_the_ledger_keeps_the_rule(admin_client, row, fields, words):
    admin_client.post("/admin/ratelimit_app/rule/add/", rule_form(row, **fields))
    assert (
        words in admin_client.get(f"/admin/ratelimit_app/rule/{Rule.objects.get().pk}/change/").text
    )
    assert ("overage = true" in command("export")) == (row is OVER)


def test_a_quota_of_a_trillion(rule, ada):
    rule("1,000,000,000,000/month", unit="microdollars")
    assert quota.spend(ada, cost=10**12 - 1).remaining == 1
    cache.clear()
    assert [bool(quota.spend(ada, cost=cost)) for cost in (10**15, 2, 1)] == [False, False, True]
    assert billed(ada) == [(10**12, 0)]


@pytest.mark.parametrize("rate", ["1000/month", "1000/hour"])
@pytest.mark.parametrize("renews", [False, True])
def test_a_receipt_refunds_only_what_has_not_renewed(rule, ada, go_to, rate, renews):
    rule(rate, unit="tokens")
    go_to("2031-03-31 23:00")
    receipt = quota.spend(ada, cost=800).receipt
    if renews:
        go_to("2031-04-01 00:10")
        assert quota.spend(ada, cost=1000)
    assert quota.settle(ada, 0, reserved=receipt).remaining == (0 if renews else 1000)
    assert billed(ada) == ([(1000, 0)] if renews else [])
    assert command("usage", "--period", "previous").count("\n") == 1


def test_a_views_charge_has_a_receipt_for_its_task(client, rule, ada, serve):
    rule("1000/month", unit="tokens")
    serve(lambda request: HttpResponse(api.charge(request, 800, unit="tokens").receipt))
    client.force_login(ada)
    receipt = client.get("/").text
    assert quota.settle(ada, 300, reserved=receipt).remaining == 700
    with pytest.raises(ValueError, match="not a receipt"):
        quota.settle(ada, 300, reserved="800")


@pytest.mark.parametrize("between", ["nothing", "a flush", "a restart", "a week"])
def test_a_settlement_with_an_id_counts_once(rule, ada, member, clock, between):
    rule("1000/month", unit="tokens")
    assert quota.settle(ada, 300, id="task-1").remaining == 700
    cache.clear() if between == "a flush" else None
    runtime.reset() if between == "a restart" else None
    clock.sleep(7 * 86400 * (between == "a week"))
    assert quota.settle(ada, 300, id="task-1").remaining == 700
    assert quota.settle(ada, 300, id="task-2").remaining == 400
    assert (quota.settle(member("bob"), 1, id="task-1").remaining, billed(ada)) == (999, [(600, 0)])


def test_a_repeat_that_comes_before_the_first_is_saved_counts_once(rule, ada, monkeypatch):
    rule("1000/month", unit="tokens")
    quota.peek(ada)
    with monkeypatch.context() as patch:
        patch.setattr(runtime.current(), "save_now", lambda: None)
        assert [quota.settle(ada, 300, id=7).remaining for _ in range(2)] == [700, 700]
    assert billed(ada) == [(300, 0)]


def test_an_id_holds_for_a_key_that_the_ledger_does_not_keep():
    own = Limiter("1000/hour", name="own")
    assert [own.settle("key", 300, id="one").remaining for _ in range(2)] == [700, 700]
    cache.clear()
    runtime.reset()
    assert own.settle("key", 300, id="one").remaining == 1000


@pytest.mark.parametrize(
    ("reserved", "later", "cost", "overage"),
    [(1200, 0, 1100, 100), (800, 2000, 700, 0), (1200, 0, 1300, 200)],
)
def test_a_settlement_after_an_upgrade(rule, ada, reserved, later, cost, overage):
    rule(
        {**OVER, "rate": "1000/month"}, {**OVER, "tier": "pro", "rate": "5000/month"}, unit="tokens"
    )
    receipt = quota.spend(ada, cost=reserved).receipt
    ada.ratelimit_tiers.set(Tier.objects.all())
    quota.settle(ada, later)
    quota.settle(ada, cost, reserved=receipt)
    assert billed(ada) == [(cost + later, overage)]


@pytest.mark.parametrize(("granted_on", "amount"), [("03-10", 10), ("03-14", 15)])
def test_a_subscription_ends_the_top_ups_of_earlier_days(
    rule, ada, go_to, configure, monkeypatch, granted_on, amount
):
    configure(KEYS={"user": Subscribers})
    rule("10/month")
    go_to(f"2031-{granted_on} 12:00")
    api.grant(ada, "api", 5)
    go_to("2031-03-14 13:00")
    monkeypatch.setattr(Subscribers, "anchor", date(2031, 3, 14))
    quota.spend(ada)
    for day, expected in (("03-14 14:00", amount), ("04-13", amount), ("04-14", 10)):
        go_to(f"2031-{day}")
        assert quota.peek(ada).limit == expected


def test_no_wait_is_promised_for_a_cost_that_only_a_top_up_could_hold(rule, ada):
    rule("100/month", unit="tokens")
    api.grant(ada, "api", 100)
    quota.spend(ada, cost=120)
    refusals = [quota.spend(ada, cost=cost) for cost in (150, 100)]
    assert [(r.hopeless, "Retry-After" in r.headers()) for r in refusals] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize("algorithm", ["token_bucket", "sliding_window", "sliding_log"])
def test_a_grant_leaves_the_rules_other_limits_alone(use, rule, ada, algorithm):
    rule("3/month", {"rate": "5/hour", "algorithm": algorithm})
    assert use(4) == 3
    api.grant(ada, "api", 100)
    assert use(4) == 2


def test_overage_for_anonymous_callers_is_refused_but_old_rules_apply(client, load, admin_client):
    row = {"tier": "anonymous", "rate": "2/day", "overage": True}
    page = admin_client.post("/admin/ratelimit_app/rule/add/", rule_form(row))
    assert ("cannot be billed" in page.text, Rule.objects.count()) == (True, 0)
    limit = '{ tier = "anonymous", rate = "2/day", overage = true }'
    load(f'[[rules]]\nname = "api"\npaths = ["/api/**"]\nlimits = [{limit}]')
    assert passed(client, PATH, 3) == 2
