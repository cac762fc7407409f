"""Costs that are known only afterwards."""

import gc

import pytest
from asgiref.sync import async_to_sync
from django.http import HttpResponse, StreamingHttpResponse
from django.test import RequestFactory

from ratelimit_app import api
from ratelimit_app.api import Limiter, RateLimited
from ratelimit_app.rules.limits import Algorithm
from ratelimit_app.rules.rulefile import RuleFileError
from tests.features.usage.views import NINJA_STREAMS
from tests.helpers import NO, OK, stats

pytestmark = [
    pytest.mark.usefixtures("each_store"),
    pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume"),
]
VIEWS = ["plain", "async", "drf", "drf-streamed", "streamed", "async-streamed"]
VIEWS += ["ninja/sync", "ninja/async"]


@pytest.fixture(autouse=True)
def _site(each_store, settings, rule, ada):
    settings.ROOT_URLCONF = "tests.features.usage.views"
    rule("60/hour")
    rule("5000/month", name="tokens", unit="Tokens")


@pytest.fixture
def get(client, ada):
    def send(query="", view="plain", client=client):
        response = client.get(f"/v/{view}?{query}", headers=ada.headers)
        if response.streaming:
            list(response)
        return response

    return send


def left(ada, name="tokens"):
    return Limiter(rule=name).peek(ada).remaining


def billed(ada):
    return {row["rule"]: row["used"] for row in api.usage(ada)}


@pytest.mark.parametrize("view", VIEWS)
def test_the_true_cost_is_what_is_paid(get, either_client, ada, view):
    assert get("charge=4000&settle=500", view, either_client).status_code == OK
    assert (left(ada), left(ada, "api")) == (4500, 59)
    assert get("charge=4501", view, either_client).status_code == NO
    assert get("charge=100&settle=6000", view, either_client).status_code == OK
    assert get("", view, either_client).status_code == NO
    assert (left(ada), left(ada, "api"), billed(ada)) == (0, 58, {"tokens": 6500})
    assert stats() == {"api": (2, 0, 0), "tokens": (2, 2, 0)}


@pytest.mark.parametrize(
    ("query", "paid"),
    [
        ("", 0),
        ("charge=300", 300),
        ("settle=70", 70),
        ("charge=300&charge=100", 300),
        ("charge=300&charge=400&settle=0", 0),
        ("charge=300&settle=10&settle=900&settle=950&settle=20", 20),
    ],
)
@pytest.mark.parametrize(
    "algorithm", ["token_bucket", "fixed_window", "sliding_window", "sliding_log"]
)
def test_each_call_gives_the_total(get, rule, ada, query, paid, algorithm):
    rule({"rate": "1000/hour", "algorithm": algorithm}, name="tokens", unit="tokens")
    response = get(query)
    assert f'"tokens";r={1000 - paid};' in response["RateLimit"]
    assert response["RateLimit-Policy"].endswith('"tokens";q=1000;w=3600;rl-unit="tokens"')
    assert (response["X-RateLimit-Remaining"], left(ada)) == ("59", 1000 - paid)
    assert billed(ada) == ({"tokens": paid} if paid else {})


@pytest.mark.parametrize("algorithm", list(Algorithm))
@pytest.mark.parametrize("period", ["minute", "day", "month"])
@pytest.mark.parametrize("cost", [1000, 2500, 40_000])
def test_retry_after_is_true_in_overdraft(get, rule, clock, algorithm, period, cost):
    rule({"rate": f"1000/{period}", "algorithm": algorithm.value}, name="tokens", unit="tokens")
    assert get(f"charge=100&settle={cost}").status_code == OK
    clock.sleep(int(get()["Retry-After"]) - 2)
    assert get().status_code == NO
    clock.sleep(2)
    assert get().status_code == OK


def test_renewals_pay_off_an_overdraft(get, ada, go_to):
    get("settle=12000")
    go_to("2031-04-30 23:59")
    assert get()["Retry-After"] == "60"
    go_to("2031-05-01 00:00")
    assert left(ada) == 3000


@pytest.mark.parametrize("algorithm", list(Algorithm))
def test_the_largest_overdraft_breaks_nothing(get, rule, algorithm):
    rule({"rate": "1/month", "algorithm": algorithm.value}, name="tokens", unit="tokens")
    get("settle=1000000000")
    assert 0 < int(get()["Retry-After"]) < 11 * 366 * 86400


def test_a_leaky_bucket_frees_what_is_refunded(get, rule):
    rule({"rate": "3600/hour", "algorithm": "leaky_bucket"}, name="tokens", unit="tokens")
    get("charge=1000&settle=1500&settle=30")
    assert get()["Retry-After"] == "30"


def test_a_refund_after_the_window_has_ended_buys_nothing(client, ada, go_to):
    response = client.get("/v/streamed?charge=4000&settle=500", headers=ada.headers)
    go_to("2031-04-01 00:01")
    Limiter(rule="tokens").spend(ada, cost=1000)
    list(response)
    assert (left(ada), billed(ada)) == (4000, {"tokens": 1000})
    assert (
        api.usage(ada, until=api.usage(ada)[0]["since"].replace(month=3, day=31))[0]["used"] == 500
    )


