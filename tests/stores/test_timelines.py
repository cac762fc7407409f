"""One suite over the Lua script and the memory store."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from ratelimit_app.rules.meters import Phase
from ratelimit_app.stores.base import Op
from tests.stores.harness import SECOND, meters

BERLIN = ZoneInfo("Europe/Berlin")
ALGORITHMS = ["token_bucket", "fixed_window", "sliding_window", "sliding_log"]


@pytest.mark.parametrize("rates", [("5/minute", "20/hour"), ("20/hour", "5/minute")])
def test_refusals_by_one_limit_do_not_drain_another(bench, rates):
    both = meters(*rates)
    assert bench.admitted(both, 30) == 5
    bench.wait(60)
    assert bench.admitted(both, 10) == 5


def test_a_client_that_keeps_sending_keeps_getting_the_rate(bench):
    limit = meters("4/2s")
    bench.admitted(limit, 30, gap=1 / 3)
    assert bench.admitted(limit, 30, gap=1 / 3) == pytest.approx(20, abs=1)


def test_the_clock_is_finer_than_a_second(bench):
    assert bench.admitted(meters({"rate": "100/second", "burst": 10}), 300, gap=0.01) == 300


def test_a_burst_may_be_larger_than_the_rate(bench):
    limit = meters({"rate": "1/second", "burst": 10})
    assert bench.admitted(limit, 12) == 10
    bench.wait(3)
    assert bench.admitted(limit, 12) == 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_raising_a_limit_frees_the_difference(bench, algorithm):
    assert bench.admitted(meters({"rate": "3/hour", "algorithm": algorithm}), 5) == 3
    assert bench.admitted(meters({"rate": "10/hour", "algorithm": algorithm}), 12) == 7


def test_the_wait_stays_true_when_the_refill_is_slowed(bench):
    bench.admitted(meters("1000/hour"), 50)
    lowered = meters("10/hour")
    assert bench.spend(lowered).retry_after == 360
    bench.wait(358)
    assert not bench.spend(lowered)
    bench.wait(2)
    assert bench.spend(lowered)


@pytest.mark.parametrize(
    ("rate", "moment", "hours_left"),
    [
        ("1/day", "2027-03-28 00:00", 23),
        ("1/day", "2027-10-31 00:00", 25),
        ("1/week", "2027-03-24 00:00", 5 * 24 - 1),
        ("1/month", "2027-01-01 00:00", 31 * 24),
        ("1/month", "2028-02-01 00:00", 29 * 24),
        ("1/3 months", "2027-12-31 12:00", 12),
    ],
)
def test_quotas_follow_the_calendar(bench, rate, moment, hours_left):
    bench.now = int(datetime.fromisoformat(moment).replace(tzinfo=BERLIN).timestamp()) * SECOND
    quota = meters(rate, zone=BERLIN)
    assert bench.spend(quota)
    assert bench.spend(quota).retry_after == hours_left * 3600
    bench.wait(hours_left * 3600 - 0.001)
    assert not bench.spend(quota)
    bench.wait(0.001)
    assert bench.admitted(quota, 2) == 1


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_looking_a_refund_and_resetting(bench, algorithm):
    limit = meters({"rate": "3/hour", "algorithm": algorithm})
    bench.admitted(limit, 2)
    receipt = bench.reply
    assert [bench.look(limit).remaining for _ in range(2)] == [1, 1]
    bench.call(Op.REFUND, limit, receipt=receipt)
    assert bench.look(limit).remaining == 2
    bench.call(Op.RESET, limit)
    assert bench.look(limit).remaining == 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_spend_that_has_expired_is_not_refunded(bench, algorithm):
    limit = meters({"rate": "3/hour", "algorithm": algorithm})
    bench.spend(limit)
    receipt = bench.reply
    bench.wait(2 * 3600)
    bench.admitted(limit, 3)
    bench.call(Op.REFUND, limit, receipt=receipt)
    assert not bench.spend(limit)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_clock_that_steps_back_frees_nothing(bench, algorithm):
    limit = meters({"rate": "4/minute", "algorithm": algorithm})
    assert bench.admitted(limit, 2) == 2
    bench.wait(-600)
    assert bench.admitted(limit, 1) == 1
    bench.wait(600)
    assert bench.admitted(limit, 4) == 1


def test_the_largest_rate_counts_single_units(bench):
    limit = meters("1,000,000,000/month")
    assert [bench.spend(limit).remaining for _ in range(2)] == [999_999_999, 999_999_998]


def test_a_sliding_window_weighs_the_last_one(bench):
    limit = meters({"rate": "10/minute", "algorithm": "sliding_window"})
    bench.wait(59)
    assert bench.admitted(limit, 12) == 10
    assert bench.spend(limit).retry_after == 7
    bench.wait(31)
    assert bench.admitted(limit, 12) == 5


def test_a_leaky_bucket_hands_out_even_turns(bench):
    limit = meters({"rate": "2/second", "algorithm": "leaky_bucket", "burst": 3})
    turns = [(bench.spend(limit, max_wait=30 * SECOND), bench.reply.delay) for _ in range(5)]
    assert [delay / SECOND for decision, delay in turns if decision] == [0, 0.5, 1, 1.5]
    assert turns[-1][0].refusing[0].wait == SECOND / 2
    assert bench.spend(limit, max_wait=0).retry_after == 2


def test_only_the_last_turn_can_be_given_back(bench):
    limit = meters({"rate": "1/second", "algorithm": "leaky_bucket", "burst": 9})
    receipts = []
    for _ in range(2):
        bench.spend(limit, max_wait=30 * SECOND)
        receipts.append(bench.reply)
        bench.wait(0.25)
    for receipt, next_delay in zip(receipts, (1.5, 0.5), strict=True):
        bench.call(Op.REFUND, limit, receipt=receipt)
        bench.look(limit)
        assert bench.reply.delay == next_delay * SECOND


def test_slots_come_back_when_released_or_when_their_lease_ends(bench):
    slots = meters({"concurrent": 2})
    renewal = [slots[0].but(phase=Phase.SPEND)]
    assert [bench.spend(slots, slot_id=name).allowed for name in "abc"] == [True, True, False]
    bench.call(Op.REFUND, slots, slot_id="a")
    assert bench.spend(slots, slot_id="c")
    bench.wait(30)
    bench.spend(renewal, slot_id="c")
    bench.wait(30)
    assert [bench.spend(slots, slot_id=name).allowed for name in "de"] == [True, False]


def test_a_shadow_rule_spends_as_it_would_and_stops_nothing(bench):
    real, shadow = meters("3/hour"), meters("1/minute", "9/hour", name="s", mode="shadow")
    decisions = [bench.spend(real + shadow) for _ in range(4)]
    assert [(d.allowed, len(d.shadowed)) for d in decisions] == [(1, 0), (1, 1), (1, 1), (0, 1)]
    assert [reading.remaining for reading in bench.reply.readings] == [0, 0, 8]


def run_out(bench, limit):
    while (decision := bench.spend(limit)).allowed:
        pass
    return decision.retry_after


def test_locks_grow_are_not_extended_by_retries_and_are_forgotten(bench):
    limit = meters("2/10s", lockout=["1m", "5m"])
    for seconds in (60, 300, 300):
        assert run_out(bench, limit) == seconds
        bench.wait(seconds - 1)
        retry = bench.spend(limit)
        assert (retry.retry_after, retry.remaining, retry.locks[0].starts_lock) == (1, 0, False)
        bench.wait(1)
    bench.wait(86_401)
    assert run_out(bench, limit) == 60


def test_a_lock_lasts_until_the_limit_admits_and_is_one_step_until_then(bench):
    limit = meters("1/hour", lockout=["1m", "2h"])
    assert run_out(bench, limit) == 3600
    bench.wait(600)
    assert bench.spend(limit).retry_after == 3000
    bench.wait(3000)
    assert run_out(bench, limit) == 7200


def test_only_the_rule_that_ran_out_locks_and_looking_locks_nothing(bench):
    roomy, tight = meters("9/hour", lockout=["1d"]), meters("1/minute", name="t", lockout=["5m"])
    bench.spend(roomy + tight)
    assert bench.look(roomy + tight).retry_after == 60
    assert bench.spend(roomy + tight).retry_after == 300
    assert bench.spend(roomy)


def test_a_lockout_may_have_hundreds_of_steps(bench):
    both = meters("1/minute", lockout=["5m"] * 300) + meters("9/hour", name="next")
    assert run_out(bench, both) == 300
    assert bench.reply.readings[-1].remaining == 8


def test_a_quota_follows_the_calendar_however_long_the_store_lives(bench):
    quota = meters("1/day", zone=BERLIN)
    for days in (0, 5, 5, -3):
        bench.wait(days * 86_400)
        bench.spend(quota, client=f"after {bench.now}")
        assert bench.reply.readings[0].wait == 23 * 3600 * SECOND


@pytest.mark.parametrize("last_write", [1, 14, 16, 59])
def test_a_bucket_keeps_its_usage_for_a_period_after_any_write(bench, last_write):
    fast, slow = meters("600/minute"), meters({"rate": "6/minute", "burst": 600})
    bench.spend(fast)
    bench.wait(last_write)
    bench.spend([fast[0].but(cost=600)])
    bench.wait(59)
    assert bench.look(slow).remaining == 5
