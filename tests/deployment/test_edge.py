"""Edge rules, through a real Envoy and over gRPC."""

import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
import jwt
import pytest
from envoy.service.ratelimit.v3.rls_pb2 import RateLimitResponse
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deployment.edge import (
    JWT_ISSUER,
    JWT_KEY,
    EdgeService,
    Envoy,
    Service,
    call,
    described,
    route_for_tokens,
)
from tests.deployment.responses import limits_seen, statuses, tally
from tests.deployment.sites import redis_caches, rule, run, sleep_until
from tests.deployment.test_services import Flask
from tests.deployment.web_servers import Gunicorn
from tests.servers import RedisServer, SentinelServer, free_port, wait_until

OK, OVER = RateLimitResponse.OK, RateLimitResponse.OVER_LIMIT


def bearer(user, tier, key=JWT_KEY):
    token = jwt.encode({"iss": JWT_ISSUER, "sub": user, "tier": tier}, key)
    return {"Authorization": f"Bearer {token}"}


def raw_status(envoy, head):
    with socket.create_connection(("127.0.0.1", envoy.port)) as connection:
        connection.sendall(head + b"\r\nHost: 127.0.0.1\r\n\r\n")
        return int(connection.recv(100).split()[1])


@pytest.mark.parametrize("in_front_of", ["django", "flask"])
def test_two_services_are_exact_and_a_request_pays_once(site, in_front_of):
    site.import_rules(
        rule("100/day", key=["ip"], edge=True), rule("1000/day", name="inner", key=["global"])
    )
    upstream = Gunicorn(site) if in_front_of == "django" else Flask(Service(site))
    with upstream, EdgeService(site) as one, EdgeService(site, "--name", "other") as other:
        with Envoy(upstream, one, other, has_jwts=False) as envoy:
            first = envoy.client().get("/limited/sync/")
            with ThreadPoolExecutor(8) as pool:
                rest = pool.map(lambda _: envoy.client().get("/limited/sync/"), range(299))
            assert tally([first, *rest]) == {200: 100, 429: 200}
            refusal = envoy.client().get("/limited/sync/")
        # The upstream does not enforce the edge's rule.
        assert upstream.client().get("/limited/sync/").headers["X-RateLimit-Remaining"] == "899"
        for service in (one, other, upstream):
            service.stop()
        assert one.process.returncode == 0
    assert first.headers["X-RateLimit-Remaining"] == "99"
    assert [item.split(";t=")[0] for item in first.headers.get_list("RateLimit")] == [
        '"inner";r=999',
        '"api";r=99',
    ]
    assert refusal.headers["Content-Type"] == "application/problem+json"
    assert int(refusal.headers["Retry-After"]) == refusal.json()["retry_after"] > 0
    with Gunicorn(site):
        wait_until(lambda: site.stats() == (100, 201))
    code = "print(*sorted({row.route for row in Count.objects.filter(rule='')}))"
    assert site.manage("shell", "-v0", "-c", code).startswith("(edge) ")
    assert "(other)" in site.manage("shell", "-v0", "-c", code)


def test_callers_lists_edits_and_faults(site, site_redis):
    site.import_rules(
        rule("2/hour", by_tier={"pro": "4/hour"}, edge=True, paths=["/limited/sync/", "/public/"]),
        rule("1/hour", name="trial", edge=True, mode="shadow"),
        rule("9/hour", name="strict", edge=True, paths=["/limited/async/"], on_outage="deny"),
        rule("1/hour", name="keyed", edge=True, paths=["/open/"], key=["header:X-Api-Key"]),
        tiers=[{"name": "pro"}],
    )
    site.shell("User.objects.create(pk=7, username='ada'); User.objects.create(pk=9, username='e')")
    with Gunicorn(site) as django, EdgeService(site) as service, Envoy(django, service) as envoy:

        def admitted(address, headers=None, path="/limited/sync/"):
            client = envoy.client(address, headers=headers)
            return tally(client.get(path) for _ in range(6))[200]

        assert admitted("127.0.0.2", bearer("7", "pro")) == 4
        assert admitted("127.0.0.3", bearer("7", "pro")) == 0
        assert admitted("127.0.0.2", bearer("8", "unknown")) == 2
        forged = {"user": "5", "tier": "pro", "X-Forwarded-For": "192.0.2.5"}
        assert admitted("127.0.0.2", forged | bearer("5", "pro", key=b"x" * 40)) == 2
        assert admitted("127.0.0.2") == 0
        assert [admitted("127.0.0.2", {"X-Api-Key": key}, "/open/") for key in "aab"] == [1, 0, 1]
        assert raw_status(envoy, b"GET /open/ HTTP/1.1\r\nX-Api-Key: \xff") in (200, 429)
        assert raw_status(envoy, b"GET /open/ HTTP/1.1\r\nX-Api-Key: \xff") == 429
        assert "RateLimit" not in envoy.client("127.0.0.4").get("/public/").headers

        site.manage("ratelimit", "reset", "--user", "ada")
        code = """
            Limit.objects.filter(tier="pro").update(rate="5/hour")
            AccessEntry.objects.create(network="127.0.0.5")
            AccessEntry.objects.create(user_id=9)
            AccessEntry.objects.create(network="127.0.0.6", action="allow")
        """
        sleep_until(site.shell(code) + 1)
        wait_until(lambda: limits_seen([envoy.client(headers=bearer("1", "pro"))]) == ["5"], 5)
        assert admitted("127.0.0.2", bearer("7", "pro")) == 5
        wait_until(lambda: admitted("127.0.0.6") == 6, 5)
        denied = [envoy.client("127.0.0.5"), envoy.client(headers=bearer("9", "pro"))]
        assert statuses(client.get("/me/") for client in denied) == [403, 403]

        site_redis.kill()
        assert admitted("127.0.0.7") == 2
        assert envoy.client().get("/limited/async/").status_code == 503
        service.kill()
        assert admitted("127.0.0.7") == 6


