"""Gives the store the ledger's totals for the calendar quotas that are due for a check.

The store decides which those are, and what a check does: see `stores.algorithms.FixedWindow`.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ratelimit_app.features.usage.ledger import Account, Customer, Ledger
from ratelimit_app.request.decision import Decision
from ratelimit_app.rules.calendar import THE_FIRST, UNKNOWN_ANCHOR, BillingCalendar, Month, day_of
from ratelimit_app.rules.limits import Algorithm
from ratelimit_app.rules.meters import MICROSECONDS, Meter
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.rates import MAX_AMOUNT
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import (
    NEEDS_RESTORE,
    NO_ALLOWANCE,
    Allowance,
    Call,
    Charge,
    Key,
    LedgerTotal,
    Op,
    Reply,
    Store,
)
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.failover import PROBE
from ratelimit_app.stores.steps import Inquiry, Steps, drive

_MAX_REMEMBERED = 100_000
_MAX_FOLLOWED = 5000
_QUESTIONS_AT_ONCE = 500  # The keeper must answer them within a request's patience.
_FOLLOW_SECONDS = 60  # In an outage, a local counter follows the ledger for so long after its use.
_FOLLOW_PAUSE_SECONDS = 1
Totals = Mapping[Key, LedgerTotal] | None


class LedgerQuestion(NamedTuple):
    """What is asked of the ledger. It travels as JSON, so days are ordinals."""

    accounts: list[Account]
    since: int
    # The clients whose months are wanted. Each has its id if its anchor is wanted too, or else "".
    months_of: dict[str, str]

    @classmethod
    def joined(cls, questions: Sequence["LedgerQuestion"]) -> "LedgerQuestion":
        return cls(
            [account for each in questions for account in each.accounts],
            min(each.since for each in questions),
            {client: owner for each in questions for client, owner in each.months_of.items()},
        )


class Balance(NamedTuple):
    """What the ledger holds for a client that has grants, or a quota of its own."""

    own_quota: int | None
    left: list[tuple[int, int]]  # For each grant: its day, or 0 if it rolls over, and its units.
    drawn: list[tuple[int, int]]  # Days, each with granted units that were used on it.

    def allowance(self, plan: int, used: int, first: int, last: int, anchor: int) -> Allowance:
        """The client's limit in the window from day `first` until `last`, where it has `used`."""
        # A new subscription ends earlier grants, which the ledger may not have saved yet.
        left = sum(units for day, units in self.left if not 0 < day < first == anchor)
        quota = plan if self.own_quota is None else self.own_quota
        drawn = sum(units for day, units in self.drawn if first <= day < last)
        # What was used past the quota before a grant does not come out of that grant.
        limit = max(quota + drawn, used if left else 0) + left
        return Allowance(plan, quota, min(limit, 3 * MAX_AMOUNT))


class LedgerAnswer(NamedTuple):
    """The keeper's answer to a `LedgerQuestion`."""

    counted: list[list[tuple[int, int]]]  # For each account: days, and their units.
    last_months: dict[str, tuple[int, int]]  # By client: the start and the end.
    # By client, the anchors that the asker does not know. By account's `name`, a `Balance` or None.
    # They share a field because services of release 0.3 read an answer of exactly four.
    details: dict[str, Any]
    is_whole: bool  # All the batches that were waiting had been saved.


class _Billing(NamedTuple):
    anchor: date
    month: Month


# It may block. It returns None if the keeper is slow or down.
LookUp = Callable[[LedgerQuestion], LedgerAnswer | None]
AnswerAll = Callable[[list[LedgerQuestion]], list[LedgerAnswer | None]]


