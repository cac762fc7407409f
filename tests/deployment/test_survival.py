"""The rules and the site outlast trouble with the cache and the database."""

import time

import pytest

from tests.deployment.responses import limits_seen, statuses, tally
from tests.deployment.sites import rule, sleep_until, sqlite_databases
from tests.deployment.web_servers import Gunicorn, Uvicorn
from tests.servers import wait_until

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
    site, site_postgresql, server_class
):
    site = site.but(DATABASES={"default": site_postgresql.database})
    site.manage("migrate")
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
