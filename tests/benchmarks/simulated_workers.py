"""Leaves the batches of many busy workers in Redis, for a real worker that is the keeper."""

import json
import os
import random
import sys
import time
from datetime import date
from pathlib import Path

import django
import psutil

from tests.benchmarks import timing
from tests.benchmarks.timing import judge, report
from tests.deployment.sites import Site
from tests.deployment.web_servers import Gunicorn
from tests.servers import wait_until

BATCH_SECONDS = 0.6  # How often a busy worker sends one.
REQUESTS_A_BATCH = 12  # Each is billed, and is from another client.
SECONDS = 20


class OneWorker(Gunicorn):
    workers = 1


def batch_of(chance, clients):
    from ratelimit_app.features.history.journal import RepeatedBlock
    from ratelimit_app.features.usage.ledger import Account, Customer, LedgerEntry
    from ratelimit_app.request.blocks import BLOCKED, Block

    def usage(pk):
        customer = Customer(f"user:{pk}", "pro", quota=(1_000_000, 0))
        return LedgerEntry(
            Account(f"u{pk}", "api", "requests"), date.today(), customer, 1, 1
        ).as_data()

    minute, who = int(time.time()) // 60 * 60, f"10.0.0.{chance.randrange(100)}"
    texts = dict.fromkeys(Block._fields, "") | {"client": who, "who": who, "address": who}
    block = Block(**texts | {"event": BLOCKED, "rule": "api", "retry_after": 9})
    return {
        "usage": [usage(pk) for pk in chance.sample(range(clients), REQUESTS_A_BATCH)],
        "counts": [[[minute, "pro", f"route{n}", ["api"], [], []], 3] for n in range(4)],
        "blocks": [RepeatedBlock(block, [], time.time()).as_data()],
    }


def simulate(server, workers, clients):
    """Returns how many seconds behind the keeper is at the end."""
    from django.db.models import Sum

    from ratelimit_app.models import DailyUsage
    from ratelimit_app.process import runtime
    from ratelimit_app.process.outbox import Outbox

    def billed():
        return DailyUsage.objects.aggregate(total=Sum("used", default=0))["total"]

    exchange, chance = runtime.up_to_date().exchange, random.Random(0)
    (keeper,) = psutil.Process(server.process.pid).children()
    outboxes, client, sent = [Outbox() for _ in range(workers)], server.client(), 0
    before, cpu, start = billed(), sum(keeper.cpu_times()[:2]), time.monotonic()
    while time.monotonic() - start < SECONDS:
        client.get("/open/")
        for outbox in outboxes:
            time.sleep(max(0, start + sent * BATCH_SECONDS / workers - time.monotonic()))
            outbox.add(batch_of(chance, clients))
            outbox.send(exchange)
            sent += 1
    seconds = time.monotonic() - start
    busy = (sum(keeper.cpu_times()[:2]) - cpu) / seconds
    wait_until(lambda: client.get("/open/") and not exchange.has_waiting(), seconds=300)
    behind = time.monotonic() - start - seconds
    assert billed() - before == sent * REQUESTS_A_BATCH
    print(
        f"  {workers} workers, {clients:,} clients: {sent / seconds:,.0f} batches a second, "
        f"{sent * REQUESTS_A_BATCH / seconds:,.0f} billed requests a second; the keeper uses "
        f"{busy:.0%} of a core; the ledger is exact"
    )
    return behind


if __name__ == "__main__":
    django.setup()

    with OneWorker(Site(Path.cwd(), **json.loads(os.environ["SITE_SETTINGS"]))) as server:
        for workers, clients in ((32, 1000), (500, 1000), (500, 10_000), (500, 100_000)):
            behind = simulate(server, workers, clients)
            if clients <= 10_000:
                judge(behind, "seconds until the last batch is saved", 2)
            else:
                report(behind, "seconds until the last batch is saved")
    sys.exit(bool(timing.missed))
