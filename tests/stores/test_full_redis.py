"""A Redis that is at its `maxclients` turns new connections away."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis
from redis.sentinel import Sentinel

from ratelimit_app.stores.cluster import ClusterConnections
from ratelimit_app.stores.connections import Connections, TurnedAwayError
from tests.servers import RedisCluster, RedisServer, SentinelServer, free_port, wait_until

TIMEOUT = 5
COUNT = [("INCR", "count")]


def tls(stack, folder):
    key, certificate, port = folder / "key", folder / "certificate", free_port()
    make = "openssl req -x509 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    files = ["--tls-key-file", key, "--tls-cert-file", certificate, "--tls-auth-clients", "no"]
    server = stack.enter_context(RedisServer("--tls-port", port, *files))
    url = f"rediss://127.0.0.1:{port}/0"
    pool = redis.ConnectionPool.from_url(url, ssl_ca_certs=str(certificate))
    return server, Connections(pool, TIMEOUT)


def plain(stack, folder):
    server = stack.enter_context(RedisServer())
    return server, Connections(redis.ConnectionPool.from_url(server.url), TIMEOUT)


def sentinel(stack, folder):
    server = stack.enter_context(RedisServer())
    watcher = stack.enter_context(SentinelServer(server))
    wait_until(lambda: server.client.info()["connected_clients"] == 3)
    primary = stack.enter_context(Sentinel([("127.0.0.1", watcher.port)]).master_for("main"))
    return server, Connections(primary.connection_pool, TIMEOUT)


def cluster(stack, folder):
    (server,) = stack.enter_context(RedisCluster(1)).nodes
    return server, ClusterConnections(redis.ConnectionPool.from_url(server.url), TIMEOUT)


def fill(server):
    """Leave no room beyond the connections that are open."""
    server.client.config_set("maxclients", 1)


def turned_away(server):
    return server.client.info()["rejected_connections"]


@pytest.fixture
def full(request, tmp_path):
    """A server, and a pool that has one connection to it and can get no other."""
    with ExitStack() as stack:
        server, connections = getattr(request, "param", plain)(stack, tmp_path)
        connections.send_for("", [("PING",)])
        fill(server)
        yield server, connections
        connections.close()


def hold(threads, server, connections):
    """Occupy the connection until "release" is pushed to."""
    held = threads.submit(connections.send_for, "", [("BLPOP", "release", 0)])
    wait_until(lambda: server.client.info()["blocked_clients"])
    return held


@pytest.mark.parametrize("full", [plain, tls, sentinel, cluster], indirect=True)
def test_threads_share_the_open_connection(full):
    server, connections = full
    with ThreadPoolExecutor(9) as threads:
        hold(threads, server, connections)
        counts = [threads.submit(connections.send_for, "", COUNT) for _ in range(200)]
        wait_until(lambda: turned_away(server))
        server.client.rpush("release", 1)
        assert sorted(each.result()[0] for each in counts) == list(range(1, 201))
    assert turned_away(server) <= 8
    assert connections.lost_at == float("-inf")


def test_a_blocked_command_leaves_the_connection_to_others(full):
    server, connections = full
    with ThreadPoolExecutor(2) as threads:
        hold(threads, server, connections)
        count = threads.submit(connections.send, COUNT)
        wait_until(lambda: connections._waiting)
        server.client.rpush("release", 1)
        count.result()

        is_waiting = threading.Event()
        command = ("XREAD", "BLOCK", 60_000, "STREAMS", "answers", 0)
        answer = threads.submit(connections.wait_for, "", command, lambda: not is_waiting.set())
        assert is_waiting.wait(10)
        connections.send([("XADD", "answers", "1-1", "text", "yes")])
        assert answer.result() == [[b"answers", [[b"1-1", [b"text", b"yes"]]]]]


def test_the_wait_is_bounded(full):
    server, connections = full
    connections._patience = 0.05
    with ThreadPoolExecutor(1) as threads:
        hold(threads, server, connections)
        with pytest.raises(TurnedAwayError, match="maxclients"):
            connections.send(COUNT)
        server.client.rpush("release", 1)
    assert connections.send(COUNT) == [1]


def test_the_wait_ends_when_redis_dies(full):
    server, connections = full
    connections._patience = 60
    with ThreadPoolExecutor(4) as threads:
        calls = [hold(threads, server, connections)]
        calls += [threads.submit(connections.send, COUNT) for _ in range(3)]
        wait_until(lambda: len(connections._waiting) == 3)
        server.kill()
        assert all(isinstance(each.exception(20), redis.RedisError) for each in calls)


@pytest.mark.parametrize("full", [plain, tls], indirect=True)
def test_a_process_without_any_connection_sees_no_restart(full):
    server, connections = full
    connections.close()
    for _ in range(10):
        with pytest.raises(TurnedAwayError):
            connections.send(COUNT)
    server.client.config_set("maxclients", 10)
    assert connections.send(COUNT) == [1]
