"""`make bench`: the time that each limiter adds to a request. Exits with 1 on a missed target."""

import atexit
import os
import platform
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.benchmarks import cases, site, timing
from tests.servers import RedisServer


def describe_conditions(redis):
    packages = ", ".join(f"{name} {version(name)}" for name in ["Django", "redis", "limits"])
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    print(f"Redis {redis.client.info()['redis_version']} on loopback")
    print(f"Python {platform.python_version()}, {packages}")
    print(f"Medians of {timing.ROUNDS} interleaved rounds of {timing.CALLS_PER_ROUND} requests")


def main():
    folder = Path(tempfile.mkdtemp())
    # Registered first and so run last: the limiter saves its last counts there at exit.
    atexit.register(shutil.rmtree, folder)
    with RedisServer() as redis:
        site.set_up(folder, redis.url)
        describe_conditions(redis)
        targets_met = [case(folder, redis) for case in cases.ALL]
    return all(targets_met)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
