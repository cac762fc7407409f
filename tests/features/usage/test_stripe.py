"""The guide to selling, as it stands in the docs, with the `stripe` package and a fake Stripe."""

import hmac
import json
import sys
import threading
import time
from datetime import UTC, datetime
from itertools import permutations
from types import SimpleNamespace

import pytest
import stripe
import time_machine
from django.contrib.auth import get_user_model
from django.db import connection, models
from django.http import HttpResponse
from django.test import Client
from django.urls import path

from ratelimit_app import api
from ratelimit_app.api import Limiter
from tests.docs import block, names_from
from tests.features.usage.fake_stripe import FakeStripe
from tests.helpers import NO, command

GUIDE = "selling.md"
SECRET = "whsec_for_tests"
ANCHOR = int(datetime(2031, 3, 10, 10, tzinfo=UTC).timestamp())
COMPLETED = "checkout.session.completed"
tokens = Limiter(rule="tokens")


class User(get_user_model()):
    """The guide's user model. Its app is not installed, so other tests do not meet it."""

    user_ptr = models.OneToOneField(
        get_user_model(), models.CASCADE, parent_link=True, primary_key=True, related_name="+"
    )
    exec(block("Plans and customers", "python", GUIDE))

    class Meta:
        app_label = "stripe_guide"


@pytest.fixture
def fake(clock, monkeypatch):
    with FakeStripe(clock) as server:
        monkeypatch.setattr(stripe, "api_base", server.url)
        monkeypatch.setattr(stripe, "api_key", None)
        monkeypatch.setattr(stripe, "max_network_retries", 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def billing(fake, on_redis, go_to, load, settings, configure, monkeypatch):
    """The guide's `shop.billing`, on a site that has its user model and its rules."""
    editor = connection.schema_editor()  # SQLite's cannot be entered inside a transaction.
    editor.deferred_sql = []
    with connection.cursor() as cursor:  # The test's transaction drops the table again.
        cursor.execute(editor.table_sql(User)[0])
    settings.STRIPE_KEY = "sk_test_fake"
    settings.STRIPE_WEBHOOK_SECRET = SECRET
    settings.STRIPE_PRO_PRICE = "price_pro"
    monkeypatch.setitem(sys.modules, "shop.models", SimpleNamespace(User=User))
    names = names_from("From a Stripe", GUIDE)
    for heading in ("Prepaid credit", "Billing each month", "Stripe's meters", "A spending cap"):
        exec(block(heading, "python", GUIDE), names)
    module = SimpleNamespace(**names)
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(billing=module))

    class SignedIn(module.Subscribers):
        model = User

        def from_request(self, request):
            return User.objects.filter(pk=request.user.pk).first()

    configure(KEYS={"user": SignedIn})
    load(block("Plans and customers", "toml", GUIDE))
    return module


@pytest.fixture
def ada(billing):
    return User.objects.create(username="ada", stripe_customer="cus_ada")


@pytest.fixture
def send(billing, serve):
    """Deliver an event to the webhook, and return the status."""
    serve(billing.webhook)

    def deliver(kind, data, secret=SECRET, age=0):
        body = json.dumps({"object": "event", "type": kind, "data": {"object": data}})
        at = int(time.time()) - age
        digest = hmac.new((secret or "").encode(), f"{at}.{body}".encode(), "sha256").hexdigest()
        headers = {"Stripe-Signature": f"t={at},v1={digest}"} if secret else {}
        client = Client(enforce_csrf_checks=True)
        return client.post("/", body, "application/json", headers=headers).status_code

    return deliver


def subscription(fake, status="active", **fields):
    usual = {"customer": "cus_ada", "price": "price_pro", "billing_cycle_anchor": ANCHOR}
    return fake.add("subscriptions", status=status, **usual | fields)


@pytest.fixture
def pro(fake, send, ada):
    send("customer.subscription.created", subscription(fake))
    ada.refresh_from_db()
    return ada


@pytest.fixture
def buy(billing, fake, ada):
    """Complete a Checkout of 500,000 tokens for $10."""

    def complete(**fields):
        url = billing.checkout_url(ada, "price_pack", 500_000, "https://shop.example/thanks")
        session = fake.rows["checkout/sessions"][-1]
        assert url == session["url"]
        paid = {"payment_status": "paid", "payment_intent": f"pi_{session['id']}"}
        session.update(paid | {"amount_total": 1000} | fields)
        return session

    return complete


