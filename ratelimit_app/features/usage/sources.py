"""Divides usage among its sources: first the quota, then grants, and only then overage."""

from collections import Counter
from collections.abc import Sequence
from datetime import date
from typing import Any, NamedTuple

from ratelimit_app.features.usage import balances, days
from ratelimit_app.features.usage.balances import Purse
from ratelimit_app.features.usage.ledger import (
    SHORTEST_MONTH,
    Account,
    Customer,
    LedgerEntry,
    Quota,
    Window,
)
from ratelimit_app.rules.calendar import Month
from ratelimit_app.rules.rule import AUTHENTICATED


class Room(NamedTuple):
    """What was left of a client's quotas just before an entry. It travels as JSON."""

    quota: Quota | None  # The longest limit, with the client's own amount if it has one.
    first_day: int = 0  # Of the window of the quota that takes grants. 0 if there is no such quota.
    in_quota: int = 0  # What is left of that quota. Below zero once the client is past it.
    until_overage: int | None = None  # The same for the quota that admits overage, if there is one.
    is_one_quota: bool = False  # Those two are the same quota.
    overage: int = 0  # What has been billed as overage in that quota's window.

    def after_drawing(self, units: int) -> "Room":
        """This room, once grants have paid for so many of the units that were counted before."""
        room = self._replace(in_quota=self.in_quota + units)
        if self.is_one_quota and self.until_overage is not None:
            return room._replace(until_overage=self.until_overage + units)
        return room


class Unsettled(NamedTuple):
    """Usage that is saved, but cannot be divided until the tier is known. It travels as JSON."""

    account: Account
    day: int  # An ordinal.
    customer: Customer
    counted: int
    counted_since: float
    rooms: dict[str, Room]  # By tier.

    @classmethod
    def from_data(cls, data: list[Any]) -> "Unsettled":
        account, day, customer, *rest = data
        return cls(Account(*account), day, Customer(*customer), *rest)


def divide(billed: Sequence[tuple[LedgerEntry, Month]]) -> list[Unsettled]:
    """Set each entry's `granted` and `overage`. Returns those that must wait for their tier."""
    if not billed:
        return []
    since = min(start for entry, month in billed for start in _window_starts(entry, month))
    with_quota = {entry.account for entry, _ in billed if entry.customer.window}
    accounts = {e.account for e, _ in billed if e.customer.overage or e.customer.plans}
    accounts |= balances.purses(with_quota, since, to_change=False).keys()
    if not (billed := [(entry, month) for entry, month in billed if entry.account in accounts]):
        return []
    days.lock([entry for entry, _ in billed])
    purses = balances.purses(accounts, since, to_change=True)
    saved_days = days.read(accounts, since, "counted", "overage")
    unsettled = []
    for entry, month in billed:
        customer = entry.customer
        own_days = saved_days[entry.account]
        purse = purses.get(entry.account) or Purse()
        if customer.plans:
            tiers = (tier for tier, *_ in customer.plans)
            rooms = {tier: _room(customer.on_tier(tier), month, purse, own_days) for tier in tiers}
            about = (entry.account, entry.day.toordinal(), customer)
            unsettled.append(Unsettled(*about, entry.counted, entry.counted_since, rooms))
        else:
            room = _room(customer, month, purse, own_days)
            _pay(entry, room, purse)
            # After an upgrade, a refund can seem to be of more overage than there was.
            entry.overage = max(entry.overage, -room.overage)
        own_days.append((entry.day.toordinal(), entry.counted, entry.overage))
    balances.save(purses.values())
    return unsettled


