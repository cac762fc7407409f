"""Refusals that are repeated in the process, without asking Redis."""

import pytest
from django.http import HttpResponse

from ratelimit_app.api import Limiter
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
