"""The shedder in a simulated process."""

import pytest

from ratelimit_app.features.shedding.shedder import Shedder
from tests.features.shedding.simulation import (
    ANONYMOUS,
    CAPACITY,
    FAIR,
    LAST_FIRST,
    MANY,
    PRO,
    SIGNED_IN,
    UNFAIR,
    Process,
    Stream,
)

CALM = (Stream(ANONYMOUS, 0.1), Stream(SIGNED_IN, 0.1), Stream(PRO, 0.1))
each_seed = pytest.mark.parametrize("seed", range(3))
each_shape = pytest.mark.parametrize("shape", [(4, 4), (MANY, 4), (16, 4)], ids=str)
each_order = pytest.mark.parametrize(
    "order", [FAIR, UNFAIR, LAST_FIRST], ids=["fair", "unfair", "last first"]
)


@each_seed
@each_shape
@each_order
@pytest.mark.parametrize("times", [2, 4, 10])
@pytest.mark.parametrize(
    ("flooding", "shed"), [(ANONYMOUS, {ANONYMOUS}), (SIGNED_IN, {ANONYMOUS, SIGNED_IN})]
)
def test_a_flood_sheds_only_what_does_not_fit(seed, shape, order, times, flooding, shed):
    process = Process(*shape, order).run(seed, *CALM, Stream(flooding, times - 0.3, 10, 25))
    assert process.shed() == shed
    assert not process.shed(0, 10) | process.shed(30)
    most = 5 if order == LAST_FIRST else 3  # There, whoever comes first waits until all are served.
    assert process.p95(15, 25, PRO) <= most * process.p95(0, 10, PRO)
    assert process.share_in_time(15, 25) >= 0.8


@each_seed
@each_shape
@pytest.mark.parametrize("idle", [12, 20, 30])
def test_a_second_crowd_is_seen_as_soon_as_the_first(seed, shape, idle):
    first = [each._replace(end=25) for each in (*CALM, Stream(ANONYMOUS, 3.7, 10))]
    start = 25 + idle
    second = [each._replace(start=start, end=start + 15) for each in first]
    process = Process(*shape).run(seed, *first, *second)
    assert process.shed(start, start + 1.5) == {ANONYMOUS}
    assert max(process.times(start, start + 15, PRO)) < 3


@each_seed
def test_threads_take_turns_at_refusing(seed):
    """If all refuse at once, they share the core, and serve nobody for longer."""
    process = Process(4, 4, refusal_seconds=0.0015)
    process.run(seed, *CALM, Stream(ANONYMOUS, 9.7, 10, 25), spread=0.01)
    assert process.share_in_time(15, 25) >= 0.8


@each_seed
@pytest.mark.parametrize("threads", [1, 4, MANY])
@pytest.mark.parametrize("flooding", [ANONYMOUS, PRO])
def test_a_flood_of_computing(seed, threads, flooding):
    streams = (*CALM, Stream(flooding, 3.7, 10, 25))
    streams = (each._replace(needs="core", seconds=0.025) for each in streams)
    process = Process(threads, 0).run(seed, *streams)
    assert max(process.shed()) == flooding
    assert process.share_in_time(15, 25) >= 0.8


@each_seed
@each_order
def test_a_queue_that_the_server_keeps_short_is_an_overload(seed, order):
    process = Process(4, 4, order, backlog=50).run(seed, *CALM, Stream(ANONYMOUS, 3.7, 10, 25))
    assert process.shed() == {ANONYMOUS}
    assert process.p95(15, 25, PRO) <= 3 * process.p95(0, 10, PRO)


@each_seed
@each_shape
@each_order
def test_a_crowd_that_waits_for_its_answers_is_an_overload(seed, shape, order):
    """Its queue is long at once, and then does not grow."""
    process = Process(*shape, order).run(seed, *CALM, Stream(ANONYMOUS, 0, 10, 30, clients=200))
    assert process.shed() == {ANONYMOUS}
    assert process.p95(18, 30, PRO) <= 3 * process.p95(0, 10, PRO)
    assert process.share_in_time(18, 30) >= 0.8


@each_seed
@each_shape
@pytest.mark.parametrize("calm", [CALM, ()], ids=["after calm", "from the start"])
def test_the_top_tier_is_shed_when_it_alone_is_too_much(seed, shape, calm):
    start = 10 if calm else 0
    process = Process(*shape).run(seed, *calm, Stream(PRO, 4, start, 25))
    assert process.share_in_time(start + 5, 25) >= 0.7


