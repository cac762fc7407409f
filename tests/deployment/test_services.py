"""Flask and FastAPI under a Django site's rules."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimit_app.wsgi import RateLimitMiddleware
from tests.deployment.audit import billed, saved
from tests.deployment.edge import Service
from tests.deployment.responses import limits_seen, statuses, tally
from tests.deployment.sites import rule, sleep_until
from tests.deployment.web_servers import Gunicorn, WebServer
from tests.servers import wait_until

APPS = "tests.deployment.services"


class Flask(WebServer):
    def command(self):
        options = f"--bind 127.0.0.1:{self.port} --threads 8 --preload --no-control-socket"
        return [sys.executable, "-m", "gunicorn", f"{APPS}.flask_app:app", *options.split()]


class FastAPI(WebServer):
    def command(self):
        options = f"--port {self.port} --no-access-log --timeout-keep-alive 60"
        return [sys.executable, "-m", "uvicorn", f"{APPS}.fastapi_app:app", *options.split()]


each_service = pytest.mark.parametrize("service_class", [Flask, FastAPI])


def test_three_frameworks_share_one_limit_and_one_dashboard(site):
    site.import_rules(rule("100/day", key=["ip"]))
    with Gunicorn(site) as django, Flask(Service(site)) as flask, FastAPI(Service(site)) as fast:
        with ThreadPoolExecutor(3) as pool:
            floods = pool.map(lambda s: s.flood("/limited/sync/", 100, 8), (django, flask, fast))
            responses = [response for flood in floods for response in flood]
        assert tally(responses) == {200: 100, 429: 200}
        assert len({tuple(r.json()["violated-policies"]) for r in responses if r.is_error}) == 1
        for service in (flask, fast):
            assert service.client().get("/open/").json() == {"django": False}
            service.stop()
        wait_until(lambda: site.stats() == (100, 200))
    code = "print(*sorted({row.route for row in Count.objects.filter(rule='')}))"
    assert site.manage("shell", "-v0", "-c", code).strip().startswith("(fastapi) (flask)")


@each_service
def test_edits_a_flush_and_an_outage(site, site_redis, service_class):
    site.import_rules(rule("50/hour"), rule("1/s", name="odd", key=["route"]))
    site_redis.client.flushall()
    with Gunicorn(site) as django, service_class(Service(site)) as service:
        clients = [service.client()]
        wait_until(lambda: limits_seen(clients) == ["50"])
        sleep_until(site.shell("Limit.objects.filter(rule__name='api').update(rate='60/hour')") + 1)
        assert limits_seen(clients) == ["60"]

        site_redis.client.flushall()
        assert limits_seen(clients) == ["60"]
        wait_until(lambda: site_redis.client.exists("rl:{site}rules"))

        sleep_until(site.shell("AccessEntry.objects.create(network='127.0.0.2')") + 1)
        assert service.client("127.0.0.2").get("/open/").status_code == 403

        django.stop()
        site_redis.kill()
        assert tally(service.flood("/limited/sync/", 70, at_once=2)) == {200: 60, 429: 10}
        assert service.output().count("Rule 'odd' cannot be applied") == 1


@each_service
def test_a_services_requests_are_billed_and_its_quotas_outlast_redis(
    site, site_redis, service_class
):
    site = site.but(RATELIMIT={"KEYS": {"user": "tests.deployment.site.customers.WithBillingDays"}})
    site.import_rules(rule("20/month"))
    site.shell("User.objects.create(pk=7)")
    with Gunicorn(site) as django, service_class(Service(site)) as service:
        client = service.client(headers={"X-User": "7 none"})
        first = client.get("/limited/sync/")
        own = django.client(headers={"X-User": "7"}).get("/limited/sync/")
        renewals = [int(each.headers["X-RateLimit-Reset"]) for each in (first, own)]
        assert abs(renewals[0] - renewals[1]) < 30  # Both follow the user's billing day.
        assert tally(client.get("/limited/sync/") for _ in range(10)) == {200: 10}
        wait_until(lambda: billed(site) == {"7": 12})
        site_redis.client.flushall()
        assert tally(client.get("/limited/sync/") for _ in range(10)) == {200: 8, 429: 2}
        wait_until(lambda: billed(site) == {"7": 20})
    (month,) = json.loads(site.manage("ratelimit", "usage", "--json"))
    assert (month["kind"], month["since"][-2:], month["used"]) == ("user", "14", 20)


def test_a_service_wakes_a_site_that_is_idle(on_postgresql, site_postgresql, site_redis):
    site = on_postgresql.but(IDLE_SECONDS=2)
    site.import_rules(rule("20/month"))
    with Gunicorn(site):
        wait_until(lambda: site_redis.client.info()["blocked_clients"])
        wait_until(lambda: site_postgresql.our_connections() == 0)
        site_redis.client.flushall()
        with Flask(Service(site)) as service:
            wait_until(lambda: limits_seen([service.client()]) == ["20"])
            wait_until(lambda: site_postgresql.our_connections() == 0)
            service.client(headers={"X-User": "7 none"}).get("/limited/sync/")
            wait_until(lambda: saved(site_postgresql) == 1)


def test_a_site_publishes_at_its_first_request(site, site_redis):
    site.import_rules(rule("50/hour"))
    site_redis.client.flushall()
    with Gunicorn(site), Flask(Service(site)) as service:
        wait_until(lambda: limits_seen([service.client()]) == ["50"])


@each_service
def test_users_tiers_redirects_statuses_and_slots(site, service_class):
    site.import_rules(
        rule("2/hour", by_tier={"pro": "3/hour"}, paths=["/limited/sync/"]),
        rule("1/hour", name="breaker", paths=["/limited/broken/"], count=["5xx"]),
        rule("", name="slots", paths=["/limited/stream/"], limits=[{"concurrent": 1}]),
        tiers=[{"name": "pro"}],
    )
    with service_class(Service(site)) as service:
        for headers, admitted in [
            ({}, 2),
            ({"X-User": "7 pro"}, 3),
            ({"X-User": "8 unknown"}, 2),
            ({"X-User": "9"}, 0),
        ]:
            client = service.client(headers=headers, follow_redirects=True)
            seen = tally(client.get("/limited/sync") for _ in range(5))
            assert (seen[200], seen[429]) == (admitted, 5 - admitted)
        assert service.output().count("`identify` raised KeyError") == 1
        assert statuses(service.client().get("/limited/broken/") for _ in range(2)) == [500, 503]

        def status_of_stream():
            with service.client().stream("GET", "/limited/stream/") as response:
                return response.status_code

        with service.client().stream("GET", "/limited/stream/"):
            assert status_of_stream() == 429
        wait_until(lambda: status_of_stream() == 200, seconds=5)


@pytest.mark.parametrize("wrong", [{"timeout": "1"}, {"trusted_proxies": "10.0.0.0/8"}])
def test_a_wrong_argument_is_refused_at_once(site_redis, wrong):
    with pytest.raises(ValueError, match=repr(*wrong.values())):
        RateLimitMiddleware(None, site_redis.url, **wrong)
