"""The one rule that every entry point applies, and the tiers that its rows can name."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from ratelimit_app.rules import hosts
from ratelimit_app.rules.keys import BY_ADDRESS, USER, KeyPart, Need, Owner, conditions_of, key_part
from ratelimit_app.rules.limits import Limit
from ratelimit_app.rules.rates import DAY, Period

ANONYMOUS = "anonymous"
AUTHENTICATED = "authenticated"
BUILT_IN_TIERS = (ANONYMOUS, AUTHENTICATED)
# The rows for a pass, in a rule with a challenge. Code and overrides cannot put a caller in it.
VERIFIED_BROWSER = "verified-browser"
CHALLENGED = "(challenged)"  # Stands in for a tier in the totals. No tier can be called this.
ROW_TIERS = (*BUILT_IN_TIERS, VERIFIED_BROWSER)  # The tiers that a row can name on every site.

REQUESTS = "requests"
FAILED_LOGINS = "failed_logins"
MESSAGES = "messages"  # The unit that each incoming WebSocket message spends.

MAX_LIMITS = 100
MAX_QUEUE_SECONDS = 30
# A sync request that waits its turn holds a worker thread.
MAX_SYNC_WAIT_SECONDS = 2
MAX_SYNC_WAITERS = 4


class Mode(StrEnum):
    """Whether a rule refuses requests, only counts those that it would refuse, or is off."""

    ENFORCE = "enforce"
    SHADOW = "shadow"
    OFF = "off"


class OnOutage(StrEnum):
    """What a rule does while Redis is down."""

    LOCAL = "local"
    ALLOW = "allow"
    DENY = "deny"


@dataclass(frozen=True, eq=False)
class Rule:
    """Which requests are limited, who shares a counter, and the limits for each tier."""

    name: str
    paths: tuple[str, ...] = ()
    views: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    only_with: tuple[str, ...] = ()
    key: tuple[str, ...] = (USER,)
    mode: Mode = Mode.ENFORCE
    unit: str = REQUESTS
    cost: int = 1
    count: str | tuple[str, ...] = REQUESTS  # Or FAILED_LOGINS, or statuses such as 401 and 5xx.
    lockout: tuple[Period, ...] = ()
    distinct: tuple[str, ...] = ()  # Key parts. An outcome that repeats their values counts once.
    known_browsers: bool = False
    challenge: bool = False
    headers: bool | None = None  # See `shows_quota`.
    adaptive: bool = False
    shed_load: bool = False
    prefetch: bool = False
    edge: bool = False  # The Envoy service enforces it, and nothing else does.
    on_outage: OnOutage = OnOutage.LOCAL
    limits: tuple[Limit, ...] = ()
    source: str = ""  # For a rule written in code, what keeps its counters apart from others'.
    former_source: str = ""  # The `source` that release 0.1 gave it, if that was another.
    has_only_address_tiers: bool = False  # See `with_address_tiers`. It is never stored.

    @cached_property
    def parts(self) -> tuple[KeyPart, ...]:
        return tuple(map(key_part, self.key))

    @cached_property
    def conditions(self) -> tuple[str, ...]:
        """`only_with` as parts. The rule skips a request that lacks any of them."""
        return conditions_of(self.only_with)

    @cached_property
    def needed_parts(self) -> tuple[KeyPart, ...]:
        """The parts of the key, and the parts that decide whether the rule applies."""
        # Hooks are asked by their plain names, and a field that never appears is reported.
        tested = map(key_part, self.conditions)
        plain = [part.plain for part in tested if part.kind.need > Need.ADDRESS]
        return tuple(map(key_part, dict.fromkeys([*self.key, *plain, *self.conditions])))

    @cached_property
    def reads_body(self) -> bool:
        return any(part.kind.reads_body for part in self.needed_parts)

    @cached_property
    def is_enforced(self) -> bool:
        return self.mode is Mode.ENFORCE

    @cached_property
    def is_by_address(self) -> bool:
        """Whether it counts each address, and needs no credentials to do so."""
        return not BY_ADDRESS.isdisjoint(self.key) and self.need < Need.USER

    @cached_property
    def body_parts(self) -> tuple[KeyPart, ...]:
        return tuple(part for part in self.parts if part.kind.reads_body)

    @cached_property
    def owners(self) -> frozenset[Owner]:
        return frozenset(part.kind.owner for part in self.parts)

    @cached_property
    def need(self) -> Need:
        # Without limits, the key only says whose tier counts, which matters only under overload.
        parts = self.needed_parts if self.limits else map(key_part, self.conditions)
        needs = (part.kind.need for part in parts)
        needs_tier = self.has_tiers and not self.has_only_address_tiers
        return Need.USER if needs_tier else max(needs, default=Need.ADDRESS)

    @cached_property
    def tiers(self) -> frozenset[str]:
        """The tiers that it has rows for."""
        return frozenset(limit.tier for limit in self.limits if limit.tier)

    @cached_property
    def has_tiers(self) -> bool:
        return bool(self.tiers)

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """Equal for two rules that count as one, so that a request pays only once."""
        counters = tuple(limit.counter for limit in self.limits) if self.source else ()
        return self.source, self.name, self.key, self.unit, counters

    @cached_property
    def covers_requests(self) -> bool:
        """False for a rule that applies only where code names it."""
        return bool(self.paths or self.views or self.scopes)

    @cached_property
    def needs_response(self) -> bool:
        """Whether it needs the middleware, because a throttle never sees the response."""
        return self.is_guard or any(limit.concurrent for limit in self.limits)

    @cached_property
    def is_guard(self) -> bool:
        """Whether it counts outcomes, such as failures. It is checked before authentication."""
        return self.count != REQUESTS

    @cached_property
    def acts_before_authentication(self) -> bool:
        return self.is_guard and self.need < Need.USER

    @cached_property
    def spends_on_admission(self) -> bool:
        """False if it is only tested on admission, and spends when the status or cost is known."""
        return not self.statuses and self.unit == REQUESTS

    @cached_property
    def cost_on_admission(self) -> int:
        return self.cost if self.spends_on_admission else 0

    @cached_property
    def refuses_large_bodies(self) -> bool:
        """Whether it answers 413. A login's body is small, and reading a large one is costly."""
        return self.protects_account and self.mode is Mode.ENFORCE

    @cached_property
    def protects_account(self) -> bool:
        """Whether it counts failed logins for an account. Being allowed does not lift it."""
        return self.count == FAILED_LOGINS and bool(self.body_parts)

    @cached_property
    def statuses(self) -> tuple[str, ...]:
        return self.count if isinstance(self.count, tuple) else ()

    @cached_property
    def is_breaker(self) -> bool:
        """Whether it counts nothing but the site's own errors. Its refusals are then 503s."""
        return bool(self.statuses) and all(status[0] == "5" for status in self.statuses)

    @cached_property
    def counts_only_failures(self) -> bool:
        return self.is_guard and all(status[0] in "45" for status in self.statuses)

    @cached_property
    def tests_only_suspects(self) -> bool:
        """Whether a client is tested only once it has failed. That is `prefetch` for failures."""
        return self.prefetch and bool(self.statuses) and self.counts_only_failures

    @cached_property
    def shows_quota(self) -> bool:
        """Whether headers say what is left. By default, they hide how many guesses remain."""
        return not self.counts_only_failures if self.headers is None else self.headers

    @cached_property
    def protects_login(self) -> bool:
        """A guess at whether it protects a login. An override raises such a rule only by name."""
        words = " ".join((self.name, *self.paths, *self.views)).lower()
        return self.is_guard or "login" in words or bool(self.body_parts)

    @cached_property
    def learns_rates(self) -> bool:
        """Whether a rate is suggested for it. Traffic cannot say how many guesses are safe."""
        return bool(self.limits) and not self.source and self.count != FAILED_LOGINS

    @cached_property
    def as_enforced(self) -> "Rule":
        return replace(self, mode=Mode.ENFORCE)

    def with_address_tiers(self, tiers: Collection[str]) -> "Rule":
        """Mark a guard whose tiers are all among these, which only address lists give.

        Such a guard need not wait for the caller to be identified.
        """
        has_only = self.is_guard and self.has_tiers and self.tiers.issubset(tiers)
        is_same = has_only == self.has_only_address_tiers
        return self if is_same else replace(self, has_only_address_tiers=has_only)

    def counts_status(self, status: int) -> bool:
        return str(status) in self.statuses or f"{status // 100}xx" in self.statuses

    def covers_method(self, method: str) -> bool:
        methods = self.methods
        return not methods or method in methods or (method == "HEAD" and "GET" in methods)

    def covers_host(self, host: str) -> bool:
        return not self.hosts or hosts.matches(host, self.hosts)

    def limits_for(self, tier: str) -> tuple[Limit, ...]:
        """The rows that a caller in `tier` is held to. With none, the caller is unlimited."""
        fallbacks = (tier, "") if tier in (ANONYMOUS, "") else (tier, AUTHENTICATED, "")
        for name in fallbacks:
            if rows := tuple(limit for limit in self.limits if limit.tier == name):
                return rows
        return ()

    def is_unlimited_for(self, tier: str) -> bool:
        return all(limit.unlimited for limit in self.limits_for(tier))

    def learnt_period(self, tier: str) -> Period:
        """The period to learn rates for: the tier's shortest, or the rule's, up to a day."""
        for rows in (self.limits_for(tier), self.limits):
            if periods := [row.rate.period.seconds for row in rows if row.rate]:
                return Period.of(min(*periods, DAY))
        return Period(1, "minute")

    def as_data(self) -> dict[str, Any]:
        """The rule as a file holds it: plain values in their usual spelling, without defaults."""
        defaults = vars(Rule(""))
        names = [name for name in defaults if name not in ("limits", "has_only_address_tiers")]
        changed = [name for name in names if getattr(self, name) != defaults[name]]
        data = {name: _plain(getattr(self, name)) for name in changed}
        return data | {"limits": [limit.as_data() for limit in self.limits]}


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [item.label if isinstance(item, Period) else item for item in value]
    return value.value if isinstance(value, StrEnum) else value


@dataclass(frozen=True)
class Tier:
    """A class of callers, such as a paid plan, that rules can give their own limits."""

    name: str
    groups: tuple[str, ...] = ()
    rank: int = 0

    def as_data(self) -> dict[str, Any]:
        data = {"name": self.name, "groups": sorted(self.groups), "rank": self.rank}
        return {name: value for name, value in data.items() if value}