def test_descriptors(site):
    site.import_rules(
        rule("10/hour", edge=True, exclude=["/limited/free/**"], lockout=["1h"]),
        rule("1/hour", name="host", edge=True, paths=["/h/"], hosts=["a.example"]),
        rule("1/hour", name="account", edge=True, paths=["/q/"], key=["query:a"]),
        rule("1/hour", name="django-only", paths=["/other/"]),
    )
    with EdgeService(site) as service:
        ask = service.stub()

        def left(*descriptors, **options):
            answer = ask(call(*descriptors, **options))
            assert [each.code for each in answer.statuses] == [answer.overall_code] * len(
                descriptors
            )
            headers = {each.key: each.value for each in answer.response_headers_to_add}
            return answer.overall_code, headers.get("X-RateLimit-Remaining")

        spellings = [
            "/limited?a=/b",
            "/%6cimited%2Fx",
            "//limited/",
            "/a/../limited;x/",
            "/limited#",
        ]
        spellings += ["/limited/free/../x", "/limited/x/../free/"]
        for number, path in enumerate(spellings, 1):
            assert left(described(path)) == (OK, str(10 - number)), path
        for path in ("/limited/free/", "/x?/limited/", "/%256cimited/", "/other/", "/h/"):
            assert left(described(path)) == (OK, None), path
        assert left(described("/h/", host="A.example:443")) == (OK, "0")

        queries = ("a=1", "a=1&a=2", "a=2&a=1", "a=2")
        assert [left(described(f"/q/?{each}"))[0] for each in queries] == [OK, OVER, OVER, OK]

        ada = described(user="7")
        assert left(ada, hits=4) == (OK, "6")
        assert left(described(), {"user": "7", "generic_key": "x"}) == (OK, "5")
        assert left(ada, hits=2**32 - 1)[0] == OVER
        assert left(ada, described("/h/", host="a.example"))[0] == OVER
        only_looks = call(ada)
        only_looks.descriptors[0].hits_addend.value = 0
        assert ask(only_looks).overall_code == OK
        assert left(ada) == (OK, "4")

        assert left({"generic_key": "x"}) == left() == (OK, None)
        for odd, cause in [
            (call(described("/" + "x" * 300_000)), "over 256 KiB"),
            (call(*[described()] * 33), "over 32 descriptors"),
        ]:
            answer = ask(odd)
            assert answer.overall_code == OVER
            assert cause in json.loads(answer.raw_body)["detail"]
        assert left(described(remote_address="?" * 9000, method="\0")) == (OK, "9")
        assert service.output().count("'generic_key', which is unknown") == 1
        assert "Traceback" not in service.output()


def test_a_route_with_rate_limits_of_its_own_still_has_the_edge_rules(site):
    site.import_rules(rule("2/hour", edge=True))
    route = """\
- match: { prefix: /limited/ }
  route:
    cluster: site
    rate_limits: [{ actions: [{ generic_key: { descriptor_value: theirs } }] }]
"""
    with (
        Gunicorn(site) as django,
        EdgeService(site) as service,
        Envoy(django, service, has_jwts=False, routes=route) as envoy,
    ):
        assert statuses(envoy.client().get("/limited/sync/") for _ in "abc") == [200, 200, 429]


class Model(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("X-Tokens-Used", "600")
        self.send_header("X-Tokens-Unused", "100")
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def model(site):
    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever).start()
        yield SimpleNamespace(site=site, port=server.server_port)
        server.shutdown()


def remaining(answer):
    headers = {each.key: each.value for each in answer.response_headers_to_add}
    return int(headers["X-RateLimit-Remaining"])


