"""The share of its limits that an adaptive rule keeps under the present load."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple

from ratelimit_app.rules.thresholds import Thresholds

FLOOR = 0.1
_SAMPLES = 3  # A step is taken on their median, so one spike is not enough.
_CALM = 0.9  # A reading is calm below this share of its step's threshold.
_CALM_SAMPLES = 10  # A step is left only after this many calm readings in a row.


class Cause(NamedTuple):
    """One reading that shrinks adaptive rules, and the factor by which it does."""

    source: str  # "cpu", "memory", "redis" or "LOAD".
    reading: float
    factor: float


class _Gauge:
    """Turns the samples of one reading into a factor that does not flap."""

    def __init__(self, *steps: tuple[float, float]) -> None:
        self._steps = steps  # Threshold and factor, rising.
        self._samples = deque([0.0] * (_SAMPLES - 1), maxlen=_SAMPLES)
        self._level = 0
        self._calm = 0

    def update(self, sample: float) -> tuple[float, float]:
        """Add a sample. Returns the smoothed reading, and its factor."""
        self._samples.append(sample)
        reading = median(self._samples)
        reached = sum(reading > threshold for threshold, _ in self._steps)
        near = sum(reading > threshold * _CALM for threshold, _ in self._steps)
        self._calm = self._calm + 1 if near < self._level else 0
        if reached > self._level:
            self._level = reached
        elif self._calm >= _CALM_SAMPLES:
            self._level = near
            self._calm = 0
        return reading, self._steps[self._level - 1][1] if self._level else 1


class Load:
    """The current load, as a `share` for adaptive rules. A job calls `sample` once a second."""

    def __init__(
        self,
        thresholds: Thresholds,
        read: Callable[[], Mapping[str, float]],
        hook: Callable[[], float] | None = None,
    ) -> None:
        self.share = 1.0
        self.causes: list[Cause] = []
        self._read = read
        self._hook = hook
        self._gauges = {
            "cpu": _Gauge(*zip(thresholds.cpu, (0.8, 0.5), strict=True)),
            "memory": _Gauge(*zip(thresholds.memory, (0.8, 0.5), strict=True)),
            "redis": _Gauge((thresholds.redis_ms, 0.5)),
        }

    def sample(self) -> None:
        if self._hook:
            share = float(self._hook())
            causes = [Cause("LOAD", share, share)]
        else:
            samples = self._read()
            gauges = self._gauges.items()
            causes = [Cause(name, *gauge.update(samples.get(name, 0))) for name, gauge in gauges]
        self.causes = [cause for cause in causes if cause.factor < 1]
        self.share = max(FLOOR, round(math.prod(cause.factor for cause in self.causes), 2))
