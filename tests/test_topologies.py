"""Whatever django-redis is configured for."""

import copy
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from django.core.cache import caches

from ratelimit_app.api import Limiter
from ratelimit_app.services import runtime
from tests.helpers import passed
from tests.servers import RedisServer, SentinelServer, free_port, wait_until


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


def test_an_acl_user_that_may_not_ask_the_time(either_client, use):
    rights = "on >secret ~shop:* +@read +@write +@scripting +@connection"
    with RedisServer("--user", "app", *rights.split()) as server:
        use(f"redis://app:secret@127.0.0.1:{server.port}/2", prefix="shop")
        assert_limits_through_redis(either_client)
        assert {entry["object"] for entry in server.client.acl_log()} == {"time"}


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
        runtime.current().ready = True  # The threads cannot see the test's transaction.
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
        wait_until(
            lambda: [s["flags"] for s in sentinel.client.sentinel_slaves("main")] == ["slave"]
        )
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
