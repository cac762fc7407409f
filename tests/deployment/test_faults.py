"""Redis in trouble, under traffic, on real workers with the default timeout."""

import threading
import time
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.deployment.responses import statuses, tally
from tests.deployment.sites import rule
from tests.deployment.web_servers import Gunicorn, Uvicorn
from tests.servers import free_port, wait_until

servers = pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
RECOVERY = 2


def by_query(rate, **fields):
    return rule(rate, key=["query:who"], **fields)


@contextmanager
def traffic(server):
    """Keep every worker busy, and gather the statuses."""
    seen, stop = Counter(), threading.Event()
    results = [[] for _ in range(server.workers)]

    def send(client, own):
        for _ in range(20_000):
            if stop.wait(0.01):
                break
            own.append(client.get("/limited/sync/?who=background").status_code)

    pairs = zip(server.client_per_worker(), results, strict=True)
    threads = [threading.Thread(target=send, args=pair) for pair in pairs]
    for thread in threads:
        thread.start()
    try:
        yield seen
    finally:
        stop.set()
        for thread in threads:
            thread.join()
        seen.update(status for own in results for status in own)


def outages(redis):
    """Each fault that takes Redis away, and its cure."""
    client = redis.client
    return {
        "killed": (redis.kill, redis.start),
        "frozen": (redis.freeze, redis.thaw),
        "full": (
            lambda: client.config_set("maxmemory", 1),
            lambda: client.config_set("maxmemory", 0),
        ),
        "read-only": (
            lambda: client.replicaof("127.0.0.1", free_port()),
            lambda: client.replicaof("NO", "ONE"),
        ),
    }


@servers
def test_through_each_outage_it_limits_locally_and_is_then_exact(site, site_redis, server_class):
    site.import_rules(by_query("3/hour"))
    sent = 0
    with server_class(site) as server:
        workers = server.client_per_worker()

        def admitted(who):
            nonlocal sent
            sent += 10
            counts = tally(each.get(f"/limited/async/?who={who}") for each in workers * 5)
            assert set(counts) == {200, 429}
            return counts[200]

        with traffic(server) as seen:
            for name, (start, end) in outages(site_redis).items():
                start()
                assert admitted(f"during-{name}") == 3 * len(workers), name
                end()
                time.sleep(RECOVERY)
                assert admitted(f"after-{name}") == 3, name
        assert set(seen) == {200, 429}
        wait_until(lambda: sum(site.stats()) == sent + seen.total())
        assert server.output().count("\nRedis failed") == 4 * len(workers)
        assert server.output().count("\nRedis is back") == 4 * len(workers)


@servers
def test_what_is_no_outage_leaves_limits_exact(site, site_redis, server_class):
    site.import_rules(by_query("3/hour"))
    upsets = {
        "scripts flushed": site_redis.client.script_flush,
        "cache cleared": site_redis.client.flushdb,
        "connections closed": lambda: site_redis.client.client_kill_filter(_type="normal"),
        "restarted": lambda: (site_redis.kill(), site_redis.start()),
    }
    with server_class(site) as server:
        for name, upset in upsets.items():
            server.flood("/limited/sync/?who=warm", 32, at_once=8)
            upset()
            assert tally(server.flood(f"/limited/sync/?who={name}", 32, at_once=8))[200] == 3, name
        assert "Redis failed" not in server.output()


@servers
def test_once_frozen_redis_is_noticed_no_request_waits_for_it(site, site_redis, server_class):
    site.import_rules(by_query("100/hour", on_outage="deny"))
    with server_class(site.but(RATELIMIT={"TIMEOUT": 2})) as server:
        workers = server.client_per_worker()
        site_redis.freeze()
        assert statuses(each.get("/limited/sync/") for each in workers) == [503, 503]
        # These would time out if they had to wait for Redis.
        for path, status in [("/open/", 200), ("/limited/sync/", 503), ("/limited/orders/", 503)]:
            assert {each.get(path, timeout=1.5).status_code for each in workers * 5} == {status}
        assert "Service Unavailable" not in server.output()


@servers
def test_redis_down_at_the_start(site, site_redis, server_class):
    site.import_rules(by_query("3/hour"))
    site_redis.kill()
    with server_class(site) as server:
        assert tally(server.flood("/limited/sync/?who=a", 40, at_once=2))[200] == 6
        site_redis.start()
        time.sleep(RECOVERY)
        assert tally(server.flood("/limited/sync/?who=b", 40, at_once=2))[200] == 3


def test_a_thousand_async_requests_at_once_are_no_outage(site):
    site.import_rules(rule("100/hour", key=["ip"]))
    site.shell("""
        import asyncio, httpx
        from django.core.asgi import get_asgi_application
        from ratelimit_app.process.runtime import current

        async def main(asyncio=asyncio, httpx=httpx, app=get_asgi_application()):
            client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
            return await asyncio.gather(*(client.get("/limited/async/") for _ in range(1000)))

        assert sum(response.status_code == 200 for response in asyncio.run(main())) == 100
        assert len(current().engine.store.failover.local) == 0
    """)


def test_adaptive_rules_follow_the_real_machine(site):
    site.import_rules(by_query("10/hour", adaptive=True))
    # Any machine is above these for memory, and below them for the rest.
    thresholds = {"memory": [0.001, 0.002], "cpu": [500, 500], "redis_ms": 5000}
    with Gunicorn(site.but(RATELIMIT={"LOAD_THRESHOLDS": thresholds})) as server:
        for worker in server.client_per_worker():
            wait_until(lambda w=worker: w.get("/limited/sync/").headers["X-RateLimit-Limit"] == "5")
        assert tally(server.flood("/limited/sync/?who=a", 20, at_once=2))[200] == 5


def test_an_outage_and_a_rule_that_blocks_much_each_alert_once(site, site_redis):
    site.import_rules(rule("10/hour"))

    def alerts():
        code = "print(*sorted(Alert.objects.values_list('kind', flat=True)))"
        return site.manage("shell", "-v0", "--command", code).split()

    with Gunicorn(site) as server:
        site_redis.kill()
        server.flood("/limited/sync/", 200, at_once=4)
        wait_until(lambda: alerts() == ["blocks", "redis_down"], seconds=30)
        site_redis.start()
        wait_until(lambda: alerts() == ["blocks", "redis_down", "redis_up"], seconds=30)
        assert server.output().count("Rule api blocked") == 1
