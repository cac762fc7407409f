"""Time and memory with as many networks as the named lists can hold."""

import gc
import random
import time
import tracemalloc
from ipaddress import IPv4Address, IPv6Address

from ratelimit_app.features.address_lists import loading
from ratelimit_app.features.address_lists.following import AddressLists
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.address_lists.table import pack
from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.models import AccessEntry
from ratelimit_app.process import runtime
from ratelimit_app.wsgi import RateLimitMiddleware
from tests.benchmarks import site
from tests.benchmarks.timing import judge, report

MIB = 2**20


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def named_lists():
    """the most networks that lists can hold, in five lists, one of them IPv6"""
    bits, size = random.Random(0).getrandbits, loading.MAX_LISTED // 5
    site.use_rules(site.rule("100/hour"))
    service = RateLimitMiddleware(None, site.redis.url).process
    lists = service.feature(Lists)

    def arrival(address):
        while not lists.deciding(address):
            if not service.ready:
                service.get_ready()
            time.sleep(0.005)

    def load(number):
        last = IPv4Address(f"192.0.2.{number}")
        networks = [
            str(IPv4Address(bits(31))) if number else f"{IPv6Address(bits(64) << 64)}/64"
            for _ in range(size - 1)
        ]
        return seconds(
            lambda: (loading.load(f"l{number}", [*networks, str(last)], "deny"), arrival(last))
        )

    def deny(number):
        address = IPv4Address(f"198.51.100.{number}")
        return seconds(lambda: (AccessEntry.objects.create(network=str(address)), arrival(address)))

    report([load(number) for number in range(5)][-1], "s from loading the last list to a wrapper")
    judge(max(map(deny, range(5))), "s for one more entry to arrive, the worst of five", 1)

    active = runtime.up_to_date()
    active.snapshot.expire()
    report(seconds(active.snapshot.read), "s for the keeper's whole reading, once a minute")
    named = service.feature(AddressLists)
    report(seconds(lambda: named.fetch(**named.published)), "s for a process to fetch the lists")
    judge(len(named.loaded.table) / MIB, "MiB of networks in each process", 15)
    report(named.ask_redis("STRLEN") / MIB, "MiB in Redis")
    addresses = [IPv4Address(bits(32)) for _ in range(20_000)]
    for what, each in (("a new", addresses), ("a recent", addresses[:1] * 20_000)):
        report(
            seconds(lambda each=each: list(map(lists.deciding, each))) * 50,
            f"µs for {what} address",
        )

    gc.collect()
    tracemalloc.start()
    pack(AddressList.objects.values_list("networks", flat=True).iterator(1))
    report(tracemalloc.get_traced_memory()[1] / MIB, "MiB at the peak, in the process that packs")
    tracemalloc.stop()
    service.close()


CASES = [named_lists]
