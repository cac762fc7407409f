"""What the limits said of one request, and how that is told to the client."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from http import HTTPStatus
from typing import Any

from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind
from ratelimit_app.rules.rates import MAX_AMOUNT
from ratelimit_app.rules.rule import REQUESTS
from ratelimit_app.stores.base import Reading

_PROBLEM_TYPES = "https://iana.org/assignments/http-problem-types#"
_ROUND_UP = MICROSECONDS - 1
_BEYOND_ANY_AMOUNT = 3 * MAX_AMOUNT
DENY_LIST = "(deny list)"  # Stands in for a rule's name in history. No rule can be called this.
NOT_STORED = {"Cache-Control": "no-store, private"}

PROBLEM = "application/problem+json"
OVERLOADED = "The site is overloaded."


class Decision:
    """The answer to every check. It is true when the request may go ahead."""

    allowed = True
    status = 200
    refusing: tuple[Reading, ...] = ()
    shadowed: tuple[Reading, ...] = ()  # Would refuse, but belong to shadow rules.
    locks: tuple[Reading, ...] = ()
    longest_waits: tuple[Reading, ...] = ()  # One for each rule that refuses, or would.
    blocked_by: tuple[str, ...] = ()  # Rule names.
    shadowed_by: tuple[str, ...] = ()
    paid: tuple[int, int] = (0, 0)  # For the receipt: the units, and the time in microseconds.

    def __init__(self, readings: Sequence[Reading], now: int = 0) -> None:
        self.everything = readings
        self.readings = readings  # Without locks and shadow rules.
        self.now = now
        has_hidden = False
        for reading in readings:
            if reading.short:
                self._sort_out()
                return
            has_hidden = has_hidden or reading.meter.is_hidden
        if has_hidden:
            self.readings = [reading for reading in readings if not reading.meter.is_hidden]

    def before_authentication(self) -> "Decision":
        """This refusal as the caller is told it, without the rules that depend on who that is."""
        shown = Decision([r for r in self.everything if r.meter.rule.need < Need.USER], self.now)
        # The history still gets all that has happened.
        shown.everything = self.everything
        shown.locks = self.locks
        shown.longest_waits = self.longest_waits
        shown.blocked_by = self.blocked_by
        shown.shadowed = self.shadowed
        shown.shadowed_by = self.shadowed_by
        return shown

    def _sort_out(self) -> None:
        """Find out which readings refuse, and which would if they were enforced."""
        limits = [r for r in self.everything if r.meter.kind is not MeterKind.LOCK]
        self.locks = tuple(r for r in self.everything if r.short and r.meter.kind is MeterKind.LOCK)
        for lock in self.locks:
            _lock_out(lock, [r for r in limits if r.meter.rule is lock.meter.rule])
        self.readings = [reading for reading in limits if not reading.meter.shadow]
        self.refusing = tuple(reading for reading in self.readings if reading.short)
        self.shadowed = tuple(r for r in limits if r.short and r.meter.shadow)
        by_wait = sorted(self.refusing + self.shadowed, key=lambda reading: reading.wait)
        self.longest_waits = tuple({reading.meter.rule: reading for reading in by_wait}.values())
        self.blocked_by = _names(self.refusing)
        self.shadowed_by = _names(self.shadowed)
        if self.refusing:
            is_our_fault = all(
                r.outage or r.overload or r.meter.rule.is_breaker for r in self.refusing
            )
            self.allowed = False
            self.status = 503 if is_our_fault else 429

    def __bool__(self) -> bool:
        return self.allowed

    def __repr__(self) -> str:
        state = f"remaining={self.remaining}" if self else f"retry_after={self.retry_after}"
        return f"<Decision allowed={self.allowed} {state}>"

    @property
    def remaining(self) -> int | None:
        """Units left of the tightest limit; None when nothing limits the caller."""
        return tightest.remaining if (tightest := _tightest(self.readings)) else None

    @property
    def limit(self) -> int | None:
        """The most that the tightest limit admits at once."""
        return tightest.meter.capacity if (tightest := _tightest(self.readings)) else None

    @property
    def retry_after(self) -> int:
        """Whole seconds until a retry is admitted; 0 when allowed."""
        return max((max(1, reading.seconds) for reading in self.refusing), default=0)

    @property
    def true_wait(self) -> int | None:
        """`retry_after` as a client is told it: None where no wait can help."""
        for meter in (reading.meter for reading in self.refusing):
            if _never_fits(meter) and not (meter.rule.adaptive and meter.amount):
                return None
        return self.retry_after

    @property
    def receipt(self) -> str:
        """Text for `Limiter.settle`: what was paid, when, and under which quota with overage."""
        meters = (r.meter for r in self.readings if r.meter.admits_overage and self.paid[0])
        quotas = ((m.renewed_amount, *m.days(self.paid[1] / MICROSECONDS)) for m in meters)
        return "-".join(map(str, (*self.paid, *next(quotas, ()))))

    def with_receipt(self, units: int, now: float) -> "Decision":
        """This admission, with what was paid. `now` is the time if no store was asked."""
        own = Decision(()) if self is NO_LIMITS else self
        own.paid = units, self.now or int(now * MICROSECONDS)
        return own

    @property
    def violated(self) -> list[str]:
        return list(dict.fromkeys(reading.meter.name for reading in self.refusing))

    @property
    def hopeless(self) -> bool:
        """Whether no wait will help."""
        return any(_never_fits(reading.meter) for reading in self.refusing)

    @property
    def detail(self) -> str:
        for meter in (reading.meter for reading in self.refusing):
            if meter.amount == 0:
                return "This limit admits no requests."
            if meter.can_never_fit:
                limit = f"{meter.name} admits at most {meter.largest_cost} at once"
                outlook = (
                    " just now. Ask" if meter.rule.adaptive else ". Waiting will not help; ask"
                )
                unit = "" if meter.rule.unit == REQUESTS else f" {meter.rule.unit}"
                return f"This request costs {meter.cost}{unit}, and {limit}{outlook} for less."
            if _never_fits(meter):
                limit = f"{meter.name} has left, or will have when it renews"
                return f"This request costs {meter.cost}, which is more than {limit}."
        seconds = self.retry_after
        advice = f"Try again in {seconds} second{'s' * (seconds != 1)}." if seconds else ""
        return f"{OVERLOADED} {advice}" if self.is_shed else advice

    @property
    def is_shed(self) -> bool:
        return any(reading.overload for reading in self.refusing)

    def problem(self) -> dict[str, Any]:
        """The refusal as an RFC 9457 problem."""
        kind = "quota-exceeded" if self.status == 429 else "temporary-reduced-capacity"
        return {
            "type": f"{_PROBLEM_TYPES}{kind}",
            "title": HTTPStatus(self.status).phrase,
            "status": self.status,
            "detail": self.detail,
            "retry_after": self.true_wait,
            "violated-policies": self.violated,
        }

    @cached_property
    def as_refusal(self) -> tuple[bytes, dict[str, str]]:
        """The body and the headers. They are kept, since a flood's requests share one refusal."""
        return json.dumps(self.problem()).encode(), NOT_STORED | self.headers()

    def headers(self) -> dict[str, str]:
        """The quota headers, and `Retry-After` for a refusal."""
        shown: dict[str, Reading] = {}  # By counter.
        for reading in self.readings:
            meter = reading.meter
            if meter.counter in shown:  # A batch has spent for several clients.
                reading = _tightest([shown[meter.counter], reading]) or reading
            if meter.is_in_headers:
                shown[meter.counter] = reading
        policies = []
        states = []
        tightest = None
        for tightest in shown.values():
            seconds = (tightest.wait + _ROUND_UP) // MICROSECONDS
            policies.append(tightest.meter.policy)
            states.append(f'"{tightest.meter.name}";r={tightest.remaining};t={seconds}')
        if len(shown) > 1:
            tightest = _tightest(shown.values())
        headers = {}
        # Where no counter was read, nothing is known of what is left.
        if tightest and not (tightest.outage or tightest.overload):
            headers = {
                "RateLimit-Policy": ", ".join(policies),
                "RateLimit": ", ".join(states),
                "X-RateLimit-Limit": str(tightest.meter.capacity),
                "X-RateLimit-Remaining": str(tightest.remaining),
                "X-RateLimit-Reset": str((self.now + tightest.wait + _ROUND_UP) // MICROSECONDS),
            }
        if self.refusing and (wait := self.true_wait):
            headers["Retry-After"] = str(wait)
        return headers


NO_LIMITS = Decision(())


class Rejection(Decision):
    """A refusal that involves no counter, so no wait ends it."""

    detail = ""

    def __init__(self, status: int, rules: tuple[str, ...], detail: str) -> None:
        super().__init__(())
        self.allowed = False
        self.status = status
        self.blocked_by = rules
        self.detail = detail

    def problem(self) -> dict[str, Any]:
        title = HTTPStatus(self.status).phrase
        return {"type": "about:blank", "title": title, "status": self.status, "detail": self.detail}


class Denial(Rejection):
    """The refusal of a caller on the deny list."""

    def __init__(self, is_of_client: bool = False) -> None:
        super().__init__(403, (DENY_LIST,), "Access is denied.")
        self.is_of_client = is_of_client  # And not of its address.


class RateLimited(Exception):
    """Raised for a refusal that must stop the code that asked."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.detail)
        self.decision = decision


def _never_fits(meter: Meter) -> bool:
    """Whether a meter that refuses always will. A renewal does not bring granted units back."""
    return meter.can_never_fit or (meter.extra > 0 and meter.cost > meter.renewed_amount)


def _tightest(readings: Iterable[Reading]) -> Reading | None:
    """The limit that holds the client back longest, or else has fewest requests left."""
    tightest = None
    least = 0
    for reading in readings:
        left = -1 if reading.short else reading.remaining // (reading.meter.cost or 1)
        if left > 0 and not reading.meter.counts_requests:
            left += _BEYOND_ANY_AMOUNT  # Nobody knows how many requests that is.
        if tightest is None or left < least or (left == least and reading.wait > tightest.wait):
            tightest = reading
            least = left
    return tightest


def _lock_out(lock: Reading, own: list[Reading]) -> None:
    """Show a locked rule's limits as used up, until both the lock and the limit allow more."""
    lock.wait = max([lock.wait, *(reading.wait for reading in own if reading.short)])
    for reading in own:
        reading.short = 1
        reading.remaining = 0
        reading.wait = lock.wait


def _names(readings: Sequence[Reading]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reading.meter.rule.name for reading in readings))
