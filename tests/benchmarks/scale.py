"""Memory under a million clients, and the dashboard over a long history."""

import gc
import gzip
import random
import statistics
import subprocess
import sys
import time
from ipaddress import IPv4Address

import psutil
from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.test import Client

from ratelimit_app.features.history import totals
from ratelimit_app.features.learning import suggestions
from ratelimit_app.models import Count, Record, Traffic
from ratelimit_app.process import runtime
from ratelimit_app.rules.rulefile import write_file
from tests.benchmarks import site
from tests.benchmarks.site import OURS, Caller, rule
from tests.benchmarks.timing import judge
from tests.deployment.sites import Site, sqlite_databases

SIZES = (100_000, 500_000, 1_000_000)


def through_a_million_clients(status=200, at_each_size=lambda size: None, level_from=0):
    addresses = (str(IPv4Address("200.100.100.100") + number) for number in range(SIZES[-1]))
    caller, resident, done = Caller(OURS, addresses=addresses, status=status), [], 0
    for size in SIZES:
        for _ in range(size - done):
            caller()
        done = size
        gc.collect()
        resident.append(psutil.Process().memory_info().rss / 2**20)
        at_each_size(size)
    print("  process memory in MiB:", ", ".join(f"{each:.0f}" for each in resident))
    judge(resident[-1] / resident[level_from], f"of that at {SIZES[level_from]:,}", 1.05)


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
    time.sleep(11)  # What has been learnt is saved every ten seconds.
    active, began = runtime.current(), time.perf_counter()
    [learnt] = suggestions.for_rule(active.rulebook.rules["api"], active)
    stored = sum(len(row.peaks) for row in Traffic.objects.all()) / 2**20
    print(
        f"  learnt: {learnt.clients:,} clients, {learnt.rate}; read in "
        f"{time.perf_counter() - began:.2f} s from {stored:.1f} MiB of rows"
    )


def memory_in_an_outage():
    """a million addresses while Redis is down"""
    site.use_rules(rule("100/hour"))
    site.redis.kill()
    through_a_million_clients(level_from=1)  # The local counters' table is still growing before.
    site.redis.start()
    time.sleep(1)


def flood():
    """a million addresses, all refused"""
    site.use_rules(rule("0/hour", name="shut"))
    start = time.monotonic()
    through_a_million_clients(status=429)
    seconds = time.monotonic() - start
    time.sleep(2)
    assert totals.by_rule(Count.objects.all())["shut"]["blocked"] == SIZES[-1]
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
            for start in (totals.start_of(now - n * span, span) for n in range(length)):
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


def write_log(path, lines):
    chance = random.Random(0)
    agent = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/120.0"
    with gzip.open(path, "wt", compresslevel=1) as file:
        for number in range(lines):
            client = int(10_000 * chance.random() ** 3)
            second = 1_800_000_000 + number // 12 - chance.randrange(3)
            when = time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(second))
            request = f"GET /api/items/{chance.randrange(5000)}/ HTTP/1.1"
            address = f"198.18.{client // 250}.{client % 250}"
            file.write(f'{address} - - [{when}] "{request}" 200 512 "-" "{agent}"\n')


def replay():
    """a gzipped log from 10,000 clients, through a rule with two limits"""
    other = Site(site.folder, DATABASES=sqlite_databases(":memory:"), RATELIMIT={"STORE": "memory"})
    log, rules = site.folder / "log.gz", site.folder / "replay.toml"
    rules.write_text(write_file([], [rule("20/minute", "5000/day")]))
    command = [sys.executable, "-m", "django", "ratelimit", "replay", log, "--rules", rules]
    resident = []
    for lines in (250_000, 1_000_000):
        write_log(log, lines)
        start, peak = time.monotonic(), 0
        process = psutil.Popen(command, env=other.environment, stdout=subprocess.PIPE)
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss / 2**20)
            time.sleep(0.1)
        seconds = time.monotonic() - start
        assert f"Lines: {lines:,}, of which unreadable: 0" in process.stdout.read().decode()
        print(f"  {lines:,} lines: {seconds:.0f} s, {peak:.0f} MiB")
        resident.append(peak)
    judge(seconds, "seconds for a million lines", 60)
    judge(resident[1] / resident[0], "of the memory for a quarter as many", 1.1)


CASES = [memory, memory_in_an_outage, flood, dashboard, replay]
