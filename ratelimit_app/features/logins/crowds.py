"""Logins in flight. They fill a login rule as failures do, but most of them will be refunded."""

from dataclasses import replace
from functools import lru_cache

from ratelimit_app.request.caller import Caller
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.meters import MICROSECONDS, Meter, MeterKind, Phase
from ratelimit_app.rules.rates import MAX_LOG_AMOUNT, Period
from ratelimit_app.rules.rule import FAILED_LOGINS, MAX_SYNC_WAIT_SECONDS, REQUESTS, Rule
from ratelimit_app.stores.base import Charge, Op, Reading
from ratelimit_app.stores.steps import Steps

_LONGEST_LOGIN = Period(30, "second")  # After that, an attempt is taken to have failed.
_PAUSE_SECONDS = 0.1


class InFlight(Meter):
    """Counts a client's unanswered attempts under a rule. It never refuses, and is never shown."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_hidden = True
        self.is_in_headers = False


def count_in_flight(caller: Caller, charges: list[Charge]) -> list[Charge]:
    one_each = {m.rule: (m, client) for m, client in charges if m.rule.count == FAILED_LOGINS}
    return charges + [(_in_flight(meter), client) for meter, client in one_each.values()]


def has_in_flight(readings: list[Reading]) -> bool:
    return any(isinstance(r.meter, InFlight) and r.remaining < r.meter.capacity for r in readings)


def by_client(ticket: Ticket) -> dict[tuple[Rule, str], list[Reading]]:
    found: dict[tuple[Rule, str], list[Reading]] = {}
    for reading in ticket.readings:
        found.setdefault((reading.meter.rule, reading.client), []).append(reading)
    return found


def wait_for_room(ticket: Ticket, route: Route, request: Incoming) -> Steps[None]:
    """Try a refused attempt again for a while, if others are in flight and may be refunded."""
    for _ in range(round(MAX_SYNC_WAIT_SECONDS / _PAUSE_SECONDS)):
        if not _is_crowded_out(ticket):
            return
        applied = ticket.engine.routes.of(ticket.rules)
        charges = [(reading.meter, reading.client) for reading in ticket.readings]
        yield from ticket.cancel()
        yield _PAUSE_SECONDS
        yield from ticket.spend(applied, charges, None, None)
    if _is_crowded_out(ticket):
        ticket.take_up([_as_busy(r) for r in ticket.decision.refusing], ticket.decision.now)


@lru_cache(maxsize=1024)
def _in_flight(meter: Meter) -> InFlight:
    counter = f"{meter.counter}.flight"
    sizes = (MAX_LOG_AMOUNT, MAX_LOG_AMOUNT, _LONGEST_LOGIN, meter.zone)
    return InFlight(
        meter.rule, meter.name, counter, MeterKind.SLIDING_LOG, *sizes, phase=Phase.SPEND
    )


def _is_crowded_out(ticket: Ticket) -> bool:
    decision = ticket.decision
    if not decision.refusing or decision.hopeless or ticket.op is not Op.SPEND:
        return False
    if decision.status != 429 or any(not lock.meter.shadow for lock in decision.locks):
        return False
    readings = by_client(ticket)
    return all(has_in_flight(readings[r.meter.rule, r.client]) for r in decision.refusing)


def _as_busy(reading: Reading) -> Reading:
    """The reading as a refusal for too many requests, and not for wrong passwords."""
    rule = replace(reading.meter.rule, count=REQUESTS, headers=False)
    return replace(reading, meter=replace(reading.meter, rule=rule), wait=MICROSECONDS)
