"""The line of a `Limiter`'s waiters, in the Lua script and in the memory store."""

import heapq

from hypothesis import given, settings
from hypothesis import strategies as st

from ratelimit_app.rules.limits import Algorithm
from ratelimit_app.stores.base import Op, Turn
from tests.stores.harness import SECOND, Bench, meters

algorithms = st.sampled_from(list(Algorithm))
gaps = st.sampled_from([0, 0, 0, SECOND // 3, SECOND, 4 * SECOND])
costs = st.integers(1, 4)
turns = st.builds(
    Turn,
    st.just("line"),
    st.just(0),
    st.sampled_from([0, SECOND, 99 * SECOND, 99 * SECOND]),
    st.sampled_from([0] * 9 + [3 * SECOND]),
    st.sampled_from(["", "a", "b", "c", "d", "e"]),
)
ops = st.sampled_from([Op.SPEND] * 9 + [Op.LOOK, Op.FORESEE, Op.RESET])


def ask(benches, limits, op, turn):
    """Both stores must give the same answer."""
    limits = [meter.but(cost=turn.cost) for meter in limits]
    first, second = (bench.call(op, limits, turn=turn) for bench in benches)
    said = [[(r.short, r.remaining, r.wait) for r in each.readings] for each in (first, second)]
    assert said[0] == said[1]
    return first


@settings(max_examples=150)
@given(algorithms, st.lists(st.tuples(gaps, ops, turns), max_size=40))
def test_the_stores_agree(redis_server, algorithm, steps):
    benches = [Bench(redis_server), Bench()]
    limits = meters({"rate": "4/2s", "algorithm": algorithm}, "30/minute")
    for gap, op, turn in steps:
        for bench in benches:
            bench.now += gap
        ask(benches, limits, op, turn._replace(cost=1 + " abcde".find(turn.waiter)))


@settings(max_examples=100)
@given(algorithms, st.lists(st.tuples(gaps, costs), min_size=1, max_size=12))
def test_no_waiter_is_served_later_for_those_that_come_after_it(redis_server, algorithm, arrivals):
    limits = meters({"rate": "4/2s", "algorithm": algorithm})

    def served_at(arrivals):
        benches, due, served = [Bench(redis_server), Bench()], [], {}
        for number in range(len(arrivals)):
            due.append((benches[0].now + sum(gap for gap, _ in arrivals[: number + 1]), number))
        while due:
            now, number = heapq.heappop(due)
            benches[0].now = benches[1].now = now
            turn = Turn("line", arrivals[number][1], 999 * SECOND, waiter=f"w{number}")
            if decision := ask(benches, limits, Op.SPEND, turn):
                served[number] = now
            else:
                heapq.heappush(due, (now + decision.refusing[0].wait, number))
        assert not redis_server.client.keys("*line")
        return served

    half = len(arrivals) // 2 + 1
    alone, followed = served_at(arrivals[:half]), served_at(arrivals)
    assert {number: followed[number] for number in alone} == alone


def test_a_waiter_that_has_died_loses_its_place(redis_server):
    benches, limits = [Bench(redis_server), Bench()], meters("4/4s")
    assert ask(benches, limits, Op.SPEND, Turn("line", 4))
    assert not ask(benches, limits, Op.SPEND, Turn("line", 4, 9 * SECOND, waiter="dead"))
    admitted = []
    for seconds in (5.9, 0.1):
        for bench in benches:
            bench.wait(seconds)
        admitted.append(bool(ask(benches, limits, Op.SPEND, Turn("line", 1))))
    assert admitted == [False, True]
