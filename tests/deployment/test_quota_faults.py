"""After each fault, a quota admits what the ledger says is left: no more, and no less."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.deployment.audit import BY_HEADER, PATH, billed, saved
from tests.deployment.edge import Service
from tests.deployment.responses import tally
from tests.deployment.sites import redis_caches, rule, sleep_until
from tests.deployment.test_services import Flask
from tests.deployment.web_servers import Gunicorn, Uvicorn
from tests.servers import RedisServer, SentinelServer, wait_until

ANN = {"X-User": "1"}
UNTIL_QUIET = 2.5


class OneWorker(Uvicorn):
    workers = 1


@pytest.fixture
def site(site, site_postgresql):
    site = site.but(
        DATABASES={"default": site_postgresql.database},
        RATELIMIT=BY_HEADER,
        ROOT_URLCONF="tests.deployment.site.billing",
    )
    site.import_rules(rule("50/month"))
    return site


def admitted(server, requests):
    return tally(server.flood(PATH, requests, 2, headers=ANN)).get(200, 0)


def left(server):
    return int(server.client().get(PATH, headers=ANN).headers["X-RateLimit-Remaining"])


def use_five_and_come_to_rest(server):
    assert admitted(server, 4) == 4
    time.sleep(UNTIL_QUIET)
    assert admitted(server, 1) == 1


@pytest.mark.parametrize("workers", ["the same", "new"])
def test_redis_restarts_from_an_old_snapshot(site, site_postgresql, site_redis, workers):
    with Gunicorn(site) as server:
        use_five_and_come_to_rest(server)
        site_redis.client.save()
        assert admitted(server, 50) == 45
        wait_until(lambda: saved(site_postgresql) == 50)
        if workers == "the same":
            site_redis.kill()
            site_redis.start()
            assert admitted(server, 50) == 0
    site_redis.kill()
    site_redis.start()
    with Gunicorn(site) as server:
        # The snapshot has the lease of a keeper that has gone.
        wait_until(lambda: site_postgresql.our_connections() == 2)
        assert admitted(server, 50) == 0
    assert billed(site) == {"1": 50}


def test_sentinel_promotes_a_replica_that_is_behind(site, site_postgresql):
    with (
        RedisServer("--repl-diskless-sync-delay", 0) as primary,
        RedisServer("--replicaof", "127.0.0.1", primary.port) as replica,
    ):
        wait_until(lambda: replica.client.info().get("master_link_status") == "up")
        with SentinelServer(primary) as sentinel:
            wait_until(sentinel.knows_replica)
            factory = "django_redis.pool.SentinelConnectionFactory"
            options = {"SENTINELS": [["127.0.0.1", sentinel.port]], "CONNECTION_FACTORY": factory}
            with Gunicorn(site.but(CACHES=redis_caches("redis://main/0", **options))) as server:
                use_five_and_come_to_rest(server)
                primary.client.wait(1, 5000)
                primary.client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
                primary.client.client_kill_filter(_type="replica")
                assert admitted(server, 50) == 45
                wait_until(lambda: saved(site_postgresql) == 50)
                primary.kill()
                wait_until(lambda: sentinel.has_promoted(replica), seconds=30)
                wait_until(lambda: replica.client.keys("*:lease"))
                time.sleep(1)
                assert admitted(server, 50) == 0


def test_a_charge_that_lands_late_is_taken_back(site, site_redis):
    site.import_rules(rule("10000/month", unit="tokens"))
    with Gunicorn(site) as server:
        client = server.client(headers=ANN)
        client.get(PATH)
        time.sleep(UNTIL_QUIET)
        query = {"freeze": site_redis.process.pid, "estimate": 4000, "cost": 100}
        assert client.get("/limited/priced/", params=query).status_code == 200
        site_redis.thaw()
        wait_until(lambda: "Redis is back" in server.output())
        wait_until(lambda: left(server) == 9900)
        time.sleep(UNTIL_QUIET)
        assert (left(server), billed(site)) == (9900, {"1": 100})


def test_a_read_only_database_restores_quotas(site, site_postgresql, site_redis):
    with Gunicorn(site) as server:
        assert admitted(server, 60) == 50
        wait_until(lambda: saved(site_postgresql) == 50)
        site_postgresql.query("ALTER SYSTEM SET default_transaction_read_only = on")
        site_postgresql.query("SELECT pg_reload_conf()")
        for _ in range(2):
            time.sleep(1)
            site_redis.client.flushall()
            assert admitted(server, 50) == 0


def call(site, code):
    """Call the API for Ann in a process of its own, and wait until a second after that."""
    script = f"from ratelimit_app import api; ann = User(pk=1); api.{code}"
    sleep_until(site.but(RATELIMIT={}).shell(script) + 1)


def test_grants_and_quotas_arrive_in_a_second_and_are_admitted_exactly(site, site_postgresql):
    site = site.but(IDLE_SECONDS=2)
    with Gunicorn(site) as server, Flask(Service(site)) as wrapper:
        assert admitted(server, 60) == 50
        call(site, "grant(ann, 'api', 70, rolls_over=True)")
        assert tally(server.flood(PATH, 100, 8, headers=ANN)) == {200: 70, 429: 30}
        wait_until(lambda: site_postgresql.our_connections() == 0, seconds=30)  # It is idle.
        call(site, "set_quota(ann, 'api', 55)")
        assert admitted(server, 10) == 5
        call(site, "grant(ann, 'api', 9)")
        call(site, "grant(ann, 'api', -2)")
        assert tally(wrapper.flood(PATH, 12, 2, headers={"X-User": "1 none"})) == {200: 7, 429: 5}
        wait_until(lambda: saved(site_postgresql) == 132)
    assert site_postgresql.query("SELECT sum(granted) FROM ratelimit_app_usage") == [(77,)]


def test_a_balance_holds_while_redis_is_down_and_after_it(site, site_postgresql, site_redis):
    site.import_rules(rule("0/month"))
    call(site, "grant(ann, 'api', 30, rolls_over=True)")
    with OneWorker(site) as server:
        assert admitted(server, 10) == 10
        wait_until(lambda: saved(site_postgresql) == 10)
        site_redis.kill()
        assert admitted(server, 30) == 20
        wait_until(lambda: saved(site_postgresql) == 30)
        site_redis.start()
        wait_until(lambda: "Redis is back" in server.output())
        assert admitted(server, 5) == 0


def test_overage_is_exact_across_workers(site, site_postgresql):
    site.import_rules(rule("", limits=[{"rate": "50/month", "overage": True}]))
    with Gunicorn(site) as server:
        assert tally(server.flood(PATH, 130, 8, headers=ANN)) == {200: 130}
        wait_until(lambda: saved(site_postgresql) == 130)
    assert site_postgresql.query("SELECT overage FROM ratelimit_app_usage") == [(80,)]


def test_a_task_that_is_delivered_to_three_processes_is_billed_once(site, site_redis):
    site = site.but(RATELIMIT={})
    site.import_rules(rule("1000/month", unit="tokens"))
    site.shell("User.objects.create(pk=1)")
    code = "from ratelimit_app.api import Limiter\n"
    code += "print(Limiter(rule='api').settle(1, 300, id='task').remaining)"
    with ThreadPoolExecutor() as pool:
        list(pool.map(site.shell, [code] * 2))
    site_redis.client.flushall()
    assert site.manage("shell", "-v0", "-c", code).strip() == "700"
    assert billed(site) == {"1": 300}


def test_a_settlement_counts_after_the_client_has_left(site, site_postgresql):
    site.import_rules(rule("1000/month", unit="tokens"))
    with OneWorker(site) as server:
        with server.client().stream("GET", "/limited/relayed/", headers=ANN) as response:
            next(response.iter_lines())
        wait_until(lambda: saved(site_postgresql) == 700)
        assert left(server) == 300


def test_a_slot_lasts_until_a_sync_view_ends_though_its_client_has_left(site):
    site.import_rules(rule("", limits=[{"concurrent": 1}]))
    with OneWorker(site) as server:
        for _ in range(10):
            with suppress(httpx.ReadTimeout):
                server.client().get("/limited/slow-job/", timeout=0.15)
            time.sleep(0.1)
        wait_until(lambda: server.client().get(PATH).status_code == 200)
    running = (site.folder / "running").read_text()
    assert re.fullmatch(r"(\+-){2,}", running)


def test_a_refund_that_a_snapshot_lacks_is_made_again(site, site_redis):
    site = site.but(RATELIMIT={})
    site.import_rules(rule("100/month", unit="tokens"))
    code = f"""
        import time, redis
        from ratelimit_app.api import Limiter
        user, tokens = User.objects.create(), Limiter(rule="api")
        receipt = tokens.spend(user, cost=90).receipt
        time.sleep({UNTIL_QUIET})
        tokens.peek(user)
        redis.from_url("{site_redis.url}").save()
        tokens.settle(user, 10, reserved=receipt)
    """
    site.shell(code)
    site_redis.kill()
    site_redis.start()
    with Gunicorn(site.but(RATELIMIT=BY_HEADER)) as server:
        wait_until(lambda: left(server) == 90, seconds=25)


def test_a_task_that_is_killed_after_spending_frees_nothing(site):
    site.import_rules(rule("1000/month", unit="tokens"))
    code = """
