"""A `Limiter`'s pause, its line of waiters, and its fallback rate."""

import asyncio
import threading
import time

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse

from ratelimit_app.api import Limiter, RateLimited
from ratelimit_app.decorators import limit
from ratelimit_app.models import Alert, Rule
from tests.helpers import keep_rules_for_threads, passed

pytestmark = pytest.mark.usefixtures("each_store")
ALGORITHMS = ["token_bucket", "fixed_window", "sliding_window", "sliding_log", "leaky_bucket"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_pause_refuses_or_delays_one_keys_calls(clock, algorithm):
    provider = Limiter("100/hour", name="provider", algorithm=algorithm)
    assert provider.pause("a", seconds=4).retry_after == 4
    assert async_to_sync(provider.apause)("a", seconds="1").retry_after == 4
    for refusal in (provider.spend("a"), provider.peek("a"), provider.wait("a", timeout=3)):
        assert (refusal.retry_after, refusal.remaining, refusal.violated) == (4, 0, ["provider"])
    assert provider.spend("b")
    start = clock.time()
    assert provider.wait("a", timeout=5)
    assert clock.time() - start == pytest.approx(4, abs=0.01)


def test_a_pause_holds_slots_spares_settling_and_ends_with_a_reset():
    pool, budget = Limiter(concurrent=1, name="pool"), Limiter("10/hour", name="budget")
    pool.pause(seconds=30)
    with pytest.raises(RateLimited, match="30 seconds"), pool.hold(timeout=5):
        pass
    budget.pause(seconds=30)
    assert budget.settle("", 3).remaining == 7
    budget.reset()
    assert budget.spend()


def test_a_pause_starts_no_lockout_and_leaves_requests_alone(client, rule, clock):
    rule("9/hour", key=["global"], lockout=["1h"])
    provider = Limiter(rule="api")
    provider.pause(seconds=2)
    assert provider.spend().retry_after == 2
    assert passed(client, "/page/", 1) == 1
    assert provider.wait(timeout=3)


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "soon"])
def test_a_pause_that_is_no_length_of_time(seconds):
    with pytest.raises(ValueError, match=r"pause is from|could not convert"):
        Limiter("1/s", name="a").pause(seconds=seconds)


@pytest.mark.real_clock
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_small_calls_do_not_starve_a_large_one(algorithm):
    provider, done = Limiter("100/second", name="p", algorithm=algorithm), threading.Event()
    provider.spend(cost=100)
    keep_rules_for_threads()

    def keep_calling():
        while not done.is_set():
            provider.wait(timeout=5, cost=5)

    threads = [threading.Thread(target=keep_calling) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        time.sleep(0.1)
        assert provider.wait(timeout=10, cost=50)
    finally:
        done.set()
        for thread in threads:
            thread.join()


async def in_line(limiter, waiters):
    """Start each waiter once the one before it has its place."""
    tasks = []
    for waiter in waiters:
        before = (await limiter.apeek()).refusing[0].wait
        tasks.append(asyncio.create_task(waiter))
        while (await limiter.apeek()).refusing[0].wait <= before:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    return tasks


@pytest.mark.real_clock
def test_a_cancelled_waiter_gives_its_place_back():
    provider = Limiter("10/10 hours", name="p")

    async def main():
        await provider.aspend(cost=10)
        tasks = await in_line(provider, [provider.await_turn(timeout=1e6, cost=n) for n in (5, 8)])
        waits = [await provider.aspend()]
        for task in tasks:
            task.cancel()
            await asyncio.wait([task])
            waits.append(await provider.aspend())
        return [round(each.retry_after / 3600) for each in waits]

    assert async_to_sync(main)() == [14, 9, 1]


@pytest.mark.real_clock
def test_waiters_are_served_in_order_and_obey_a_pause_that_begins_meanwhile():
    provider, served = Limiter("4/second", name="p", burst=3), []

    async def call(name, cost):
        assert await provider.await_turn(timeout=30, cost=cost)
        served.append((name, time.monotonic()))

    async def main():
        await provider.asettle("", 7)
        tasks = await in_line(provider, [call("a", 3), call("b", 1), call("c", 2), call("d", 1)])
        paused_at = time.monotonic()
        await provider.apause(seconds=2.5)
        await asyncio.gather(*tasks)
        return paused_at

    paused_at = async_to_sync(main)()
    assert [name for name, _ in served] == list("abcd")
    assert served[0][1] >= paused_at + 2.5


def test_the_rate_applies_while_there_is_no_rule(rule):
    provider = Limiter("2/hour", rule="provider", burst=1)
    assert [bool(provider.spend("k")) for _ in range(2)] == [True, False]
    rule("5/hour", name="provider", paths=[])
    assert provider.spend("k").limit == 5
    Rule.objects.update(mode="off")
    assert provider.spend("k").limit is None
    Rule.objects.all().delete()
    assert not provider.spend("k")
    with pytest.raises(ImproperlyConfigured, match="options only with a rate"):
        Limiter(rule="provider", burst=1)


def test_a_name_without_a_rule_raises_one_alert_and_shows_in_the_list(admin_client, rule, settings):
    def notices():
        return admin_client.get("/admin/ratelimit_app/rule/").context["notices"]

    view = limit("1/hour", rule="exprts", key="ip")(lambda request: HttpResponse())
    request = admin_client.get("/page/").wsgi_request
    for _ in range(3):
        assert Limiter(rule="provder").spend()
    assert [view(request).status_code for _ in range(2)] == [200, 429]
    first, second = sorted(notices())
    assert "“exprts”, but there is no valid rule of that name, so the rate in the code" in first
    assert "“provder”, but there is no valid rule of that name, so nothing is limited" in second
    assert Alert.objects.filter(kind="missing").count() == 2
    rule("1/hour", name="provder", paths=[])
    assert notices() == [first]


@pytest.mark.real_clock
def test_a_waiter_notices_that_its_reason_to_wait_has_gone():
    provider = Limiter("1/second", name="p")

    async def main():
        await provider.apause(seconds=3600)
        waiter = asyncio.create_task(provider.await_turn(timeout=9999))
        await asyncio.sleep(0.2)
        await provider.areset()
        return await asyncio.wait_for(waiter, 30)

    assert async_to_sync(main)()
