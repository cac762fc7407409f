"""`make bench`. Name cases to run only those. Exits with 1 on a missed target."""

import atexit
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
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


@contextmanager
def prepared():
    """Gives a new site's Redis, and the cases by name."""
    folder = Path(tempfile.mkdtemp())
    # Registered first and so run last: the limiter saves its last counts there at exit.
    atexit.register(shutil.rmtree, folder)
    with RedisServer() as redis:
        site.set_up(folder, redis)
        # They need Django set up.
        from tests.benchmarks import (
            address_lists,
            edge,
            entry_points,
            grants,
            guest,
            ledger,
            overload,
            recommended,
            scale,
            speed,
            throughput,
            traffic,
        )

        in_process = (recommended, speed, entry_points, traffic, scale, address_lists, ledger)
        modules = (*in_process, grants, guest, throughput, overload, edge)
        yield redis, {case.__name__: case for module in modules for case in module.CASES}


def run_case(name):
    with prepared() as (_, cases):
        print(f"\n{name}: {cases[name].__doc__}")
        cases[name]()
    sys.exit(bool(timing.missed))


def main(chosen):
    with prepared() as (redis, cases):
        if not cases.keys() >= set(chosen):
            sys.exit(f"The cases are: {' '.join(cases)}")
        describe_conditions(redis)
    # Each has a process of its own: memory that one has freed would hide the next one's growth.
    command = [sys.executable, "-u", "-m", __package__, "--case"]
    sys.stdout.flush()
    if failed := [name for name in chosen or cases if subprocess.call([*command, name])]:
        sys.exit(f"\nThese missed a target, or failed: {' '.join(failed)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        run_case(sys.argv[2])
    else:
        main(sys.argv[1:])
