"""A figure that is behind replaces none that is right, and no guess is saved as a fact."""

from contextlib import contextmanager
from datetime import date

import pytest
from django.contrib.auth.models import User
from django.db import OperationalError

from ratelimit_app import api, signals
from ratelimit_app.api import Limiter
from ratelimit_app.callers import members
from ratelimit_app.clients import ClientKind, Users
from ratelimit_app.features.usage import stored_ledger
from ratelimit_app.features.usage.saving import SavedUsage
from ratelimit_app.models import DailyUsage, Tier, Unsaved, Usage
from ratelimit_app.process import runtime, saving
from ratelimit_app.request.log import LineBudget
from tests.helpers import failing_on, passed

quota = Limiter(rule="api")


@pytest.fixture(autouse=True)
def _site(each_store, ada):
    pass


@pytest.fixture
def use(client, ada):
    return lambda times: passed(client, "/api/items/", times, headers=ada.headers)


def failing(*args, **kwargs):
    raise OperationalError("The database is down.")


def billed(client, **dates):
    return [(row["used"], row["overage"]) for row in api.usage(client, **dates)]


def lose_the_counters():
    runtime.current().engine.store.start_afresh("lost")


def left_after_checks(client, clock):
    for _ in range(3):
        clock.sleep(3)
        remaining = quota.peek(client).remaining
    return remaining


def spend_and_lose_the_usage(client, cost, monkeypatch):
    """As a task does that is killed before its next batch."""
    with monkeypatch.context() as patch:
        patch.setattr(runtime.current(), "save_now", lambda: None)
        assert quota.spend(client, cost=cost)
    runtime.current().feature(SavedUsage).ledger.take()


@pytest.mark.parametrize("restored", [0, 50])
def test_usage_that_never_reaches_the_ledger_stays_counted(ada, rule, clock, monkeypatch, restored):
    rule("1000/month")
    if restored:
        quota.spend(ada, cost=restored)
        lose_the_counters()
    spend_and_lose_the_usage(ada, 900, monkeypatch)
    assert left_after_checks(ada, clock) == 100 - restored


def test_a_database_from_a_backup_lowers_no_counter(use, ada, rule, clock):
    rule("100/month")
    assert (use(10), left_after_checks(ada, clock), use(90)) == (10, 90, 90)
    DailyUsage.objects.update(used=10, counted=10)
    rule("100/month", "500/day")  # Any change of the quotas has them checked.
    assert left_after_checks(ada, clock) == 0


def test_a_refund_that_finds_no_counter_is_not_restored_for_good(ada, rule, clock, monkeypatch):
    rule("1000/month", "5000/hour", unit="tokens")
    estimate = quota.spend(ada, cost=800)
    lose_the_counters()
    with monkeypatch.context() as patch:
        patch.setattr(runtime.current(), "save_now", lambda: None)
        patch.setattr(stored_ledger, "counted", failing)
        quota.settle(ada, 100, reserved=estimate.receipt)
    ledger = runtime.current().feature(SavedUsage).ledger
    unsaved, ledger.entries = ledger.entries, {}  # They are in another process.
    assert quota.spend(ada, cost=1).remaining == 199
    ledger.entries |= unsaved
    assert left_after_checks(ada, clock) == 899


PLANS = [
    {"rate": "20/month", "overage": True},
    {"tier": "pro", "rate": "1000/month", "overage": True},
    {"tier": "small", "rate": "10/month", "overage": True},
    {"tier": "flat", "rate": "unlimited"},
]


@pytest.mark.parametrize(
    ("tier", "amount", "overage"),
    [("pro", 1000, 0), ("small", 10, 60), ("flat", None, 0), ("other", 20, 50), ("", 20, 50)],
)
def test_overage_waits_for_the_tier(use, ada, rule, monkeypatch, tier, amount, overage):
    Tier.objects.bulk_create([Tier(name=name) for name in ("small", "flat", "other")])
    rule(*PLANS)
    ada.ratelimit_tiers.set(Tier.objects.filter(name=tier))
    heard = []

    def hear(quota, **kwargs):
        heard.append(quota)

    signals.quota_reached.connect(hear)
    with monkeypatch.context() as patch:
        patch.setattr(members, "memberships", failing)
        assert (use(70), billed(ada)) == (70, [(70, 0)])
    saving.save_unsaved(runtime.current().features)
    assert (billed(ada), heard) == ([(70, overage)], [])
    assert Usage.objects.values_list("tier", "quota").get() == (tier or "authenticated", amount)


