"""Either store, on a clock that the test moves."""

from datetime import UTC, datetime

from redis import ConnectionPool

from ratelimit_app.request.decision import Decision
from ratelimit_app.rules.meters import meters_of
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.validation import Site, read_rule
from ratelimit_app.stores.base import Call, Op
from ratelimit_app.stores.connections import Connections
from ratelimit_app.stores.memory import MemoryStore
from ratelimit_app.stores.redis import SCRIPT, RedisStore

SECOND = 1_000_000
START = int(datetime(2027, 3, 1, tzinfo=UTC).timestamp()) * SECOND


def meters(*limits, name="r", zone=UTC, **fields):
    rows = [{"rate": limit} if isinstance(limit, str) else limit for limit in limits]
    rule = read_rule({"name": name, "limits": rows, **fields}, Site())
    return list(meters_of(rule, "", zone, Naming()))


def connections(server):
    return Connections(ConnectionPool.from_url(server.url), timeout=10)


class OnTheTestsClock:
    """Real Redis, except that keys expire by the test's clock. Every key must have an expiry."""

    def __init__(self, server, bench):
        self.client, self.bench, self.deadlines = server.client, bench, {}
        self.client.flushall()
        self.client.script_load(SCRIPT.text)

    def send(self, commands):
        return [self._ask(command) for command in commands]

    def _ask(self, command):
        keys = command[3 : 3 + command[2]]
        for key in keys:
            if self.deadlines.get(key, float("inf")) < self.bench.now:
                self.client.delete(key)
                del self.deadlines[key]
        pipeline = self.client.pipeline().execute_command(*command)
        for key in keys:
            pipeline.pttl(key).persist(key)
        reply, *rest = pipeline.execute()
        for key, ttl in zip(keys, rest[::2], strict=True):
            if ttl >= 0:  # The slack covers real time that passed before PTTL.
                self.deadlines[key] = self.bench.now + (ttl + 200) * 1000
            assert ttl != -1 or key in self.deadlines, f"{key} never expires"
        return reply


class Bench:
    def __init__(self, server=None):
        self.now = START
        if server:
            self.store = RedisStore(OnTheTestsClock(server, self), clock=lambda: self.now)
        else:
            self.store = MemoryStore(lambda: self.now)

    def wait(self, seconds):
        self.now += round(seconds * SECOND)

    def call(self, op, meters, client="a", **options):
        (self.reply,) = self.store.run([Call(op, [(m, client) for m in meters], **options)])
        return Decision(self.reply.readings, self.reply.now)

    def spend(self, meters, client="a", **options):
        return self.call(Op.SPEND, meters, client, **options)

    def look(self, meters, client="a"):
        return self.call(Op.LOOK, meters, client)

    def admitted(self, meters, times, gap=0):
        count = 0
        for _ in range(times):
            count += self.spend(meters).allowed
            self.wait(gap)
        return count
