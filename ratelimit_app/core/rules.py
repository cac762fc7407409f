"""The one rule that every entry point applies, and its limit rows."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from functools import cached_property
from typing import Any

from ratelimit_app.core.rates import DAY, UNLIMITED, Rate

ANONYMOUS = "anonymous"
AUTHENTICATED = "authenticated"
BUILT_IN_TIERS = (ANONYMOUS, AUTHENTICATED)
BUILT_IN_KEYS = ("ip", "user", "global")


class Mode(StrEnum):
    ENFORCE = "enforce"
    OFF = "off"


class Algorithm(StrEnum):
    TOKEN_BUCKET = "token_bucket"
    FIXED_WINDOW = "fixed_window"

    @classmethod
    def default_for(cls, rate: Rate) -> "Algorithm":
        """From a day up a rate is a quota, which people expect to reset with the calendar."""
        return cls.FIXED_WINDOW if rate.period.seconds >= DAY else cls.TOKEN_BUCKET


class Need(IntEnum):
    """How much of a request must be known before a rule can be decided."""

    ADDRESS = 0
    VIEW = 1
    USER = 2


@dataclass(frozen=True)
class Limit:
    tier: str = ""
    rate: Rate | None = None
    chosen_algorithm: Algorithm | None = None
    burst: int | None = None

    @property
    def unlimited(self) -> bool:
        return self.rate is None

    @property
    def algorithm(self) -> Algorithm | None:
        return self.chosen_algorithm or (Algorithm.default_for(self.rate) if self.rate else None)

    @property
    def counter(self) -> str:
        """What tells this row's counter from others. Never the amount: edits keep usage."""
        return f"{self.rate.period.label}.{self.algorithm}" if self.rate else UNLIMITED

    def as_data(self) -> dict[str, Any]:
        data = {
            "tier": self.tier or None,
            "rate": str(self.rate or UNLIMITED),
            "algorithm": self.chosen_algorithm and self.chosen_algorithm.value,
            "burst": self.burst,
        }
        return {name: value for name, value in data.items() if value is not None}


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    paths: tuple[str, ...] = ()
    views: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    key: tuple[str, ...] = ("user",)
    mode: Mode = Mode.ENFORCE
    limits: tuple[Limit, ...] = ()

    @cached_property
    def need(self) -> Need:
        by_tier = any(limit.tier for limit in self.limits)
        return Need.USER if by_tier or set(self.key) - {"ip", "global"} else Need.ADDRESS

    def covers_method(self, method: str) -> bool:
        methods = self.methods
        return not methods or method in methods or (method == "HEAD" and "GET" in methods)

    def limits_for(self, tier: str) -> tuple[Limit, ...]:
        """The rows that a caller in `tier` is held to; none leaves it unlimited."""
        fallbacks = (tier, "") if tier in (ANONYMOUS, "") else (tier, AUTHENTICATED, "")
        for name in fallbacks:
            if rows := tuple(limit for limit in self.limits if limit.tier == name):
                return rows
        return ()

    def as_data(self) -> dict[str, Any]:
        """The rule as a file holds it: plain values in their usual spelling, without defaults."""
        defaults = vars(Rule(""))
        data = {name: getattr(self, name) for name in defaults if name != "limits"}
        return {name: _plain(value) for name, value in data.items() if value != defaults[name]} | {
            "limits": [limit.as_data() for limit in self.limits]
        }


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [str(item) for item in value]
    return value.value if isinstance(value, StrEnum) else value


@dataclass(frozen=True)
class Tier:
    name: str
    groups: tuple[str, ...] = ()
    rank: int = 0
