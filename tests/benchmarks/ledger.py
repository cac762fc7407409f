"""The ledger at size, on PostgreSQL. It runs in a process of its own, which has that database."""

import gc
import random
import statistics
import subprocess
import sys
import time
import tracemalloc
from datetime import timedelta

from tests.benchmarks import timing
from tests.benchmarks.timing import judge, report
from tests.deployment.sites import Site, redis_caches
from tests.servers import PostgresServer, RedisServer

DAYS = 100
SIZES = (1000, 100_000)
FILL = """
INSERT INTO auth_user (id, username, password, first_name, last_name, email, is_superuser,
    is_staff, is_active, date_joined)
SELECT n, 'user' || n, '', '', '', '', false, false, true, now()
FROM generate_series(%(first)s, %(last)s) n;

INSERT INTO ratelimit_app_dailyusage (client, rule, unit, day, owner, used, counted)
SELECT 'u' || n, 'api', 'requests', day, 'user:' || n, n %% 997 + 1, n %% 997 + 1
FROM generate_series(%(since)s::date, %(today)s::date, '1 day') day,
    generate_series(%(first)s, %(last)s) n;

INSERT INTO ratelimit_app_usage
    (client, rule, unit, start, "end", next_end, owner, used, tier, quota)
SELECT 'u' || n, 'api', 'requests', start, start + interval '1 month', start + interval '2 months',
    'user:' || n, (n %% 997 + 1) * 30, 'authenticated', 1000000
FROM generate_series(date_trunc('month', %(since)s::date), %(today)s::date, '1 month') start,
    generate_series(%(first)s, %(last)s) n;
"""


def ledger():
    """100,000 clients with 100 days each, against 1,000 clients, on PostgreSQL"""
    from tests.benchmarks import site

    with PostgresServer() as postgresql, RedisServer() as redis:
        own = Site(
            site.folder,
            ALLOWED_HOSTS=["testserver"],
            CACHES=redis_caches(redis.url),
            DATABASES={"default": postgresql.database},
            RATELIMIT={"TRUSTED_PROXIES": 0},
        )
        own.manage("migrate")
        own.import_rules({"name": "api", "limits": [{"rate": "1000000/month"}]})
        sys.stdout.flush()
        command = [sys.executable, "-m", __name__]
        if subprocess.run(command, env=own.environment, cwd=own.folder).returncode:
            timing.missed.append("ledger")


def median_seconds(call, times):
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def measure():
    from django.contrib.auth.models import User
    from django.core.cache import cache
    from django.db import connection
    from django.test import Client
    from django.utils import timezone

    from ratelimit_app.api import Limiter
    from ratelimit_app.models import DailyUsage

    operator, limiter, chance = Client(), Limiter(rule="api"), random.Random(0)
    operator.force_login(User.objects.create_superuser("operator", id=10**6))
    today, done, figures = timezone.localdate(), 0, []

    def open_page(path):
        response = operator.get(f"/admin/ratelimit_app/{path}")
        assert response.status_code == 200
        return response

    def client_page():
        open_page(f"dashboard/client/?user={chance.randint(1, size)}")

    def restore():
        pk = chance.randint(1, size)
        assert limiter.peek(pk).remaining == 1_000_000 - (pk % 997 + 1) * today.day

    def export_memory():
        gc.collect()
        tracemalloc.start()
        lines = sum(chunk.count(b"\n") for chunk in open_page("usage/?csv"))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert lines == size + 1
        return peak

    for size in SIZES:
        span = {"first": done + 1, "last": size, "today": today}
        with connection.cursor() as cursor:
            cursor.execute(FILL, span | {"since": today - timedelta(days=DAYS - 1)})
            cursor.execute("VACUUM ANALYZE")
        done = size
        page = median_seconds(client_page, 50)
        cache.clear()
        figures.append((page, median_seconds(restore, 100), export_memory()))
        print(
            f"  {size:,} clients, {DailyUsage.objects.count():,} rows: the client page takes "
            f"{page * 1000:.0f} ms, a restore {figures[-1][1] * 1000:.1f} ms, "
            f"and the export {figures[-1][2] / 2**20:.1f} MiB"
        )
    small, large = figures
    judge(large[0] / small[0], "of the client page's time with 1,000 clients", 2)
    judge(large[1] / small[1], "of a restore's time with 1,000 clients", 2)
    judge(large[2] / small[2], "of the export's memory with 1,000 clients", 2)
    judge(median_seconds(lambda: open_page("usage/"), 5), "seconds for the Usage page", 2)
    report(
        median_seconds(lambda: sum(1 for _ in open_page("usage/?csv")), 1), "seconds for the export"
    )
    busy_clients(limiter, connection)


def busy_clients(limiter, connection):
    """A thousand clients that all spend several times a second."""
    from django.db.models import Sum

    from ratelimit_app.models import DailyUsage

    def written_and_used():
        time.sleep(12)  # PostgreSQL reports its statistics after up to ten seconds.
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT sum(n_tup_ins + n_tup_upd) FROM pg_stat_user_tables WHERE relname IN "
                "('ratelimit_app_dailyusage', 'ratelimit_app_usage', 'ratelimit_app_ledgerwriter')"
            )
            written = int(cursor.fetchone()[0])
        own = DailyUsage.objects.filter(client__in=[f"u{pk}" for pk in clients])
        return written, own.aggregate(total=Sum("used"))["total"]

    clients, spent = range(1, 1001), 0
    limiter.spend_many(clients)
    before, start = written_and_used(), time.monotonic()
    while (seconds := time.monotonic() - start) < 20:
        spent += sum(map(bool, limiter.spend_many(clients)))
        time.sleep(0.1)
    after = written_and_used()
    assert after[1] - before[1] == spent
    print(
        f"  1,000 busy clients, {spent / seconds:,.0f} spends a second in one process: "
        f"{(after[0] - before[0]) / seconds:,.0f} rows written a second; the total is exact"
    )


CASES = [ledger]

if __name__ == "__main__":
    import django

    django.setup()
    measure()
    sys.exit(bool(timing.missed))
