"""The limit rows of a rule."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from ratelimit_app.rules.rates import DAY, UNLIMITED, Rate


class Algorithm(StrEnum):
    """How a rate is counted."""

    TOKEN_BUCKET = "token_bucket"
    FIXED_WINDOW = "fixed_window"
    SLIDING_WINDOW = "sliding_window"
    SLIDING_LOG = "sliding_log"
    LEAKY_BUCKET = "leaky_bucket"


@dataclass(frozen=True)
class Limit:
    """One row of a rule: a rate or a concurrency limit, for one tier."""

    tier: str = ""
    rate: Rate | None = None
    chosen_algorithm: Algorithm | None = None
    burst: int | None = None
    concurrent: int | None = None
    overage: bool = False  # A quota admits past its amount, and the ledger says by how much.

    @property
    def unlimited(self) -> bool:
        return self.rate is None and self.concurrent is None

    @property
    def algorithm(self) -> Algorithm | None:
        if self.chosen_algorithm or not self.rate:
            return self.chosen_algorithm
        # From a day up a rate is a quota, which people expect to reset with the calendar.
        return Algorithm.FIXED_WINDOW if self.rate.period.seconds >= DAY else Algorithm.TOKEN_BUCKET

    @property
    def is_calendar_quota(self) -> bool:
        if self.rate is None or self.algorithm is not Algorithm.FIXED_WINDOW:
            return False
        return self.rate.amount > 0 and self.rate.period.follows_calendar

    @property
    def queues(self) -> bool:
        return self.algorithm is Algorithm.LEAKY_BUCKET and bool(self.burst)

    @property
    def counter(self) -> str:
        """This row's part of its counter's name. It has no amount, so that edits keep usage."""
        if self.rate:
            return f"{self.rate.period.label}.{self.algorithm}"
        return "concurrent" if self.concurrent else UNLIMITED

    def as_data(self) -> dict[str, Any]:
        data = {
            "tier": self.tier or None,
            "rate": None if self.concurrent else str(self.rate or UNLIMITED),
            "algorithm": self.chosen_algorithm and self.chosen_algorithm.value,
            "burst": self.burst,
            "concurrent": self.concurrent,
            "overage": self.overage or None,
        }
        return {name: value for name, value in data.items() if value is not None}
