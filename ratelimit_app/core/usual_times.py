"""How long each route takes when nothing holds it up."""

from dataclasses import dataclass

_MAX_ROUTES = 2000
_FORGET_SECONDS = 60
_MOST_SAMPLES = 20
_ALIKE = 1.5  # Crowds that differ by less than this factor count as the same.


@dataclass(slots=True)
class _Route:
    """The mean time of a route's requests that had the fewest others in flight with them."""

    mean: float
    crowd: int  # How few that is.
    learnt_at: float
    samples: int = 1

    def learn(self, seconds: float, crowd: int, now: float, is_calm: bool) -> None:
        if is_calm and now - self.learnt_at > _FORGET_SECONDS:  # The site has become busier.
            self.crowd, self.learnt_at = 2 * self.crowd, now
        # Under overload, any more company would make the queue itself come to seem usual.
        if crowd > self.crowd * (_ALIKE if is_calm else 1):
            return
        self.samples = 2 if crowd < self.crowd / _ALIKE else min(self.samples + 1, _MOST_SAMPLES)
        self.crowd, self.learnt_at = min(self.crowd, crowd), now
        # One pause must not multiply it.
        self.mean += (min(seconds, 4 * self.mean + 0.01) - self.mean) / self.samples


class UsualTimes:
    """The usual time of each route, learnt as its requests are served."""

    def __init__(self) -> None:
        self._routes: dict[str, _Route] = {}

    def learn(self, route: str, seconds: float, crowd: int, now: float, is_calm: bool) -> float:
        """Returns the route's usual time. `crowd` is how many were in flight, this one included."""
        if known := self._routes.get(route):
            known.learn(seconds, crowd, now, is_calm)
            return known.mean
        if len(self._routes) < _MAX_ROUTES:
            self._routes[route] = _Route(seconds, crowd, now)
        return seconds
