"""A rule on failures that prefetches tests only the clients that have failed."""

import pytest

from ratelimit_app.api import Limiter
from ratelimit_app.features.suspects import shared, steps
from ratelimit_app.process import runtime
from tests.helpers import NO, OK, decisions_in, stats, statuses

SCANNERS = {"name": "scanners", "key": ["ip"], "count": ["404"], "prefetch": True}
STRANGER = {"REMOTE_ADDR": "192.0.2.1"}


@pytest.fixture
def calls(on_redis):
    return lambda *action, **options: decisions_in(on_redis, lambda: statuses(*action, **options))


def become_another_process():
    runtime.reset()


@pytest.mark.parametrize("lockout", [[], ["10m"]])
def test_only_a_failure_costs_a_call_until_it_has_drained(
    calls, either_client, rule, clock, lockout
):
    rule("3/minute", **SCANNERS, lockout=lockout)
    assert calls(either_client, "/page/", 5) == 0
    assert calls(either_client, "/missing", 1) == 1
    assert calls(either_client, "/page/", 5) == 5
    clock.sleep(21)
    assert calls(either_client, "/page/", 5) == 0
    assert stats() == {"scanners": (16, 0, 0)}


@pytest.mark.parametrize(
    "algorithm", ["token_bucket", "fixed_window", "sliding_window", "sliding_log"]
)
@pytest.mark.parametrize("lockout", [[], ["10m", "1h"]])
def test_a_new_process_refuses_with_the_true_wait(calls, client, rule, clock, algorithm, lockout):
    rule({"rate": "3/minute", "algorithm": algorithm}, **SCANNERS, lockout=lockout)
    assert statuses(client, "/missing", 3) == [404] * 3
    become_another_process()
    wait = int(client.get("/page/")["Retry-After"])
    assert (wait == 600) == bool(lockout)
    assert calls(client, "/page/", 3, **STRANGER) == 0
    clock.sleep(wait - 2)
    become_another_process()
    assert client.get("/page/").status_code == NO
    clock.sleep(2)
    assert client.get("/page/").status_code == OK


def test_a_process_that_has_seen_no_failure_adds_one_at_most(calls, client, rule):
    rule("3/minute", **SCANNERS)
    for _ in range(3):
        become_another_process()
        assert client.get("/missing").status_code == 404
    become_another_process()
    assert client.get("/missing").status_code == NO


def test_a_reset_frees_the_client_and_a_limiter_is_heard(calls, client, rule, clock):
    rule("3/hour", **SCANNERS)
    limiter = Limiter(rule="scanners")
    for _ in range(2):
        assert [bool(limiter.spend("127.0.0.1")) for _ in range(4)] == [True] * 3 + [False]
        become_another_process()
        assert not limiter.peek("127.0.0.1")
        assert client.get("/page/").status_code == NO
        limiter.reset("127.0.0.1")
        assert client.get("/page/").status_code == OK


@pytest.mark.parametrize(("module", "bound"), [(shared, "MAX_SHARED"), (steps, "MAX_OWN")])
def test_past_a_bound_everyone_is_tested(calls, client, rule, clock, monkeypatch, module, bound):
    monkeypatch.setattr(module, bound, 2)
    rule("1/minute", **SCANNERS)
    for n in range(3):
        assert calls(client, "/page/", 1, **STRANGER) == 0
        client.get("/missing", REMOTE_ADDR=f"10.0.0.{n}")
    if module is shared:
        become_another_process()
    assert client.get("/page/", REMOTE_ADDR="10.0.0.2").status_code == NO
    assert calls(client, "/page/", 1, **STRANGER) == 1
    clock.sleep(200)
    assert calls(client, "/page/", 1, **STRANGER) == 0


def test_a_rate_of_zero_refuses_everyone(calls, client, rule):
    rule("0/minute", **SCANNERS)
    assert client.get("/page/").status_code == NO


def test_without_prefetch_every_request_is_tested(calls, client, rule):
    rule("3/minute", **SCANNERS | {"prefetch": False})
    assert calls(client, "/page/", 5) == 5


def test_it_limits_in_memory_too(db, client, rule):
    rule("3/minute", **SCANNERS)
    assert statuses(client, "/missing", 4) == [404, 404, 404, NO]
