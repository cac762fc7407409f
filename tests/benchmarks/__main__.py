"""`make bench`. Name cases to run only those. Exits with 1 on a missed target."""

import atexit
import os
import platform
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.benchmarks import site, timing
from tests.servers import RedisServer


def describe_conditions(redis):
    names = [
        "Django",
        "djangorestframework",
        "redis",
        "limits",
        "django-ratelimit",
        "django-trafficwatch",
    ]
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    print(f"Redis {redis.client.info()['redis_version']} on loopback")
    print(f"Python {platform.python_version()},", ", ".join(f"{n} {version(n)}" for n in names))
    print(f"Medians of {timing.ROUNDS} interleaved rounds of {timing.CALLS_PER_ROUND} requests")


def main(chosen):
    folder = Path(tempfile.mkdtemp())
    # Registered first and so run last: the limiter saves its last counts there at exit.
    atexit.register(shutil.rmtree, folder)
    with RedisServer() as redis:
        site.set_up(folder, redis)
        # They need Django set up.
        from tests.benchmarks import (
            edge,
            entry_points,
            guest,
            ledger,
            overload,
            scale,
            speed,
            throughput,
            traffic,
        )

        modules = (speed, entry_points, traffic, scale, ledger, guest, throughput, overload, edge)
        cases = {case.__name__: case for module in modules for case in module.CASES}
        if not cases.keys() >= set(chosen):
            sys.exit(f"The cases are: {' '.join(cases)}")
        describe_conditions(redis)
        for name in chosen or cases:
            print(f"\n{name}: {cases[name].__doc__}")
            redis.client.flushall()
            cases[name]()
    return not timing.missed


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
