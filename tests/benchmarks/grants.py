"""Grants at size, with real workers. A process of its own makes them, since it needs PostgreSQL."""

import statistics
import subprocess
import sys
import time
from contextlib import redirect_stdout
from itertools import count

from tests.benchmarks import timing
from tests.benchmarks.ledger import median_seconds
from tests.benchmarks.timing import judge
from tests.deployment.audit import BY_HEADER, PATH
from tests.deployment.sites import Site, redis_caches, rule
from tests.deployment.web_servers import Gunicorn, http_client
from tests.servers import PostgresServer, RedisServer

RUNNING = 50_000
FILL = """
INSERT INTO ratelimit_app_grant
    (client, rule, unit, owner, units, used, taken_back, at, granted_on, note)
SELECT 'u' || n, 'api', 'requests', 'user:' || n, 1000, 0, 0, 0, current_date, ''
FROM generate_series(1000001, 1000000 + %s) n
"""


def grants():
    """50,000 running grants against none, on PostgreSQL with two workers"""
    from tests.benchmarks import site

    with PostgresServer() as postgresql, RedisServer() as redis:
        settings = {"CACHES": redis_caches(redis.url), "RATELIMIT": BY_HEADER}
        own = Site(site.folder, DATABASES={"default": postgresql.database}, **settings)
        own.manage("migrate")
        own.import_rules(rule("0/month"))
        sys.stdout.flush()
        with redirect_stdout(None), Gunicorn(own) as server:  # It would print the workers' log.
            command = [sys.executable, "-m", __name__, server.url, str(server.process.pid)]
            environment = own.but(RATELIMIT={}).environment
            if subprocess.run(command, env=environment, cwd=own.folder).returncode:
                timing.missed.append("grants")


def measure(url, server_pid):
    import psutil
    from django.db import connection

    from ratelimit_app import api

    users, figures = count(1), []

    def grant():
        api.grant(next(users), "api", 1000)

    def arrival():
        """For a client that the workers are refusing."""
        user = next(users)
        with http_client(url, headers={"X-User": str(user)}) as client:
            assert client.get(PATH).status_code == 429
            api.grant(user, "api", 1000)
            start = time.perf_counter()
            while client.get(PATH).status_code != 200:
                assert time.perf_counter() - start < 10
                time.sleep(0.005)
        return time.perf_counter() - start

    for running in (0, RUNNING):
        with connection.cursor() as cursor:
            cursor.execute(FILL, [running])
            cursor.execute("ANALYZE")
        arrivals = [arrival() for _ in range(10)]
        seconds = median_seconds(grant, 50)
        memory = max(each.memory_info().rss for each in psutil.Process(server_pid).children())
        figures.append((seconds, memory))
        print(
            f"  {running:,} running: a grant takes {seconds * 1000:.0f} ms, and arrives after "
            f"{statistics.median(arrivals):.2f} s; a worker holds {memory / 2**20:.1f} MiB"
        )
        judge(max(arrivals), "s for a grant to arrive, the worst of ten", 1)
    none, many = figures
    judge(many[0] / none[0], "of a grant's time with none", 1.5)
    judge(many[1] / none[1], "of a worker's memory with none", 1.05)
    loop = [median_seconds(grant, 100) for _ in range(5)]
    judge(loop[-1] / loop[0], "of the first hundred's time for the last, in a loop of 500", 1.5)


CASES = [grants]

if __name__ == "__main__":
    import django

    django.setup()
    measure(sys.argv[1], int(sys.argv[2]))
    sys.exit(bool(timing.missed))