def give_back(fake, sort, session, amount, status):
    return fake.add(sort, payment_intent=session["payment_intent"], amount=amount, status=status)


def run_invoices():
    names_from("Invoicing", GUIDE)["invoice"](command("usage", "--period", "previous").splitlines())


def invoiced(fake):
    items = [item for item in fake.rows["invoiceitems"] if item["metadata"]]
    assert sorted(item["invoice"] for item in items) == sorted(
        invoice["id"] for invoice in fake.rows["invoices"]
    )
    return [(item["customer"], int(item["amount"])) for item in items]


@pytest.mark.parametrize("signed", [{"secret": "another"}, {"secret": None}, {"age": 3600}])
def test_an_event_needs_a_fresh_signature(send, buy, ada, signed):
    assert (send(COMPLETED, buy(), **signed), api.balance(ada, "tokens")) == (400, 0)


def test_subscription_events_in_any_order(fake, send, ada):
    old = subscription(fake, "canceled", billing_cycle_anchor=ANCHOR - 9 * 86400)
    new = subscription(fake)
    events = [("deleted", old), ("created", new | {"status": "incomplete"}), ("updated", new)]
    for order in permutations(events):
        User.objects.update(plan="", subscribed_on=None)
        assert [send(f"customer.subscription.{kind}", data) for kind, data in order] == [200] * 3
        ada.refresh_from_db()
        assert (tokens.peek(ada).limit, ada.subscribed_on.timestamp()) == (1_000_000, ANCHOR)
    new["status"] = "canceled"
    send("customer.subscription.updated", new | {"status": "active"})
    ada.refresh_from_db()
    assert tokens.peek(ada).limit == 10_000


@pytest.mark.parametrize(
    "fields", [{"price": "price_mugs"}, {"customer": "cus_stranger"}, {"status": "unpaid"}]
)
def test_other_subscriptions_give_no_plan(fake, send, ada, fields):
    assert send("customer.subscription.created", subscription(fake, **fields)) == 200
    assert User.objects.get().plan == ""


@pytest.mark.parametrize("metadata", [{}, None, {"order": "7"}])
def test_other_payments_are_left_alone(fake, send, buy, ada, metadata):
    session = buy(metadata=metadata, customer=None)
    refund = give_back(fake, "refunds", session, 1000, "succeeded")
    statuses = {
        send(COMPLETED, session),
        send("refund.created", refund),
        send("refund.created", refund | {"payment_intent": None}),
        send("refund.created", refund | {"payment_intent": "pi_without_checkout"}),
        send("invoice.paid", {"object": "invoice"}),
    }
    assert (statuses, api.balance(ada, "tokens")) == ({200}, 0)


def test_credit_is_granted_once_and_rolls_over(send, buy, ada, go_to):
    session = buy()
    assert [send(COMPLETED, session) for _ in range(2)] == [200, 200]
    assert tokens.spend(ada, cost=110_000)
    go_to("2031-06-02")
    send(COMPLETED, session)
    assert (api.balance(ada, "tokens"), tokens.peek(ada).remaining) == (400_000, 410_000)


def test_a_plan_of_nothing_but_credit(send, buy, ada, load):
    load(block("Plans and customers", "toml", GUIDE).replace('"10000/month"', '"0/month"'))
    assert not tokens.spend(ada)
    send(COMPLETED, buy())
    assert [bool(tokens.spend(ada, cost=cost)) for cost in (500_000, 1)] == [True, False]


def test_a_delayed_payment_is_granted_when_it_arrives(send, buy, ada):
    session = buy(payment_status="unpaid")
    assert (send(COMPLETED, session), api.balance(ada, "tokens")) == (200, 0)
    session["payment_status"] = "paid"
    send("checkout.session.async_payment_succeeded", session)
    assert api.balance(ada, "tokens") == 500_000


def test_a_coupon_can_pay_for_everything(send, buy, ada):
    send(COMPLETED, buy(payment_status="no_payment_required", payment_intent=None, amount_total=0))
    assert api.balance(ada, "tokens") == 500_000


def test_refunds_in_any_order_take_back_their_share_once(fake, send, buy, ada):
    for bought, order in enumerate(permutations(range(3)), 1):
        session = buy()
        give_back(fake, "refunds", session, 400, "failed")
        refunds = [give_back(fake, "refunds", session, cents, "succeeded") for cents in (100, 200)]
        events = [(COMPLETED, session), *(("refund.updated", refund) for refund in refunds)]
        for index in order:
            send(*events[index])
            assert api.balance(ada, "tokens") == bought * 350_000


