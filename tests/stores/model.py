"""Each algorithm said as plainly as possible, over the whole history and in exact fractions."""

from fractions import Fraction
from math import ceil


class Model:
    """One counter. `amount` and `burst` may be edited; times are microseconds."""

    def __init__(self, algorithm, period, amount, burst):
        self.algorithm, self.period, self.amount, self.burst = algorithm, period, amount, burst
        self.spent = []  # (start, units)
        self.bucket = (Fraction(0), 0)  # (units used, as of)

    def units(self, first, last):
        return sum(units for at, units in self.spent if first <= at <= last)

    def used(self, now):
        window = now - now % self.period
        if self.algorithm == "token_bucket":
            used, at = self.bucket
            return max(0, min(used, self.burst) - Fraction((now - at) * self.amount, self.period))
        if self.algorithm == "fixed_window":
            return self.units(window, now)
        if self.algorithm == "sliding_log":
            return self.units(now - self.period + 1, now)
        overlap = Fraction(window + self.period - now, self.period)
        return self.units(window, now) + self.units(window - self.period, window - 1) * overlap

    @property
    def interval(self):
        return ceil(Fraction(self.period, self.amount))

    def delay(self, now):
        if self.algorithm != "leaky_bucket" or not self.spent:
            return 0
        start, units = self.spent[-1]
        return max(0, start + min(units, self.amount) * self.interval - now)

    @property
    def most(self):
        return self.burst if self.algorithm == "token_bucket" else self.amount

    def fits(self, now, cost, max_wait):
        if self.algorithm == "leaky_bucket":
            return cost <= self.most and self.delay(now) <= min(
                self.burst * self.interval, max_wait
            )
        return self.used(now) + cost <= self.most

    def spend(self, now, cost, delay):
        if self.algorithm == "token_bucket":
            self.bucket = (self.used(now) + cost, now)
        self.spent.append((now + delay if self.algorithm == "leaky_bucket" else now, cost))


class SettlingModel(Model):
    """A counter that is never edited, but can be overdrawn and refunded."""

    def __init__(self, *args):
        super().__init__(*args)
        self.window = (0, 0)  # (units used, the window's start)
        self.free_at = 0  # When a leaky bucket's last turn ends.
        self.refundable_since = 0  # What was spent before this has been paid off, or has its turn.

    def used(self, now):
        if self.algorithm == "token_bucket":
            used, at = self.bucket
            return max(0, used - Fraction((now - at) * self.amount, self.period))
        if self.algorithm == "fixed_window":
            used, start = self.window
            return max(0, used - (now - start) // self.period * self.amount)
        return super().used(now)

    def delay(self, now):
        return max(0, self.free_at - now)

    def spend(self, now, cost, delay=None):
        """Without a `delay`, it is spent whether or not it fits."""
        if self.algorithm == "leaky_bucket":
            if delay is not None or not self.delay(now):
                self.refundable_since = now
            self.free_at = now + (self.delay(now) if delay is None else delay)
        elif self.used(now) == 0 and not self._is_in_saved_window(now):
            self.refundable_since = now
        self.spent.append((now, cost))
        self._add(now, cost)

    def refund(self, now, spent_at, units):
        if self.algorithm.startswith("sliding"):
            self.spent.append((spent_at, -units))
        elif spent_at >= self.refundable_since and not self._is_paid_off(now):
            self._add(now, -units)

    def _is_paid_off(self, now):
        return self.algorithm != "leaky_bucket" and self.used(now) == 0

    def _is_in_saved_window(self, now):
        return self.algorithm == "fixed_window" and now - self.window[1] < self.period

    def _add(self, now, units):
        if self.algorithm == "leaky_bucket":
            self.free_at += units * self.interval
        else:
            used = max(0, self.used(now) + units)
            self.bucket, self.window = (used, now), (used, now - now % self.period)
