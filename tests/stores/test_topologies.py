"""Whatever django-redis is configured for."""

import copy
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from django.core.cache import caches
from django.core.signals import request_finished

from ratelimit_app.api import Limiter
from ratelimit_app.process import runtime
from ratelimit_app.rules.limits import Algorithm
from ratelimit_app.wsgi import RateLimitMiddleware
from tests.helpers import keep_rules_for_threads, passed, publish, save_what_waits, stats
from tests.servers import RedisCluster, RedisServer, SentinelServer, free_port, wait_until


@pytest.fixture(autouse=True)
def _keep_receivers(monkeypatch):
    """Importing django-valkey adds an async one, with which the test client cannot end a stream."""
    monkeypatch.setattr(request_finished, "receivers", list(request_finished.receivers))


@pytest.fixture
def use(settings, rule):
    rule("3/hour")

    def configure(location, backend="django_redis.cache.RedisCache", prefix="", **options):
        cache = {"BACKEND": backend, "LOCATION": location, "KEY_PREFIX": prefix, "OPTIONS": options}
        settings.CACHES = {"default": cache}
        settings.RATELIMIT = {"TIMEOUT": 2}

    return configure


def assert_limits_through_redis(client):
    assert passed(client, "/page/", 5) == 3
    assert runtime.current().engine.store.fault is None


def test_a_password(either_client, use):
    with RedisServer("--requirepass", "s;cret") as server:
        use(server.url, PASSWORD="s;cret")
        assert_limits_through_redis(either_client)


@pytest.mark.real_clock
def test_an_acl_user_that_may_not_ask_the_time(either_client, use):
    rights = "on >secret ~shop:* +@read +@write +@scripting +@connection"
    with RedisServer("--user", "app", *rights.split()) as server:
        use(f"redis://app:secret@127.0.0.1:{server.port}/2", prefix="shop")
        assert_limits_through_redis(either_client)
        assert {entry["object"] for entry in server.client.acl_log()} == {"time"}


@pytest.mark.real_clock
@pytest.mark.parametrize("is_cluster", [False, True])
def test_the_documented_acl_is_enough_for_everything(client, use, configure, rule, is_cluster):
    manual = Path(__file__).parents[2].joinpath("docs/reference/deployment.md").read_text()
    (rights,) = re.findall(r"^ACL SETUSER (limiter .*)$", manual, re.MULTILINE)
    with RedisCluster(1) if is_cluster else RedisServer() as started:
        server = started.nodes[0] if is_cluster else started
        server.client.execute_command("ACL", "SETUSER", *rights.split())
        use(url := f"redis://limiter:PASSWORD@127.0.0.1:{server.port}/0")
        configure(CLUSTER_URL=url if is_cluster else None)
        rows = [{"rate": "9/hour", "algorithm": name.value} for name in Algorithm]
        rule(*rows[:-1], {"concurrent": 2}, name="more", lockout=["1s"])
        publish()

        service = RateLimitMiddleware(hello, url, cluster=is_cluster)
        service({"REQUEST_METHOD": "GET", "REMOTE_ADDR": "192.0.2.1"}, lambda *response: None)
        service.process.close()
        assert_limits_through_redis(client)
        save_what_waits()
        assert stats()["api"] == (4, 2, 0)
        assert Limiter(rule="more").reset("ada")
        refused = {entry["object"] for entry in server.client.acl_log()}
        assert refused == set()


def hello(environ, start_response):
    start_response("200 OK", [])
    return []


def test_one_address_that_has_slots_as_redis_enterprise_does(either_client, use, rule, caplog):
    rule("5/hour", name="all", key=["global"])
    rule("3/hour", key=["query:who"])
    with RedisCluster(1) as cluster:
        use(cluster.nodes[0].url)
        assert [passed(either_client, f"/page/?who={who}", 4) for who in "ab"] == [3, 2]
        assert runtime.current().engine.store.fault is None
        assert "Redis failed" not in caplog.text


