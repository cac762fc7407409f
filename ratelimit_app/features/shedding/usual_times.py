"""How long each route takes when nothing holds it up."""

import math
from dataclasses import dataclass

from ratelimit_app.stores.cache import Cache

_MAX_ROUTES = 2000
_FORGET_SECONDS = 60
_MOST_SAMPLES = 20
_ALIKE = 1.5  # Crowds that differ by less than this factor count as the same.


@dataclass(slots=True)
class _UsualTime:
    """The mean time of a route's requests that had the fewest others in flight with them."""

    mean: float
    crowd: int  # The fewest requests that were in flight.
    learnt_at: float
    samples: int = 1  # How many `mean` stands for.
    requests: int = 1

    def learn(self, seconds: float, crowd: int, now: float, is_calm: bool) -> None:
        self.requests += 1
        if is_calm and now - self.learnt_at > _FORGET_SECONDS:  # The site has become busier.
            self.crowd *= 2
            self.learnt_at = now
        # Under overload, learn only from requests with no more others in flight than before.
        if crowd > self.crowd * (_ALIKE if is_calm else 1):
            return
        self.samples = 2 if crowd < self.crowd / _ALIKE else min(self.samples + 1, _MOST_SAMPLES)
        self.crowd = min(self.crowd, crowd)
        self.learnt_at = now
        # The sample is capped, so that one pause does not multiply the mean.
        self.mean += (min(seconds, 4 * self.mean + 0.01) - self.mean) / self.samples


class UsualTimes:
    """The usual time of each route, learnt as its requests are served."""

    def __init__(self) -> None:
        self._routes: Cache[str, _UsualTime] = Cache(_MAX_ROUTES)

    def of(self, route: str) -> float:
        """The route's usual time. It is infinite for a route that has not been served yet."""
        return known.mean if (known := self._routes.get(route)) else math.inf

    def learn(self, route: str, seconds: float, crowd: int, now: float, is_calm: bool) -> float:
        """Add a request, one of `crowd` in flight. Returns the route's usual time."""
        own, overall = (self._learn(name, seconds, crowd, now, is_calm) for name in (route, ""))
        # A route that has been seen only once or twice, and in a crowd, may have been held up.
        is_unsure = own.requests <= 2 and own.crowd > _ALIKE * overall.crowd
        return min(own.mean, overall.mean) if is_unsure else own.mean

    def _learn(
        self, name: str, seconds: float, crowd: int, now: float, is_calm: bool
    ) -> _UsualTime:
        if route := self._routes.get(name):
            route.learn(seconds, crowd, now, is_calm)
        else:
            route = _UsualTime(seconds, crowd, now)
        self._routes[name] = route  # Setting it again keeps it in the cache.
        return route
