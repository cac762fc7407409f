"""Raises calendar quotas to the ledger's figures, wherever Redis may have lost or missed spends."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from typing import NamedTuple

from ratelimit_app.features.usage.ledger import Account, Customer, Ledger
from ratelimit_app.rules.calendar import Month, day_of
from ratelimit_app.rules.meters import MICROSECONDS, Meter
from ratelimit_app.stores.base import (
    NEEDS_RESTORE,
    Call,
    Charge,
    Key,
    LedgerTotal,
    Op,
    Reply,
    Store,
)
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.steps import Steps, drive

_WARY_SECONDS = 3  # Long enough for every worker to have told Redis what it has missed.
_LONGEST_MONTH = timedelta(days=62)  # The one in which a billing day changes.
_MAX_REMEMBERED = 100_000
_MAX_FOLLOWED = 5000
_FOLLOW_SECONDS, _FOLLOW_PAUSE_SECONDS = 60, 1


class Question(NamedTuple):
    """What is asked of the ledger. It travels as JSON, so days are ordinals."""

    accounts: list[Account]
    since: int
    # Clients. Where the asker does not know the billing day, each has its id; otherwise "".
    months_of: dict[str, str]


class Answer(NamedTuple):
    """What the ledger says."""

    counted: list[list[tuple[int, int]]]  # For each account: days, and their units.
    last_months: dict[str, tuple[int, int]]  # By client: the start and the end.


LookUp = Callable[[Question], Answer | None]  # It may block. None if the keeper is slow or down.


class Restorer:
    """Stands between a request and the store, for the calls that have calendar quotas."""

    def __init__(self, ledger: Ledger, look_up: LookUp, clock: Callable[[], float]) -> None:
        self._ledger = ledger
        self._look_up = look_up
        self._clock = clock
        self.forget()

    def forget(self) -> None:
        self._months: Cache[str, Month] = Cache(_MAX_REMEMBERED)  # Each client's billing month.
        self._redis_generation: int | None = -1
        self._wary_until = 0.0
        self._checked: Cache[Key, bool] = Cache(_MAX_REMEMBERED)
        self.owners: Cache[str, str] = Cache(_MAX_REMEMBERED)  # See `Question.months_of`.
        self._used_in_outage: Cache[Key, tuple[Charge, float]] = Cache(_MAX_FOLLOWED)
        self._followed_at = float("-inf")

    def ask(self, call: Call) -> Steps[Reply]:
        own = [charge for charge in call.charges if charge[0].needs_ledger]
        totals: Mapping[Key, LedgerTotal] | None = {}
        if call.op is Op.RESET:
            for account in {_account(meter, client) for meter, client in own if meter.ledger}:
                self._ledger.reset(account)
            yield from self._totals(own, self._look_up)  # This waits for the reset to be saved.
            totals = None
        elif self._needs_look_up(own):
            totals = yield from self._totals(own, self._look_up)
        reply: Reply = yield self._with_months(call, totals)
        if any(reading.short == NEEDS_RESTORE for reading in reply.readings):
            reply = yield self._with_months(call, (yield from self._totals(own, self._look_up)))
        return reply

    def follow_ledger(self, store: Store, look_up: LookUp) -> None:
        """In an outage: add what other processes have saved to the local counters in use."""
        now, charges = time.monotonic(), []
        if now - self._followed_at < _FOLLOW_PAUSE_SECONDS:
            return
        self._followed_at = now
        for key, (charge, used_at) in list(self._used_in_outage.items()):
            if store.fault and now - used_at < _FOLLOW_SECONDS:
                charges.append(charge)
            else:  # Its next request will ask.
                self._used_in_outage.pop(key, None)
                self._checked.pop(key, None)
        if charges and (totals := drive(lambda ask: ask(), self._totals(charges, look_up))):
            store.run([self._with_months(Call(Op.LOOK, [charge]), totals) for charge in charges])

    def _needs_look_up(self, charges: Sequence[Charge]) -> bool:
        """Whether a counter may lack spends, for a reason that Redis does not know of yet."""
        if (redis_generation := self._ledger.redis_generation) != self._redis_generation:
            self._redis_generation = redis_generation
            self._checked.clear()
            self._wary_until = time.monotonic() + _WARY_SECONDS
        is_wary = redis_generation is None or time.monotonic() < self._wary_until
        for meter, client in charges if redis_generation is None else ():
            self._used_in_outage[client, meter.counter] = (meter, client), time.monotonic()
        for meter, client in charges:
            key = (client, meter.counter)
            if meter.calendar and not self._running_month(meter, client):
                return True
            if meter.ledger and is_wary and key not in self._checked:
                return True
            if meter.ledger and redis_generation is not None and key in self._ledger.needs_restore:
                return True
        return False

    def _totals(
        self, charges: Sequence[Charge], look_up: LookUp
    ) -> Steps[dict[Key, LedgerTotal] | None]:
        """None if the ledger does not answer. The call then goes on, and restores nothing."""
        now = self._clock()
        starts = (day_of(m.edges(now)[0] / MICROSECONDS, m.zone) for m, _ in charges)
        months_of = {c: self.owners.get(c, "") for meter, c in charges if meter.calendar}
        accounts = list({_account(meter, client) for meter, client in charges if meter.ledger})
        since = min(starts) - _LONGEST_MONTH * bool(months_of)
        answer: Answer | None = yield partial(
            look_up, Question(accounts, since.toordinal(), months_of)
        )
        if answer is None:
            return None

        totals, counted = {}, dict(zip(accounts, answer.counted, strict=True))
        for meter, client in charges:
            if meter.calendar:
                days = answer.last_months.get(client)
                self._note_month(
                    meter, client, Month(*map(date.fromordinal, days)) if days else None, now
                )
            if meter.ledger:
                start, end, _ = self._in_its_month(meter, client).edges(now)
                first, last = (
                    day_of(e / MICROSECONDS, meter.zone).toordinal() for e in (start, end)
                )
                used = sum(
                    units for day, units in counted[_account(meter, client)] if first <= day < last
                )
                totals[client, meter.counter] = LedgerTotal(max(0, used), start, end)
        self._checked.update(dict.fromkeys(totals, True))
        return totals

    def _note_month(self, meter: Meter, client: str, last: Month | None, now: float) -> None:
        assert meter.calendar
        today = day_of(now, meter.zone)
        self._months[client] = month = meter.calendar._replace(last=last).month_of(today)
        if month != last:  # An entry under no rule fixes the month, whether or not it is used.
            customer = Customer("", "", meter.calendar.day, None, frozenset())
            self._ledger.add(Account(client, "", ""), today, customer, 0, 0)

    def _running_month(self, meter: Meter, client: str) -> Month | None:
        month = self._months.get(client)
        return month if month and day_of(self._clock(), meter.zone) < month.end else None

    def _in_its_month(self, meter: Meter, client: str) -> Meter:
        if not meter.calendar or (month := self._months.get(client)) == meter.calendar.last:
            return meter
        return meter.but(calendar=meter.calendar._replace(last=month))

    def _with_months(self, call: Call, totals: Mapping[Key, LedgerTotal] | None) -> Call:
        call.ledger_totals = totals
        if not self._months:
            return call
        return replace(call, charges=[(self._in_its_month(m, c), c) for m, c in call.charges])


def _account(meter: Meter, client: str) -> Account:
    return Account(client, meter.ledger, meter.rule.unit)