@pytest.mark.parametrize(("reserved", "lefts"), [(0, [400, 0]), (700, [400])])
def test_tokens_are_settled_after_the_response(site, model, reserved, lefts):
    site.import_rules(rule("1000/month", edge=True, paths=["/v1/**"], key=["ip"]))
    route = route_for_tokens()
    if reserved:
        route = route.replace("number: 0", f"number: {reserved}")
        route = route.replace('used)%"', 'unused)%", is_negative_hits: true')
    with EdgeService(site) as service:
        ask, look = service.stub(), call(described("/v1/chat", remote_address="127.0.0.1"))
        look.descriptors[0].hits_addend.value = 0
        with Envoy(model, service, has_jwts=False, routes=route) as envoy:
            for left in lefts:
                assert envoy.client().get("/v1/chat").status_code == 200
                wait_until(lambda left=left: remaining(ask(look)) == left)
            assert statuses(envoy.client().get("/v1/chat") for _ in range(9)) == [429] * 9
            assert envoy.client("127.0.0.2").get("/v1/chat").status_code == 200
        assert "unknown" not in service.output()


def test_a_report_is_no_request(site):
    site.import_rules(rule("1000/month", edge=True, key=["ip"], lockout=["1h"]))
    with EdgeService(site) as service:
        ask, report = service.stub(), described(settle="x")
        assert remaining(ask(call(described(), report, report, hits=300))) == 400
        assert [ask(call(report, hits=600)).overall_code for _ in range(3)] == [OK] * 3
        assert ask(call(described())).overall_code == OVER
        service.stop()
    with Gunicorn(site):
        wait_until(lambda: site.stats() == (1, 1))


@pytest.fixture
def certificates(tmp_path):
    make = "openssl req -x509 -nodes -newkey rsa:2048 -addext subjectAltName=IP:127.0.0.1"
    for name in ("service", "envoy", "stranger"):
        files = ("-keyout", f"{name}.key", "-out", f"{name}.pem")
        run(*make.split(), "-subj", f"/CN={name}", *files, cwd=tmp_path)
    return lambda name: (tmp_path / name).read_bytes()


def test_tls_health_and_loopback(site, certificates):
    def signed_as(name):
        own = (certificates(f"{name}.key"), certificates(f"{name}.pem")) if name else ()
        return grpc.ssl_channel_credentials(certificates("service.pem"), *own)

    options = "--tls-cert service.pem --tls-key service.key --tls-client-ca envoy.pem"
    with EdgeService(site, *options.split()) as service:
        assert "Listening at 127.0.0.1:" in service.output()
        assert service.stub(signed_as("envoy"))(call(described())).overall_code == OK
        for credentials in (None, signed_as(None), signed_as("stranger")):
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                service.stub(credentials)(call(described()))
        health = health_pb2_grpc.HealthStub(service.channel(signed_as("envoy")))
        states = health.Watch(health_pb2.HealthCheckRequest())
        assert next(states).status == health_pb2.HealthCheckResponse.SERVING
        service.process.terminate()
        assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
        states.cancel()
        assert service.process.wait(timeout=30) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--redis-url localhost", "redis://"),
        ("--redis-url redis://127.0.0.1:1 --tls-client-ca ca.pem", "needs both"),
        ("--redis-url redis://127.0.0.1:1 --tls-cert no.pem --tls-key no.key", "no.key"),
        ("--redis-url redis://main --sentinel somewhere", "HOST:PORT"),
    ],
)
def test_a_wrong_option_is_named(options, cause):
    command = [sys.executable, "-m", "ratelimit_app.envoy", "--port", "0", *options.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_sentinel_through_a_failover(site):
    with ExitStack() as stack:
        primary = stack.enter_context(RedisServer("--repl-diskless-sync-delay", 0))
        replica = stack.enter_context(RedisServer("--replicaof", "127.0.0.1", primary.port))
        wait_until(lambda: replica.client.info()["master_link_status"] == "up")
        sentinel = stack.enter_context(SentinelServer(primary))
        wait_until(sentinel.knows_replica)
        site.but(CACHES=redis_caches(primary.url)).import_rules(rule("3/hour", edge=True))
        options = [f"--sentinel=127.0.0.1:{port}" for port in (free_port(), sentinel.port)]
        named = site.but(CACHES=redis_caches("redis://main/0"))
        ask = stack.enter_context(EdgeService(named, *options)).stub()

        assert [ask(call(described())).overall_code for _ in range(2)] == [OK, OK]
        primary.client.wait(1, 5000)
        primary.kill()
        wait_until(lambda: sentinel.has_promoted(replica), seconds=30)
        users = (described(user=str(number)) for number in range(1, 10_000))

        def is_counted_in_redis():
            ask(call(user := next(users)))
            return replica.client.keys(f"rl:{{u{user['user']}}}*")

        wait_until(is_counted_in_redis, seconds=30)
        assert [ask(call(described())).overall_code for _ in range(2)] == [OK, OVER]