@pytest.mark.parametrize("error", [OperationalError, ConnectionRefusedError])
def test_overage_waits_while_the_sites_own_code_cannot_name_the_tier(
    use, ada, rule, configure, error
):
    def tier(request):
        if is_down:
            raise error
        return "small"

    is_down = True
    configure(TIER=tier)
    Tier.objects.create(name="small")
    rule(*PLANS[:3])
    assert use(30) == 30
    saving.save_unsaved(runtime.current().features)
    assert billed(ada) == [(30, 0)]
    is_down = False
    saving.save_unsaved(runtime.current().features)
    assert (billed(ada), Unsaved.objects.count()) == ([(30, 20)], 0)


@pytest.fixture
def tier_unknown(configure):
    """Inside the block the site's code cannot name the tier. After it, the keeper tries again."""
    outages = []

    def tier(request):
        if outages:
            raise ConnectionRefusedError
        return "small"

    @contextmanager
    def outage():
        outages.append(True)
        yield
        runtime.catch_up()
        outages.clear()
        saving.save_unsaved(runtime.current().features)

    configure(TIER=tier)
    Tier.objects.create(name="small")
    return outage


def test_overage_that_waits_for_the_tier_is_past_the_clients_own_quota(
    use, ada, rule, tier_unknown
):
    rule(*PLANS[:3])
    api.set_quota(ada, "api", 25)
    with tier_unknown():
        assert use(30) == 30
    assert billed(ada) == [(30, 5)]
    assert Usage.objects.values_list("quota", flat=True).get() == 25


@pytest.mark.parametrize(
    ("costs", "overage", "granted"),
    [([8, 6], 0, 4), ([8, 6, 9], 8, 5), ([18, -4], 0, 4), ([18, -10], 0, 0), ([18, -10, 9], 2, 5)],
)
@pytest.mark.parametrize("known_at_first", [0, 1, 3])
def test_usage_that_waits_for_the_tier_is_paid_from_grants(
    ada, rule, tier_unknown, costs, overage, granted, known_at_first
):
    def pay(some):
        for cost in some:
            quota.settle(ada, max(cost, 0), reserved=max(-cost, 0))

    rule(*PLANS[:3], unit="tokens")
    api.grant(ada, "api", 5)
    pay(costs[:known_at_first])
    with tier_unknown():
        pay(costs[known_at_first:])
    (row,) = api.usage(ada)
    assert (row["used"], row["overage"], row["granted"]) == (sum(costs), overage, granted)
    assert api.balance(ada, "api") == 5 - granted


def test_a_late_refund_of_granted_units_makes_no_credit_of_overage(ada, rule, tier_unknown):
    small = {"tier": "small", "rate": "6/day", "overage": True}
    rule("99/month", small, {"tier": "small", "rate": "10/month"}, unit="tokens")
    api.grant(ada, "api", 4)
    with tier_unknown():
        for cost, reserved in [(18, 0), (0, 2), (0, 14)]:
            quota.settle(ada, cost, reserved)
    assert (billed(ada), api.balance(ada, "api")) == ([(2, 0)], 4)


def test_granted_units_that_were_used_without_a_tier_are_not_given_again(
    use, ada, rule, tier_unknown
):
    rule("20/month", {"tier": "small", "rate": "10/month"})
    api.grant(ada, "api", 5)
    with tier_unknown():
        assert use(13) == 13
        lose_the_counters()
        quota.peek(ada, tier="small")
    assert (api.balance(ada, "api"), use(5)) == (2, 2)


class Subscribers(Users):
    failures = 0

    def billing_anchor(self, client):
        if Subscribers.failures > 0:
            Subscribers.failures -= 1
            raise TimeoutError
        return Subscribers.anchor


@pytest.fixture
def anchor(configure, monkeypatch):
    configure(KEYS={"user": Subscribers})

    def set_anchor(day, failures=0):
        monkeypatch.setattr(Subscribers, "anchor", date(2020, 1, day), raising=False)
        monkeypatch.setattr(Subscribers, "failures", failures)

    return set_anchor


def months():
    rows = Usage.objects.exclude(rule="").order_by("start")
    return [(f"{row.start:%m-%d}", f"{row.end:%m-%d}", row.used) for row in rows]


