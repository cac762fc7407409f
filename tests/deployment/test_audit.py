"""Through each fault, the ledger and the totals equal the responses that clients really got."""

import signal
import time
from types import SimpleNamespace

import pytest

from tests.deployment.audit import BALANCES, BY_HEADER, RULE, Audit, workers_of
from tests.deployment.slow_proxy import SlowProxy
from tests.deployment.web_servers import GunicornWith
from tests.servers import pgbouncer, wait_until

LONG_ENOUGH = 2  # For several batches.


class ThreeWorkers(GunicornWith):
    workers = 3

    def __init__(self, site, port):
        database = {**site.settings["DATABASES"]["default"], "PORT": port}
        site = site.but(RATELIMIT=BY_HEADER, DATABASES={"default": database})
        site.import_rules(RULE)
        site.but(RATELIMIT={}).shell(BALANCES)
        super().__init__(site, "django.core.wsgi:get_wsgi_application()", "--preload")


def redis_is_killed(rig):
    rig.redis.kill()
    time.sleep(LONG_ENOUGH)
    rig.redis.start()


def redis_is_frozen(rig):
    rig.redis.freeze()
    time.sleep(LONG_ENOUGH)
    rig.redis.thaw()


def redis_is_flushed(rig):
    for _ in range(6):
        time.sleep(0.35)
        rig.redis.client.flushall()


def the_database_is_killed_and_then_redis_flushed(rig):
    rig.postgresql.stop("immediate")
    time.sleep(LONG_ENOUGH)
    rig.redis.client.flushall()
    rig.postgresql.start()


def the_database_is_frozen(rig):
    with rig.postgresql.frozen():
        time.sleep(LONG_ENOUGH)


def the_database_is_read_only(rig):
    for setting in ("on", "off"):
        rig.postgresql.query(f"ALTER SYSTEM SET default_transaction_read_only = {setting}")
        rig.postgresql.query("SELECT pg_reload_conf()")
        time.sleep(LONG_ENOUGH * (setting == "on"))


def commit_replies_are_lost(rig):
    rig.proxy.loses_commit_replies = True
    wait_until(lambda: rig.proxy.lost_replies >= 3)
    rig.proxy.loses_commit_replies = False


def connections_go_silent(rig):
    rig.proxy.silence_open_connections()


def workers_are_replaced(rig):
    for _ in range(2):
        old = set(workers_of(rig.server))
        rig.server.process.send_signal(signal.SIGHUP)
        wait_until(lambda old=old: old.isdisjoint(workers_of(rig.server)), seconds=40)
        rig.audit.go_on()


FAULTS = [
    redis_is_killed,
    redis_is_frozen,
    redis_is_flushed,
    the_database_is_killed_and_then_redis_flushed,
    the_database_is_frozen,
    the_database_is_read_only,
    commit_replies_are_lost,
    connections_go_silent,
    workers_are_replaced,
]


@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_exact(on_postgresql, site_postgresql, site_redis, fault):
    with (
        SlowProxy(site_postgresql.port, delay=0) as proxy,
        ThreeWorkers(on_postgresql, proxy.port) as server,
    ):
        with Audit(server) as audit:
            rig = {"redis": site_redis, "postgresql": site_postgresql, "proxy": proxy}
            fault(SimpleNamespace(**rig, server=server, audit=audit))
            audit.go_on()
        audit.check(site_postgresql)
        audit.check_balances(site_postgresql)


def test_it_is_exact_through_pgbouncer_and_leaves_no_setting_there(on_postgresql, site_postgresql):
    with pgbouncer(site_postgresql) as port, ThreeWorkers(on_postgresql, port) as server:
        with Audit(server) as audit:
            audit.go_on(150)
        audit.check(site_postgresql)
        audit.check_balances(site_postgresql)
        show = "c = connection.cursor(); c.execute('SHOW lock_timeout'); print(*c.fetchone())"
        code = f"from django.db import connection; {show}"
        assert server.site.manage("shell", "-v0", "-c", code).strip() == "0"
