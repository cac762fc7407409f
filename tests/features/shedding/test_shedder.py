"""The shedder in a simulated process, so that no test depends on the machine's speed."""

import heapq
import itertools
import random
from collections import deque
from typing import NamedTuple

import pytest

from ratelimit_app.features.shedding.shedder import Shedder

ANONYMOUS, SIGNED_IN, PRO = 0, 1, 2
CAPACITY = 40  # Four at once, of 100 ms each.


class Stream(NamedTuple):
    level: int
    share: float  # Of the capacity.
    start: float = 0
    end: float = 40
    route: str = "usual"
    seconds: float = 0.1
    rule: str = "site"
    needs_connection: bool = True


class Answer(NamedTuple):
    level: int
    sent_at: float
    seconds: float | None  # None if it was shed.


class Process:
    """`threads` take requests from the server's queue, and then wait for one of `connections`."""

    def __init__(self, threads, connections, refuses=True):
        self.threads, self.connections, self.refuses = threads, connections, refuses
        self.now, self.answers, self.pause = 0, [], (0, 0)
        self.shedder = Shedder(lambda: self.now, cpu_clock=lambda: 0)
        self.events, self.order = [], itertools.count()
        self.for_thread, self.for_connection = deque(), deque()

    def run(self, seed, *streams, spread=0.2):
        chance = random.Random(seed)
        for stream in streams:
            at = stream.start
            while (at := at + chance.expovariate(stream.share * CAPACITY)) < stream.end:
                seconds = stream.seconds * chance.lognormvariate(0, spread)
                self.at(at, self.for_thread.append, (stream._replace(seconds=seconds), at))
        while self.events:
            moment, _, act, argument = heapq.heappop(self.events)
            self.now = self.pause[1] if self.pause[0] < moment < self.pause[1] else moment
            act(argument)
            self.move_queues()
        return self

    def at(self, moment, act, argument):
        heapq.heappush(self.events, (moment, next(self.order), act, argument))

    def move_queues(self):
        while self.threads and self.for_thread:
            stream, sent_at = self.for_thread.popleft()
            is_shed = self.shedder.arrive(self.now - sent_at, stream.level, True, stream.rule)
            if is_shed:
                self.answers.append(Answer(stream.level, sent_at, None))
            if not (is_shed and self.refuses):
                self.threads -= 1
                request = stream, sent_at, self.shedder.enter(stream.level, stream.rule)
                if stream.needs_connection:
                    self.for_connection.append(request)
                else:
                    self.at(self.now + stream.seconds, self.finish, request)
        while self.connections and self.for_connection:
            self.connections -= 1
            request = self.for_connection.popleft()
            self.at(self.now + request[0].seconds, self.finish, request)

    def finish(self, request):
        stream, sent_at, passage = request
        self.threads, self.connections = (
            self.threads + 1,
            self.connections + stream.needs_connection,
        )
        self.shedder.leave(passage, stream.route or f"never again {next(self.order)}")
        self.answers.append(Answer(stream.level, sent_at, self.now - sent_at))

    def shed(self, start=0, end=99):
        return {a.level for a in self.answers if a.seconds is None and start <= a.sent_at < end}

    def times(self, start, end, level=None):
        own = (a for a in self.answers if start <= a.sent_at < end and level in (None, a.level))
        return sorted(a.seconds for a in own if a.seconds is not None)

    def share_in_time(self, start, end):
        return sum(seconds <= 1 for seconds in self.times(start, end)) / (end - start) / CAPACITY


CALM = (Stream(ANONYMOUS, 0.1), Stream(SIGNED_IN, 0.1), Stream(PRO, 0.1))
each_seed = pytest.mark.parametrize("seed", range(5))
each_shape = pytest.mark.parametrize("shape", [(4, 4), (10_000, 4), (16, 4)], ids=str)


