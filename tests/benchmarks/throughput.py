"""Requests a second through real servers, and decisions a second of one Redis core."""

import re
import statistics
import subprocess

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.process import runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.stores.base import Call, Op
from tests.benchmarks import site
from tests.benchmarks.site import ROOMY
from tests.deployment.sites import Site, redis_caches, sqlite_databases
from tests.deployment.web_servers import Gunicorn, Uvicorn


def wrk(url):
    output = subprocess.run(["wrk", "-t1", "-c16", "-d3s", url], capture_output=True, text=True)
    assert "Non-2xx" not in output.stdout
    return float(re.search(r"Requests/sec:\s+(\S+)", output.stdout)[1])


def servers():
    """wrk with 16 connections on two workers; three limits; all on this machine's cores"""
    name = "tests.deployment.site.middleware.name_the_worker"
    databases, caches = sqlite_databases(site.folder / "served"), redis_caches(site.redis.url)
    limited = Site(site.folder, DATABASES=databases, CACHES=caches)
    limited.manage("migrate")
    limited.import_rules(site.rule(*ROOMY, paths=["/limited/**"]))
    checks = {"SILENCED_SYSTEM_CHECKS": ["admin.E408", "admin.E409", "admin.E410"]}
    bare, limited = (limited.but(MIDDLEWARE=[name, *ours], **checks) for ours in ([], [site.OURS]))
    for server_class, path in ((Gunicorn, "/limited/sync/"), (Uvicorn, "/limited/async/")):
        with server_class(bare) as without, server_class(limited) as behind:
            rounds = [(wrk(without.url + path), wrk(behind.url + path)) for _ in range(5)]
            without.output = behind.output = str
        before, after = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"  {server_class.__name__}: {before:,.0f} a second, and {after:,.0f} with the limiter"
        )


def redis_core():
    """decisions for each second of Redis's CPU time"""

    def cpu():
        info = site.redis.client.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]

    for rates in (ROOMY[:1], ROOMY):
        rule = site.use_rules(site.rule(*rates)).rules["api"]
        engine = runtime.current().engine
        route = engine.routes.of((rule,))
        calls = [Call(Op.SPEND, route.charges(Caller(origin_of(a)))) for a in site.ADDRESSES]
        for batch in (1, 50):
            before = cpu()
            for start in list(range(0, len(calls), batch)) * 50:
                assert not engine.store.run(calls[start : start + batch])[0].local
            per_second = 50 * len(calls) / (cpu() - before)
            print(f"  {len(rates)} limits, {batch} to a round trip: {per_second:,.0f}")


CASES = [servers, redis_core]
