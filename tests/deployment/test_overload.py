"""Real floods on real servers. How well they are borne is measured by the benchmarks."""

import json
from contextlib import ExitStack

import pytest

from tests.deployment import open_loop
from tests.deployment.edge import Service
from tests.deployment.open_loop import Stream
from tests.deployment.sites import rule
from tests.deployment.test_services import FastAPI, Flask
from tests.deployment.web_servers import (
    Gunicorn,
    GunicornOnUnixSocket,
    Nginx,
    Uvicorn,
    UvicornWithEarlyRefusals,
)
from tests.servers import wait_until

SHEDS = {"name": "overload", "paths": ["/limited/**"], "shed_load": True}
TOKENS = {"DEFAULT_AUTHENTICATION_CLASSES": ["rest_framework.authentication.TokenAuthentication"]}


def assert_only_anonymous_is_shed(server, path, pro, rate):
    streams = [Stream("anonymous", rate, 0, 6, path), Stream("pro", 1, 0, 6, path, pro)]
    answers = open_loop.send(server.port, streams, give_up_after=60)
    seen = {(each.name, each.status) for each in answers}
    assert seen == {("anonymous", 200), ("anonymous", 503), ("pro", 200)}
    assert len({each.retry_after for each in answers if each.status == 503}) > 3


@pytest.mark.parametrize(
    "server_class", [Gunicorn, GunicornOnUnixSocket, Uvicorn, UvicornWithEarlyRefusals]
)
def test_a_flood_is_shed_without_redis_and_raises_an_alert(site, site_redis, server_class):
    is_proxied = server_class is GunicornOnUnixSocket
    site = site.but(RATELIMIT={"TRUSTED_PROXIES": int(is_proxied)}, REST_FRAMEWORK=TOKENS)
    site.import_rules(SHEDS)
    site_redis.kill()
    server = server_class(site)
    server.threads = server.workers = 1
    with ExitStack() as servers:
        servers.enter_context(server)
        server = servers.enter_context(Nginx(server)) if is_proxied else server
        token = server.client().get("/sign-up/ada/").json()["token"]
        is_asgi = issubclass(server_class, Uvicorn)
        path = "/limited/scarce/?seconds=0.4" if is_asgi else "/limited/waiting/"
        assert_only_anonymous_is_shed(server, path, {"Authorization": f"Token {token}"}, 40)
        code = "print(*Alert.objects.filter(kind='overload'))"
        alert = wait_until(lambda: site.manage("shell", "-v0", "-c", code).strip(), seconds=30)
    assert "Rule overload is refusing anonymous callers" in alert


@pytest.mark.parametrize("service_class", [Flask, FastAPI])
def test_other_services_shed_and_teach_rates(site, service_class):
    site.import_rules(rule("9/minute", shed_load=True), tiers=[{"name": "pro"}])
    with service_class(Service(site)) as service:
        assert_only_anonymous_is_shed(service, "/limited/scarce/", {"X-User": "7 pro"}, 40)
        service.stop()
    with Gunicorn(site):
        learnt = wait_until(
            lambda: json.loads(site.manage("ratelimit", "suggest", "api", "--json"))["tiers"], 60
        )
    assert learnt["pro"] == {"clients": 1, "rate": None}


def test_rates_are_learnt_across_workers(site):
    site = site.but(RATELIMIT={"TRUSTED_PROXIES": 1})
    site.import_rules(rule("2/hour"))
    with Gunicorn(site) as server:
        for client in server.client_per_worker() * 3:
            for number in range(100):
                client.get("/limited/sync/", headers={"X-Forwarded-For": f"192.0.2.{number}"})
        expected = {"tiers": {"anonymous": {"clients": 100, "rate": "10/hour"}}}
        ask = ("ratelimit", "suggest", "api", "--json")
        wait_until(lambda: json.loads(site.manage(*ask)) == expected, seconds=60)
