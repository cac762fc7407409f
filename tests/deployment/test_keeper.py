"""One worker does the database's work for all, and another takes over when it must."""

import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import psycopg
import pytest

from tests.deployment.audit import (
    BY_HEADER,
    PATH,
    RULE,
    Audit,
    billed,
    saved,
    workers_of,
)
from tests.deployment.responses import limits_seen, tally
from tests.deployment.sites import rule, sleep_until, sqlite_databases
from tests.deployment.slow_proxy import SlowProxy
from tests.deployment.web_servers import Gunicorn, GunicornWith, Uvicorn
from tests.servers import frozen, wait_until

WSGI = "django.core.wsgi:get_wsgi_application()"
ANN = {"X-User": "1"}


class Crowd(GunicornWith):
    workers = 32

    def wait_until_ready(self):
        wait_until(lambda: len(workers_of(self)) == self.workers, seconds=60)


class FourWorkers(GunicornWith):
    workers = 4


class OneWorker(Uvicorn):
    workers = 1


@pytest.fixture
def site(site, site_postgresql):
    return site.but(DATABASES={"default": site_postgresql.database}, RATELIMIT=BY_HEADER)


@contextmanager
def our_connections(postgresql):
    """Gives a list, to which their number is added twenty times a second."""
    counts, is_over = [], threading.Event()

    def count():
        while not is_over.wait(0.05):
            counts.append(postgresql.our_connections())

    with ThreadPoolExecutor(1) as pool:
        counting = pool.submit(count)
        try:
            yield counts
        finally:
            is_over.set()
        counting.result()