@pytest.mark.parametrize(
    ("status", "left"),
    [("needs_response", 0), ("lost", 0), ("warning_needs_response", 400_000), ("won", 400_000)],
)
def test_a_chargeback_takes_back_what_is_unused(fake, send, buy, ada, status, left):
    send(COMPLETED, session := buy())
    tokens.spend(ada, cost=110_000)
    dispute = give_back(fake, "disputes", session, 1000, status)
    send("charge.dispute.created", dispute)
    assert tokens.peek(ada).remaining == left
    send(COMPLETED, buy())
    send("charge.dispute.closed", dispute)
    assert api.balance(ada, "tokens") == left + 500_000


def test_overage_is_billed_once_a_month_by_a_daily_job(fake, send, buy, pro, go_to, clock):
    send(COMPLETED, buy())
    tokens.spend(pro, cost=1_550_000)
    go_to("2031-04-10 06:00")
    tokens.spend(pro, cost=1_200_000)
    for _ in range(35):
        run_invoices()
        clock.sleep(86400)
    assert invoiced(fake) == [("cus_ada", 100), ("cus_ada", 400)]


@pytest.mark.parametrize("step", ["invoiceitems", "invoices"])
@pytest.mark.parametrize("fault", ["refused", "unanswered"])
def test_an_interrupted_run_is_finished_after_stripe_forgets_its_key(fake, pro, go_to, fault, step):
    tokens.spend(pro, cost=1_050_000)
    go_to("2031-04-10 06:00")
    getattr(fake, fault).add(step)
    run_invoices()
    getattr(fake, fault).clear()
    for _ in range(12):  # The item is no longer on the list's first page.
        fake.add("invoiceitems", customer="cus_ada", invoice="in_other")
    go_to("2031-04-12 06:00")
    run_invoices()
    assert invoiced(fake) == [("cus_ada", 100)]


def test_an_item_that_support_has_deleted_is_not_billed_again(fake, pro, go_to):
    tokens.spend(pro, cost=1_050_000)
    go_to("2031-04-10 06:00")
    run_invoices()
    assert fake.rows["invoiceitems"].pop()
    go_to("2031-04-12 06:00")
    run_invoices()
    assert fake.rows["invoiceitems"] == []


def test_a_user_who_cannot_be_billed_holds_up_nobody(fake, go_to, caplog):
    for customer in ("", "cus_deleted", "cus_bob"):
        user = User.objects.create(username=f"of {customer}", plan="pro", stripe_customer=customer)
        tokens.spend(user, cost=1_050_000)
    User.objects.filter(stripe_customer="cus_deleted").delete()
    go_to("2031-04-01 06:00")
    run_invoices()
    assert invoiced(fake) == [("cus_bob", 100)]
    assert sum("Could not invoice" in message for message in caplog.messages) == 2


def test_the_meter_gets_each_day_once_in_its_own_month(billing, fake, pro, go_to, clock):
    costs = {"04-08": 1_000_300, "04-09": 40, "04-10": 1_000_005, "04-11": 0, "04-13": 0}
    for day, cost in costs.items():
        go_to(f"2031-{day} 06:00")
        with time_machine.travel(clock.time()):
            billing.report_overage()
            billing.report_overage()
        tokens.settle(pro, cost)
    renewal = ANCHOR + 31 * 86400
    assert (fake.metered(ANCHOR, renewal), fake.metered(renewal, clock.time())) == (340, 5)


def test_a_spending_cap_holds_the_bill(billing, fake, pro, load, client, settings, go_to):
    load(block("A spending cap", "toml", GUIDE))

    def view(request):
        api.charge(request, int(request.GET["cost"]), unit="tokens")
        return HttpResponse()

    def ask(cost):
        return client.get("/api/", {"cost": cost}).status_code

    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": [path("api/", view)]})
    client.force_login(pro.user_ptr)
    billing.set_spending_cap(pro, 5)
    assert [ask(cost) for cost in (1_250_000, 1)] == [200, NO]
    go_to("2031-04-10 06:00")
    run_invoices()
    assert invoiced(fake) == [("cus_ada", 500)]
    assert ask(1_250_001) == NO
    billing.set_spending_cap(pro, None)
    assert ask(1_250_001) == 200
