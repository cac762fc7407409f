"""One process's trouble, or a copy of the database, does no harm to the other processes."""

import re
import sys
import time
from contextlib import contextmanager
from itertools import count

import pytest

from tests.deployment.audit import BY_HEADER, PATH, RULE, Audit, billed, saved
from tests.deployment.edge import Service
from tests.deployment.processes import start
from tests.deployment.responses import limits_seen, tally
from tests.deployment.sites import REPOSITORY, rule, run
from tests.deployment.test_services import Flask
from tests.deployment.test_upgrade import SiteOnOldRelease
from tests.deployment.web_servers import Gunicorn
from tests.servers import PostgresServer, wait_until

RELEASE_0_3 = "ed70c8d"
ANN = {"X-User": "1"}
PAYING_USERS = """
    users = User.objects.bulk_create([User(pk=n, username=n) for n in range(1, 1000)])
    Tier.objects.get().users.add(*users)
"""


class OneWorker(Gunicorn):
    workers = 1


@pytest.fixture
def site(on_postgresql):
    return on_postgresql.but(RATELIMIT=BY_HEADER)


@contextmanager
def copy_of(postgresql):
    postgresql.stop()
    with PostgresServer(template=postgresql) as copy:
        postgresql.start()
        yield copy


def lease_in(redis):
    return next((redis.client.get(key) for key in redis.client.keys("*:lease")), None)


def test_a_staging_copy_takes_neither_usage_nor_rules_nor_services(site, site_postgresql):
    site.import_rules(RULE)
    with copy_of(site_postgresql) as copy:
        staging = site.but(DATABASES={"default": copy.database})
        # Staging starts first, and so has the services until production starts.
        with OneWorker(staging) as tester, Gunicorn(site) as server, Flask(Service(site)) as flask:
            with Audit(server) as audit:
                staging.import_rules(rule("3/day"))
                wait_until(lambda: limits_seen([tester.client(headers={"X-User": "9"})]) == ["3"])
                audit.go_on(120)
            audit.check(site_postgresql)
            assert billed(staging).keys() <= {"9"}
            assert limits_seen([flask.client()]) == limits_seen([server.client()]) != ["3"]


def test_a_copy_on_the_same_address_is_another_site(site, site_postgresql, site_redis):
    """As two hosts' `localhost` would be. Here the copy takes the original's name."""
    site_postgresql.query("CREATE DATABASE shop TEMPLATE postgres")
    site = site.but(DATABASES={"default": {**site_postgresql.database, "NAME": "shop"}})
    site.import_rules(rule("50/month"))
    site_postgresql.query("ALTER DATABASE shop RENAME TO original")
    site_postgresql.query("CREATE DATABASE shop TEMPLATE original")
    site.import_rules(rule("3/month"))
    assert len(site_redis.client.keys("*:rules")) == 2


def test_a_site_that_moves_loses_no_batch_and_its_services_follow(site, site_postgresql):
    site.import_rules(rule("50/month"))
    with Flask(Service(site)) as flask:
        with OneWorker(site) as server:
            client = server.client(headers=ANN)
            site_postgresql.stop()
            assert tally(client.get(PATH) for _ in range(10)) == {200: 10}
            server.stop()
        with PostgresServer(template=site_postgresql) as moved:
            site = site.but(DATABASES={"default": moved.database})
            site.import_rules(rule("60/month"))
            with OneWorker(site):
                wait_until(lambda: saved(moved) == 10)
                seen, client = [], flask.client(headers={"X-User": "2 none"})
                wait_until(
                    lambda: time.sleep(0.4) or seen.extend(limits_seen([client])) or "60" in seen
                )
                wait_until(lambda: billed(site) == {"1": 10, "2": len(seen)})


def test_two_addresses_of_one_database_bill_each_request_once(site, site_postgresql):
    site.import_rules(RULE)
    by_name = site.but(DATABASES={"default": {**site_postgresql.database, "HOST": "localhost"}})
    with OneWorker(site) as first, OneWorker(by_name) as second:
        with Audit(first) as audit, Audit(second) as other:
            other.go_on()
        audit.responses += other.responses
        audit.check(site_postgresql)


