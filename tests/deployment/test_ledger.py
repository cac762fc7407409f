"""The ledger and restored quotas, on PostgreSQL and SQLite, under two real workers."""

import json
import subprocess
import sys
import textwrap
import time

import psycopg
import pytest

from tests.deployment.audit import saved
from tests.deployment.responses import tally
from tests.deployment.sites import rule
from tests.deployment.web_servers import Gunicorn, Uvicorn
from tests.servers import RedisCluster, wait_until

PATH = "/limited/orders/"


def priced(site):
    framework = {
        "DEFAULT_AUTHENTICATION_CLASSES": ["rest_framework.authentication.TokenAuthentication"]
    }
    return site.but(ROOT_URLCONF="tests.deployment.site.billing", REST_FRAMEWORK=framework)


def sign_up(server, name="ann"):
    token = server.client().get(f"/sign-up/{name}/").json()["token"]
    return {"Authorization": f"Token {token}"}


def admitted(server, headers, requests, path=PATH):
    responses = server.flood(path, requests, at_once=min(requests, 16), headers=headers)
    assert set(tally(responses)) <= {200, 429}
    return tally(responses).get(200, 0)


def billed(site):
    rows = json.loads(site.manage("ratelimit", "usage", "--since", "2020-01-01", "--json"))
    return {(row["name"], row["rule"]): row["used"] for row in rows}


def left(server, headers, path=PATH):
    return int(server.client().get(path, headers=headers).headers["X-RateLimit-Remaining"])


@pytest.mark.parametrize("database", ["on_postgresql", "site"])
@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_it_is_exact_across_workers_and_flushes(request, database, site_redis, server_class):
    site = priced(request.getfixturevalue(database))
    site.import_rules(rule("300/month"))
    with server_class(site) as server:
        ann, bob = sign_up(server), sign_up(server, "bob")
        assert [admitted(server, ann, 100), admitted(server, bob, 40)] == [100, 40]
        time.sleep(2)
        site_redis.client.flushall()
        assert admitted(server, ann, 300) == 200
        time.sleep(2)
        site_redis.client.flushall()
        assert [admitted(server, ann, 20), left(server, bob)] == [0, 259]
        time.sleep(2)
    # The workers were killed.
    assert billed(site) == {("ann", "api"): 300, ("bob", "api"): 41}
    # Two workers may each send one of the signals, at the same moment.
    assert sorted((site.folder / "reached").read_text().splitlines()) == ["ann 0 0.9", "ann 0 1.0"]
    assert "Traceback" not in server.output()


def test_spends_from_just_before_a_flush_are_restored_soon_after(on_postgresql, site_redis):
    on_postgresql.import_rules(rule("100/month"))
    with Gunicorn(on_postgresql) as server:
        first, second = server.client_per_worker(headers=sign_up(server))
        for client in (first, second):
            client.get(PATH)
        time.sleep(4)
        for _ in range(10):
            first.get(PATH)
        site_redis.client.flushall()
        second.get(PATH)
        time.sleep(2.5)
        assert second.get(PATH).headers["X-RateLimit-Remaining"] == "86"


@pytest.mark.parametrize("workers_survive", [True, False])
def test_what_is_spent_in_an_outage_is_billed_and_restored(
    on_postgresql, site_postgresql, site_redis, workers_survive
):
    site = on_postgresql
    site.import_rules(rule("100/month"))
    with Gunicorn(site) as server, Gunicorn(site) as other:
        ann = sign_up(server)
        assert admitted(other, ann, 10) == 10
        time.sleep(4)
        site_redis.freeze()
        assert admitted(server, ann, 30) == 30
        wait_until(lambda: saved(site_postgresql) == 40)
        if not workers_survive:
            server.kill()
        site_redis.thaw()
        marks = "SELECT count(*) FROM ratelimit_app_doubt"
        wait_until(lambda: site_postgresql.query(marks) == [(0,)])
        if not workers_survive:
            wait_until(
                lambda: site_postgresql.our_connections() == 2
            )  # One may have been the keeper.
        time.sleep(1)
        # Calls that had timed out have now run, but the counter is not added to twice.
        assert admitted(other, ann, 100) == 60
        time.sleep(2)
    assert billed(site) == {("ann", "api"): 100}