@each_seed
@each_shape
@pytest.mark.parametrize(
    ("flooding", "shed"), [(ANONYMOUS, {ANONYMOUS}), (SIGNED_IN, {ANONYMOUS, SIGNED_IN})]
)
def test_a_flood_sheds_only_what_does_not_fit(seed, shape, flooding, shed):
    process = Process(*shape).run(seed, *CALM, Stream(flooding, 3.7, 10, 25))
    assert process.shed() == shed
    assert not process.shed(0, 10) | process.shed(30)
    calm, flooded = process.times(0, 10, PRO), process.times(15, 25, PRO)
    assert flooded[len(flooded) * 95 // 100] <= 3 * calm[len(calm) * 95 // 100]
    assert process.share_in_time(15, 25) >= 0.8


@each_seed
@each_shape
@pytest.mark.parametrize("calm", [CALM, ()], ids=["after calm", "from the start"])
def test_the_top_tier_is_shed_when_it_alone_is_too_much(seed, shape, calm):
    start = 10 if calm else 0
    process = Process(*shape).run(seed, *calm, Stream(PRO, 4, start, 25))
    assert process.share_in_time(start + 5, 25) >= 0.7


@each_seed
@each_shape
def test_a_mild_overload_is_found_too(seed, shape):
    process = Process(*shape).run(seed, *CALM, Stream(ANONYMOUS, 1, 5, 40))
    assert process.shed() == {ANONYMOUS}
    assert process.share_in_time(20, 40) >= 0.8


@each_seed
@each_shape
def test_a_shadow_rule_names_the_tiers_that_an_enforced_one_would_shed(seed, shape):
    process = Process(*shape, refuses=False).run(seed, *CALM, Stream(ANONYMOUS, 3.7, 10, 25))
    assert process.shed() == {ANONYMOUS}


@each_seed
@each_shape
@pytest.mark.parametrize("seconds", [1, 3, 10])
def test_a_pause_sheds_nobody(seed, shape, seconds):
    process = Process(*shape)
    process.pause = (10, 10 + seconds)
    assert not process.run(seed, *CALM).shed()


@each_seed
@each_shape
@pytest.mark.parametrize("route", ["usual", "slow"])
def test_a_few_slow_requests_shed_nobody(seed, shape, route):
    slow = Stream(ANONYMOUS, 0.01, 10, 40, route, seconds=2)
    assert not Process(*shape).run(seed, *CALM, slow).shed()


@each_seed
def test_slow_requests_that_fill_one_worker_for_a_moment_shed_nobody(seed):
    process = Process(4, 4)
    for at in (10, 10.2, 10.4):
        process.at(at, process.for_thread.append, (Stream(ANONYMOUS, 0, seconds=3), at))
    assert not process.run(seed, Stream(ANONYMOUS, 0.6)).shed()


@each_seed
@pytest.mark.parametrize("shape", [(4, 4), (16, 4)], ids=str)
def test_it_ends_though_the_process_was_never_seen_at_its_best(seed, shape):
    heavy = Stream(ANONYMOUS, 0.3, 10, 20, seconds=1)
    process = Process(*shape).run(seed, Stream(ANONYMOUS, 0.6, 0, 60), heavy)
    assert process.shed(10, 20)
    assert not process.shed(35)


@each_seed
@pytest.mark.parametrize("spread", [0.01, 0.3])
def test_what_queues_for_nothing_sheds_nobody(seed, spread):
    ten_times_the_traffic = Stream(ANONYMOUS, 3, 10, 20)
    a_slower_service = Stream(ANONYMOUS, 0.3, 20, 40, seconds=3)
    streams = (Stream(PRO, 0.3, 0, 20), ten_times_the_traffic, a_slower_service)
    assert not Process(10_000, 10_000).run(seed, *streams, spread=spread).shed()


@each_seed
@each_shape
def test_a_scarce_resource_that_becomes_slower_is_an_overload(seed, shape):
    slower = (Stream(ANONYMOUS, 0.3, 10, 120, seconds=1), Stream(PRO, 0.02, 10, 120, seconds=1))
    process = Process(*shape).run(seed, Stream(PRO, 0.3, 0, 10), *slower)
    assert ANONYMOUS in process.shed(10, 20)
    assert len(process.times(100, 120)) >= 0.7 * 20 * 4
    assert max(process.times(100, 120, PRO)) < 8


@each_seed
@pytest.mark.parametrize("level", [ANONYMOUS, PRO])
def test_shedding_that_does_not_help_stops(seed, level):
    """So uneven a slowdown cannot be told from a queue, until shedding has been tried."""
    slower = (Stream(each, 1, 10, 90, seconds=2) for each in (level, PRO))
    process = Process(10_000, 10_000).run(seed, Stream(PRO, 2, 0, 10), *slower, spread=1)
    assert not process.shed(35)


@each_seed
def test_a_flood_is_seen_though_no_route_comes_twice(seed):
    streams = (*CALM, Stream(ANONYMOUS, 3.7, 10, 25))
    process = Process(10_000, 4).run(seed, *(each._replace(route="") for each in streams))
    assert process.shed() == {ANONYMOUS}
    assert process.share_in_time(15, 25) >= 0.8


@each_seed
@pytest.mark.parametrize(("threads", "is_shed_too"), [(10_000, False), (4, True)])
def test_a_jammed_route_sheds_under_other_rules_only_if_it_takes_their_workers(
    seed, threads, is_shed_too
):
    healthy = Stream(
        ANONYMOUS, 0.3, route="other", seconds=0.01, rule="other", needs_connection=False
    )
    process = Process(threads, 4).run(
        seed, healthy, Stream(SIGNED_IN, 0.3), Stream(SIGNED_IN, 3.7, 10, 25)
    )
    assert process.shed() == {SIGNED_IN, *[ANONYMOUS] * is_shed_too}


def test_a_request_whose_end_is_never_heard_of_does_not_stay_in_flight():
    shedder = Shedder(lambda: 0)
    for _ in range(5):
        shedder.enter(ANONYMOUS)
    assert shedder.enter(ANONYMOUS).crowd == 1
