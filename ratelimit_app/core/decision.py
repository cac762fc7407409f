"""What the limits said of one request, and how that is told to the client."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from ratelimit_app.core.meters import MICROSECONDS, Kind, Meter

_PROBLEM_TYPES = "https://iana.org/assignments/http-problem-types#"


@dataclass(slots=True)
class Reading:
    """One meter's answer for one client."""

    meter: Meter
    client: str
    short: bool  # The cost does not fit.
    remaining: int
    wait: int  # Microseconds until the cost fits; if it does, until one more unit is free.
    outage: bool = False  # Refused unread, because Redis is away.
    offence: bool = False  # For a lock: this request has brought it on.

    @property
    def seconds(self) -> int:
        return -(-self.wait // MICROSECONDS)


class Decision:
    """The answer to every check. It is true when the request may go ahead."""

    __slots__ = ("allowed", "locks", "now", "readings", "refusing", "shadowed")

    def __init__(self, readings: list[Reading], now: int = 0) -> None:
        self.locks = [r for r in readings if r.short and r.meter.kind is Kind.LOCK]
        readings = [reading for reading in readings if reading.meter.kind is not Kind.LOCK]
        for lock in self.locks:
            _lock_out(
                lock, [reading for reading in readings if reading.meter.rule is lock.meter.rule]
            )
        self.readings = [reading for reading in readings if not reading.meter.shadow]
        self.refusing = [reading for reading in self.readings if reading.short]
        self.shadowed = [reading for reading in readings if reading.short and reading.meter.shadow]
        self.allowed = not self.refusing
        self.now = now

    def __bool__(self) -> bool:
        return self.allowed

    def __repr__(self) -> str:
        state = f"remaining={self.remaining}" if self else f"retry_after={self.retry_after}"
        return f"<Decision allowed={self.allowed} {state}>"

    @property
    def tightest(self) -> Reading | None:
        """The limit that holds the client back longest, or else has least left."""
        if self.refusing:
            return max(self.refusing, key=lambda reading: reading.wait)
        return min(
            self.readings, key=lambda r: (r.remaining // r.meter.cost, -r.wait), default=None
        )

    @property
    def remaining(self) -> int | None:
        """Units left of the tightest limit; None when nothing limits the caller."""
        return tightest.remaining if (tightest := self.tightest) else None

    @property
    def retry_after(self) -> int:
        """Whole seconds until a retry is admitted; 0 when allowed."""
        return max((max(1, reading.seconds) for reading in self.refusing), default=0)

    @property
    def limit(self) -> int | None:
        """The most that the tightest limit admits at once."""
        return tightest.meter.capacity if (tightest := self.tightest) else None

    @property
    def violated(self) -> list[str]:
        return [reading.meter.name for reading in self.refusing]

    @property
    def status(self) -> int:
        """503 where the fault is the site's, not the client's."""
        if self.allowed:
            return 200
        return 503 if all(r.outage or r.meter.rule.is_breaker for r in self.refusing) else 429

    @property
    def hopeless(self) -> bool:
        """Whether no wait will help."""
        return any(reading.meter.hopeless for reading in self.refusing)

    @property
    def detail(self) -> str:
        for meter in (reading.meter for reading in self.refusing):
            if meter.amount == 0:
                return "This limit admits no requests."
            if meter.hopeless:
                limit = f"{meter.name} admits at most {meter.largest_cost} at once"
                outlook = (
                    " just now. Ask" if meter.rule.adaptive else ". Waiting will not help; ask"
                )
                return f"This request costs {meter.cost}, and {limit}{outlook} for less."
        seconds = self.retry_after
        return f"Try again in {seconds} second{'s' * (seconds != 1)}." if seconds else ""

    def problem(self) -> dict[str, Any]:
        """The refusal as an RFC 9457 problem."""
        kind = "quota-exceeded" if self.status == 429 else "temporary-reduced-capacity"
        return {
            "type": f"{_PROBLEM_TYPES}{kind}",
            "title": HTTPStatus(self.status).phrase,
            "status": self.status,
            "detail": self.detail,
            "retry_after": self.retry_after,
            "violated-policies": self.violated,
        }

    def headers(self) -> dict[str, str]:
        tightest = self.tightest
        if tightest is None:
            return {}
        if tightest.outage:  # Nothing is known of what is left.
            return {"Retry-After": str(self.retry_after)}
        headers = {
            "RateLimit-Policy": ", ".join([r.meter.policy for r in self.readings]),
            "RateLimit": ", ".join(
                [f'"{r.meter.name}";r={r.remaining};t={r.seconds}' for r in self.readings]
            ),
            "X-RateLimit-Limit": str(tightest.meter.capacity),
            "X-RateLimit-Remaining": str(tightest.remaining),
            "X-RateLimit-Reset": str(-(-(self.now + tightest.wait) // MICROSECONDS)),
        }
        if self.refusing:
            headers["Retry-After"] = str(self.retry_after)
        return headers


class Denial(Decision):
    """The refusal of a caller on the deny list. No limit is involved, and no wait ends it."""

    status = 403
    detail = "Access is denied."

    def __init__(self) -> None:
        super().__init__([])
        self.allowed = False

    def problem(self) -> dict[str, Any]:
        return {"type": "about:blank", "title": "Forbidden", "status": 403, "detail": self.detail}


def _lock_out(lock: Reading, own: list[Reading]) -> None:
    """Make a locked rule's limits say so: nothing is left until both lock and limit allow."""
    lock.wait = max([lock.wait, *(reading.wait for reading in own if reading.short)])
    for reading in own:
        reading.short, reading.remaining, reading.wait = True, 0, lock.wait


class RateLimited(Exception):
    """A refusal, where carrying on regardless would be a mistake."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.detail)
        self.decision = decision