@pytest.mark.parametrize("failures", [1, 1000])
@pytest.mark.parametrize(
    ("day", "edges"), [(4, ("02-04", "03-04", "04-04")), (31, ("01-31", "02-28", "03-31"))]
)
def test_an_anchor_that_fails_at_a_months_first_request_moves_no_month(
    use, rule, go_to, anchor, failures, day, edges
):
    rule("10/month")
    anchor(day)
    go_to("2031-02-10 12:00")
    assert use(10) == 10
    go_to("2031-03-10 12:00")
    anchor(day, failures)
    assert use(3) == 3
    anchor(day)
    assert use(9) == 7
    assert months() == [(*edges[:2], 10), (*edges[1:], 10)]


def test_a_first_month_that_was_assumed_is_made_again(use, ada, rule, go_to, anchor):
    rule("10/month")
    anchor(14, failures=1000)
    assert use(6) == 6
    go_to("2031-03-15 12:00")
    assert use(2) == 2
    assert months() == [("03-01", "04-01", 8)]
    anchor(14)
    assert use(11) == 8
    assert months() == [("02-14", "03-14", 6), ("03-14", "04-14", 10)]
    go_to("2031-04-01 12:00")
    assert use(1) == 0


def test_overage_is_of_the_clients_own_month_though_the_request_knew_none(
    use, ada, rule, go_to, anchor, monkeypatch
):
    rule({"rate": "10/month", "overage": True})
    anchor(14)
    assert use(10) == 10
    go_to("2031-03-15 12:00")
    runtime.current().feature(SavedUsage).forget()
    with monkeypatch.context() as patch:
        patch.setattr(stored_ledger, "counted", failing)
        anchor(14, failures=1000)
        assert use(4) == 4
    assert billed(ada) == [(4, 0)]


class ByLastName(Users):
    def tier(self, client):
        return client.last_name or None


def test_a_task_that_cannot_read_its_clients_row_bills_no_guess(ada, rule, configure, monkeypatch):
    configure(KEYS={"user": ByLastName})
    rule(*PLANS[:2])
    ada.last_name = "pro"
    ada.save()
    with monkeypatch.context() as patch, failing_on("auth_user"):
        patch.setattr(runtime.current(), "save_now", lambda: None)
        assert quota.spend(ada.pk, cost=70)
    assert billed(ada) == [(70, 0)]


class Payers(ClientKind):
    model = User
    is_down = False

    def from_request(self, request):
        return request.user

    def tier(self, client):
        if self.is_down:
            raise ConnectionRefusedError
        return "small"


def test_a_tier_that_is_looked_up_late_is_the_one_that_a_request_gets(
    use, ada, rule, configure, monkeypatch
):
    configure(KEYS={"payer": Payers}, TIER=lambda request: "pro")
    Tier.objects.create(name="small")
    rule(*PLANS[:3], key=["payer"])
    assert use(12) == 12
    with monkeypatch.context() as patch:
        patch.setattr(Payers, "is_down", True)
        assert use(3) == 3
    saving.save_unsaved(runtime.current().features)
    assert Usage.objects.values_list("tier", "used", "overage").get() == ("small", 15, 5)


def test_a_bug_in_a_saver_discards_nothing(use, ada, rule, monkeypatch, caplog):
    rule("10/month")
    monkeypatch.setattr(saving, "_warnings", LineBudget())
    with monkeypatch.context() as patch:
        patch.setattr(stored_ledger, "add", lambda entries: {}["bug"])
        assert use(3) == 3
        saving.save_unsaved(runtime.current().features)
    assert (billed(ada), "KeyError" in caplog.text, "Not saved" in caplog.text) == ([], True, False)
    saving.save_unsaved(runtime.current().features)
    assert (billed(ada), Unsaved.objects.count()) == ([(3, 0)], 0)


def test_many_new_clients_share_a_question(django_user_model, rule, monkeypatch):
    rule("2/month")
    users = [django_user_model(username=f"u{n}") for n in range(300)]
    users = django_user_model.objects.bulk_create(users)
    quota.spend_many(users[::2])
    lose_the_counters()
    asked, counted = [], stored_ledger.counted
    monkeypatch.setattr(stored_ledger, "counted", lambda each: asked.append(1) or counted(each))
    assert [decision.remaining for decision in quota.spend_many(users)] == [0, 1] * 150
    assert len(asked) == 1