def test_a_rolling_upgrade_saves_what_the_old_workers_leave_in_redis(site, site_postgresql):
    site.import_rules(rule("50/month"))
    archive = ("--prefix=old/", "-o", site.folder / "old.tar", RELEASE_0_3, "ratelimit_app")
    run("git", "archive", *archive, cwd=REPOSITORY)
    run("tar", "xf", "old.tar", cwd=site.folder)
    with OneWorker(SiteOnOldRelease(site.folder, **site.settings)) as old, OneWorker(site) as new:
        clients = [old.client(headers=ANN), new.client(headers=ANN)]
        assert tally(client.get(PATH) for client in clients * 5) == {200: 10}
        wait_until(lambda: saved(site_postgresql) == 10)
        site_postgresql.stop()
        assert tally(client.get(PATH) for client in clients * 5) == {200: 10}
        old.stop()
        site_postgresql.start()
        wait_until(lambda: saved(site_postgresql) == 20)


def test_a_keeper_whose_login_is_revoked_harms_no_healthy_worker(site, site_postgresql, site_redis):
    site.import_rules(rule("10/month", by_tier={"pro": "900/month"}), tiers=[{"name": "pro"}])
    site.shell(PAYING_USERS)
    site_postgresql.query("CREATE ROLE former LOGIN SUPERUSER")
    former = site.but(DATABASES={"default": {**site_postgresql.database, "USER": "former"}})
    with Gunicorn(former) as old, OneWorker(site) as server:
        client, users, first_keeper = server.client(), count(1), lease_in(site_redis)
        site_postgresql.query("ALTER ROLE former NOLOGIN")
        site_postgresql.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'former'"
        )

        def keeper_after_a_new_user():
            time.sleep(0.05)
            response = client.get(PATH, headers={"X-User": str(next(users))})
            assert response.headers["X-RateLimit-Limit"] == "900"
            return lease_in(site_redis)

        wait_until(lambda: keeper_after_a_new_user()[1:] != first_keeper[1:])
        assert old.client().get(PATH, headers=ANN).status_code == 200
        wait_until(lambda: saved(site_postgresql), seconds=8)
        assert len({keeper_after_a_new_user() for _ in range(20)}) == 1
        requests = next(users)
        wait_until(lambda: saved(site_postgresql) == requests)


def test_no_worker_waits_for_a_frozen_database_to_serve_or_to_leave(
    site, site_postgresql, site_redis
):
    site.import_rules(rule("800/hour", by_tier={"pro": "900/hour"}), tiers=[{"name": "pro"}])
    site.shell(PAYING_USERS)
    with Gunicorn(site) as server, OneWorker(site) as leaving:
        workers = server.client_per_worker(headers=ANN)
        with site_postgresql.frozen():
            wait_until(lambda: site_redis.client.keys("*:database-down"))
            time.sleep(2.5)
            assert limits_seen(workers) == ["800", "800"]  # A look-up would hang.

            leaving.client().get(PATH, headers={"X-User": "2", "Connection": "close"})
            leaving.clients.close()
            leaving.process.terminate()
            leaving.process.wait(3.5)  # This would time out if it waited for the database.
        wait_until(lambda: limits_seen(workers) == ["900", "900"])


def test_a_web_worker_takes_the_lease_from_a_busy_script(site, site_redis):
    site.import_rules(rule("50/month"))
    code = """
import time
from ratelimit_app.api import Limiter
limiter, ends = Limiter("5/second", name="script"), time.time() + 60
while time.time() < ends:
    limiter.spend("x")
"""
    with (site.folder / "script.log").open("w") as log:
        script = start([sys.executable, "-m", "django", "shell", "-c", code], site, log, log)
    try:
        scripts_lease = wait_until(lambda: lease_in(site_redis))
        with OneWorker(site) as server:
            wait_until(lambda: lease_in(site_redis) != scripts_lease)
            server.stop()
        wait_until(lambda: lease_in(site_redis) == scripts_lease)
    finally:
        script.kill()


def test_a_stop_with_both_stores_down_logs_all_that_is_not_saved(site, site_postgresql, site_redis):
    site.import_rules(rule("50/month"))
    with OneWorker(site) as server:
        client = server.client(headers=ANN)
        client.get(PATH)
        wait_until(lambda: saved(site_postgresql) == 1)
        time.sleep(1)  # For the worker to hear of that.
        site_postgresql.stop()
        assert tally(client.get(PATH) for _ in range(40)) == {200: 40}
        time.sleep(1)  # These reach Redis.
        site_redis.kill()
        assert tally(client.get(PATH) for _ in range(5)) == {200: 5}
        server.stop()
    amounts = re.findall(r"Not saved to the ledger: 'user:1' used (\d+)", server.output())
    assert sum(map(int, amounts)) == 45
