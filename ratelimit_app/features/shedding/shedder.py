"""Sheds load: follows the requests that are in flight, and refuses those that do not fit."""

import random
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from datetime import UTC
from functools import lru_cache

from ratelimit_app.features.shedding.overload import Overload, RequestInFlight
from ratelimit_app.rules.meters import MICROSECONDS, Kind, Meter, Phase
from ratelimit_app.rules.rates import Period
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import Reading

RETRY_SECONDS = (3, 15)  # Spread, so that refused clients do not all return together.


class Shedder:
    """One for each process. It needs no store, no database and no thread."""

    def __init__(
        self, clock: Callable[[], float], cpu_clock: Callable[[], float] = time.process_time
    ) -> None:
        self._clock, self._cpu_clock = clock, cpu_clock
        # Weak, so that a request whose end we never hear of is not counted for ever.
        self._in_flight: weakref.WeakSet[RequestInFlight] = weakref.WeakSet()
        self._overload = Overload(clock(), cpu_clock(), self._in_flight)
        self._lock = threading.Lock()
        self._random = random.Random()

    @property
    def is_overloaded(self) -> bool:
        return self._overload.symptom is not None

    def arrive(self, waited: float, level: int, may_shed: bool, rules: Hashable = ()) -> str:
        """Returns the symptom of overload if this request must be shed."""
        with self._lock:
            overload = self._overload
            overload.note_arrival(waited, self._clock(), self._cpu_clock())
            overload.note_demand(level, 1)
            is_shed = may_shed and overload.must_shed(rules, level, waited)
            return str(overload.symptom) if is_shed else ""

    def enter(self, level: int, route: str, rules: Hashable = ()) -> RequestInFlight:
        with self._lock:
            request = RequestInFlight(level, route, rules, self._clock(), len(self._in_flight) + 1)
            self._in_flight.add(request)
            return request

    def leave(self, request: RequestInFlight, is_served: bool) -> None:
        """The time of a request that was not served means nothing."""
        with self._lock:
            if is_served:
                self._overload.note_served(request, self._clock())
            else:
                self._overload.note_demand(request.level, -1)
            self._in_flight.discard(request)

    def refusal(self, rule: Rule, client: str, symptom: str) -> Reading:
        wait = self._random.randint(*RETRY_SECONDS) * MICROSECONDS
        return Reading(_meter(rule), client, short=1, remaining=0, wait=wait, overload=symptom)


@lru_cache(maxsize=1024)
def _meter(rule: Rule) -> Meter:
    """It has no counter, and no store ever sees it."""
    counter, period = f"shed {rule.name}", Period(1, "second")
    return Meter(rule, rule.name, counter, Kind.CLOSED, 1, 1, period, UTC, phase=Phase.TEST)
