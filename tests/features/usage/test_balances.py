"""Granted units and clients' own quotas, case by case."""

from contextlib import suppress
from datetime import date

import pytest
from django.contrib.auth.models import Group
from django.core.cache import cache
from django.db import transaction

from ratelimit_app import api
from ratelimit_app.api import Limiter
from ratelimit_app.features.usage import stored_ledger
from ratelimit_app.features.usage.ledger import Customer
from ratelimit_app.features.usage.saving import SavedUsage
from ratelimit_app.models import DailyUsage, Grant, Once, Rule, Tier, Usage
from ratelimit_app.process import runtime
from tests.features.history.test_erasing import Teams, do_chores, tables_with
from tests.features.usage.test_ledger import Subscribers
from tests.helpers import NO, decisions_in, failing_on, passed

PATH = "/api/items/"
quota = Limiter(rule="api")
on_each_store = pytest.mark.usefixtures("each_store")


@pytest.fixture
def use(client, ada):
    return lambda times: passed(client, PATH, times, headers=ada.headers)


def billed():
    return list(Usage.objects.exclude(rule="").values_list("used", "overage", "granted"))


@on_each_store
def test_a_grant_does_not_pay_for_earlier_overage(rule, ada):
    rule({"rate": "2000/month", "overage": True}, unit="tokens")
    quota.spend(ada, cost=3690)
    api.grant(ada, "api", 1000)
    assert quota.peek(ada).remaining == 1000
    quota.spend(ada, cost=1010)
    assert (billed(), api.balance(ada, "api")) == ([(4700, 1700, 1000)], 0)


@on_each_store
def test_a_grant_that_is_rolled_back_is_never_honoured(use, rule, ada):
    rule("2/month")
    assert use(3) == 2
    with suppress(ZeroDivisionError), transaction.atomic():
        api.grant(ada, "api", 5, id="evt_1")
        raise ZeroDivisionError
    assert (use(1), api.balance(ada, "api")) == (0, 0)
    assert api.grant(ada, "api", 5, id="evt_1")


@on_each_store
def test_a_balance_and_its_id_outlast_the_ledgers_days(rule, ada, go_to):
    rule("0/month", unit="tokens")
    assert [api.grant(ada, "api", 100, id=7, rolls_over=True) for _ in range(2)] == [True, False]
    quota.spend(ada, cost=30)
    go_to("2033-03-10 12:00")
    Once.objects.update(at=0)
    stored_ledger.prune(35, date(2033, 3, 10))
    cache.clear()
    assert not DailyUsage.objects.exists()
    assert not api.grant(ada, "api", 100, id=7, rolls_over=True)
    assert (api.balance(ada, "api"), quota.peek(ada).remaining) == (70, 70)


@on_each_store
@pytest.mark.urls("tests.features.usage.views")
@pytest.mark.parametrize("view", ["plain", "async", "drf", "ninja/sync"])
def test_prepaid_tokens(client, rule, ada, go_to, view):
    def ask(charge, settle):
        query = {"charge": charge, "settle": settle}
        return client.get(f"/v/{view}", query, headers=ada.headers)

    rule("0/month", unit="tokens")
    assert (ask(1, 1).status_code, "Retry-After" in ask(1, 1)) == (NO, False)
    api.grant(ada, "api", 1000, rolls_over=True)
    assert (ask(600, 250).status_code, api.balance(ada, "api")) == (200, 750)
    go_to("2031-05-02 12:00")
    assert [ask(751, 751).status_code, ask(700, 750).status_code] == [NO, 200]
    assert (ask(1, 1).status_code, api.balance(ada, "api")) == (NO, 0)


@on_each_store
def test_a_refund_after_the_renewal_can_be_used_at_once(rule, ada, go_to):
    rule("0/month", unit="tokens")
    api.grant(ada, "api", 100, rolls_over=True)
    receipt = quota.spend(ada, cost=100).receipt
    go_to("2031-04-01 00:00")
    for _ in range(2):  # The counter comes to rest.
        assert not quota.peek(ada)
        go_to("2031-04-01 00:01")
    quota.settle(ada, 40, reserved=receipt)
    assert (api.balance(ada, "api"), quota.peek(ada).remaining) == (60, 60)


@on_each_store
def test_a_cap_holds_across_plans_and_renewals_until_it_ends(use, rule, ada, go_to):
    rule("10/month", {"tier": "pro", "rate": "20/month"})
    api.set_quota(ada, "api", 3)
    assert use(5) == 3
    ada.ratelimit_tiers.set(Tier.objects.all())
    assert use(1) == 0
    go_to("2031-04-01 00:00")
    assert use(5) == 3
    api.set_quota(ada, "api", None)
    assert use(20) == 17


