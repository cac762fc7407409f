"""Several simulated processes that take units in advance from one Redis."""

import random
from asyncio import CancelledError
from types import SimpleNamespace

import pytest

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.engine import Engine
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Op
from ratelimit_app.stores.prefetch import RETURN_SECONDS, SHARE
from tests.stores.harness import SECOND, Bench, meters
from tests.stores.model import Model

ALGORITHMS = ["token_bucket", "fixed_window"]


def limit(rate, algorithm="fixed_window", **fields):
    return meters({"rate": rate, "algorithm": algorithm}, prefetch=True, **fields)


class Process:
    """An engine whose jobs take their turns when the test's time passes."""

    def __init__(self, bench):
        self.bench, self.calls, self.is_alive = bench, 0, True
        seconds = lambda: bench.now / SECOND  # noqa: E731
        clock = SimpleNamespace(is_real=False, time=seconds, monotonic=seconds)
        self.engine = Engine(self, clock, background := Background())
        background.stop()

    def run(self, calls):
        self.calls += len(calls)
        return self.bench.store.run(calls)

    def ask(self, call):
        return self.run([call])[0]

    def spend(self, limits):
        self.ticket = ticket = Ticket(self.engine, Caller(origin_of("192.0.2.1")))
        ticket.rules = tuple({meter.rule: None for meter in limits})
        self.engine.drive(ticket.charge([(meter, "a") for meter in limits]))
        return ticket.decision

    def admitted(self, limits, times):
        return sum(self.spend(limits).allowed for _ in range(times))

    @property
    def held(self):
        return sum(stock.units for stock in self.engine.prefetcher._stocks)


class Site(Bench):
    def __init__(self, server):
        super().__init__(server)
        self.processes = [Process(self) for _ in range(4)]

    def wait(self, seconds):
        turn, until = round(RETURN_SECONDS * SECOND), self.now + round(seconds * SECOND)
        while (due := self.now - self.now % turn + turn) <= until:
            self.now = due
            for process in self.processes:
                if process.is_alive:
                    process.engine.prefetcher.give_back()
        self.now = until

    def left(self, limits):
        return [reading.remaining for reading in self.look(limits).everything]


