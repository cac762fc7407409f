"""Conditions on values, large bodies, waiting in line, and WebSockets."""

import asyncio
import itertools
import json
import resource
import shutil
import statistics
import time
from contextlib import AsyncExitStack, ExitStack

import psutil
from django.test import RequestFactory
from websockets.asyncio.client import connect

from ratelimit_app.admin.presets import PRESETS
from ratelimit_app.api import Limiter
from ratelimit_app.frameworks.django import bodies
from tests.benchmarks import site
from tests.benchmarks.recommended import BROWSER
from tests.benchmarks.site import OURS, Caller, rule
from tests.benchmarks.speed import WithRoutes, compare
from tests.benchmarks.timing import judge, report
from tests.deployment.sites import Site, redis_caches, sqlite_databases
from tests.deployment.web_servers import UvicornWith

MB = 1_000_000
SOCKETS = 10_000


def crawlers():
    """a browser's request on a site with the crawlers preset, which skips it"""
    site.use_rules(*PRESETS["crawlers"]())
    headers = [{"HTTP_USER_AGENT": f"{BROWSER}.{n}"} for n in range(1000)]
    compare({"ours": (Caller(OURS, headers=headers), Caller(headers=headers))})


def conditions():
    """what a rule adds beside another, when a browser's request does not meet its condition"""
    guessing = next(each for each in PRESETS["login"]() if each["name"] == "token-guessing")
    skipped = {"none": [], "on User-Agent": PRESETS["crawlers"](), "on Authorization": [guessing]}
    callers = {}
    for name, rules in skipped.items():
        # It prefetches, so that the noise of round trips does not hide the difference.
        site.use_rules(rule(site.ROOMY[0], prefetch=True), *rules, others=0)
        callers[name] = caller = WithRoutes()
        caller.addresses = itertools.repeat(site.ADDRESSES[0])
        caller.headers = itertools.repeat({"HTTP_USER_AGENT": BROWSER})
    without = callers.pop("none")
    compare({name: (caller, without) for name, caller in callers.items()})


def cpu_seconds(work):
    def once():
        start = time.process_time()
        work()
        return time.process_time() - start

    return statistics.median(once() for _ in range(5))


def large_bodies():
    """CPU to find a field at the end of a JSON body, and what `json.loads` takes for it"""
    message = {"role": "user", "content": "A line of a prompt, café.\n" * 40}
    paddings = {
        "a prompt of 200 KB": json.dumps([message] * 150),
        "an image of 20 MB": json.dumps("A" * 20 * MB),
        "20 MB of escaped keys": "{" + '"\\u0061":1,' * (20 * MB // 11) + '"b":1}',
        "20 MB of empty lists": "[" + "[]," * (20 * MB // 3) + "0]",
    }
    for name, padding in paddings.items():
        body = f'{{"pad": {padding}, "params": {{"name": "a"}}}}'.encode()
        request = RequestFactory().post(site.PATH, body, "application/json")

        def find(request=request):
            assert bodies.calls(request, ["params.name"])[0].field("params.name") == "a"

        ours, whole = cpu_seconds(find), cpu_seconds(lambda body=body: json.loads(body))
        print(f"  {name}: {ours * 1000:.3g} ms; json.loads takes {whole * 1000:.3g} ms")
        if len(body) > MB:
            judge(ours, "s", at_most=1)


def waiting():
    """5,000 tasks wait for 1,000 a second, with a burst of 10"""
    site.use_rules()
    provider = Limiter("1000/second", name="waiting", burst=10)

    async def main():
        await provider.apeek()
        return await asyncio.gather(*(provider.await_turn(timeout=60) for _ in range(5000)))

    before = site.script_calls()
    decisions = asyncio.run(main())
    assert all(decisions)
    times = sorted(decision.now for decision in decisions)
    report(len(times) / (times[-1] - times[0]) * 1000, "of the rate was used")
    report((site.script_calls() - before) / len(times), "calls to Redis for each task")


def sockets():
    """Channels on one uvicorn worker: the time added to a message, and memory for open sockets"""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * SOCKETS), most))
    folder = site.folder / "sockets"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    caches = redis_caches(site.redis.url.replace("/0", "/1"))
    chat = Site(folder, DATABASES=sqlite_databases(folder / "db"), CACHES=caches)
    chat.manage("migrate")
    slots = {"name": "slots", "paths": ["/ws/**"], "limits": [{"concurrent": 2 * SOCKETS}]}
    chat.import_rules(slots, rule("1000000/minute", paths=["/ws/**"], unit="messages"))
    server_class = type("OneWorker", (UvicornWith,), {"workers": 1})
    with ExitStack() as stack:
        ours, bare = (
            stack.enter_context(server_class(chat, f"tests.deployment.site.chat:{name}"))
            for name in ("application", "unlimited")
        )
        asyncio.run(_time_messages(ours, bare))
        with_slots, without = (asyncio.run(_memory_for_sockets(each)) for each in (ours, bare))
    print(
        f"  {SOCKETS:,} open sockets: {with_slots:.0f} MiB, and {without:.0f} MiB with no limiter"
    )
    report(with_slots / without, "of the memory with no limiter")


def _open(server, path="/ws/a/"):
    url = f"ws://127.0.0.1:{server.port}{path}"
    return connect(url, proxy=None, compression=None, ping_interval=None, open_timeout=60)


async def _time_messages(ours, bare):
    async with _open(ours) as limited, _open(ours, "/free/") as free, _open(bare) as plain:
        rounds = {limited: [], free: [], plain: []}
        for _ in range(50):
            for socket, times in rounds.items():
                start = time.perf_counter()
                for _ in range(200):
                    await socket.send("hi")
                    await socket.recv()
                times.append((time.perf_counter() - start) / 200 * 1e6)
    base = statistics.median(rounds[plain])
    for name, socket in (("under a rule", limited), ("under no rule", free)):
        added = statistics.median(a - b for a, b in zip(rounds[socket], rounds[plain], strict=True))
        print(f"  a message {name}: {added:.0f} µs added to an echo of {base:.0f} µs")


async def _memory_for_sockets(server):
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    async with AsyncExitStack() as stack:
        for _ in range(SOCKETS):
            socket = await stack.enter_async_context(_open(server))
            await socket.send("hi")
            await socket.recv()
        return (process.memory_info().rss - before) / 2**20


CASES = [crawlers, conditions, large_bodies, waiting, sockets]
