"""A meter is one limit row of one rule, in the form that stores and headers use."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from enum import IntEnum
from functools import cached_property

from ratelimit_app.core.callers import digest
from ratelimit_app.core.rates import Period
from ratelimit_app.core.rules import Limit, Rule

MICROSECONDS = 1_000_000


class Kind(IntEnum):
    """How a store counts. The numbers are shared with the Lua script."""

    CLOSED = 0  # The cost can never fit, so there is nothing to count.
    TOKEN_BUCKET = 1
    FIXED_WINDOW = 2


@dataclass(frozen=True, eq=False)
class Meter:
    rule: Rule
    name: str  # In headers.
    counter: str  # In keys.
    algorithm: Kind
    amount: int
    burst: int
    period: Period
    zone: tzinfo
    cost: int = 1

    @cached_property
    def capacity(self) -> int:
        """The most that one client can spend at once."""
        return self.burst if self.algorithm is Kind.TOKEN_BUCKET else self.amount

    @cached_property
    def kind(self) -> Kind:
        return self.algorithm if self.cost <= self.capacity else Kind.CLOSED

    @cached_property
    def policy(self) -> str:
        """This meter's item in `RateLimit-Policy`."""
        item = f'"{self.name}";q={self.amount};w={self.period.seconds}'
        return item if self.capacity == self.amount else f"{item};rl-burst={self.burst}"

    def edges(self, moment: float) -> tuple[int, ...]:
        """For a calendar window: its start, its end and the next one's end, in microseconds.

        A store picks the first edge after its own time, so the clocks may differ by a day.
        """
        if self.kind is not Kind.FIXED_WINDOW or not self.period.follows_calendar:
            return ()
        return tuple(self.period.edge(moment, self.zone, n) * MICROSECONDS for n in range(3))


def meters_of(rule: Rule, tier: str, zone: tzinfo) -> Iterator[Meter]:
    limits = rule.limits_for(tier)
    for limit in limits:
        if limit.rate is None or limit.algorithm is None:
            continue
        yield Meter(
            rule=rule,
            name=_policy_name(rule, limit, limits),
            counter=digest(f"{rule.name} {limit.tier} {limit.counter}", size=6),
            algorithm=Kind[limit.algorithm.name],
            amount=limit.rate.amount,
            burst=limit.rate.amount if limit.burst is None else limit.burst,
            period=limit.rate.period,
            zone=zone,
        )


def _policy_name(rule: Rule, limit: Limit, limits: tuple[Limit, ...]) -> str:
    """`api`, or as much of `api.1m.token_bucket` as tells the row from the caller's others."""
    if len(limits) == 1:
        return rule.name
    periods = [row.counter.partition(".")[0] for row in limits]
    period = limit.counter.partition(".")[0]
    return f"{rule.name}.{period if periods.count(period) == 1 else limit.counter}"
