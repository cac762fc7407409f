"""Random histories of one customer, through the whole product and through a plain model."""

import random
from dataclasses import dataclass
from datetime import date, timedelta

import pytest
from django.core.cache import cache

from ratelimit_app import api
from ratelimit_app.api import Limiter
from ratelimit_app.models import Grant, Tier, Usage

PLANS = {"prepaid": 0, "small": 10, "large": 25}
QUOTA, OVERAGE = "quota", "overage"
STEPS = 70
quota = Limiter(rule="api")


@dataclass(eq=False)
class Units:
    """One grant."""

    left: int
    ends_after: int | None  # A month's number.
    used: int = 0
    expired: int = 0
    taken_back: int = 0


class Books:
    """The model. It notes where each single unit came from."""

    def __init__(self):
        self.plan, self.own_quota, self.month = 0, None, 0
        self.grants = []
        self.counted = []  # The sources of the units since the last renewal or reset.
        self.billed = [self.counted]

    @property
    def room(self):
        amount = self.plan if self.own_quota is None else self.own_quota
        return max(0, amount - self.counted.count(QUOTA) - self.counted.count(OVERAGE))

    @property
    def balance(self):
        return sum(each.left for each in self.grants)

    def spend(self, cost):
        for _ in range(cost):
            usable = [each for each in self.grants if each.left and not self.room]
            if grant := min(usable, key=lambda each: each.ends_after is None, default=None):
                grant.left -= 1
                grant.used += 1
            self.counted.append(grant or (QUOTA if self.room else OVERAGE))

    def refund(self, units, sources):
        for _ in range(units):
            if isinstance(grant := sources.pop(), Units):
                grant.used -= 1
                grant.left += 1
        self._expire()

    def take_back(self, units, rolls_over):
        newest = self.grants[::-1]
        for grant in sorted(newest, key=lambda each: (each.ends_after is None) != rolls_over):
            part = min(units, grant.left)
            grant.left -= part
            grant.taken_back += part
            units -= part

    def start_afresh(self, months):
        self.month += months
        self.counted = []
        self.billed.append(self.counted)
        self._expire()

    def totals(self):
        sources = [source for each in self.billed for source in each]
        granted = sum(isinstance(source, Units) for source in sources)
        return len(sources), sources.count(OVERAGE), granted

    def _expire(self):
        for grant in self.grants:
            if grant.ends_after is not None and grant.ends_after < self.month:
                grant.expired += grant.left
                grant.left = 0


class History:
    """Each step is taken in the product, and in the books."""

    def __init__(self, seed, customer, has_overage, go_to, reset):
        self.chance, self.books = random.Random(seed), Books()
        self.customer, self.has_overage = customer, has_overage
        self.go_to, self._reset = go_to, reset
        self.today = date(2031, 3, 10)
        self.latest = None  # A spend that can still be refunded: its receipt, cost and sources.

    def spend(self):
        cost, books = self.chance.randint(1, 9), self.books
        decision = quota.spend(self.customer, cost=cost)
        assert decision.allowed == (self.has_overage or cost <= books.room + books.balance)
        if decision.allowed:
            books.spend(cost)
            self.latest = decision.receipt, cost, books.counted

    def refund(self):
        if self.latest:
            receipt, cost, sources = self.latest
            units, self.latest = self.chance.randint(1, cost), None
            quota.settle(self.customer, cost - units, reserved=receipt)
            self.books.refund(units, sources)

    def grant(self):
        units, rolls_over = self.chance.randint(1, 12), self.chance.random() < 0.5
        assert api.grant(self.customer, "api", units, rolls_over=rolls_over)
        self.books.grants.append(Units(units, None if rolls_over else self.books.month))

    def take_back(self):
        units, rolls_over = self.chance.randint(1, 12), self.chance.random() < 0.5
        api.grant(self.customer, "api", -units, rolls_over=rolls_over)
        self.books.take_back(units, rolls_over)

    def change_plan(self):
        name = self.chance.choice(list(PLANS))
        self.customer.ratelimit_tiers.set(Tier.objects.filter(name=name))
        self.books.plan = max(PLANS[name], self.has_overage)  # A plan of 0 can have no overage.

    def set_quota(self):
        self.books.own_quota = self.chance.choice([None, None, 0, 6, 30])
        api.set_quota(self.customer, "api", self.books.own_quota)

    def wait(self):
        before = self.today
        self.today += timedelta(days=self.chance.choice([1, 1, 25]))
        self.go_to(f"{self.today} 12:00")
        if self.today.month != before.month:
            self.books.start_afresh(months=1)

    def reset(self):
        self._reset()
        self.books.start_afresh(months=0)
        self.latest = None

    def flush(self):
        cache.clear()

    def take_a_step(self):
        usual = [self.spend] * 6 + [self.refund, self.grant, self.wait] * 2
        rare = [self.take_back, self.change_plan, self.set_quota, self.reset, self.flush]
        self.chance.choice(usual + rare)()

    def check(self):
        books = self.books
        assert api.balance(self.customer, "api") == books.balance
        assert quota.peek(self.customer).remaining == books.room + books.balance
        rows = Grant.objects.filter(units__gt=0).order_by("pk")
        for row, grant in zip(rows, books.grants, strict=True):
            assert (row.used, row.taken_back) == (grant.used, grant.taken_back)
            assert row.units == row.used + row.left_on(self.today) + grant.expired + row.taken_back
        months = Usage.objects.values()
        billed = tuple(sum(m[name] for m in months) for name in ("used", "overage", "granted"))
        assert billed == books.totals()


@pytest.mark.parametrize("has_overage", [False, True])
@pytest.mark.parametrize("seed", [0, 15])
def test_it_admits_and_bills_as_the_model(each_store, rule, ada, go_to, seed, has_overage):
    rows = []
    for name, amount in PLANS.items():
        Tier.objects.create(name=name)
        rate = f"{max(amount, int(has_overage))}/month"
        rows.append({"tier": name, "rate": rate, "overage": has_overage})
    rule(*rows, unit="tokens")
    history = History(seed, ada, has_overage, go_to, lambda: quota.reset(ada))
    history.change_plan()
    for _ in range(STEPS):
        history.take_a_step()
        history.check()
