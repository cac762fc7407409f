"""Redis Cluster, on three primaries."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from redis.crc import key_slot

from ratelimit_app.api import Limiter
from ratelimit_app.process import runtime
from tests.helpers import NO, OK, keep_rules_for_threads, passed, statuses
from tests.servers import RedisCluster, wait_until


@pytest.fixture(scope="module")
def shared_cluster():
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, settings, db):
    settings.RATELIMIT = {"CLUSTER_URL": shared_cluster.nodes[0].url, "TIMEOUT": 2}
    for node in shared_cluster.nodes:
        node.client.flushall()
        node.client.config_resetstat()
    yield shared_cluster
    assert runtime.current().engine.store.fault is None


def test_clients_spread_over_all_nodes(cluster):
    each = Limiter("1/hour", name="each")
    assert all(each.spend_many(range(300)))
    assert not any(each.spend_many(range(300)))
    assert min(node.client.dbsize() for node in cluster.nodes) > 50


def test_limits_that_share_a_key_are_one_call(client, rule, cluster):
    rule("2/minute", "9/day", key=["ip"])
    rule("9/hour", name="more", key=["ip"])
    client.get("/page/")
    for node in cluster.nodes:
        node.client.config_resetstat()
    assert statuses(client, "/page/", 2) == [OK, NO]
    assert cluster.scripts_run() == 2


@pytest.mark.parametrize("algorithm", ["token_bucket", "sliding_log"])
def test_across_slots_a_refusal_refunds(either_client, rule, member, cluster, algorithm):
    rule({"rate": "3/hour", "algorithm": algorithm}, {"concurrent": 1}, name="own")
    rule("4/hour", name="all", key=["global"])
    first, second = member("a").headers, member("b").headers
    assert passed(either_client, "/api/items/", 9, headers=first) == 3
    assert passed(either_client, "/api/items/", 9, headers=second) == 1
    refusal = either_client.get("/api/items/", headers=second)
    assert '"own.1h";r=2;' in refusal["RateLimit"]
    assert '"own.concurrent";r=1;' in refusal["RateLimit"]
    over_both = either_client.get("/api/items/", headers=first)
    assert '"all";r=0;' in over_both["RateLimit"]
    assert int(over_both["Retry-After"]) > 1100


def test_a_later_step_refunds_to_every_slot(client, rule, cluster):
    rule({"rate": "9/hour", "algorithm": "sliding_log"}, name="own")
    rule({"rate": "5/hour", "algorithm": "sliding_log"}, name="all", key=["global"])
    assert statuses(client, "/bulk/?n=4", 3) == [OK, NO, NO]
    assert client.get("/bulk/?n=1")["RateLimit"].count(";r=4;") == 1


def test_threads_are_not_over_admitted(client, rule, cluster):
    rule("7/hour", name="own", key=["ip"])
    rule("50/hour", name="all", key=["global"])
    client.get("/page/")
    keep_rules_for_threads()

    def send(n):
        return passed(type(client)(), "/page/", 1, REMOTE_ADDR=f"192.0.2.{n % 20}")

    with ThreadPoolExecutor(16) as threads:
        assert sum(threads.map(send, range(400))) == 49


def test_it_stays_exact_while_a_slot_moves(either_client, rule, cluster):
    rule("6/hour", "9/day", key=["ip"])
    rule("5/hour", name="fresh", key=["ip"], paths=["/hook/"])

    def remaining(path="/page/"):
        return int(either_client.get(path)["X-RateLimit-Remaining"])

    seen = [remaining()]
    for _ in cluster.move(key_slot(b"127.0.0.1")):
        seen.append(remaining("/hook/"))
    assert seen == [5, 4, 3, 2, 1, 0]
    assert either_client.get("/page/").status_code == NO


def test_when_a_primary_fails_others_stay_exact_and_its_replica_takes_over(client, rule, settings):
    rule("3/hour", key=["ip"])
    with RedisCluster() as cluster:
        failing = cluster.owner(key_slot(b"192.0.2.1"))
        replica = cluster.add_replica(failing)
        settings.RATELIMIT = {"CLUSTER_URL": failing.url, "TIMEOUT": 1}
        addresses = (f"192.0.2.{n}" for n in range(2, 99))
        other = next(a for a in addresses if cluster.owner(key_slot(a.encode())) is not failing)

        def admitted(times):
            return [passed(client, "/page/", times, REMOTE_ADDR=a) for a in ("192.0.2.1", other)]

        assert admitted(2) == [2, 2]
        wait_until(replica.client.dbsize)
        failing.kill()
        assert admitted(5) == [3, 1]
        wait_until(lambda: runtime.current().engine.store.fault is None, seconds=30)
        cluster.wait_until_whole_without(failing)
        assert admitted(5) == [1, 0]


def test_a_cluster_that_is_down_at_the_start(client, rule, settings):
    rule("3/hour")
    with RedisCluster() as cluster:
        settings.RATELIMIT = {"CLUSTER_URL": cluster.nodes[0].url}
        cluster.nodes[0].freeze()
        assert passed(client, "/page/", 5) == 3
        cluster.nodes[0].thaw()
        wait_until(lambda: runtime.current().engine.store.fault is None)
        assert passed(client, "/page/", 5) == 3