@each_seed
@each_shape
@pytest.mark.parametrize("order", [FAIR, UNFAIR])
def test_a_mild_overload_is_found_too(seed, shape, order):
    process = Process(*shape, order).run(seed, *CALM, Stream(ANONYMOUS, 0.9, 5, 60))
    assert process.shed() == {ANONYMOUS}
    assert process.p95(20, 60, PRO) < 4  # Seconds. Left alone, the wait would reach 11.
    assert len(process.times(20, 60)) >= 0.85 * 40 * CAPACITY


@each_seed
@each_shape
def test_a_shadow_rule_names_the_tiers_that_an_enforced_one_would_shed(seed, shape):
    process = Process(*shape, refuses=False).run(seed, *CALM, Stream(ANONYMOUS, 3.7, 10, 25))
    assert process.shed() == {ANONYMOUS}


@each_seed
@each_shape
@each_order
@pytest.mark.parametrize("seconds", [1, 3, 10])
def test_a_pause_sheds_nobody(seed, shape, order, seconds):
    assert not Process(*shape, order, pause=(10, 10 + seconds)).run(seed, *CALM).shed()


@each_seed
@each_shape
@each_order
def test_a_busy_site_that_keeps_up_sheds_nobody(seed, shape, order):
    assert not Process(*shape, order).run(seed, Stream(ANONYMOUS, 0.8, 0, 60)).shed()


@each_seed
@pytest.mark.parametrize("start", [0, 10])
def test_long_streams_shed_nobody(seed, start):
    streams = Stream(ANONYMOUS, 1, start, 40, "stream", seconds=15, needs="time")
    assert not Process(MANY, 4).run(seed, *CALM, streams).shed()


@each_seed
@pytest.mark.parametrize("seconds", [1, 3, 10])
def test_a_slower_service_behind_one_route_sheds_nobody(seed, seconds):
    before = Stream(ANONYMOUS, 0.3, 0, 10, "outside", needs="time")
    after = before._replace(start=10, end=80, seconds=seconds)
    others = Stream(ANONYMOUS, 0.3, 0, 80)
    assert not Process(MANY, 4).run(seed, others, before, after).shed()


@each_seed
@each_shape
@pytest.mark.parametrize("route", ["usual", "slow"])
def test_a_few_slow_requests_shed_nobody(seed, shape, route):
    slow = Stream(ANONYMOUS, 0.01, 10, 40, route, seconds=2)
    assert not Process(*shape).run(seed, *CALM, slow).shed()


@each_seed
def test_slow_requests_that_fill_one_worker_for_a_moment_shed_nobody(seed):
    slow = (Stream(ANONYMOUS, 0, at, at, seconds=3, clients=1) for at in (10, 10.2, 10.4))
    assert not Process(4, 4).run(seed, Stream(ANONYMOUS, 0.6), *slow).shed()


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
    assert not Process(MANY, MANY).run(seed, *streams, spread=spread).shed()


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
    process = Process(MANY, MANY).run(seed, Stream(PRO, 2, 0, 10), *slower, spread=1)
    assert not process.shed(35)


@each_seed
def test_a_flood_is_seen_though_no_route_comes_twice(seed):
    streams = (*CALM, Stream(ANONYMOUS, 3.7, 10, 25))
    process = Process(MANY, 4).run(seed, *(each._replace(route="") for each in streams))
    assert process.shed() == {ANONYMOUS}
    assert process.share_in_time(15, 25) >= 0.8


@each_seed
@pytest.mark.parametrize(("threads", "is_shed_too"), [(MANY, False), (4, True)])
def test_a_jammed_route_sheds_under_other_rules_only_if_it_takes_their_workers(
    seed, threads, is_shed_too
):
    healthy = Stream(ANONYMOUS, 0.3, route="other", seconds=0.01, rule="other", needs="time")
    process = Process(threads, 4, least_wait=0.002).run(
        seed, healthy, Stream(SIGNED_IN, 0.3), Stream(SIGNED_IN, 3.7, 10, 25)
    )
    assert process.shed() == {SIGNED_IN, *[ANONYMOUS] * is_shed_too}


def test_a_request_whose_end_is_never_heard_of_does_not_stay_in_flight():
    shedder = Shedder(lambda: 0)
    for _ in range(5):
        shedder.enter(ANONYMOUS, "usual")
    assert shedder.enter(ANONYMOUS, "usual").crowd == 1
