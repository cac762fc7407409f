"""Sheds load: follows the requests that are in flight, and refuses those that do not fit."""

import random
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from datetime import UTC
from functools import lru_cache

from ratelimit_app.features.shedding.overload import InFlight, Overload, RequestInFlight
from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind, Phase
from ratelimit_app.rules.rates import Period
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import Reading

RETRY_SECONDS = (3, 15)  # Spread, so that refused clients do not all return together.


class Shedder:
    """One for each process. It needs no store, no database and no thread.

    A request only notes its start and its end. They are summed up about ten times a second.
    """

    def __init__(
        self, clock: Callable[[], float], cpu_clock: Callable[[], float] = time.process_time
    ) -> None:
        self.is_overloaded = False
        self._clock = clock
        self._in_flight = InFlight()
        self._overload = Overload(clock(), cpu_clock, self._in_flight)
        self._lock = threading.Lock()
        self._random = random.Random()

    def arrive(
        self, waited: float, level: int, may_shed: bool, rules: Hashable = (), approaching: int = 0
    ) -> str:
        """Returns the symptom of overload if this request must be shed."""
        with self._lock:
            overload = self._overload
            overload.note_arrival(waited, level, self._clock())
            self.is_overloaded = overload.symptom is not None
            if not (may_shed and overload.must_shed(rules, level, waited, approaching)):
                return ""
            overload.note_shed()
            return str(overload.symptom)

    def has_room(self, level: int, rules: Hashable, approaching: int) -> bool:
        """Whether a request would be admitted behind so many others. Nothing is noted."""
        with self._lock:
            return not self._overload.must_shed(rules, level, 0, approaching)

    def enter(self, level: int, route: str, rules: Hashable = ()) -> RequestInFlight:
        in_flight = self._in_flight
        request = RequestInFlight(level, route, rules, self._clock(), len(in_flight) + 1)
        in_flight.add(weakref.ref(request, in_flight.discard))
        return request

    def leave(self, request: RequestInFlight, is_served: bool) -> None:
        """The time of a request that was not served means nothing."""
        with self._lock:
            if is_served:
                self._overload.served.append((request, self._clock(), len(self._in_flight)))
            else:
                self._overload.withdraw_demand(request.level)
            self._in_flight.discard(weakref.ref(request))

    def refusal(self, rule: Rule, client: str, symptom: str) -> Reading:
        wait = self._random.randint(*RETRY_SECONDS) * MICROSECONDS
        return Reading(_meter(rule), client, short=1, remaining=0, wait=wait, overload=symptom)


@lru_cache(maxsize=1024)
def _meter(rule: Rule) -> Meter:
    """It has no counter, and no store ever sees it."""
    counter, period = f"shed {rule.name}", Period(1, "second")
    return Meter(rule, rule.name, counter, MeterKind.CLOSED, 1, 1, period, UTC, phase=Phase.TEST)
