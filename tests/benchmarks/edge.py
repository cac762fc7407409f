"""The Envoy service: its speed, and what it spares the Django workers."""

import re
import statistics
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import cache

import psutil
from envoy.service.ratelimit.v3 import rls_pb2

from tests.benchmarks import site
from tests.benchmarks.timing import judge_at_least, report
from tests.deployment.edge import EdgeService, Envoy, call, described
from tests.deployment.sites import Site, redis_caches, rule, sqlite_databases
from tests.deployment.web_servers import Gunicorn

ROUNDS, CALLS, AT_ONCE = 9, 3000, 16


class EmptyService(EdgeService):
    def command(self):
        module = "tests.benchmarks.empty_service"
        return [sys.executable, "-m", module, *self.options, str(self.port)]


@cache
def prepared_site():
    databases = sqlite_databases(site.folder / "behind-envoy")
    served = Site(site.folder, DATABASES=databases, CACHES=redis_caches(site.redis.url))
    served.manage("migrate")
    return served


def calls_a_second(ask):
    calls = [call(described(remote_address=address)) for address in site.ADDRESSES]
    room, codes = threading.Semaphore(AT_ONCE), []

    def done(future):
        codes.append(future.result().overall_code)
        room.release()

    began = time.perf_counter()
    for number in range(CALLS):
        room.acquire()
        ask.future(calls[number % len(calls)]).add_done_callback(done)
    for _ in range(AT_ONCE):
        room.acquire()
    assert codes == [rls_pb2.RateLimitResponse.OK] * CALLS
    return CALLS / (time.perf_counter() - began)


def edge_decisions():
    """one limit and 1,000 addresses, 16 calls at once, beside grpcio services that only say OK"""
    served = prepared_site()
    served.import_rules(rule("1000000/minute", edge=True))
    services = {"ours": EdgeService(served)}
    services |= {f"empty, on {kind}": EmptyService(served, kind) for kind in ("threads", "asyncio")}
    with ExitStack() as running:
        stubs = [running.enter_context(each).stub() for each in services.values()]
        stubs[0](call(described()))  # It loads the script.
        before = site.script_calls()
        rounds = [[calls_a_second(stub) for stub in stubs] for _ in range(ROUNDS)]
        assert site.script_calls() - before >= ROUNDS * CALLS
        for each in services.values():
            each.output = str
    for name, figures in zip(services, zip(*rounds, strict=True), strict=True):
        print(f"  {name}: {statistics.median(figures):,.0f} a second")
    ratio = statistics.median(ours / max(empty) for ours, *empty in rounds)
    judge_at_least(ratio, "of the faster empty service's", 0.6)


def cpu_seconds(server):
    parent = psutil.Process(server.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (parent, *parent.children()))


def edge_flood():
    """wrk through Envoy, as a client over its limit; the rule is in Django, or at the edge"""
    served, workers = prepared_site(), {}
    for place, at_edge in (("in Django", False), ("at the edge", True)):
        served.import_rules(rule("0/minute", edge=at_edge))
        with Gunicorn(served) as django, EdgeService(served) as ours, Envoy(django, ours) as envoy:
            before = [cpu_seconds(each) for each in (django, ours)]
            command = ["wrk", "-t1", "-c16", "-d10s", f"{envoy.url}/limited/sync/"]
            output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            after = [cpu_seconds(each) for each in (django, ours)]
            django.output = ours.output = envoy.output = str
        sent = int(re.search(r"(\d+) requests in", output)[1])
        assert f"Non-2xx or 3xx responses: {sent}" in output
        workers[place], service = ((b - a) / sent * 1e6 for a, b in zip(before, after, strict=True))
        print(
            f"  {place}: {sent / 10:,.0f} refusals a second, each with {workers[place]:.0f} µs of "
            f"the workers' CPU and {service:.0f} µs of the service's"
        )
    report(workers["at the edge"] / workers["in Django"], "of the workers' CPU is left")


CASES = [edge_decisions, edge_flood]