def divide_late(known: Sequence[tuple[Unsettled, str]]) -> list[LedgerEntry]:
    """Divide usage whose tier is known now. Returns entries that add only its parts."""
    late = [_on_tier(each, tier) for each, tier in known]
    entries = [entry for entry, _ in late]
    days.lock(entries)
    since = min(room.first_day or entry.day.toordinal() for entry, room in late)
    purses = balances.purses({entry.account for entry in entries}, since, to_change=True)
    drawn: Counter[tuple[Account, int]] = Counter()  # By window: what grants pay in this loop.
    overage: Counter[Account] = Counter()
    for entry, room in late:
        window = entry.account, room.first_day
        purse = purses.get(entry.account) or Purse()
        _pay(entry, room.after_drawing(drawn[window]), purse)
        if purse.grants and not room.is_one_quota:
            # A shorter quota counts granted units too, so their refund would look like overage.
            entry.overage = max(entry.overage, -room.overage - overage[entry.account])
        drawn[window] += entry.granted
        overage[entry.account] += entry.overage
        entry.needs_recheck |= bool(entry.granted)
        entry.counted = 0  # That has been saved already.
    balances.save(purses.values())
    return entries


def _on_tier(usage: Unsettled, tier: str) -> tuple[LedgerEntry, Room]:
    room = Room(*(usage.rooms.get(tier) or usage.rooms[AUTHENTICATED]))
    customer = Customer(usage.customer.owner, tier, usage.customer.anchor)
    about = (usage.account, date.fromordinal(usage.day), customer)
    return LedgerEntry(*about, counted=usage.counted, counted_since=usage.counted_since), room


def _room(customer: Customer, month: Month, purse: Purse, own_days: Sequence[Any]) -> Room:
    """Each of `own_days` is an ordinal, what was counted on that day, and its overage."""
    room = Room(customer.quota)
    overage = _in_month(customer.overage, customer.quota, month)
    if window := _in_month(customer.window, customer.quota, month):
        plan, first, end = window
        amount = plan if purse.own_quota is None else purse.own_quota
        counted, _ = _sums(own_days, first, end)
        room = room._replace(first_day=first, in_quota=amount - counted)
        if customer.quota and customer.quota[0] == plan:
            room = room._replace(quota=(amount, customer.quota[1]))
        if overage and list(overage[1:]) == [first, end]:
            # A refund's receipt may name an earlier quota.
            overage = (amount if overage[0] == plan else overage[0]), first, end
            room = room._replace(is_one_quota=True)
    if overage:
        amount, first, end = overage
        counted, billed = _sums(own_days, first, end)
        room = room._replace(until_overage=amount - counted, overage=billed)
    return room.after_drawing(purse.drawn(*window[1:])) if window else room


def _pay(entry: LedgerEntry, room: Room, purse: Purse) -> None:
    entry.customer = entry.customer._replace(quota=room.quota)
    if room.first_day and entry.counted < 0:
        entry.granted = -purse.refund(entry, room.first_day)
        has_balance = any(grant.unused for grant in purse.grants.values())
        entry.needs_recheck = room.in_quota < 0 and has_balance
    elif room.first_day:
        entry.granted = purse.pay(entry, room.in_quota)
    if room.until_overage is not None:
        over = -room.until_overage
        entry.overage = max(0, over + entry.counted - entry.granted) - max(0, over)


def _window_starts(entry: LedgerEntry, month: Month) -> list[int]:
    customer = entry.customer
    of_plans = (window for plan in customer.plans for window in plan[2:])
    windows = [customer.overage, customer.window, *of_plans]
    return [month.start.toordinal(), *(window[1] for window in windows if window)]


def _in_month(window: Window | None, quota: Quota | None, month: Month) -> Window | None:
    """Give a monthly window the ledger's days, because a process may only have assumed them."""
    if quota and window and quota[1] == 0 and window[2] - window[1] >= SHORTEST_MONTH:
        return window[0], month.start.toordinal(), month.end.toordinal()
    return window


def _sums(own_days: Sequence[Any], first: int, end: int) -> tuple[int, int]:
    """What was counted in a window, and its overage."""
    within = [(counted, overage) for day, counted, overage in own_days if first <= day < end]
    return sum(counted for counted, _ in within), sum(overage for _, overage in within)
