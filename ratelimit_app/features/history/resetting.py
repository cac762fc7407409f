"""Frees clients, by emptying their counters and ending their lockouts."""

from collections.abc import Callable, Iterable

from django.utils.translation import gettext as _

from ratelimit_app.features.history.standing import Standing, locked_out, lockouts, read
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.meters import MeterKind
from ratelimit_app.stores.base import Op, Reading
from ratelimit_app.stores.steps import together


def reset(
    standings: Iterable[Standing], runtime: Runtime, chosen: Callable[[Reading], bool] = bool
) -> int:
    """Empty the chosen counters, or all. Returns how many of them held anything."""
    standings = list(standings)
    count = 0
    for is_lock in (True, False):  # Under a lockout, every limit reads as used up.
        listed = read(standings, runtime, Op.LOOK)
        if fault := runtime.engine.store.fault:
            raise ValueError(_("Redis is not answering, so nothing was changed: %s") % fault)
        own = [
            (each, reading)
            for each in listed
            for reading in each.decision.everything
            if (reading.meter.kind is MeterKind.LOCK) == is_lock and chosen(reading)
            # Slots stand for requests that really are in flight, so they stay.
            if reading.meter.kind is not MeterKind.SLOTS
        ]
        # The stored meters, since those of a shadow rule were read as if it were enforced.
        looks = [
            runtime.engine.look(
                [(m, r.client) for m in each.meters if m.counter == r.meter.counter], Op.RESET
            )
            for each, r in own
        ]
        runtime.engine.drive(together(looks))
        for each, reading in own:
            count += reading.remaining < reading.meter.capacity
            if is_lock and each.is_locked:
                locked_out(rule=each.rule, client=each.client).update(until=0)
    return count


def unblock(standings: Iterable[Standing], runtime: Runtime) -> int:
    """End the lockouts, and empty only the counters that refuse."""
    enforced = (each for each in standings if not each.is_shadow)
    return reset(enforced, runtime, _reset_would_help)


def _reset_would_help(reading: Reading) -> bool:
    meter = reading.meter
    if meter.takes_grants and meter.cost > meter.renewed_amount:  # A reset helps smaller calls.
        return bool(reading.short and meter.renewed_amount and not reading.remaining)
    return bool(reading.short)


def lift_lockouts(rule: str, runtime: Runtime) -> int:
    """End all of a rule's lockouts, and leave what the clients have used."""
    locked = [each for each in lockouts(locked_out(rule=rule), runtime) if each.is_locked]
    reset(locked, runtime, lambda reading: reading.meter.kind is MeterKind.LOCK)
    return len(locked)
