"""What is particular to each store."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.request.caller import Caller
from ratelimit_app.stores.base import Call, Op
from ratelimit_app.stores.memory import MemoryStore
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.shared import SharedStore
from tests.servers import RedisServer, wait_until
from tests.stores.harness import START, connections, meters


def admits(store, limit, client="a"):
    reply = store.ask(Call(Op.SPEND, [(meter, client) for meter in limit]))
    return not any(reading.short for reading in reply.readings)


@pytest.fixture
def redis_store(redis_server):
    redis_server.client.flushall()
    return RedisStore(connections(redis_server))


@pytest.mark.parametrize("kind", ["redis", "memory"])
def test_threads_get_exactly_the_limit(redis_store, kind):
    store, limit = redis_store if kind == "redis" else MemoryStore(), meters("100/hour")
    with ThreadPoolExecutor(32) as pool:
        assert sum(pool.map(lambda _: admits(store, limit), range(1000))) == 100


def test_async_calls_from_many_loops_get_exactly_the_limit(redis_store):
    store, call = SharedStore(redis_store), Call(Op.SPEND, [(meters("100/hour")[0], "a")])

    async def burst(_):
        replies = await asyncio.gather(*(store.arun([call]) for _ in range(250)))
        return sum(not reply.readings[0].short and not reply.local for (reply,) in replies)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda n: asyncio.run(burst(n)), range(4))) == 100
    store.close()


def test_a_decision_is_one_command_however_many_limits(redis_store, redis_server):
    limit = meters("5/second", "10/minute", "20/day")
    admits(redis_store, limit)
    redis_server.client.config_resetstat()
    admits(redis_store, limit)
    assert redis_server.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 1


def test_flushed_scripts_are_sent_again_and_charge_once(redis_store, redis_server):
    redis_server.client.script_flush()
    replies = redis_store.run([Call(Op.SPEND, [(meters("5/hour")[0], "a")])] * 3)
    assert [reply.readings[0].remaining for reply in replies] == [4, 3, 2]


def test_a_lone_call_also_sends_a_flushed_script_again(redis_store, redis_server):
    redis_server.client.script_flush()
    call = Call(Op.SPEND, [(meters("5/hour")[0], "a")])
    assert [redis_store.ask(call).readings[0].remaining for _ in range(2)] == [4, 3]


def test_keys_are_short_expire_and_hold_no_value(redis_store, redis_server):
    caller = Caller(origin_of("1.2.3.4"), values={"org": "secret\0" * 10_000})
    admits(redis_store, meters("5/minute", "5/day", name="n" * 64), caller.client(("org",)))
    keys = redis_server.client.keys()
    assert len(keys) == 2
    for key in keys:
        assert len(key) <= 30
        assert b"secret" not in key
        assert redis_server.client.pttl(key) > 0


@pytest.mark.parametrize(
    ("algorithm", "most_periods"),
    [("token_bucket", 1.25), ("fixed_window", 1), ("sliding_window", 2)],
)
def test_later_writes_leave_the_expiry_alone(redis_store, redis_server, algorithm, most_periods):
    limit, client = meters({"rate": "9/hour", "algorithm": algorithm}), redis_server.client
    redis_store.clock = lambda: START
    admits(redis_store, limit)
    client.config_resetstat()
    assert sum(admits(redis_store, limit) for _ in range(9)) == 8
    assert "cmdstat_set" not in client.info("commandstats")
    assert client.ttl(*client.keys()) == pytest.approx(most_periods * 3600, abs=60)


def test_memory_is_bounded_and_keeps_the_active_client():
    store, limit = MemoryStore(max_keys=100), meters("1/hour")
    assert admits(store, limit, "busy")
    for n in range(1000):
        admits(store, limit, str(n))
        assert not admits(store, limit, "busy")
    assert len(store) == 100


def test_memory_answers_a_finalizer_that_interrupts_another_call():
    limit, answers, interruptions = meters("1/hour"), [], ["stream"]

    def clock():  # The garbage collector can run at any point of a call, as this does.
        if interruptions:
            answers.append(admits(store, limit, interruptions.pop()))
        return START

    store = MemoryStore(clock)
    request = threading.Thread(target=lambda: answers.append(admits(store, limit)), daemon=True)
    request.start()
    request.join(10)
    assert answers == [True, True]


def test_memory_decides_while_redis_is_away():
    with RedisServer() as server:
        store, limit = SharedStore(RedisStore(connections(server))), meters("2/hour")
        server.kill()
        assert [admits(store, limit) for _ in range(3)] == [True, True, False]
        server.start()
        wait_until(lambda: store.fault is None)
        assert admits(store, limit)
        assert server.client.keys("rl:{a}*")
        store.close()
