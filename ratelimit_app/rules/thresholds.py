"""When adaptive rules shrink."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """The readings above which adaptive rules shrink."""

    cpu: tuple[float, float] = (60, 80)  # Percent.
    memory: tuple[float, float] = (60, 80)
    redis_ms: float = 10