@pytest.mark.parametrize(
    ("backend", "scheme"),
    [
        ("django_valkey.cache.ValkeyCache", "valkey"),
        ("django_valkey.cache.ValkeyCache", "redis"),
        ("django_valkey.async_cache.cache.AsyncValkeyCache", "valkey"),
    ],
)
def test_django_valkey(client, use, backend, scheme):
    with RedisServer("--requirepass", "secret") as server:
        pool = {"CONNECTION_POOL_CLASS": "valkey.connection.BlockingConnectionPool"}
        use(server.url.replace("redis", scheme), backend, PASSWORD="secret", **pool)
        assert_limits_through_redis(client)


def test_django_valkeys_cluster(client, use):
    with RedisCluster(2) as cluster:
        location = cluster.nodes[0].url.replace("redis", "valkey")
        use([location], "django_valkey.cluster_cache.cache.ClusterValkeyCache")
        assert all(Limiter("1/hour", name="each").spend_many(range(50)))
        assert all(node.client.dbsize() for node in cluster.nodes)
        assert_limits_through_redis(client)


def test_a_unix_socket(either_client, use):
    with tempfile.TemporaryDirectory() as folder, RedisServer("--unixsocket", f"{folder}/s"):
        use(f"unix://{folder}/s?db=1")
        assert_limits_through_redis(either_client)


@pytest.fixture
def tls_server(tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    make = "openssl req -x509 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    files = ["--tls-key-file", key, "--tls-cert-file", certificate, "--tls-auth-clients", "no"]
    with RedisServer("--tls-port", port, *files):
        yield f"rediss://127.0.0.1:{port}/0", {"ssl_ca_certs": str(certificate)}


def test_tls(either_client, use, tls_server):
    use(tls_server[0], CONNECTION_POOL_KWARGS=tls_server[1])
    assert_limits_through_redis(either_client)


def test_the_sites_own_cache_is_left_alone_and_does_not_hobble_us(client, use, settings):
    pool = {"max_connections": 1, "decode_responses": True, "retry_on_timeout": True}
    with RedisServer() as server:
        use(f"{server.url}?socket_timeout=30", CONNECTION_POOL_KWARGS=pool)
        before = copy.deepcopy(settings.CACHES)
        assert_limits_through_redis(client)
        many = Limiter("100/hour", name="many")
        engine = runtime.current().engine
        keep_rules_for_threads()
        with ThreadPoolExecutor(300) as threads:
            assert sum(threads.map(lambda _: many.spend().allowed, range(3000))) == 100
        assert engine.store.fault is None
        assert before == settings.CACHES
        theirs = caches["default"].client.get_client().connection_pool
        assert (theirs.connection_kwargs["socket_timeout"], theirs.max_connections) == (30, 1)


def test_two_sites_on_one_redis_stay_apart(client, use):
    with RedisServer() as server:
        for prefix, admitted in [("a", 3), ("b", 3), ("a", 0)]:
            use(server.url, prefix=prefix)
            assert passed(client, "/page/", 4) == admitted


@pytest.mark.parametrize(
    "backend", ["django_redis.cache.RedisCache", "django.core.cache.backends.redis.RedisCache"]
)
def test_with_replicas_it_writes_to_the_primary(client, use, backend):
    with RedisServer() as primary, RedisServer("--replicaof", "127.0.0.1", primary.port) as replica:
        use([primary.url, replica.url], backend)
        assert_limits_through_redis(client)


def test_sentinel_through_a_failover(either_client, use):
    with ExitStack() as stack:
        primary = stack.enter_context(RedisServer("--repl-diskless-sync-delay", 0))
        replica = stack.enter_context(RedisServer("--replicaof", "127.0.0.1", primary.port))
        wait_until(lambda: replica.client.info()["master_link_status"] == "up")
        sentinel = stack.enter_context(SentinelServer(primary))
        wait_until(sentinel.knows_replica)
        use(
            "redis://main/0",
            CLIENT_CLASS="django_redis.client.SentinelClient",
            CONNECTION_FACTORY="django_redis.pool.SentinelConnectionFactory",
            SENTINELS=[("127.0.0.1", free_port()), ("127.0.0.1", sentinel.port)],
        )
        assert passed(either_client, "/page/", 2) == 2
        wait_until(replica.client.dbsize)
        primary.client.wait(1, 5000)
        primary.kill()
        assert passed(either_client, "/page/", 5) == 3  # By this process alone.
        wait_until(lambda: runtime.current().engine.store.fault is None, seconds=30)
        assert passed(either_client, "/page/", 5) == 1
