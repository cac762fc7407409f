"""Whether a process is overloaded, and whom it must refuse. It is told the time, and does no I/O.

Requests are summed up in short windows. Overload begins when several windows in a row show a queue
that is long and not shrinking. That queue may be the server's, in front of the process, or inside
the process, as for a database connection. It ends when demand fits again.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from enum import StrEnum

_WINDOW_SECONDS = 0.2
_WINDOWS_OF_EVIDENCE = 4
_WINDOWS_REMEMBERED = 10
_MOST = 0.75  # The share of a window's requests that must be late for it to be evidence.
_LATE_SECONDS = 0.1
_LONG_WAIT_SECONDS = 1.0
_FITS = 0.9  # Demand fits if it is below this share of what the process can serve.
_MAX_ROUTES = 2000
_FORGET_SECONDS = 60


class Symptom(StrEnum):
    """How overload has shown itself."""

    QUEUE = "queue"  # Requests wait for a worker.
    SLOWDOWN = "slowdown"  # Requests take longer, the more of them are in flight.


@dataclass(slots=True)
class _UsualTime:
    """How long a route takes when the fewest other requests are in flight."""

    seconds: float
    crowd: float  # How few that is.
    learnt_at: float
    samples: int = 1

    def learn(self, seconds: float, crowd: int, now: float, may_forget: bool) -> None:
        if may_forget and now - self.learnt_at > _FORGET_SECONDS:  # The site has become busier.
            self.crowd, self.learnt_at = 2 * self.crowd, now
        if crowd > 1.5 * self.crowd:
            return
        if crowd < self.crowd / 1.5:
            self.samples = 1
        self.crowd, self.learnt_at = min(self.crowd, crowd), now
        self.samples = min(self.samples + 1, 20)
        # One pause must not multiply it.
        self.seconds += (min(seconds, 4 * self.seconds + 0.01) - self.seconds) / self.samples


@dataclass(slots=True)
class _Window:
    """What arrived, and what was served, in a short stretch of time."""

    start: float
    seconds: float = 0
    in_flight: int = 0  # At its end.
    demand: Counter[int] = field(default_factory=Counter)  # Requests, by level.
    shed: int = 0
    arrived: int = 0
    arrived_late: int = 0
    waited: float = 0  # In the server's queue, in all.
    served: int = 0
    work: float = 0  # The usual times of the requests that were served.
    late_work: float = 0
    took: float = 0

    @property
    def wait(self) -> float:
        return self.waited / self.arrived if self.arrived else 0

    @property
    def delay(self) -> float:
        return (self.took - self.work) / self.served if self.served else 0


class Overload:
    """One process's view of its own load. The caller must hold a lock."""

    def __init__(self, now: float) -> None:
        self.symptom: Symptom | None = None
        self._window = _Window(now)
        self._windows: deque[_Window] = deque(maxlen=_WINDOWS_REMEMBERED)
        self._routes: dict[str, _UsualTime] = {}
        self._usual = 0.0  # The mean usual time of recent requests.
        self._width = 1.0  # How many requests the process really works on at once.
        self._capacity = 0.0  # The most that it has served in a second of this overload.
        self._marginal = self._top = 0  # The highest level that does not fit; the highest seen.

    def note_arrival(self, waited: float, in_flight: int, now: float) -> None:
        self._turn(in_flight, now)
        window = self._window
        window.arrived += 1
        window.waited += waited
        window.arrived_late += waited > _LATE_SECONDS

    def note_served(self, route: str, seconds: float, crowd: int, now: float) -> None:
        """`crowd` is how many requests were in flight with it, itself included."""
        if usual := self._routes.get(route):
            usual.learn(seconds, crowd, now, may_forget=self.symptom is None)
        else:
            usual = _UsualTime(seconds, crowd, now)
            if len(self._routes) < _MAX_ROUTES:
                self._routes[route] = usual
        window = self._window
        window.served += 1
        window.took += seconds
        window.work += usual.seconds
        if seconds - usual.seconds > max(usual.seconds, _LATE_SECONDS):
            window.late_work += usual.seconds

    def note_demand(self, level: int, requests: int) -> None:
        self._window.demand[level] += requests

    def must_shed(self, level: int, waited: float, in_flight: int) -> bool:
        """Only a request that has itself waited, or would have to, is ever shed."""
        if self.symptom is None or level > self._marginal:
            return False
        if level < self._marginal:
            allowed = self._usual / 8
        elif level and level == self._top:  # Nobody more important is held up by it.
            allowed = max(3 * self._usual, 0.3)
        else:
            allowed = max(self._usual / 2, 0.01)
        is_shed = waited + self._wait_inside(in_flight) > allowed
        self._window.shed += is_shed
        return is_shed

    def _wait_inside(self, in_flight: int) -> float:
        return max(0.0, in_flight / self._width - 1) * self._usual

    def _turn(self, in_flight: int, now: float) -> None:
        window = self._window
        seconds = now - window.start
        # A window is evidence only if something was served in it.
        is_patient = not window.served and in_flight and self.symptom is None
        if seconds < _WINDOW_SECONDS or is_patient:
            return
        window.seconds, window.in_flight = seconds, in_flight
        self._windows.append(window)
        self._window = _Window(now)
        recent = self._recent(now)
        if served := sum(each.served for each in recent):
            work = sum(each.work for each in recent)
            self._usual = work / served
            self._width = max(1.0, work / sum(each.seconds for each in recent))
        if self.symptom is None:
            self.symptom, self._capacity = self._symptom(), 0
            if self.symptom:  # The calm before says nothing of what the process can serve.
                self._windows = deque(self._evidence(), maxlen=_WINDOWS_REMEMBERED)
                self._weigh_demand(list(self._windows), may_end=False)
        else:
            self._weigh_demand(recent, may_end=len(self._windows) == _WINDOWS_REMEMBERED)

    def _recent(self, now: float) -> list[_Window]:
        since = now - _WINDOWS_REMEMBERED * max(_WINDOW_SECONDS, self._usual)
        return [each for each in self._windows if each.start + each.seconds > since]

    def _evidence(self) -> list[_Window]:
        return list(self._windows)[-_WINDOWS_OF_EVIDENCE:]

    def _symptom(self) -> Symptom | None:
        windows = self._evidence()
        if len(windows) < _WINDOWS_OF_EVIDENCE:
            return None
        first, last = windows[0], windows[-1]
        long_wait = max(_LONG_WAIT_SECONDS, 3 * self._usual)
        # After a pause, the queue is long too, but it shrinks.
        if all(w.arrived_late > _MOST * w.arrived for w in windows) and last.wait > max(
            long_wait, first.wait
        ):
            return Symptom.QUEUE
        if (
            all(w.late_work > _MOST * w.work for w in windows[1:])
            and last.delay > windows[-2].delay > windows[-3].delay
            and last.in_flight > windows[-2].in_flight > first.in_flight
            and self._wait_inside(last.in_flight) > long_wait
        ):
            return Symptom.SLOWDOWN
        return None

    def _weigh_demand(self, windows: list[_Window], may_end: bool) -> None:
        """Find the highest level that does not fit, together with those above it."""
        seconds = sum(each.seconds for each in windows)
        rate = sum(each.served for each in windows) / seconds
        self._capacity = max(self._capacity, rate)
        # While the server's queue grows, we see requests more slowly than they were sent.
        sent_in = max(seconds - (windows[-1].wait - windows[0].wait), seconds / 10)
        demand = sum((each.demand for each in windows), Counter[int]())
        fits = demand.total() < _FITS * self._capacity * sent_in
        is_idle = not any(each.shed for each in windows)
        if not demand or ((may_end or seconds > 2) and (fits or is_idle)):
            self.symptom = None
            self._windows.clear()
            return
        self._top, requests = max(demand), 0
        for self._marginal in sorted(demand, reverse=True):
            requests += demand[self._marginal]
            if requests > _FITS * rate * sent_in:
                break