class Restorer:
    """Makes the store calls that have calendar quotas, and asks the ledger when a check is due."""

    def __init__(
        self, ledger: Ledger, store: Store, look_up: LookUp, clock: Callable[[], float]
    ) -> None:
        self.trusted_since = time.monotonic()  # Earlier checks no longer hold.
        self.restarted_at = -math.inf  # When Redis last restarted or failed over.
        self._ledger = ledger
        self._store = store
        self._clock = clock
        self._answer_all = partial(_answer_all, look_up)
        self.forget()

    def forget(self) -> None:
        self.owners: Cache[str, str] = Cache(_MAX_REMEMBERED)  # See `LedgerQuestion.months_of`.
        self._billing: Cache[str, _Billing] = Cache(_MAX_REMEMBERED)  # By client.
        self._used_in_outage: Cache[Key, tuple[Charge, float]] = Cache(_MAX_FOLLOWED)
        self._followed_at = float("-inf")

    def ask(self, call: Call) -> Steps[Reply]:
        own = [charge for charge in call.charges if charge[0].needs_ledger]
        totals: Totals = {}
        if call.op is Op.RESET:
            for meter, client in (charge for charge in own if charge[0].ledger):
                self._ledger.reset(_account(meter, client), _earliest_day(meter, self._clock()))
            yield from self._totals(own, self._answer_all)  # This waits for the reset to be saved.
            totals = None
        elif self._must_ask_first(own):
            totals = yield from self._totals(own, self._answer_all)
        unbroken_since = self._store.unbroken_since
        reply: Reply = yield self._prepared(call, totals, unbroken_since)
        is_due = any(reading.short == NEEDS_RESTORE for reading in reply.readings)
        if not (is_due or reply.local) and self._store.unbroken_since != unbroken_since:
            # This very call has found that Redis may have restarted, with older counters.
            is_due = call.op is not Op.RESET
            if call.op is Op.SPEND and Decision(reply.readings).allowed:
                spent = [(reading.meter, reading.client) for reading in reply.spent()]
                yield [Call(Op.REFUND, spent, reply, slot_id=call.slot_id)] if spent else []
        if is_due:
            totals = yield from self._totals(own, self._answer_all)
            reply = yield self._prepared(call, totals, unbroken_since)
        if reply.local and self._store.fault:
            for meter, client in own:
                self._used_in_outage[client, meter.counter] = (meter, client), time.monotonic()
        return reply

    def follow_ledger(self, look_up: LookUp) -> None:
        """In an outage: add what other processes have saved to the local counters in use."""
        now = time.monotonic()
        if now - self._followed_at < _FOLLOW_PAUSE_SECONDS:
            return
        self._followed_at = now
        charges = []
        for key, (charge, used_at) in list(self._used_in_outage.items()):
            if self._store.fault and now - used_at < _FOLLOW_SECONDS:
                charges.append(charge)
            else:
                self._used_in_outage.pop(key, None)
        answer_all = partial(_answer_all, look_up)
        if charges and (totals := drive(lambda ask: ask(), self._totals(charges, answer_all))):
            self._store.run([self._prepared(Call(Op.LOOK, [each]), totals, 0) for each in charges])

    def _must_ask_first(self, charges: Sequence[Charge]) -> bool:
        """Whether this process knows of a reason for a check, which the store does not."""
        for meter, client in charges:
            if meter.calendar and not self._knows_month(meter, client):
                return True
            if (client, meter.counter) in self._ledger.marks and not self._store.fault:
                return True
        return False

    def _knows_month(self, meter: Meter, client: str) -> bool:
        if (known := self._billing.get(client)) is None or not meter.calendar:
            return False
        anchor, month = known
        today = day_of(self._clock(), meter.zone)
        is_running = today < month.end and not month.start < anchor <= today
        return is_running and meter.calendar.anchor in (anchor, UNKNOWN_ANCHOR)

    def _totals(self, charges: Sequence[Charge], answer_all: AnswerAll) -> Steps[Totals]:
        """The ledger's total for each counter. None if it does not answer: nothing is restored."""
        now = self._clock()
        months_of = {
            client: self.owners.get(client, "") if meter.calendar.anchor == UNKNOWN_ANCHOR else ""
            for meter, client in charges
            if meter.calendar
        }
        accounts = list({_account(meter, client) for meter, client in charges if meter.ledger})
        since = min(_earliest_day(meter, now) for meter, _ in charges)
        answer: LedgerAnswer | None = yield Inquiry(
            answer_all, LedgerQuestion(accounts, since, months_of)
        )
        if answer is None:
            return None

        totals = {}
        counted = dict(zip(accounts, answer.counted, strict=True))
        intact_for = (time.monotonic() - self.restarted_at) * MICROSECONDS
        for asked, client in charges:
            anchor = self._note_month(asked, client, answer, now) if asked.calendar else THE_FIRST
            if asked.ledger:
                meter = self._in_its_month(asked, client)
                account = _account(meter, client)
                first, last = meter.days(now)
                start, end, _ = meter.edges(now)
                used = max(0, sum(units for day, units in counted[account] if first <= day < last))
                # With no month in the ledger, any window so far has only been assumed.
                is_first_month = bool(asked.calendar) and client not in answer.last_months
                restarts = is_first_month or first == anchor.toordinal()
                # A keeper of release 0.3 says nothing of grants, so its answer is not whole.
                is_whole = answer.is_whole and account.name in answer.details
                allowance = NO_ALLOWANCE
                if meter.takes_grants and (balance := answer.details.get(account.name)):
                    allowance = Balance(*balance).allowance(
                        meter.plan_amount, used, first, last, anchor.toordinal()
                    )
                totals[client, meter.counter] = LedgerTotal(
                    used, start, end, is_whole, restarts, intact_for, allowance
                )
        return totals

    def _note_month(self, meter: Meter, client: str, answer: LedgerAnswer, now: float) -> date:
        """Remember the client's running billing month, and return its anchor."""
        assert meter.calendar
        told = answer.details.get(client)
        anchor = date.fromordinal(told) if told else meter.calendar.anchor
        days = answer.last_months.get(client)
        last = Month(*map(date.fromordinal, days)) if days else None
        today = day_of(now, meter.zone)
        month = BillingCalendar(anchor, last).month_of(today)
        self._billing[client] = _Billing(anchor, month)
        if month != last:  # An entry under no rule fixes the month, whether or not it is used.
            self._ledger.add(
                Account(client, "", ""), today, Customer("", "", anchor.toordinal()), 0
            )
        return anchor

    def _in_its_month(self, meter: Meter, client: str) -> Meter:
        if not meter.calendar or (known := self._billing.get(client)) is None:
            return meter
        if meter.calendar.months > 1:
            return meter.but(calendar=meter.calendar._replace(anchor=known.anchor))
        # Only the anchor's day still matters, so that many clients share one meter.
        return meter.but(
            calendar=BillingCalendar(THE_FIRST.replace(day=known.anchor.day), known.month)
        )

    def _prepared(self, call: Call, totals: Totals, unbroken_since: float) -> Call:
        """The call with these totals, the age at which a check is due, and its clients' months."""
        seconds = time.monotonic() - max(self.trusted_since, unbroken_since)
        seconds = min(seconds, _FOLLOW_SECONDS) if self._store.fault else seconds
        call.ledger_totals = totals
        call.trusted_for = seconds * MICROSECONDS
        if not self._billing:
            return call
        return replace(call, charges=[(self._in_its_month(m, c), c) for m, c in call.charges])


