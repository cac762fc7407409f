"""Suggests a token bucket that would have blocked almost no client in a log."""

from array import array

from ratelimit_app.rules.rates import ROUND_AMOUNTS, UNTOUCHED, Period, Rate


class Sizing:
    """Measures the burst that each client would need at each of a series of rates.

    For each client and rate, it simulates a bucket with no size limit and records the peak level.
    That takes one pass, and memory grows only with the number of clients, so a log can be streamed.
    """

    def __init__(self, period: Period, cost: int) -> None:
        self._period = period
        # Levels are measured in units times seconds, so that they are always integers.
        self._units = cost * period.seconds
        # For each client: the time of its last request, then a level and a peak for each rate.
        # Higher rates are left out until their level first exceeds that of a single request.
        self._clients: dict[str, array[int]] = {}

    def add(self, client: str, at: int) -> None:
        if (state := self._clients.get(client)) is None:
            self._clients[client] = array("q", [at])
            return
        units = self._units
        elapsed = at - state[0]
        state[0] = at
        for step, amount in enumerate(ROUND_AMOUNTS):
            place = 2 * step + 1
            if place == len(state):
                if elapsed * amount >= units:
                    return
                state.extend((units, units))
            level = state[place] - elapsed * amount
            state[place] = level = units + level if level > 0 else units
            if level > state[place + 1]:
                state[place + 1] = level

    def suggestion(self) -> tuple[Rate, int] | None:
        """The lowest rate that needs no burst larger than its amount, and the burst it needs."""
        if not (states := self._clients.values()):
            return None
        touched = int(len(states) * (1 - UNTOUCHED) + 1e-9)
        for step, amount in enumerate(ROUND_AMOUNTS):
            place = 2 * step + 2
            peaks = sorted(
                (s[place] if place < len(s) else self._units for s in states), reverse=True
            )
            burst = -(-peaks[touched] // self._period.seconds)
            if burst <= amount:
                return Rate(amount, self._period), burst
        return None
