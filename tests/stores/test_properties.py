"""Random timelines through the Lua script, the memory store and the plain model."""

import math
from dataclasses import replace
from datetime import date
from itertools import pairwise
from zoneinfo import ZoneInfo

from hypothesis import given, settings
from hypothesis import strategies as st

from ratelimit_app.rules.limits import Algorithm
from ratelimit_app.rules.meters import Phase
from ratelimit_app.stores.base import NO_ALLOWANCE, Allowance, LedgerTotal, Op
from tests.stores.harness import SECOND, Bench, meters
from tests.stores.model import Model, SettlingModel

sizes = st.integers(1, 7)
rows = st.lists(
    st.tuples(st.sampled_from(list(Algorithm)), st.sampled_from([1, 2, 7, 60]), sizes, sizes),
    min_size=1,
    max_size=3,
    unique_by=lambda row: row[:2],
)
gaps = st.sampled_from([0, 0, 1, SECOND // 3, SECOND - 1, SECOND, 7 * SECOND]) | st.integers(
    0, 130 * SECOND
)
requests = st.tuples(st.just("request"), gaps, st.integers(1, 3), st.sampled_from([0, 2, 30]))
edits = st.tuples(st.just("edit"), st.integers(0, 2), sizes, sizes)


def meter_of(model, cost):
    (meter,) = meters({"rate": f"9/{model.period // SECOND}s", "algorithm": model.algorithm})
    return replace(meter, amount=model.amount, burst=model.burst, cost=cost)


def answer(bench):
    readings = [(r.short, r.remaining, r.wait, r.starts_lock) for r in bench.reply.readings]
    return readings, bench.reply.delay


def request(benches, models, gap, cost, max_wait):
    """Send one request to both stores, and hold their answer to the model."""
    limit = [meter_of(model, cost) for model in models]
    for bench in benches:
        bench.now += gap
        decision = bench.spend(limit, max_wait=max_wait)
    now = benches[0].now
    assert answer(benches[0]) == answer(benches[1])
    assert decision.allowed == all(model.fits(now, cost, max_wait) for model in models)
    if decision.allowed:
        delay = max(model.delay(now) for model in models)
        assert benches[0].reply.delay == delay <= max_wait
        for model in models:
            model.spend(now, cost, delay)
    elif not decision.hopeless:
        wait = max(reading.wait for reading in decision.refusing)
        assert all(model.fits(now + wait, cost, max_wait) for model in models)
        assert not all(model.fits(now + wait - 1, cost, max_wait) for model in models)
    for model, reading in zip(models, decision.readings, strict=True):
        if model.algorithm != "leaky_bucket":
            assert reading.remaining == max(0, int(model.most - model.used(now)))
            longest = model.period * (2 if model.algorithm == "sliding_window" else 1)
            assert reading.wait <= longest or isinstance(model, SettlingModel)


@settings(max_examples=150)
@given(rows, st.lists(st.one_of(requests, requests, requests, edits), min_size=10, max_size=40))
def test_both_stores_decide_as_the_model_through_edits(redis_server, rows, timeline):
    benches = Bench(redis_server), Bench()
    # A bucket deeper than its rate can expire early after an edit; the next test has those.
    models = [Model(kind, period * SECOND, max(a, b), b) for kind, period, a, b in rows]
    for action, first, second, third in timeline:
        if action == "edit":
            model = models[first % len(models)]
            model.amount, model.burst = max(second, third), third
        else:
            request(benches, models, first, second, third * SECOND)


overdrafts = st.tuples(st.just("overdraw"), gaps, st.integers(1, 30), st.just(0))
refunds = st.tuples(st.just("refund"), gaps, st.integers(1, 30), st.integers(0, 3))


@settings(max_examples=250)
@given(rows, st.lists(st.one_of(requests, requests, overdrafts, refunds), min_size=10, max_size=30))
def test_both_stores_decide_as_the_model_through_refunds_and_overdrafts(
    redis_server, rows, timeline
):
    benches, payments = (Bench(redis_server), Bench()), []
    models = [SettlingModel(kind, period * SECOND, *size) for kind, period, *size in rows]

    def call(op, gap, units, **options):
        limit = [replace(meter_of(model, units), phase=Phase.SPEND) for model in models]
        for bench in benches:
            bench.now += gap
            bench.call(op, limit, **options)
        assert answer(benches[0]) == answer(benches[1])

    for action, gap, units, extra in timeline:
        if action == "request":
            request(benches, models, gap, units, extra * SECOND)
        elif action == "overdraw":
            call(Op.SPEND, gap, units)
            for model in models:
                model.spend(benches[0].now, units)
        elif payments:
            receipt, paid = payments.pop(-1 - extra % len(payments))
            call(Op.REFUND, gap, units := min(units, paid), receipt=receipt)
            for model in models:
                model.refund(benches[0].now, receipt.now, units)
        if action != "refund" and not any(r.short for r in benches[0].reply.readings):
            payments.append((benches[0].reply, units))


@settings(max_examples=100)
@given(
    st.sampled_from(["day", "week", "month"]),
    st.booleans(),
    st.lists(
        st.tuples(
            st.sampled_from([Op.SPEND, Op.SPEND, *Op]),
            st.sampled_from([0, 0, 0.0002, 1, 20, 24 * 9, 24 * 40]),
            st.integers(1, 30),
            st.sampled_from([Phase.BOTH, Phase.SPEND]),
            st.sampled_from([None, "ask", 0, 4, 9]),
        ),
        max_size=20,
    ),
)
def test_the_stores_agree_on_calendar_quotas_and_their_waits_are_true(
    redis_server, unit, overage, timeline
):
    benches = Bench(redis_server), Bench()
    (quota,) = meters(f"5/{unit}", zone=ZoneInfo("Europe/Berlin"))
    quota = quota.but(overage=overage).for_client("r", date(2020, 1, 31))
    for op, hours, cost, phase, floor in timeline:
        for bench in benches:
            bench.wait(hours * 3600)
            start, end, _ = quota.edges(bench.now / SECOND)
            intact_for = 0 if cost % 4 == 0 else math.inf
            total = LedgerTotal(floor, start, end, cost % 5 > 0, cost % 7 == 0, intact_for)
            floors = {None: None, "ask": {}}.get(floor, {("a", quota.counter): total})
            bench.call(
                op,
                [replace(quota, cost=cost, phase=phase)],
                ledger_totals=floors,
                trusted_for=7200 * SECOND,
            )
        assert answer(benches[0]) == answer(benches[1])
    for bench in benches:
        if refusing := bench.look([quota]).refusing:
            bench.now += refusing[0].wait - 1
            assert not bench.look([quota])
            bench.now += 1
        assert bench.spend([quota])


allowances = st.just(NO_ALLOWANCE) | st.builds(
    lambda plan, own, granted: Allowance(plan, own, own + granted),
    st.sampled_from([0, 5, 12]),
    st.sampled_from([0, 5, 12, 20]),
    st.integers(0, 20),
)


@settings(max_examples=150)
@given(
    st.booleans(),
    st.lists(
        st.tuples(
            st.sampled_from([Op.SPEND, Op.SPEND, Op.SPEND, *Op]),
            st.sampled_from([0, 0, 0, 0.001, 30]),
            st.sampled_from([5, 5, 0, 12]),
            st.integers(1, 15),
            st.sampled_from([Phase.BOTH, Phase.SPEND]),
            st.sampled_from([None, "ask"]) | allowances,
        ),
        min_size=5,
        max_size=20,
    ),
)
def test_the_stores_agree_on_allowances(redis_server, overage, timeline):
    benches = Bench(redis_server), Bench()
    (quota,) = meters("5/day")
    quota = quota.but(overage=overage).for_client("r", None, takes_grants=True)
    for op, hours, plan, cost, phase, allowance in timeline:
        meter = quota.but(amount=plan, burst=plan, cost=cost, phase=phase)
        for bench in benches:
            bench.wait(hours * 3600)
            total = LedgerTotal(cost % 4, *quota.edges(bench.now / SECOND)[:2], allowance=allowance)
            totals = {None: None, "ask": {}}.get(allowance, {("a", quota.counter): total})
            bench.call(op, [meter], ledger_totals=totals, trusted_for=7200 * SECOND)
        assert answer(benches[0]) == answer(benches[1])
        on_redis, in_memory = (bench.reply.readings[0].meter for bench in benches)
        assert (on_redis.amount, on_redis.extra) == (in_memory.amount, in_memory.extra)


@settings(max_examples=100)
@given(rows, st.lists(requests, min_size=10, max_size=40))
def test_no_span_admits_more_than_its_algorithm_allows(redis_server, rows, timeline):
    benches = Bench(redis_server), Bench()
    models = [Model(kind, period * SECOND, *size) for kind, period, *size in rows]
    for _, gap, cost, max_wait in timeline:
        request(benches, models, gap, min(cost, *(m.amount for m in models)), max_wait * SECOND)
    for model in models:
        for first, _ in model.spent:
            window = first - first % model.period
            if model.algorithm == "token_bucket":
                for last in (at for at, _ in model.spent if at >= first):
                    refill = (last - first) * model.amount / model.period
                    assert model.units(first, last) <= model.burst + refill
            elif model.algorithm == "sliding_log":
                assert model.units(first, first + model.period - 1) <= model.amount
            elif model.algorithm != "leaky_bucket":
                assert model.units(window, window + model.period - 1) <= model.amount
        if model.algorithm == "leaky_bucket":
            for (earlier, units), (later, _) in pairwise(model.spent):
                assert (later - earlier) * model.amount >= units * model.period


@settings(max_examples=100)
@given(
    rows,
    st.lists(
        st.tuples(st.sampled_from([Op.SPEND, *Op]), gaps, sizes, st.sampled_from(list(Phase))),
        max_size=30,
    ),
)
def test_the_stores_agree_on_every_operation(redis_server, rows, timeline):
    benches, receipts = (Bench(redis_server), Bench()), []
    models = [Model(kind, period * SECOND, max(a, b), b) for kind, period, a, b in rows]
    for number, (op, gap, cost, phase) in enumerate(timeline):
        limit = [meter_of(model, cost) for model in models] + meters({"concurrent": 3})
        limit = [replace(meter, phase=phase) for meter in limit]
        limit[:0] = meters("1/s", lockout=["2s", "20s"])[:1]
        options = {"slot_id": str(number), "max_wait": 2 * SECOND}
        if op is Op.REFUND and receipts:
            limit, options = receipts.pop(cost % len(receipts))
        elif op is Op.REFUND or (phase is Phase.SPEND and any(m.can_never_fit for m in limit)):
            continue
        for bench in benches:
            bench.now += gap
            decision = bench.call(op, limit, **options)
        assert answer(benches[0]) == answer(benches[1])
        if op is Op.SPEND and decision.allowed and phase is not Phase.TEST:
            receipts.append((limit[1:], options | {"receipt": benches[0].reply}))