import os
from django.contrib.auth.models import User
from ratelimit_app.api import Limiter
Limiter(rule="api").spend(User.objects.create(pk=1), cost=900)
os._exit(0)
"""
    site.but(RATELIMIT={}).manage("shell", "-v0", "-c", code)
    with Gunicorn(site) as server:
        for _ in range(2):
            time.sleep(UNTIL_QUIET)
            assert left(server) == 100


def test_a_database_from_a_backup_frees_nothing(site, site_postgresql):
    with Gunicorn(site) as server:
        use_five_and_come_to_rest(server)
        assert admitted(server, 50) == 45
        wait_until(lambda: saved(site_postgresql) == 50)
    site_postgresql.query("UPDATE ratelimit_app_dailyusage SET used = 5, counted = 5")
    site.import_rules(rule("", limits=[{"rate": "50/month"}, {"rate": "900/day"}]))
    with Gunicorn(site) as server:
        for _ in range(2):
            assert admitted(server, 10) == 0
            time.sleep(UNTIL_QUIET)
        assert admitted(server, 10) == 0


def test_overage_during_an_outage_of_the_database_is_of_the_true_tier(site, site_postgresql):
    rows = [{"rate": "20/month", "overage": True}, {"tier": "pro", "rate": "1000/month"}]
    site.but(RATELIMIT={}).shell(
        "from ratelimit_app.models import Tier\n"
        "Tier.objects.create(name='pro').users.add(User.objects.create(pk=1))\n"
        "User.objects.create(pk=2, username='free')"
    )
    site.import_rules(rule("", limits=rows))
    with OneWorker(site) as server:
        server.client().get(PATH)
        site_postgresql.stop("immediate")
        for user in "12":
            assert tally(server.flood(PATH, 70, 2, headers={"X-User": user})) == {200: 70}
        site_postgresql.start()
        sums = "SELECT tier, used, overage FROM ratelimit_app_usage WHERE rule <> '' ORDER BY tier"
        wanted = [("authenticated", 70, 50), ("pro", 70, 0)]
        wait_until(lambda: site_postgresql.query(sums) == wanted, seconds=30)