def counters_of(client: str, rule: Rule, naming: Naming) -> list[Key]:
    """The client's fixed windows under the rule, in any tier. No other counter can be marked."""
    windows = (row for row in rule.limits if row.algorithm is Algorithm.FIXED_WINDOW)
    return list({(client, naming.counter(rule, row)) for row in windows})


def mark(store: Store, keys: Sequence[Key]) -> None:
    """Have these counters checked at their next use. Only their names matter for that."""
    store.run([Call(Op.MARK, [(PROBE.but(counter=name, cost=0), client)]) for client, name in keys])


def _answer_all(look_up: LookUp, questions: list[LedgerQuestion]) -> list[LedgerAnswer | None]:
    """Ask the keeper many clients' questions as one, because each question costs it a turn."""
    answers: list[LedgerAnswer | None] = []
    for start in range(0, len(questions), _QUESTIONS_AT_ONCE):
        some = questions[start : start + _QUESTIONS_AT_ONCE]
        answer = look_up(LedgerQuestion.joined(some))
        days = iter(answer.counted if answer else ())
        for question in some:
            own = list(islice(days, len(question.accounts)))
            answers.append(answer and answer._replace(counted=own))
    return answers


def _earliest_day(meter: Meter, now: float) -> int:
    """The earliest day on which the window can have begun. The ledger has the exact day."""
    return meter.days(now)[0] - (meter.period.count * 31 + 31 if meter.calendar else 0)


def _account(meter: Meter, client: str) -> Account:
    return Account(client, meter.ledger, meter.rule.unit)
