"""Rules that prefetch, on real servers with several workers."""

import csv
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deployment.edge import EdgeService, Service, call, described
from tests.deployment.responses import tally
from tests.deployment.sites import rule, sleep_until
from tests.deployment.test_services import FastAPI, Flask
from tests.deployment.web_servers import Gunicorn, Uvicorn
from tests.helpers import decisions_in
from tests.servers import RedisCluster, wait_until

PATH = "/limited/sync/"


def flood(server, times, path=PATH, **options):
    def send(_):
        client = server.client(**options)
        return [client.get(path) for _ in range(times // 4)]

    with ThreadPoolExecutor(4) as pool:
        return tally(response for own in pool.map(send, range(4)) for response in own)


def stocks_taken(*servers):
    """Only a stock writes to a list."""
    return sum(
        s.client.info("commandstats").get("cmdstat_lpush", {}).get("calls", 0) for s in servers
    )


def left(site):
    code = "from ratelimit_app.api import Limiter; print(Limiter(rule='api').peek().remaining)"
    return int(site.manage("shell", "-v0", "-c", code))


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_the_limit_the_totals_and_the_ledger_are_exact(on_postgresql, site_redis, server_class):
    site = on_postgresql
    site.import_rules(rule("600/month", prefetch=True, key=["user"]))
    with server_class(site) as server:
        client = server.client()
        client.get("/sign-up/ada/")
        counts = flood(server, 680, cookies=client.cookies)
        time.sleep(1.5)
        counts += flood(server, 80, cookies=client.cookies)
        assert (counts, stocks_taken(site_redis) > 0) == ({200: 600, 429: 160}, True)
        wait_until(lambda: site.stats() == (600, 160))
    rows = csv.DictReader(site.manage("ratelimit", "usage").splitlines())
    assert sum(int(row["used"]) for row in rows) == 600


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn, Flask, FastAPI])
def test_what_is_not_used_goes_back_at_exit(site, site_redis, server_class):
    site.import_rules(rule("100000/month", prefetch=True, key=["global"]))
    with server_class(site if server_class in (Gunicorn, Uvicorn) else Service(site)) as server:
        assert flood(server, 200) == {200: 200}
        server.stop()
    assert (left(site), stocks_taken(site_redis) > 0) == (99800, True)


def test_the_edge_and_code_prefetch_too(site, site_redis):
    site.import_rules(
        rule("300/month", name="edge", prefetch=True, edge=True),
        rule("100000/month", prefetch=True, key=["global"]),
    )
    with EdgeService(site) as service:
        ask = service.stub()
        answers = [ask(call(described())) for _ in range(320)]
    assert sum(each.overall_code == each.OK for each in answers) == 300
    assert (at_edge := stocks_taken(site_redis)) > 0
    site.shell("""
        from ratelimit_app.api import Limiter
        limiter = Limiter(rule="api")
        assert all(limiter.spend() for _ in range(500))
    """)
    assert (left(site), stocks_taken(site_redis) > at_edge) == (99500, True)


def test_a_deny_and_an_edit_reach_a_client_that_has_a_stock(site):
    site.import_rules(rule("100000/month", prefetch=True, key=["ip"]))
    with Gunicorn(site) as server, ThreadPoolExecutor(1) as pool:
        for code, status in [
            ("Limit.objects.update(rate='50/month')", 429),
            ("AccessEntry.objects.create(network='127.0.0.1')", 403),
        ]:
            edit = pool.submit(site.shell, code)
            while not edit.done():
                flood(server, 80)
            sleep_until(edit.result() + 1)
            wait_until(lambda status=status: flood(server, 40) == {status: 40}, 5)


def test_a_global_rule_beside_one_by_address_on_a_cluster(site):
    with RedisCluster() as cluster:
        own = site.settings.get("RATELIMIT", {}) | {"TIMEOUT": 5}
        site = site.but(RATELIMIT=own | {"CLUSTER_URL": cluster.nodes[0].url})
        everyone = rule("100000/month", key=["global"])
        site.import_rules(everyone, rule("100/month", name="each", key=["ip"]))
        advice = """
            from ratelimit_app.admin.summary import summary
            from ratelimit_app.admin_base.parsing import read
            print("tick “Prefetch”" in summary(read(Rule.objects.get(name="api"))))
        """
        assert site.manage("shell", "-v0", "-c", textwrap.dedent(advice)).strip() == "True"
        site.import_rules(everyone | {"prefetch": True})
        assert site.manage("shell", "-v0", "-c", textwrap.dedent(advice)).strip() == "False"
        with Gunicorn(site) as server:
            for address in ("127.0.0.2", "127.0.0.3"):
                assert flood(server, 160, address=address) == {200: 100, 429: 60}
            wait_until(lambda: left(site) == 99800)
        assert stocks_taken(*cluster.nodes) > 0


@pytest.mark.parametrize("path", ["/limited/orders/", "/stocked/"], ids=["throttle", "decorator"])
def test_without_the_middleware(site, site_redis, path):
    site = site.but(
        ROOT_URLCONF="tests.deployment.site.stocked",
        MIDDLEWARE=["tests.deployment.site.middleware.name_the_worker"],
        SILENCED_SYSTEM_CHECKS=["admin.E408", "admin.E409", "admin.E410"],
    )
    site.import_rules(rule("600/month", prefetch=True, key=["global"]))
    with Gunicorn(site) as server:
        admitted = flood(server, 400, path)[200]
        assert admitted == 400
        assert stocks_taken(site_redis)
        time.sleep(1.5)  # What is left of the stocks goes back.
        assert flood(server, 400, path)[200] in range(150, 201)


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn, Flask])
def test_every_process_learns_of_a_client_that_has_failed_too_often(site, site_redis, server_class):
    scanners = {"key": ["ip"], "count": ["404"], "paths": ["/**"], "exclude": ["/open/"]}
    site.import_rules(rule("5/hour", prefetch=True, **scanners))
    with server_class(Service(site) if server_class is Flask else site) as server:
        assert tally(server.flood(PATH, 40, 4)) == {200: 40}
        time.sleep(1)
        assert decisions_in(site_redis, lambda: server.flood(PATH, 40, 4)) == 0
        client = server.client()
        assert [client.get("/missing").status_code for _ in range(5)] == [404] * 5
        time.sleep(1)
        assert tally(server.flood(PATH, 40, 4)) == {429: 40}
    with Gunicorn(site) as server:
        assert tally(server.flood(PATH, 8, 4)) == {429: 8}
