"""What the app costs a worker, and how many workers one keeper can serve."""

import json
import statistics
import subprocess
import sys

from tests.benchmarks import site, timing
from tests.benchmarks.timing import report
from tests.deployment.sites import Site, redis_caches, rule, run
from tests.deployment.web_servers import Gunicorn
from tests.servers import PostgresServer, RedisServer

WORKER = """
import time

start = time.perf_counter()
from wsgiref.util import setup_testing_defaults

from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path

urlpatterns = [path("limited/", lambda request: HttpResponse(connection.ensure_connection()))]
application = get_wsgi_application()
setup_testing_defaults(environ := {"PATH_INFO": "/limited/"})
assert application(environ, lambda status, headers: None).status_code == 200
seconds = time.perf_counter() - start

import psutil

time.sleep(1.5)
process = psutil.Process()
print([process.num_threads(), process.memory_info().rss / 2**20, seconds])
"""


def on_postgresql(postgresql, redis):
    own = Site(
        site.folder, CACHES=redis_caches(redis.url), DATABASES={"default": postgresql.database}
    )
    own.manage("migrate")
    own.import_rules(rule("1000000/month"))
    return own


def guest():
    """A worker after its first request, against the same site without the app"""

    def measure(own):
        environment = own.but(ROOT_URLCONF="__main__").environment
        return json.loads(run(sys.executable, "-c", WORKER, env=environment))

    def compare(role):
        rounds = [(measure(without), measure(own)) for _ in range(7)]
        for place, what in enumerate(("threads", "MiB", "seconds to the first response")):
            before, after = (statistics.median(r[side][place] for r in rounds) for side in (0, 1))
            report(after / before, f"of the {what}, as {role}: {after:.3g} against {before:.3g}")

    with PostgresServer() as postgresql, RedisServer() as redis:
        own = on_postgresql(postgresql, redis)
        without = own.but(WITHOUT_APP=True)
        compare("the keeper")
        with Gunicorn(own) as other:
            other.flood("/open/", 2, at_once=2)
            compare("any other worker")


def keeper():
    """One keeper on PostgreSQL, with simulated workers"""
    with PostgresServer() as postgresql, RedisServer() as redis:
        own = on_postgresql(postgresql, redis)
        sys.stdout.flush()
        command = [sys.executable, "-m", "tests.benchmarks.simulated_workers"]
        if subprocess.run(command, env=own.environment, cwd=own.folder).returncode:
            timing.missed.append("keeper")


CASES = [guest, keeper]