@pytest.fixture
def site(redis_server):
    return Site(redis_server)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_processes_keep_to_the_model(site, algorithm, seed):
    dice, amount, period = random.Random(seed), 900, 3 * SECOND
    own, other = limit(f"{amount}/3 seconds", algorithm), meters("3/second", name="other")
    model, starts, admitted = Model(algorithm, period, amount, amount), [], []
    handed_out = refused = 0
    for _ in range(60):
        starts.append((site.now, len(admitted), sum(each.held for each in site.processes)))
        process, cost = dice.choice(site.processes), dice.choice([1, 1, 1, 3])
        limits = [own[0].but(cost=cost), *(other if dice.random() < 0.1 else [])]
        for _ in range(dice.choice([3, 30, 90])):
            calls, decision = process.calls, process.spend(limits)
            handed_out += process.calls == calls
            if decision.allowed:
                admitted += [site.now] * cost
                assert algorithm == "token_bucket" or model.fits(site.now, cost, 0)
                model.spend(site.now, cost, 0)
            elif list(decision.blocked_by) == ["r"]:
                refused += 1
                assert process.held == 0
                if algorithm == "fixed_window":
                    held = sum(each.held for each in site.processes)
                    assert model.used(site.now) + held + cost > amount
        site.wait(dice.choice([0, 0, 0, 0.01, 0.05, 0.1, 0.4]))
    assert handed_out > 100
    assert refused
    for start, before, held in starts if algorithm == "token_bucket" else ():
        for count, at in enumerate(admitted[before:], 1):
            assert count <= amount + amount * (at - start) / period + held
    site.wait(1)
    assert not any(each.held for each in site.processes)
    if algorithm == "fixed_window":
        assert site.left(own) == [amount - model.used(site.now)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_one_process_is_exact_and_asks_seldom(site, algorithm):
    process, limits = site.processes[0], limit("10000/day", algorithm)
    left = [process.spend(limits).readings[0].remaining for _ in range(5000)]
    assert (left, process.calls < 5000 / 100) == (list(range(9999, 4999, -1)), True)
    assert process.admitted(limits, 4950) == 4950
    before = process.calls
    assert (process.admitted(limits, 50), process.calls - before) == (50, 50)
    assert process.spend(limits).retry_after == site.look(limits).retry_after > 1


def test_a_counter_that_is_not_busy_takes_nothing(site):
    process, limits = site.processes[0], limit("10000/day")
    for spent in range(1, 40):
        process.spend(limits)
        assert site.left(limits) == [10000 - spent]
        site.wait(0.15)


def test_a_refusal_allows_for_what_others_hold(site):
    (one, other, *_), limits = site.processes, limit("1000/day")
    one.admitted(limits, 100)
    held = one.held
    assert (held > 0, other.admitted(limits, 1000)) == (True, 900 - held)
    assert other.spend(limits).retry_after == 1
    site.wait(1)
    assert other.admitted(limits, 100) == held
    assert other.spend(limits).retry_after == 86399


def test_a_killed_process_wastes_one_stock(site):
    (one, other, *_), limits = site.processes, limit("1000/day")
    one.admitted(limits, 100)
    one.is_alive = False
    site.wait(2)
    assert 0 < one.held <= 1000 // SHARE
    assert other.admitted(limits, 1000) == 900 - one.held


def test_a_stock_ends_with_its_window(site):
    (one, other, *_), limits = site.processes, limit("1000/second")
    site.wait(0.9)
    one.admitted(limits, 100)
    assert one.held
    site.wait(0.1)
    assert other.admitted(limits, 600) + one.admitted(limits, 600) + other.held == 1000


def test_an_edit_and_a_reset_end_a_stock(site):
    process, limits = site.processes[0], limit("1000/day")
    process.admitted(limits, 100)
    assert process.held
    assert process.admitted(limit("110/day"), 50) == 10
    process.admitted(limits, 100)
    process.engine.drive(process.engine.look([(limits[0], "a")], Op.RESET))
    assert (process.held, process.admitted(limits, 1100)) == (0, 1000)


def test_all_or_nothing_beside_a_rule_that_does_not_prefetch(site):
    process, own = site.processes[0], limit("1000/day")
    both = own + meters("50/day", name="other", lockout=["1m"])
    decisions = [process.spend(both) for _ in range(200)]
    assert sum(each.allowed for each in decisions) == 50
    assert sum(lock.starts_lock for each in decisions for lock in each.locks) == 1
    assert {each.readings[0].remaining for each in decisions[50:]} == {950}
    site.wait(1)
    assert site.left(own) == [950]


def test_a_request_that_is_refused_later_is_refunded(site):
    process, limits = site.processes[0], limit("1000/day")
    for _ in range(100):
        process.spend(limits)
        process.engine.drive(process.ticket.refund())
    process.engine.prefetcher.give_back(everything=True)
    assert site.left(limits) == [1000]


def test_a_client_that_hangs_up_wastes_no_more_than_it_has_asked_for(site, monkeypatch):
    process, limits = site.processes[0], limit("100000/day")
    process.admitted(limits, 5)

    def hang_up(call):
        site.store.run([call])
        raise CancelledError

    monkeypatch.setattr(process, "ask", hang_up)
    for _ in range(100):
        with pytest.raises(CancelledError):
            process.spend(limits)
    assert 105 < 100000 - site.left(limits)[0] <= 2 * 105


def test_a_shadow_rule_takes_nothing(site):
    process = site.processes[0]
    assert (process.admitted(limit("1000/day", mode="shadow"), 99), process.calls) == (99, 99)
