"""What one Redis outage leaves for the next. Each store here stands for one process."""

from contextlib import ExitStack, closing, contextmanager

import pytest
from redis import ConnectionPool
from redis.crc import key_slot

from ratelimit_app.stores import failover
from ratelimit_app.stores.base import Call, Op
from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.connections import Connections
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.shared import SharedStore
from tests.servers import RedisCluster, RedisServer, wait_until
from tests.stores.harness import meters

pytestmark = pytest.mark.real_clock
(METER,) = meters("3/week")


def process(url, kind=Connections):
    return closing(SharedStore(RedisStore(kind(ConnectionPool.from_url(url), 5))))


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def store(server):
    with process(server.url) as store:
        yield store


@contextmanager
def outage(server, store):
    """Redis refuses every script, and keeps its data."""
    server.client.execute_command("ACL", "SETUSER", "default", "-@scripting")
    yield
    server.client.execute_command("ACL", "SETUSER", "default", "+@all")
    wait_until(lambda: store.fault is None)


def ask(store, op, client="ada", **fields):
    return store.ask(Call(op, [(METER, client)], **fields))


def admitted(store, client="ada", times=5):
    return sum(not ask(store, Op.SPEND, client).is_refused for _ in range(times))


def wait_until_dropped(store, client):
    wait_until(lambda: (client, METER.counter) not in store.failover.local._states)


def test_a_redis_that_comes_and_goes_gives_no_fresh_allowance(server, store):
    ask(store, Op.RESET)
    for expected in (3, 0, 0):
        with outage(server, store):
            assert admitted(store) == expected
        ask(store, Op.REFUND, receipt=ask(store, Op.SPEND))


@pytest.mark.parametrize("spent_in_redis", [0, 5])
@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_reset_between_outages_frees_that_client_only(
    server, store, spent_in_redis, is_elsewhere
):
    admitted(store, times=spent_in_redis)
    with outage(server, store):
        assert [admitted(store), admitted(store, "bob")] == [0 if spent_in_redis else 3, 3]
    with process(server.url) as other:
        ask(other if is_elsewhere else store, Op.RESET)
    wait_until_dropped(store, "ada")
    with outage(server, store):
        assert [admitted(store), admitted(store, "bob")] == [3, 0]
    assert all(server.client.ttl(key) > 0 for key in server.client.keys("*resets"))


def test_a_reset_during_an_outage_reaches_redis(server, store):
    admitted(store)
    with outage(server, store):
        ask(store, Op.RESET)
        assert admitted(store) == 3
    wait_until(lambda: not ask(store, Op.LOOK).is_refused)


@pytest.mark.parametrize("has_receipt", [False, True])
@pytest.mark.parametrize("is_during", [False, True])
def test_a_refund_frees_what_it_gives_back_and_no_more(server, store, has_receipt, is_during):
    admitted(store, times=2)
    last = ask(store, Op.SPEND)
    receipt = last if has_receipt else None
    with outage(server, store):
        assert admitted(store) == 0
        if is_during:
            ask(store, Op.REFUND, receipt=receipt)
    if not is_during:
        ask(store, Op.REFUND, receipt=receipt)
    wait_until(lambda: not ask(store, Op.LOOK).is_refused)
    with outage(server, store):
        assert admitted(store) == 1


def test_a_refund_is_kept_if_redis_fails_on_an_earlier_pipeline(server, store, monkeypatch):
    monkeypatch.setattr(failover, "_MAX_PIPELINE", 1)
    refund = Call(Op.REFUND, [(METER, "ada")], ask(store, Op.SPEND))
    with outage(server, store):
        store.run([Call(Op.LOOK, [(METER, "bob")]), refund])
    wait_until(lambda: ask(store, Op.LOOK).readings[0].remaining == 3)


def test_once_redis_is_steady_only_its_own_word_is_kept(server, store, monkeypatch):
    monkeypatch.setattr(failover, "_STEADY_SECONDS", 0)
    admitted(store, "bob")
    for _ in range(2):
        with outage(server, store):
            assert [admitted(store), admitted(store, "bob")] == [3, 0]
        wait_until(lambda: not store.failover._is_unsteady)


def test_one_node_of_a_cluster_is_followed_while_another_is_down(monkeypatch):
    with ExitStack() as stack:
        cluster = stack.enter_context(RedisCluster(2))
        url = cluster.nodes[0].url
        store, other = (stack.enter_context(process(url, ClusterConnections)) for _ in "12")
        clients = {cluster.owner(key_slot(name.encode())): name for name in "abcdefgh"}
        near = cluster.owner(key_slot(b"site"))
        (far,) = set(cluster.nodes) - {near}

        with outage(far, store):
            assert admitted(store, clients[far]) == 3
            for free in (
                lambda: ask(other, Op.RESET, clients[near]),
                lambda: monkeypatch.setattr(failover, "_STEADY_SECONDS", 0),
            ):
                near.client.execute_command("ACL", "SETUSER", "default", "-@scripting")
                assert admitted(store, clients[near]) == 3
                near.client.execute_command("ACL", "SETUSER", "default", "+@all")
                wait_until(lambda: len(store.failover.faults) == 1)
                free()
                wait_until_dropped(store, clients[near])
                assert admitted(store, clients[far]) == 0
