"""Load shedding under an open-loop flood, beside the same site without it."""

import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

from tests.benchmarks import site
from tests.benchmarks.timing import judge, judge_at_least
from tests.deployment import open_loop
from tests.deployment.open_loop import Stream
from tests.deployment.sites import Site, redis_caches, sqlite_databases
from tests.deployment.web_servers import (
    Gunicorn,
    GunicornOnUnixSocket,
    Nginx,
    UvicornWithEarlyRefusals,
)

SETTLING = 5  # Seconds.
RULE = {"name": "overload", "paths": ["/limited/**"], "shed_load": True}


class Course(NamedTuple):
    """Seconds at 30% of capacity, at `times` the capacity, and at 30% again."""

    calm: int
    flood: int
    after: int
    times: float = 4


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
    Stack("uvicorn, 4 connections", UvicornWithEarlyRefusals, 0, "scarce", 80),
    Stack("CPU, gunicorn, sync", Gunicorn, 1, "computing", 20),
    Stack("CPU, gunicorn, 4 threads", Gunicorn, 4, "computing", 20),
    Stack("CPU, uvicorn", UvicornWithEarlyRefusals, 0, "computing", 20),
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


def crowd(stack, course, flooding):
    """Half of the calm traffic is pro, and `flooding` sends the rest of the flood."""
    path, capacity = f"/limited/{stack.view}/", stack.capacity
    headers = {"pro": {"Authorization": "Token pro"}, "anonymous": {}}
    start, end = course.calm, course.calm + course.flood
    return [
        *(
            Stream(name, 0.15 * capacity, 0, end + course.after, path, headers[name])
            for name in headers
        ),
        Stream(flooding, (course.times - 0.3) * capacity, start, end, path, headers[flooding]),
    ]


def p95(answers):
    return statistics.quantiles((each.seconds for each in answers), n=20)[-1]


def figures(served, stack, course, flooding):
    with serving(served, stack) as (server, _):
        server.flood(f"/limited/{stack.view}/", 8, at_once=2)  # Each worker loads the view.
        answers = open_loop.send(server.port, crowd(stack, course, flooding))
    start, end = course.calm, course.calm + course.flood
    calm = [each for each in answers if each.sent_at < start]
    flood = [each for each in answers if start + SETTLING <= each.sent_at < end]
    after = [each for each in answers if each.sent_at >= end + SETTLING]
    top = [each for each in flood if each.name == "pro"]
    in_time = sum(each.status == 200 and each.seconds <= 1 for each in flood)
    return {
        "served": sum(each.status == 200 for each in top) / len(top),
        "p95": p95(top) / p95(calm),
        "in time": in_time / (course.flood - SETTLING) / stack.capacity,
        "shed": sum(each.status == 503 for each in calm + after),
    }


def overload():
    """open-loop floods of four and ten times capacity, judged from 5 s on"""
    served = prepared_site()
    served.import_rules(RULE | {"shed_load": False, "limits": [{"rate": "unlimited"}]})
    bare = figures(served, STACKS[0], Course(2, 8, 0), "anonymous")
    print(f" {STACKS[0].name}, with no shedding")
    print(f"  {bare['served']:.0%} of pro served, {bare['in time']:.0%} in time")
    served.import_rules(RULE)
    for stack in STACKS:
        for course in (Course(6, 13, 7), Course(6, 13, 0, times=10)):
            print(f" {stack.name}, {course.times} times")
            found = figures(served, stack, course, "anonymous")
            judge_at_least(found["served"], "of pro's requests served", 0.99)
            judge(found["p95"], "times the calm p95, for pro", 3)
            judge_at_least(found["in time"], "of capacity answered within 1 s", 0.8)
            judge(found["shed"], "requests shed before, and from 5 s after", 0)
        alone = figures(served, stack, Course(2, 13, 0), "pro")
        judge_at_least(alone["in time"], "of capacity within 1 s, if pro is a flood of 4", 0.7)


def false_alarms():
    """at 30% of capacity: a slow route, a slow upload, a forged header, and a pause of 3 s"""
    served = prepared_site()
    served.import_rules(RULE)
    for stack in STACKS:
        path, rate = f"/limited/{stack.view}/", 0.3 * stack.capacity
        forged = {"X-Request-Start": f"t={time.time() - 20:.3f}"}
        streams = [
            Stream("calm", rate, 0, 12, path),
            Stream("slow", stack.capacity / 100, 1, 6, "/limited/slow/?seconds=2"),
            Stream("forged", rate, 12, 16, path, forged),
            Stream("calm", rate, 16, 24, path),
        ]
        with serving(served, stack) as (front, workers), ThreadPoolExecutor() as pool:
            uploaded = pool.submit(upload_slowly, front, after=8, seconds=4)
            pool.submit(pause, workers, after=17, seconds=3)
            answers = open_loop.send(front.port, streams)
        shed = sum(each.status == 503 for each in answers) + (uploaded.result() != 200)
        judge(shed, f"of {len(answers) + 1} requests shed: {stack.name}", 0)


def upload_slowly(server, after, seconds):
    time.sleep(after)
    body = (time.sleep(1) or b"x" for _ in range(seconds))
    headers = {"Content-Length": str(seconds)}
    return server.client().post("/limited/upload/", content=body, headers=headers).status_code


def pause(server, after, seconds):
    time.sleep(after)
    os.killpg(server.process.pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.killpg(server.process.pid, signal.SIGCONT)


CASES = [overload, false_alarms]
