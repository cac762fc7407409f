"""The rules and the site outlast trouble with the cache and the database."""

import time

import psycopg
import pytest

from tests.deployment.responses import limits_seen, statuses, tally
from tests.deployment.sites import rule, sleep_until, sqlite_databases
from tests.deployment.slow_proxy import SlowProxy
from tests.deployment.web_servers import Gunicorn, Uvicorn
from tests.servers import free_port, wait_until

# Every worker has tried to refresh its rules by then.
ONE_REFRESH = 1.1


def test_clearing_the_cache_restarts_the_counters_but_keeps_rules_and_history(site):
    site.import_rules(rule("3/hour"))
    with Gunicorn(site) as server:
        workers = server.client_per_worker()
        assert statuses(each.get("/limited/sync/") for each in workers * 2) == [200, 200, 200, 429]
        wait_until(lambda: site.stats() == (3, 1))

        sleep_until(site.shell("from django.core.cache import cache; cache.clear()") + ONE_REFRESH)
        assert statuses(each.get("/limited/sync/") for each in workers * 2) == [200, 200, 200, 429]

        sleep_until(site.shell("Limit.objects.update(rate='50/hour')") + 1)
        assert set(limits_seen(workers)) == {"50"}
        server.stop()

    assert site.stats() == (8, 2)


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_a_site_started_before_its_migration_serves_and_then_picks_up_rules(site, server_class):
    site = site.but(DATABASES=sqlite_databases(site.folder / "empty.sqlite3"))
    with server_class(site) as server:
        workers = server.client_per_worker()
        assert set(limits_seen(workers)) == {None}

        site.manage("migrate")
        site.import_rules(rule("100/hour"))
        time.sleep(1)
        assert set(limits_seen(workers)) == {"100"}


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_limits_hold_through_a_database_outage_and_no_count_is_lost(
    on_postgresql, site_postgresql, server_class
):
    site = on_postgresql
    site.import_rules(rule("10/hour"))
    with server_class(site) as server:
        workers = server.client_per_worker()
        assert set(limits_seen(workers)) == {"10"}

        site_postgresql.stop()
        time.sleep(ONE_REFRESH)
        assert tally(each.get("/limited/sync/") for each in workers * 10) == {200: 8, 429: 12}
        time.sleep(ONE_REFRESH)
        site_postgresql.start()

        sleep_until(site.shell("Limit.objects.update(rate='50/hour')") + 1)
        assert set(limits_seen(workers)) == {"50"}
        wait_until(lambda: site.stats() == (12, 12))


def test_a_locked_history_holds_up_neither_edits_nor_tiers(on_postgresql, site_postgresql):
    site = on_postgresql
    site.import_rules(rule("100/hour", by_tier={"pro": "500/hour"}), tiers=[{"name": "pro"}])
    address = f"host=127.0.0.1 port={site_postgresql.port} user=postgres"
    with Gunicorn(site) as server, psycopg.connect(address) as indexer:
        workers = server.client_per_worker()
        pro = server.client_per_worker(cookies=server.client().get("/sign-up/ann/").cookies)
        indexer.execute("LOCK TABLE ratelimit_app_count IN SHARE MODE")
        assert set(limits_seen(workers)) == {"100"}
        time.sleep(4)  # Longer than a silent database is trusted for.

        edit = "Limit.objects.filter(tier='').update(rate='200/hour')"
        sleep_until(site.shell(f"{edit}; Tier.objects.get().users.add(User.objects.get())") + 1)
        assert set(limits_seen(workers)) == {"200"}
        assert set(limits_seen(pro)) == {"500"}

        indexer.rollback()
        wait_until(lambda: site.stats() == (6, 0))


@pytest.mark.parametrize("fault", ["down", "silent"])
def test_workers_that_start_without_the_database_take_the_rules_from_redis(
    on_postgresql, site_postgresql, fault
):
    site = on_postgresql
    site.import_rules(rule("10/hour", key=["ip"]))
    with SlowProxy(site_postgresql.port, delay=0) as proxy, proxy.holding_replies():
        port = proxy.port if fault == "silent" else free_port()
        site = site.but(DATABASES={"default": {**site_postgresql.database, "PORT": port}})
        for expected in ({200: 10, 429: 90}, {429: 100}):
            with Gunicorn(site) as server:
                assert tally(server.flood("/limited/sync/", 100, at_once=4)) == expected
