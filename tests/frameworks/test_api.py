import asyncio

import pytest
from asgiref.sync import async_to_sync

from ratelimit_app.api import Limiter, RateLimited
from ratelimit_app.process import runtime
from tests.helpers import passed

pytestmark = pytest.mark.usefixtures("each_store")


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Call a limiter's method, or its async twin."""

    def run(limiter, name, *args, **kwargs):
        if request.param == "sync":
            return getattr(limiter, name)(*args, **kwargs)
        twin = "await_turn" if name == "wait" else f"a{name}"
        return async_to_sync(getattr(limiter, twin))(*args, **kwargs)

    return run


def test_spend_peek_and_reset(call):
    mail = Limiter("3/hour", name="mail")
    assert call(mail, "spend", "a", cost=2).remaining == 1
    assert [call(mail, "peek", key).remaining for key in "aab"] == [1, 1, 3]
    refused = call(mail, "spend", "a", cost=2)
    assert (bool(refused), refused.retry_after, refused.violated) == (False, 1200, ["mail"])
    assert call(mail, "reset", "a").remaining == 3
    assert call(mail, "spend", "a", cost=4).hopeless


@pytest.mark.parametrize("options", [{"burst": 1}, {"algorithm": "leaky_bucket", "burst": 5}])
def test_waiting_for_a_turn(call, options):
    paced = Limiter("20/minute", name="paced", **options)
    first = call(paced, "wait", timeout=5)
    assert all(call(paced, "wait", timeout=5) for _ in range(4))
    assert call(paced, "peek").now - first.now == 12_000_000


def test_a_turn_beyond_the_timeout_is_refused_without_waiting(call):
    slow = Limiter("1/hour", name="slow")
    assert call(slow, "wait", timeout=1000)
    assert call(slow, "wait", timeout=1000).retry_after == 3600


def test_a_thousand_keys_share_one_round_trip(call, monkeypatch):
    each = Limiter("1/hour", name="each")
    each.spend(7)
    store, trips = runtime.current().engine.store, []
    store = getattr(store, "redis", store)
    monkeypatch.setattr(store, "run", lambda *args, run=store.run: trips.append(1) or run(*args))
    decisions = call(each, "spend_many", range(1000))
    assert [n for n, decision in enumerate(decisions) if not decision] == [7]
    assert len(trips) == 1


def test_holding_a_slot():
    exports = Limiter(concurrent=1, name="exports")
    with exports.hold("a") as held, exports.hold("b"):
        assert held.remaining == 0
        with pytest.raises(RateLimited) as refusal, exports.hold("a", timeout=0.12):
            pass
        assert refusal.value.decision.violated == ["exports"]
    with pytest.raises(KeyError), exports.hold("a"):
        raise KeyError
    assert exports.peek("a").remaining == 1


@pytest.mark.real_clock
def test_async_holders_take_turns_and_a_cancelled_one_lets_go():
    pool, inside, most = Limiter(concurrent=2, name="pool"), set(), []

    async def work(name, seconds):
        async with pool.ahold(timeout=20):
            inside.add(name)
            most.append(len(inside))
            await asyncio.sleep(seconds)
            inside.remove(name)

    async def main():
        await asyncio.gather(*(work(n, 0.1) for n in range(6)))
        stuck = asyncio.create_task(work("stuck", 60))
        while not inside:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        stuck.cancel()
        await asyncio.wait([stuck])
        return await pool.apeek()

    assert async_to_sync(main)().remaining == 2
    assert (len(most), max(most)) == (7, 2)


def test_an_admin_rule_shares_its_counters_with_requests(client, rule, member):
    ada = member("ada", "pro")
    rule("1/hour", {"tier": "pro", "rate": "5/hour"})
    assert Limiter(rule="api").spend(ada, cost=2).remaining == 3
    assert Limiter(rule="api").spend(ada.pk, tier="pro").remaining == 2
    assert passed(client, "/api/items/", 5, headers=ada.headers) == 2
    rule("1/hour", key=["ip", "field:to"])
    assert Limiter(rule="api").spend({"ip": "127.0.0.1", "field:to": " Bob"})
    assert passed(client, "/page/", 1, method="post", data={"to": "bob"}) == 0


def test_the_off_switch_and_a_missing_rule_allow(configure):
    assert Limiter(rule="gone").spend().remaining is None
    configure(ENABLED=False)
    assert Limiter("0/hour", name="shut").spend()


def test_waiting_for_a_turn_starts_no_lockout(rule):
    rule({"rate": "20/second", "burst": 1}, lockout=["1h"], paths=[])
    assert all(Limiter(rule="api").wait("k", timeout=5) for _ in range(3))


def test_a_view_that_cannot_hold_its_slot_answers_429(either_client, serve):
    exports = Limiter(concurrent=1, name="exports")

    def view(request):
        with exports.hold(), exports.hold():
            pass

    serve(view)
    response = either_client.get("/")
    assert (response.status_code, response["Retry-After"]) == (429, "1")
