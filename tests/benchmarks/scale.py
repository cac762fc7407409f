"""Memory under a million clients, and the dashboard over a long history."""

import gc
import statistics
import time
from ipaddress import IPv4Address

import psutil
from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.test import Client

from ratelimit_app.models import Count, Record
from ratelimit_app.services import history, runtime
from tests.benchmarks import site
from tests.benchmarks.site import OURS, Caller, rule
from tests.benchmarks.timing import judge

SIZES = (100_000, 1_000_000)


def through_a_million_clients(status=200, at_each_size=lambda size: None):
    addresses = (str(IPv4Address("200.100.100.100") + number) for number in range(SIZES[-1]))
    caller, resident, done = Caller(OURS, addresses=addresses, status=status), [], 0
    for size in SIZES:
        for _ in range(size - done):
            caller()
        done = size
        gc.collect()
        resident.append(psutil.Process().memory_info().rss / 2**20)
        at_each_size(size)
    print(f"  process memory: {resident[0]:.0f} MiB, then {resident[1]:.0f} MiB")
    judge(resident[1] / resident[0], "of the process memory at 100,000", 1.05)


def memory():
    """one bucket for each of a million addresses"""
    site.use_rules(rule("100/hour"))
    empty = site.redis.client.info()["used_memory"]

    def measure(size):
        assert site.redis.client.dbsize() >= size
        time.sleep(3)  # Redis finishes growing its tables.
        used = site.redis.client.info()["used_memory"] - empty
        judge(used / size, f"bytes of Redis for each of {size:,}", 170)

    through_a_million_clients(at_each_size=measure)


def memory_in_an_outage():
    """a million addresses while Redis is down"""
    site.use_rules(rule("100/hour"))
    site.redis.kill()
    through_a_million_clients()
    site.redis.start()
    time.sleep(1)


def flood():
    """a million addresses, all refused"""
    site.use_rules(rule("0/hour", name="shut"))
    start = time.monotonic()
    through_a_million_clients(status=429)
    seconds = time.monotonic() - start
    time.sleep(2)
    assert history.by_rule(Count.objects.all())["shut"]["blocked"] == SIZES[-1]
    rows, keys = Record.objects.count(), site.redis.client.dbsize()
    print(f"  in {seconds:.0f} s: the total is exact, {rows} records, {keys} keys")


def dashboard():
    """1,000 rules, each busy in every minute of 30 days"""
    site.use_rules(others=1000)
    now, figures = time.time(), {"allowed": 90, "blocked": 10, "tier": "pro"}
    lengths = {60: 125, 3600: 49, 86_400: 30}  # The most that rolling up leaves of each.
    clients = {60: 100, 3600: 300, 86_400: 1000}
    with transaction.atomic():
        for span, length in lengths.items():
            for start in (history.start_of(now - n * span, span) for n in range(length)):
                when = {"start": start, "span": span}
                Count.objects.bulk_create(
                    [Count(rule=f"r{n}", **when, **figures) for n in range(1000)]
                    + [Count(route=f"route{n}", **when, **figures) for n in range(100)]
                )
                block = {"event": "blocked", "rule": "r1", "count": 3, "until": 0, "meters": []}
                Record.objects.bulk_create(
                    Record(client=f"u{n}", who=f"user{n}", at=start + n / 100, **when, **block)
                    for n in range(clients[span])
                )
    print(f"  {Count.objects.count():,} rows of counts and {Record.objects.count():,} of blocks")
    contrib = ("sessions.middleware.Session", "auth.middleware.Authentication")
    settings.MIDDLEWARE = [f"django.contrib.{name}Middleware" for name in contrib]
    settings.TEMPLATES[0].setdefault("OPTIONS", {})["context_processors"] = [
        "django.template.context_processors.request",
        "django.contrib.auth.context_processors.auth",
    ]
    runtime.reset()
    client = Client()
    client.force_login(User.objects.create_superuser("operator"))
    for period in ("1h", "1d", "1w", "30d"):
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            assert client.get(f"/admin/ratelimit_app/dashboard/?period={period}").status_code == 200
            seconds.append(time.perf_counter() - start)
        judge(statistics.median(seconds), f"seconds for {period}", 0.5)
    settings.MIDDLEWARE = [OURS]


CASES = [memory, memory_in_an_outage, flood, dashboard]