def test_another_worker_counts_a_time_on_an_unlimited_tier(on_postgresql):
    site = on_postgresql
    site.import_rules(rule("20/month", by_tier={"pro": "unlimited"}), tiers=[{"name": "pro"}])
    with Gunicorn(site) as server:
        first, second = server.client_per_worker(headers=sign_up(server))
        first.get(PATH)
        site.shell("Tier.objects.get().users.add(User.objects.get())")
        time.sleep(2)
        assert all("RateLimit" not in second.get(PATH).headers for _ in range(12))
        site.shell("Tier.objects.get().users.clear()")
        time.sleep(2)
        assert first.get(PATH).headers["X-RateLimit-Remaining"] == "6"


def test_a_locked_ledger_stalls_nobody_and_restores_later(
    on_postgresql, site_postgresql, site_redis
):
    site = on_postgresql
    site.import_rules(rule("50/month"))
    address = f"host=127.0.0.1 port={site_postgresql.port} user=postgres"
    with Gunicorn(site) as server:
        ann = sign_up(server)
        assert admitted(server, ann, 30) == 30
        time.sleep(2)
        with psycopg.connect(address) as locker:
            locker.execute("LOCK TABLE ratelimit_app_dailyusage")
            site_redis.client.flushall()
            assert admitted(server, ann, 10) == 10
        time.sleep(2)
        assert admitted(server, ann, 30) == 10


@pytest.mark.parametrize(
    ("server_class", "path"), [(Gunicorn, "/limited/stream/"), (Uvicorn, "/limited/async-stream/")]
)
def test_a_client_that_leaves_in_mid_stream_pays_for_what_was_made(
    site, site_redis, server_class, path
):
    site = priced(site)
    site.import_rules(rule("5000/month", unit="tokens"))
    with server_class(site) as server:
        ann = sign_up(server)
        with server.client().stream("GET", path, headers=ann) as response:
            lines = response.iter_lines()
            assert [next(lines) for _ in range(5)] == ["piece"] * 5
        wait_until(lambda: billed(site).get(("ann", "api"), 0) > 1)
        time.sleep(1)
        used = billed(site)["ann", "api"]
        assert 50 <= used < 1000
        assert left(server, ann) == 5000 - used
        site_redis.client.flushall()
        assert left(server, ann) == 5000 - used
    assert "Traceback" not in server.output()


def test_a_stream_that_ends_during_a_graceful_stop_is_billed(site):
    site = priced(site)
    site.import_rules(rule("5000/month", unit="tokens"))
    with Uvicorn(site) as server:
        headers = sign_up(server)
        with server.client().stream("GET", "/limited/async-stream/", headers=headers) as response:
            server.process.terminate()
            assert len(list(response.iter_lines())) == 100
        server.process.wait(30)
    assert billed(site) == {("ann", "api"): 1000}


def test_settling_and_restoring_on_a_cluster(site):
    with RedisCluster() as cluster:
        site = priced(site).but(RATELIMIT={"CLUSTER_URL": cluster.nodes[0].url})
        shared = rule("1000000/day", name="shared", key=["global"], unit="tokens")
        site.import_rules(rule("5000/month", unit="tokens"), shared)
        with Uvicorn(site) as server:
            ann = sign_up(server)
            assert admitted(server, ann, 20, "/limited/priced/?cost=30") == 20
            assert admitted(server, ann, 10, "/limited/priced/?cost=200") == 10
            told = server.client().get(PATH, headers=ann).headers["RateLimit"]
            assert ('"api";r=2400;' in told, '"shared";r=997400;' in told) == (True, True)
            time.sleep(2)
            for node in cluster.nodes:
                node.client.flushall()
            assert left(server, ann) == 2400


def test_a_script_that_cannot_save_logs_what_is_lost(site, site_redis):
    site.import_rules(rule("1000/month", unit="tokens"))
    site_redis.kill()
    script = """
        from unittest.mock import patch
        from django.db import OperationalError
        from ratelimit_app.api import Limiter
        save = "ratelimit_app.process.saving.save"
        patch(save, side_effect=OperationalError).start()
        Limiter(rule="api").settle(7, 200)
    """
    command = [sys.executable, "-m", "django", "shell", "--command", textwrap.dedent(script)]
    ended = subprocess.run(command, env=site.environment, capture_output=True, text=True)
    assert "Not saved to the ledger: 'user:7' used 200 tokens of api" in ended.stderr
