"""Refusals that are repeated in the process, without asking Redis."""

import pytest
from django.http import HttpResponse

from ratelimit_app.api import Limiter
from ratelimit_app.process import runtime
from tests.helpers import NO, OK, passed, stats, statuses


@pytest.fixture
def calls(on_redis):
    def count(action):
        on_redis.client.config_resetstat()
        action()
        return on_redis.client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)

    return count


@pytest.mark.parametrize(("path", "key"), [("/page/", "ip"), ("/api/items/", "user")])
def test_a_flood_asks_once_a_second_and_is_counted_exactly(
    either_client, rule, calls, clock, path, key
):
    rule("1/hour", key=[key])
    either_client.get(path)
    for _ in range(2):
        assert calls(lambda: passed(either_client, path, 20)) == 1
        clock.sleep(1)
    assert stats() == {"api": (1, 40, 0)}


def test_it_ends_when_retry_after_would_count_down(client, rule, calls, clock, on_redis):
    rule("2/7s", key=["ip"])
    assert passed(client, "/page/", 3) == 2
    clock.sleep(0.501)
    assert calls(lambda: client.get("/page/")) == 1


def test_it_never_admits_and_does_not_outlast_an_edit_or_a_reset(client, rule, calls):
    rule("1/hour", key=["ip"])
    assert statuses(client, "/page/", 3) == [OK, NO, NO]
    assert client.get("/page/", REMOTE_ADDR="192.0.2.1").status_code == OK
    rule("2/hour", key=["ip"])
    assert statuses(client, "/page/", 3) == [OK, NO, NO]
    Limiter(rule="api").reset("127.0.0.1")
    assert statuses(client, "/page/", 3) == [OK, OK, NO]


@pytest.mark.parametrize(
    ("limit", "fields"), [({"concurrent": 1}, {}), ("1/hour", {"count": "failed_logins"})]
)
def test_not_where_a_refund_can_end_the_refusal(client, rule, calls, serve, limit, fields):
    serve(
        lambda request: HttpResponse(status=client.get("/1/").status_code), lambda r: HttpResponse()
    )
    rule(limit, key=["ip"], **fields)
    assert [client.get(path).status_code for path in ("/0/", "/1/")] == [NO, OK]


def test_nor_for_a_client_whose_requests_have_been_refunded(client, rule, calls):
    rule("2/hour", key=["ip"])
    assert [client.get("/bulk/", {"n": n}).status_code for n in (1, 2, 1)] == [OK, NO, OK]
    assert calls(lambda: passed(client, "/page/", 5)) == 5


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_a_rule_on_failures_beside_it_only_costs_its_own_call(client, rule, calls, member, mode):
    rule("1/hour")
    rule("9/hour", name="guard", key=["ip"], count=["404"], mode=mode)
    headers = member("ada").headers
    assert statuses(client, "/api/items/", 2, headers=headers) == [OK, NO]
    assert calls(lambda: passed(client, "/api/items/", 5, headers=headers)) == 5


def test_routes_share_a_counters_refusal_unless_another_may_wait_longer(client, rule, calls, clock):
    rule("2/minute", key=["ip"])
    rule("2/day", name="daily", key=["ip"], paths=["/page/"])
    assert statuses(client, "/page/", 2) == [OK, OK]
    assert client.get("/api/items/")["Retry-After"] == "30"
    assert int(client.get("/page/")["Retry-After"]) > 30
    clock.sleep(1)
    assert calls(lambda: [client.get(path) for path in ("/page/", "/api/items/")]) == 1
    assert client.get("/api/items/")["Retry-After"] == "29"


def test_an_address_that_is_freed_elsewhere_pays_each_rule_once(client, rule, calls, member, clock):
    rule("9/hour")
    rule("2/hour", name="by-address", key=["ip"])
    ada = member("ada")
    assert statuses(client, "/api/items/", 3, headers=ada.headers) == [OK, OK, NO]
    runtime.current().engine.store.start_afresh("freed")
    clock.sleep(1)
    assert calls(lambda: passed(client, "/api/items/", 2, headers=ada.headers)) == 3
    assert Limiter(rule="api").peek(ada).remaining == 7
    assert client.get("/api/items/", headers=ada.headers).status_code == NO