@on_each_store
def test_a_balance_and_a_cap_follow_a_rename(use, rule, ada):
    rule("10/month")
    api.set_quota(ada, "api", 1)
    api.grant(ada, "api", 5)
    assert use(3) == 3
    (row := Rule.objects.get()).name = "plans"
    row.save()
    assert (api.balance(ada, "plans"), use(5)) == (3, 3)


@on_each_store
def test_an_organisations_members_share_its_balance(client, rule, ada, member, configure):
    configure(KEYS={"team": Teams})
    rule("2/month", key=["team"])
    api.grant(red := Group.objects.create(name="red"), "api", 3)
    headers = [each.headers | {"Team": "red"} for each in (ada, member("bob"))]
    assert [passed(client, PATH, 4, headers=each) for each in headers] == [4, 1]
    assert api.balance(red, "api") == 0


@on_each_store
def test_a_new_subscription_keeps_only_what_rolls_over(rule, ada, go_to, configure, monkeypatch):
    configure(KEYS={"user": Subscribers})
    rule("10/month", unit="tokens")
    api.grant(ada, "api", 5)
    api.grant(ada, "api", 100, rolls_over=True)
    quota.spend(ada, cost=12)
    go_to("2031-03-14 12:00")
    monkeypatch.setattr(Subscribers, "anchor", date(2031, 3, 14))
    assert quota.spend(ada, cost=11).remaining == 99
    assert (api.balance(ada, "api"), quota.peek(ada).remaining) == (99, 99)


def test_prefetch_admits_exactly_the_balance_with_few_round_trips(on_redis, use, rule, ada):
    rule("1000/month", prefetch=True)
    assert quota.spend(ada, cost=1000)
    api.grant(ada, "api", 300)
    admitted, prefetcher = [], runtime.current().engine.prefetcher
    prefetcher.may_take = lambda: True  # It is off in a site's tests.
    assert decisions_in(on_redis, lambda: admitted.append(use(100))) < 100
    assert (admitted, use(210), api.balance(ada, "api")) == ([100], 200, 0)


@on_each_store
def test_headers_count_the_balance_and_the_wait_is_true(client, use, rule, ada, clock):
    rule("2/day")
    api.grant(ada, "api", 3)
    response = client.get(PATH, headers=ada.headers)
    assert (response["X-RateLimit-Limit"], response["X-RateLimit-Remaining"]) == ("5", "4")
    assert use(5) == 4
    clock.sleep(int(client.get(PATH, headers=ada.headers)["Retry-After"]) - 1)
    assert use(1) == 0
    clock.sleep(1)
    assert use(3) == 2


def test_the_database_is_down(on_redis, use, rule, ada):
    rule("2/month")
    api.grant(ada, "api", 5)
    assert use(3) == 3
    with failing_on("ratelimit_app_grant"):
        assert use(6) == 4
    assert (api.balance(ada, "api"), billed()) == (0, [(7, 0, 5)])


@pytest.mark.parametrize("limit", ["10/month", "10/week", {"rate": "10/day", "overage": True}])
def test_usage_from_the_last_release_draws_on_grants(on_redis, rule, ada, monkeypatch, limit):
    rule(limit, unit="tokens")
    api.grant(ada, "api", 5, rolls_over=True)
    read = Customer.from_data
    monkeypatch.setattr(Customer, "from_data", lambda customer, day: read(customer[:5], day))
    quota.settle(ada, 15, reserved=0)
    assert billed() == [(15, 0, 5)]


def test_a_keeper_of_the_last_release_hides_a_grant_only_while_it_answers(
    on_redis, use, rule, ada, clock, monkeypatch
):
    def without_balances(questions, is_whole):
        answers = active.feature(SavedUsage)._answer(questions, is_whole)
        return [(counted, months, {}, is_whole) for counted, months, _, is_whole in answers]

    rule("2/month")
    api.grant(ada, "api", 3)
    active = runtime.current()
    with monkeypatch.context() as patch:
        patch.setattr(active, "answer_questions", without_balances)
        assert use(3) == 2
        clock.sleep(3)
        assert use(1) == 0
    clock.sleep(3)
    assert use(4) == 3


@on_each_store
@pytest.mark.parametrize("key", ["user", "team"])
def test_deleting_a_client_leaves_the_amounts_and_no_note(
    rule, ada, member, configure, key, django_capture_on_commit_callbacks
):
    configure(KEYS={"team": Teams})
    rule("2/month", key=[key])
    teams = [Group.objects.create(name=name) for name in ("red", "blue")]
    gone, other = (ada, member("bob")) if key == "user" else teams
    for each, note in ((gone, "Lovelace rang"), (other, "stays")):
        api.grant(each, "api", 3)
        Grant.objects.filter(note="").update(note=note)
    with django_capture_on_commit_callbacks(execute=True):
        gone.delete()
    do_chores()
    assert not tables_with("Lovelace")
    assert list(Grant.objects.order_by("pk").values_list("units", "note")) == [
        (3, ""),
        (3, "stays"),
    ]
