"""Load shedding under an open-loop flood, beside the same site without it."""

import os
import signal
import statistics
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Timer
from typing import NamedTuple

from tests.benchmarks import site
from tests.benchmarks.timing import judge, judge_at_least
from tests.deployment import open_loop
from tests.deployment.open_loop import Stream
from tests.deployment.sites import Site, redis_caches, sqlite_databases
from tests.deployment.web_servers import Gunicorn, GunicornOnUnixSocket, Nginx, Uvicorn

CALM, FLOOD, AFTER = 6, 20, 10  # Seconds.
SETTLING = 5


class Stack(NamedTuple):
    """Each has two workers, and a view that takes 100 ms."""

    name: str
    server: type
    threads: int
    view: str
    capacity: int  # Requests a second.
    is_behind_nginx: bool = False


STACKS = [
    Stack("gunicorn, 4 threads", Gunicorn, 4, "waiting", 80),
    Stack("gunicorn, sync", Gunicorn, 1, "waiting", 20),
    Stack("nginx, TCP, 4 threads", Gunicorn, 4, "waiting", 80, is_behind_nginx=True),
    Stack("nginx, Unix socket, 4 threads", GunicornOnUnixSocket, 4, "waiting", 80, True),
    Stack("nginx, Unix socket, sync", GunicornOnUnixSocket, 1, "waiting", 20, True),
    Stack("uvicorn, 4 connections", Uvicorn, 0, "scarce", 80),
    Stack("CPU, gunicorn, sync", Gunicorn, 1, "computing", 20),
    Stack("CPU, gunicorn, 4 threads", Gunicorn, 4, "computing", 20),
    Stack("CPU, uvicorn", Uvicorn, 0, "computing", 20),
]


@contextmanager
def serving(served, stack):
    served = served.but(RATELIMIT={"TRUSTED_PROXIES": int(stack.is_behind_nginx)})
    server = stack.server(served)
    server.threads, server.output = stack.threads, str
    with ExitStack() as servers:
        front = servers.enter_context(server)
        if stack.is_behind_nginx:
            front = Nginx(server)
            front.output = str
            servers.enter_context(front)
        yield front, server


@cache
def prepared_site():
    databases = sqlite_databases(site.folder / "overloaded")
    authentication = ["rest_framework.authentication.TokenAuthentication"]
    served = Site(
        site.folder,
        DATABASES=databases,
        CACHES=redis_caches(site.redis.url),
        REST_FRAMEWORK={"DEFAULT_AUTHENTICATION_CLASSES": authentication},
    )
    served.manage("migrate")
    served.shell("""
        from django.contrib.auth.models import User
        from rest_framework.authtoken.models import Token
        from ratelimit_app.models import Tier
        user = Token.objects.create(user=User.objects.create(username="pro"), key="pro").user
        Tier.objects.create(name="pro").users.add(user)
    """)
    return served


def crowd(stack, flooding):
    """30% of capacity throughout, half of it pro; and `flooding` brings it to four times."""
    path, capacity = f"/limited/{stack.view}/", stack.capacity
    headers = {"pro": {"Authorization": "Token pro"}, "anonymous": {}}
    end = CALM + FLOOD + AFTER
    return [
        *(Stream(name, 0.15 * capacity, 0, end, path, headers[name]) for name in headers),
        Stream(flooding, 3.7 * capacity, CALM, CALM + FLOOD, path, headers[flooding]),
    ]


def p95(answers):
    return statistics.quantiles((each.seconds for each in answers), n=20)[-1]


def figures(served, stack, flooding):
    with serving(served, stack) as (server, _):
        server.flood(f"/limited/{stack.view}/", 8, at_once=2)  # Each worker loads the view.
        answers = open_loop.send(server.port, crowd(stack, flooding))
    if os.environ.get("TRACE"):
        for s in range(CALM + FLOOD + AFTER):
            own = [a for a in answers if s <= a.sent_at < s + 1]
            print(
                s,
                [
                    (
                        n,
                        sum(a.status == 200 for a in own if a.name == n),
                        sum(a.status == 503 for a in own if a.name == n),
                        round(max([a.seconds for a in own if a.name == n], default=0), 2),
                    )
                    for n in ("pro", "anonymous")
                ],
            )
    calm = [each for each in answers if each.sent_at < CALM]
    flood = [each for each in answers if CALM + SETTLING <= each.sent_at < CALM + FLOOD]
    after = [each for each in answers if each.sent_at >= CALM + FLOOD + SETTLING]
    top = [each for each in flood if each.name == "pro"]
    in_time = sum(each.status == 200 and each.seconds <= 1 for each in flood)
    return {
        "served": sum(each.status == 200 for each in top) / len(top),
        "p95": p95(top) / p95(calm),
        "in time": in_time / (FLOOD - SETTLING) / stack.capacity,
        "shed": sum(each.status == 503 for each in calm + after),
    }


def overload():
    """an open-loop flood of four times capacity, judged from 5 s on"""
    served = prepared_site()
    rule = {"name": "overload", "paths": ["/limited/**"], "limits": [{"rate": "unlimited"}]}
    for stack in STACKS:
        if os.environ.get("STACK", "") not in stack.name:
            continue
        print(f" {stack.name}")
        if not os.environ.get("QUICK"):
            served.import_rules(rule)
            bare = figures(served, stack, "anonymous")
            print(f"  without: {bare['served']:.0%} of pro served, {bare['in time']:.0%} in time")
        served.import_rules(rule | {"shed_load": True, "limits": []})
        found = figures(served, stack, "anonymous")
        judge_at_least(found["served"], "of pro's requests served", 0.99)
        judge(found["p95"], "times the calm p95, for pro", 3)
        judge_at_least(found["in time"], "of capacity answered within 1 s", 0.8)
        if os.environ.get("QUICK") == "1":
            print(found["shed"])
            continue
        alone = figures(served, stack, "pro")
        judge_at_least(alone["in time"], "of capacity within 1 s, if pro is the flood", 0.7)
        judge(found["shed"] + alone["shed"], "requests shed before, and from 5 s after", 0)


def false_alarms():
    """at 30% of capacity: a slow route, a forged header and a pause of 3 s, one after the other"""
    served = prepared_site()
    served.import_rules({"name": "overload", "paths": ["/limited/**"], "shed_load": True})
    for stack in STACKS:
        if os.environ.get("STACK", "") not in stack.name:
            continue
        path, rate = f"/limited/{stack.view}/", 0.3 * stack.capacity
        forged = {"X-Request-Start": f"t={time.time() - 20:.3f}"}
        streams = [
            Stream("calm", rate, 0, 10, path),
            Stream("slow", stack.capacity / 100, 2, 8, "/limited/slow/?seconds=2"),
            Stream("forged", rate, 10, 15, path, forged),
            Stream("calm", rate, 15, 25, path),
        ]
        with serving(served, stack) as (front, workers):
            Timer(17, pause, [workers, 3]).start()
            answers = open_loop.send(front.port, streams)
        shed = sum(each.status == 503 for each in answers)
        judge(shed, f"of {len(answers)} requests shed: {stack.name}", 0)


def pause(server, seconds):
    os.killpg(server.process.pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.killpg(server.process.pid, signal.SIGCONT)


CASES = [overload, false_alarms]