def test_a_refused_charge_refunds_all_that_is_not_settled(client, serve, rule, ada):
    rule("500/month", name="output", unit="output")

    def view(request):
        api.charge(request, 3000, unit="tokens")
        if "settles" in request.GET:
            api.settle(request, 2000, unit="tokens")
        api.charge(request, 600, unit="output")

    serve(view)
    client.force_login(ada)
    assert client.get("/").status_code == NO
    assert (left(ada), left(ada, "api"), billed(ada)) == (5000, 60, {})
    assert client.get("/?settles").status_code == NO
    assert (left(ada), billed(ada)) == (3000, {"tokens": 2000})


def test_a_refused_charge_of_requests_refunds_everything(client, serve, ada):
    def view(request):
        api.charge(request, 100, unit="tokens")
        api.charge(request, 61)

    serve(view)
    assert client.get("/", headers=ada.headers).status_code == NO
    assert (left(ada), left(ada, "api"), billed(ada)) == (5000, 60, {})


def test_settling_in_finally_after_a_refusal_or_a_failure(client, serve, ada):
    def view(request):
        try:
            api.charge(request, 1000, unit="tokens")
            api.charge(request, int(request.GET["then"]), unit="tokens")
            raise ConnectionError
        finally:
            api.settle(request, 0, unit="tokens")

    serve(view)
    client.raise_request_exception = False
    assert [client.get(f"/?then={n}", headers=ada.headers).status_code for n in (9000, 1)] == [
        NO,
        500,
    ]
    assert (left(ada), billed(ada)) == (5000, {})


def test_requests_can_be_settled_too(get, ada):
    get("unit=requests&charge=10&settle=4")
    get("unit=requests&settle=0")
    assert (left(ada, "api"), left(ada)) == (56, 5000)


@pytest.mark.parametrize("view", ["streamed", "drf-streamed", *NINJA_STREAMS])
def test_leaving_in_mid_stream_gains_nothing(client, ada, view, caplog):
    response = client.get(f"/v/{view}?charge=100&settle=700", headers=ada.headers)
    next(chunks := iter(response))
    del chunks, response
    gc.collect()
    assert (left(ada), billed(ada), caplog.text) == (4300, {"tokens": 700}, "")


def test_a_charge_in_a_streamed_body_spends_or_stops_the_stream(client, serve, ada):
    def body(request):
        for total in (2000, 4000, 6000):
            api.charge(request, total, unit="tokens")
            yield "a"

    serve(lambda request: StreamingHttpResponse(body(request)))
    chunks = iter(client.get("/", headers=ada.headers))
    assert [next(chunks), next(chunks)] == [b"a", b"a"]
    with pytest.raises(RateLimited, match="costs 6000 tokens"):
        next(chunks)
    assert (left(ada), left(ada, "api"), billed(ada)) == (1000, 59, {"tokens": 4000})


@pytest.mark.parametrize("call", [api.charge, api.settle])
@pytest.mark.parametrize("amount", [-1, 1.5, 2.0, "7", None, True, 10**12 + 1, float("inf")])
def test_a_bad_amount_is_an_error(call, amount):
    with pytest.raises(ValueError, match="A cost is"):
        call(RequestFactory().get("/"), amount, unit="tokens")


def test_a_late_settlement_counts_and_a_late_charge_is_logged(client, serve, get, ada, caplog):
    get("unit=tokns&charge=5")
    assert "no rule in the unit 'tokns' applies" in caplog.text
    kept = []
    serve(lambda request: kept.append(request) or HttpResponse())
    client.force_login(ada)
    client.get("/")
    assert api.charge(kept[0], 900, unit="tokens")
    assert "came after the response had closed" in caplog.text
    assert api.settle(kept[0], 100, unit="tokens")
    assert (left(ada), billed(ada)) == (4900, {"tokens": 100})


@pytest.mark.parametrize(
    "algorithm", ["token_bucket", "fixed_window", "sliding_window", "sliding_log"]
)
def test_a_limiter_settles(ada, rule, algorithm):
    rule({"rate": "1000/day", "algorithm": algorithm}, name="tokens", unit="tokens")
    limiter = Limiter(rule="tokens")
    assert limiter.spend(ada, cost=400)
    assert limiter.settle(ada, 50, reserved=400).remaining == 950
    assert async_to_sync(limiter.asettle)(ada.pk, 2000)
    assert (bool(limiter.peek(ada)), billed(ada)) == (False, {"tokens": 2050})
    with pytest.raises(ValueError, match="A cost is"):
        limiter.settle(ada, 1, reserved=-1)


def test_a_shadow_rule_settles_and_refuses_nobody(get, rule, ada):
    rule("100/month", name="tokens", unit="tokens", mode="shadow")
    assert [get("charge=50&settle=150").status_code for _ in "12"] == [OK, OK]
    assert (stats()["tokens"], billed(ada)) == ((1, 0, 1), {})


@pytest.mark.parametrize(
    ("row", "fields", "message"),
    [
        ("9/hour", {"count": ["2xx"]}, "whatever the status"),
        ("9/hour", {"cost": 2}, "no fixed cost"),
        ({"concurrent": 2}, {}, "Slots hold requests"),
        ("9/hour", {"unit": 'a"b'}, "not a unit"),
    ],
)
def test_what_cannot_work_is_refused(rule, row, fields, message):
    with pytest.raises(RuleFileError, match=message):
        rule(row, **{"unit": "tokens"} | fields)