def test_32_workers_hold_two_connections_and_fall_silent(site, site_postgresql, site_redis):
    site = site.but(
        DATABASES={"default": {**site_postgresql.database, "CONN_MAX_AGE": 600}},
        RATELIMIT={"TIMEOUT": 2},  # So many workers may starve a small machine's Redis.
    )
    site.import_rules(rule("100000/month"))
    responses = []

    def flood(requests=640):
        clients = [server.client(headers=ann) for _ in range(32)]
        with ThreadPoolExecutor(32) as pool:
            shares = pool.map(
                lambda c: [c.get("/limited/orders/") for _ in range(requests // 32)], clients
            )
            responses.extend(each for share in shares for each in share)
        return len({response.headers["X-Worker"] for response in responses})

    def commands():
        return site_redis.client.info("stats")["total_commands_processed"]

    with Crowd(site, WSGI, "--preload") as server:
        ann = {"Authorization": f"Token {server.client().get('/sign-up/ann/').json()['token']}"}
        wait_until(lambda: flood() == 32, seconds=90)  # They all start together.
        assert all("RateLimit" in response.headers for response in responses)
        wait_until(lambda: site_postgresql.our_connections() == 2)
        with our_connections(site_postgresql) as counts:
            flood()
        assert max(counts) == 2

        site.shell("Limit.objects.update(rate='200000/month')")
        flood()
        site_redis.kill()
        ends = time.monotonic() + 6
        while time.monotonic() < ends:
            flood(64)
        site_redis.start()
        flood()
        last_request = time.time()
        assert tally(responses) == {200: len(responses)}
        wait_until(lambda: saved(site_postgresql) == len(responses))

        sleep_until(last_request + 30)
        before = commands()
        with our_connections(site_postgresql) as counts:
            time.sleep(3)
        assert (max(counts), commands() - before) == (0, 1)  # That one is the test's own.
        others = "pg_stat_activity WHERE client_port > 0 AND query NOT LIKE '%pg_stat_activity%'"
        ((quiet,),) = site_postgresql.query(f"SELECT min(now() - query_start) FROM {others}")
        assert quiet.total_seconds() > 30

        site_postgresql.query("UPDATE ratelimit_app_limit SET rate = '300000/month'")
        assert limits_seen([server.client(headers=ann)], "/limited/orders/") == ["300000"]
        assert "Traceback" not in server.output()


@pytest.mark.parametrize("end", ["killed", "frozen in a save"])
def test_another_takes_over_within_15_seconds(site, site_postgresql, end):
    site.import_rules(RULE)
    address = f"host=127.0.0.1 port={site_postgresql.port} user=postgres"
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    # The first server's worker is the keeper, and only the second gets the traffic.
    with OneWorker(site) as first, Gunicorn(site) as server:
        keeper = psutil.Process(first.process.pid)
        with Audit(server) as audit:
            wait_until(lambda: saved(site_postgresql))
            with psycopg.connect(address) as locker:
                locker.execute("SELECT * FROM ratelimit_app_usage FOR UPDATE")
                first.client().get("/open/")
                wait_until(lambda: site_postgresql.query(waiting) == [(1,)])
                keeper.suspend()  # Its transaction holds the rows of today's usage.
            with frozen(keeper):
                if end == "killed":
                    keeper.kill()
                admitted = audit.admitted.total()
                wait_until(lambda: saved(site_postgresql) > admitted, seconds=15)
            audit.go_on()
        audit.check(site_postgresql)


def test_figures_arrive_within_two_seconds(site, site_postgresql):
    site.import_rules(rule("100/month"))
    with Gunicorn(site) as server:
        for client in server.client_per_worker(headers=ANN) * 3:
            client.get(PATH)
        time.sleep(2)
        assert saved(site_postgresql) == 6


def test_in_an_outage_edits_arrive_and_a_quota_follows_the_ledger(
    site, site_postgresql, site_redis
):
    site.import_rules(rule("50/month"))
    with FourWorkers(site, WSGI, "--preload", "--threads", "2", "--keep-alive", "60") as server:
        workers = server.client_per_worker(headers=ANN)
        site_redis.kill()
        assert tally(client.get(PATH) for client in workers * 10) == {200: 40}
        edited = site.shell("Limit.objects.update(rate='40/month')")
        wait_until(lambda: saved(site_postgresql) == 40, seconds=10)
        everyone_has_saved = time.time()
        while time.time() < max(edited, everyone_has_saved) + 8:
            for client in workers:
                client.get("/open/")
            time.sleep(0.5)
        last = [client.get(PATH) for client in workers]
        assert {(each.status_code, each.headers["X-RateLimit-Limit"]) for each in last} == {
            (429, "40")
        }


def test_silent_connections_are_replaced_in_a_single_worker(site, site_postgresql):
    site.import_rules(rule("100/month", by_tier={"pro": "900/month"}), tiers=[{"name": "pro"}])
    site.shell("Tier.objects.get().users.add(User.objects.create(pk=1))")
    with SlowProxy(site_postgresql.port, delay=0) as proxy:
        database = {**site_postgresql.database, "PORT": proxy.port}
        with OneWorker(site.but(DATABASES={"default": database})) as server:
            wait_until(lambda: site_postgresql.our_connections() == 2)
            proxy.silence_open_connections()
            site.shell("Limit.objects.filter(tier='pro').update(rate='800/month')")
            seen = []
            wait_until(
                lambda: seen.extend(limits_seen([server.client(headers=ANN)])) or seen[-1] == "800"
            )
            wait_until(lambda: saved(site_postgresql) == len(seen))


def test_a_paused_process_still_looks_callers_up(site):
    site.import_rules(rule("100/hour", by_tier={"pro": "900/hour"}), tiers=[{"name": "pro"}])
    site.shell("Tier.objects.get().users.add(User.objects.create(pk=1))")
    with OneWorker(site) as server:
        client = server.client(headers=ANN)
        with frozen(psutil.Process(server.process.pid)):
            time.sleep(4)
            site.shell("Limit.objects.filter(tier='pro').update(rate='800/hour')")
        assert limits_seen([client]) == ["800"]


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_without_threads_a_process_that_is_killed_has_billed_all(site, site_redis, server_class):
    site = site.but(
        RATELIMIT=BY_HEADER | {"THREADS": False}, ROOT_URLCONF="tests.deployment.site.billing"
    )
    site.import_rules(rule("50/month"))
    with server_class(site) as server:
        workers = server.client_per_worker(headers=ANN)
        assert tally(client.get(PATH) for client in workers * 15) == {200: 30}
        assert billed(site) == {"1": 30}
        site_redis.client.flushall()
        sleep_until(site.shell("Limit.objects.update(rate='55/month')") + 1)
        assert tally(client.get(PATH) for client in workers * 15) == {200: 25, 429: 5}
        if server_class is Gunicorn:
            wait_until(lambda: workers[0].get("/threads/").json() == [])
    assert (billed(site), site.stats()) == ({"1": 55}, (55, 5))


@pytest.mark.parametrize("redis_is_up", [True, False])
def test_uvicorn_serves_on_and_loses_nothing_silently_when_it_stops_without_the_database(
    site, site_postgresql, site_redis, redis_is_up
):
    site.import_rules(rule("50/month"))
    with OneWorker(site) as server:
        client = server.client(headers=ANN)
        client.get(PATH)
        wait_until(lambda: saved(site_postgresql) == 1)
        time.sleep(1)  # For the worker to hear of that.
        with site_postgresql.frozen():
            if not redis_is_up:
                site_redis.kill()
            assert tally(client.get(PATH) for _ in range(5)) == {200: 5}
            server.process.terminate()
            assert client.get("/open/").status_code == 200
            server.process.wait(30)
    lost = sum(
        map(int, re.findall(r"Not saved to the ledger: 'user:1' used (\d+)", server.output()))
    )
    assert (billed(site), lost) == (({"1": 6}, 0) if redis_is_up else ({"1": 1}, 5))


def test_workers_that_are_forked_after_a_request_save_in_the_background(site, site_redis):
    site.import_rules(rule("500/month"))
    with GunicornWith(site, "tests.deployment.site.warmed_up:application", "--preload") as server:
        assert "ratelimit-exchange" in server.client().get("/threads/").json()
        assert tally(server.flood(PATH, 40, 2, headers=ANN)) == {200: 40}
        wait_until(lambda: billed(site) == {"1": 40})


def test_two_sites_with_one_prefix_stay_apart(site, migrated_database):
    other = site.but(
        DATABASES=sqlite_databases(shutil.copy(migrated_database, site.folder / "other"))
    )
    site.import_rules(rule("50/month", name="one"))
    other.import_rules(rule("70/month", name="two"))
    with Gunicorn(site) as first, Gunicorn(other) as second:
        for _ in range(3):
            assert set(limits_seen(first.client_per_worker(headers=ANN))) == {"50"}
            assert set(limits_seen(second.client_per_worker(headers={"X-User": "2"}))) == {"70"}
            time.sleep(0.5)
        wait_until(lambda: (billed(site), billed(other)) == ({"1": 6}, {"2": 6}))


def test_the_memory_store_says_that_each_process_counts_by_itself(site, site_postgresql):
    site = site.but(RATELIMIT=BY_HEADER | {"STORE": "memory"})
    site.import_rules(rule("20/month"))
    with OneWorker(site) as server:
        assert tally(server.flood(PATH, 30, 2, headers=ANN)) == {200: 20, 429: 10}
        wait_until(lambda: saved(site_postgresql) == 20)
        sleep_until(site.shell("Limit.objects.update(rate='25/month')") + 1)
        assert limits_seen([server.client(headers=ANN)]) == ["25"]
        assert server.output().count("each process counts by itself") == 1


def test_a_worker_that_starts_and_is_killed_while_the_database_is_down_has_billed(
    site, site_postgresql, site_redis
):
    site.import_rules(rule("50/month"))
    site_postgresql.stop()
    with OneWorker(site) as server:
        assert tally(server.flood(PATH, 10, 1, headers=ANN)) == {200: 10}
        time.sleep(2)
    site_postgresql.start()
    assert billed(site) == {"1": 10}
