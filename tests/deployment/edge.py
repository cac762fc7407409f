"""The rate limit service, and a real Envoy that runs the docs' configuration."""

import json
import os
import re
import sys
import sysconfig
import textwrap
from base64 import urlsafe_b64encode
from pathlib import Path

import grpc
from envoy.service.ratelimit.v3 import rls_pb2, rls_pb2_grpc

from tests.deployment.sites import REPOSITORY
from tests.deployment.web_servers import WebServer
from tests.servers import listening, wait_until

JWT_KEY = b"only-for-tests-and-long-enough-for-hs256"
JWT_ISSUER = "https://auth.example.com"


class Service:
    """Stands in for a site. All that a service is given is where Redis is."""

    def __init__(self, site):
        self.folder = site.folder
        url = site.settings["CACHES"]["default"]["LOCATION"]
        self.environment = {"PATH": os.environ["PATH"], "PYTHONPATH": REPOSITORY, "REDIS_URL": url}


class EdgeService(WebServer):
    def __init__(self, site, *options):
        super().__init__(Service(site))
        self.options = options

    def command(self):
        url = self.site.environment["REDIS_URL"]
        own = ("--redis-url", url, "--port", str(self.port), "--timeout", "0.8", *self.options)
        return [sys.executable, "-m", "ratelimit_app.envoy", *map(str, own)]

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, "the service has exited"
            return "Listening at" in self.output()

        wait_until(is_ready, seconds=60)

    def channel(self, credentials=None):
        target, options = f"127.0.0.1:{self.port}", [("grpc.enable_http_proxy", 0)]
        return self.clients.enter_context(
            grpc.secure_channel(target, credentials, options)
            if credentials
            else grpc.insecure_channel(target, options)
        )

    def stub(self, credentials=None):
        return rls_pb2_grpc.RateLimitServiceStub(self.channel(credentials)).ShouldRateLimit


def described(path="/limited/", **more):
    return {"path": path, "method": "GET", "remote_address": "192.0.2.1", **more}


def call(*descriptors, hits=0):
    return rls_pb2.RateLimitRequest(
        domain="site",
        descriptors=[
            {"entries": [{"key": key, "value": value} for key, value in each.items()]}
            for each in descriptors
        ],
        hits_addend=hits,
    )


def route_for_tokens():
    return re.search(r"(?s)```yaml\n(- match.*?)```", (REPOSITORY / "docs/edge.md").read_text())[1]


class Envoy(WebServer):
    def __init__(self, upstream, *services, has_jwts=True, routes=""):
        super().__init__(upstream.site)
        text = (REPOSITORY / "docs/envoy.yaml").read_text()
        last = re.search(r"( *)- match: { prefix: / }\n *route:", text)
        text = text.replace(last[0], textwrap.indent(routes, last[1]) + last[0])
        line = re.search(r".*port_value: 8081.*\n", text)[0]
        text = text.replace(line, "".join(line.replace("8081", str(s.port)) for s in services))
        for usual, port in ((10000, self.port), (8000, upstream.port)):
            text = text.replace(f"port_value: {usual} ", f"port_value: {port} ")
        if not has_jwts:
            text = re.sub(r"(?s)- name: envoy.filters.http.jwt_authn.*?(?=- name: envoy)", "", text)
        self.configuration = self.site.folder / f"envoy-{self.port}.yaml"
        self.configuration.write_text(text)
        key = {"kty": "oct", "alg": "HS256", "k": urlsafe_b64encode(JWT_KEY).decode().rstrip("=")}
        if has_jwts:
            (self.site.folder / "jwks.json").write_text(json.dumps({"keys": [key]}))

    def command(self):
        options = ["--disable-hot-restart", "--concurrency", "1", "--log-level", "warn"]
        return [Path(sysconfig.get_path("scripts"), "envoy"), "-c", self.configuration, *options]

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, "Envoy has exited"
            return listening(self.port)

        wait_until(is_ready, seconds=60)
