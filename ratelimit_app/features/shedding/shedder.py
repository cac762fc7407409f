"""Decides whether this process is overloaded, and which requests it must refuse."""

import math
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from statistics import median_high

from ratelimit_app.features.shedding.symptoms import (
    LATE_SECONDS,
    LoadWindow,
    OverloadDetector,
    Symptom,
)
from ratelimit_app.features.shedding.usual_times import UsualTimes

_WINDOW_SECONDS = 0.1
_WINDOWS_REMEMBERED = 20
_WINDOWS_OF_EVIDENCE = 3
_LONG_WAIT_SECONDS = 1.0
_BUSY = 0.6  # A process is busy above this share of one core. Python code cannot use more cores.
_FITS = 0.9  # Demand fits if it is below this share of what the process serves.
_FEW = 0.25  # Demand nearly fits if less than this share of it is shed.
_IN_VAIN_SECONDS = 5
_MOST_LEARNT = 32  # Beyond so many requests in a window, only a new route teaches its usual time.


@dataclass(eq=False, slots=True, weakref_slot=True)
class RequestInFlight:
    """One admitted request's time in the process."""

    level: int
    route: str
    rules: Hashable
    began: float
    crowd: int  # How many were in flight as it began, itself included.


class Shedder:
    """Follows one process's requests, and refuses those that do not fit under overload.

    A request only notes its start and its end. They are summed up about ten times a second, so the
    shedder needs no store, no database and no thread.
    """

    def __init__(
        self, clock: Callable[[], float], cpu_clock: Callable[[], float] = time.process_time
    ) -> None:
        self.symptom: Symptom | None = None  # None unless the process is overloaded.
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._lock = threading.Lock()
        # Weak, so that a request whose end we never hear of is not counted for ever. A `WeakSet`
        # would cost each request several calls of Python code.
        self._in_flight: set[weakref.ref[RequestInFlight]] = set()
        # Not yet summed up: each request, when it ended, and how many were in flight then.
        self._served: list[tuple[RequestInFlight, float, int]] = []
        self._window = LoadWindow(clock(), cpu_clock())
        self._windows: deque[LoadWindow] = deque(maxlen=_WINDOWS_REMEMBERED)
        self._detector = OverloadDetector()
        self._times = UsualTimes()
        self._usual = 0.0  # The mean usual time of recent requests.
        self._width = 1.0  # How many requests the process really works on at once.
        # These describe the present overload.
        self._began = self._window.start
        self._capacity = 0.0  # The most that has been served in a second.
        self._marginal = 0  # The highest level that does not fit.
        self._top = 0  # The highest level that has been seen.
        self._nearly_fits = False
        self._slow_rules: set[Hashable] = set()
        self._last_relief = self._window

    def arrive(
        self, waited: float, level: int, may_shed: bool, rules: Hashable = (), approaching: int = 0
    ) -> Symptom | None:
        """Note a new request. Returns the symptom of overload if the request must be shed."""
        with self._lock:
            now = self._clock()
            if now - self._window.start >= _WINDOW_SECONDS:
                self._turn(now)
            window = self._window
            window.arrived += 1
            window.demand[level] += 1
            if waited > LATE_SECONDS:
                window.arrived_late += 1
                window.waited += waited
            if not (may_shed and self._must_shed(rules, level, waited, approaching)):
                return None
            window.shed += 1
            return self.symptom

    def has_room(self, level: int, rules: Hashable, approaching: int) -> bool:
        """Whether a request would be admitted behind so many others. Nothing is noted."""
        with self._lock:
            return not self._must_shed(rules, level, 0, approaching)

    def enter(self, level: int, route: str, rules: Hashable = ()) -> RequestInFlight:
        in_flight = self._in_flight
        request = RequestInFlight(level, route, rules, self._clock(), len(in_flight) + 1)
        in_flight.add(weakref.ref(request, in_flight.discard))
        return request

    def leave(self, request: RequestInFlight, is_served: bool) -> None:
        """Note a request's end. One that was not served counts neither as work nor as demand."""
        with self._lock:
            if is_served:
                self._served.append((request, self._clock(), len(self._in_flight)))
            else:
                self._window.demand[request.level] -= 1
            self._in_flight.discard(weakref.ref(request))

    def _must_shed(self, rules: Hashable, level: int, waited: float, approaching: int) -> bool:
        """Whether the request has waited, or would have to wait, too long for its level.

        `approaching` requests are ahead of it, though they are not in flight yet.
        """
        if self.symptom is None or level > self._marginal:
            return False
        # Every request waits in a queue for workers or for the core. Only some need a connection.
        if self.symptom is Symptom.QUEUE or self._is_busy or rules in self._slow_rules:
            waited += self._wait_inside(approaching)
        return waited > self._allowed_wait(level)

    @property
    def _is_busy(self) -> bool:
        return bool(self._windows) and self._windows[-1].is_busy

    def _wait_inside(self, approaching: int) -> float:
        """How long a new request would wait for those in flight.

        It is negative while other threads are free, so that one serves while another refuses.
        Threads that all refuse at once only share the core, and serve nobody for longer.
        """
        ahead = len(self._in_flight) + approaching - self._width
        return (ahead if ahead > 0 else min(0.0, ahead + 0.5)) / self._width * self._usual

    def _allowed_wait(self, level: int) -> float:
        if level < self._marginal:
            return self._usual / 8  # Not 0, since under ASGI every request has waited a moment.
        # The top level delays no higher one, so it may wait longer, unless the CPU is busy.
        if level and level == self._top and not self._is_busy:
            return max(self._usual, 0.3)
        # Demand that fits still has peaks. If those were shed, the overload would never end.
        if self._nearly_fits:
            return max(2.5 * self._usual, 0.05)
        return max(0.6 * self._usual, 0.01)

    def _turn(self, now: float) -> None:
        """Close the window if it holds evidence, and then begin, adjust or end an overload."""
        window = self._window
        cpu = self._cpu_clock()
        seconds = now - window.start
        self._sum_up_served(window)
        window.is_busy = cpu - window.cpu_at_start > _BUSY * seconds
        # Requests that are only waiting, as for a slow service, are no evidence yet.
        if self._in_flight and not (window.served or window.is_busy or self.symptom):
            return
        window.seconds = seconds
        self._look_at_those_in_flight(window)
        self._windows.append(window)
        self._window = LoadWindow(now, cpu)

        since = now - _WINDOWS_REMEMBERED * max(_WINDOW_SECONDS, self._usual)
        recent = [each for each in self._windows if each.end > since]
        rate = self._measure(recent)
        if self.symptom:
            self._weigh_demand(recent, rate)
            self._stop_if_in_vain(recent)
            return
        long_wait = max(_LONG_WAIT_SECONDS, 3 * self._usual)
        # If requests queue, the last few windows show best how fast they are served.
        seconds_each = self._usual / max(self._width, _width_in(recent[-_WINDOWS_OF_EVIDENCE:]))
        if symptom := self._detector.sees(list(self._windows), seconds_each, long_wait):
            self._begin(symptom)

    def _sum_up_served(self, window: LoadWindow) -> None:
        is_calm = self.symptom is None
        is_busy = self._is_busy
        usual_times: dict[str, float] = {}
        for number, (request, ended, crowd_at_end) in enumerate(self._served):
            seconds = ended - request.began
            route = request.route
            if number < _MOST_LEARNT or route not in usual_times:
                # A CPU-bound request is also slowed by requests that start after it.
                crowd = max(request.crowd, crowd_at_end) if is_busy else request.crowd
                if is_busy and not is_calm:  # Refusals slow it too, though they are not in flight.
                    crowd += 1
                usual_times[route] = self._times.learn(route, seconds, crowd, ended, is_calm)
            usual = usual_times[route]
            is_late = seconds > LATE_SECONDS and _is_late(seconds, usual)
            window.served_late += is_late
            window.took += seconds
            window.work += usual
            window.lateness[request.rules] += 1 if is_late else -1
        window.served += len(self._served)
        self._served.clear()

    def _look_at_those_in_flight(self, window: LoadWindow) -> None:
        """Count the late requests in flight. In an unfair queue, the served ones are never late."""
        ages = []
        for request in filter(None, [reference() for reference in self._in_flight.copy()]):
            ages.append(age := window.end - request.began)
            window.lateness[request.rules] += _is_late(age, self._times.of(request.route))
        window.in_flight = len(ages)
        window.median_age = median_high(ages or [0.0])

    def _measure(self, windows: list[LoadWindow]) -> float:
        """Update the usual time and the width. Returns the requests served in a second."""
        if served := sum(each.served for each in windows):
            self._usual = sum(each.work for each in windows) / served
            self._width = _width_in(windows)
        return served / sum(each.seconds for each in windows)

    def _begin(self, symptom: Symptom) -> None:
        # Only the overloaded windows show how much the process can serve.
        evidence = list(self._windows)[-_WINDOWS_OF_EVIDENCE:]
        self._windows = deque(evidence, maxlen=_WINDOWS_REMEMBERED)
        self._detector = OverloadDetector()
        self.symptom = symptom
        self._began = self._window.start
        self._capacity = 0
        self._slow_rules = set()
        self._last_relief = evidence[-1]
        self._weigh_demand(evidence, self._measure(evidence))

    def _weigh_demand(self, windows: list[LoadWindow], rate: float) -> None:
        """End the overload, or find the highest level that does not fit with those above it."""
        self._capacity = max(self._capacity, rate)
        lateness = Counter[Hashable]()
        demand = Counter[int]()
        for each in windows:
            lateness.update(each.lateness)
            demand += Counter(each.demand)
        self._slow_rules.update(+lateness)
        seconds = sum(each.seconds for each in windows)
        # While the server's queue grows, we see requests more slowly than they were sent.
        first_wait = max(each.wait for each in windows[: (len(windows) + 1) // 2])
        sent_in = max(seconds - (windows[-1].wait - first_wait), seconds / 3)
        fits = _is_clearly_below(demand.total(), self._capacity * sent_in)
        has_lasted = self._window.start - self._began > _WINDOWS_REMEMBERED * _WINDOW_SECONDS
        shed = sum(each.shed for each in windows)
        self._nearly_fits = has_lasted and shed < _FEW * demand.total()
        if not demand or (has_lasted and (fits or not shed) and not windows[-1].wait):
            self.symptom = None
            # Beside the flood's windows, a second crowd would look like the usual traffic.
            self._windows = deque(windows[-1:], maxlen=_WINDOWS_REMEMBERED)
            return
        if self._is_busy and self._usual:  # Requests that share a core all end late.
            rate = max(rate, 1 / self._usual)
        self._top = max(demand)
        requests = 0
        for level in sorted(demand, reverse=True):
            self._marginal = level
            requests += demand[level]
            if requests > _FITS * rate * sent_in:
                break

    def _stop_if_in_vain(self, windows: list[LoadWindow]) -> None:
        """End the overload if shedding does not help, because the work itself has become slower."""
        last = windows[-1]
        served = sum(each.served for each in windows)
        tolerated = 2 * (self._usual + self._allowed_wait(self._marginal))
        is_on_time = sum(each.took - each.work for each in windows) <= tolerated * served
        if is_on_time or any(each.is_busy for each in windows):  # A busy core is a real queue.
            self._last_relief = last
            return
        if last.in_flight < self._last_relief.in_flight:
            self._last_relief = last
        # While a queue drains, the process serves as much as ever.
        seconds = last.end - windows[0].start
        serves_less = _is_clearly_below(served, 0.7 * self._capacity * seconds)
        is_stuck = last.end - self._last_relief.end > max(_IN_VAIN_SECONDS, 10 * self._usual)
        if serves_less or is_stuck:
            self.symptom = None
            self._times = UsualTimes()


def _width_in(windows: list[LoadWindow]) -> float:
    return max(1.0, sum(each.work for each in windows) / sum(each.seconds for each in windows))


def _is_late(seconds: float, usual: float) -> bool:
    return seconds - usual > max(usual, LATE_SECONDS)


def _is_clearly_below(requests: int, bound: float) -> bool:
    """Whether the count is below the bound by more than chance could explain."""
    return requests < min(_FITS * bound, bound - 2 * math.sqrt(requests))
