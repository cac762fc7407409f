"""Clients' granted units and own quotas in the database, and paying for usage from them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from ratelimit_app.features.usage.billing_months import BATCH, of_clients
from ratelimit_app.features.usage.ledger import Account, LedgerEntry
from ratelimit_app.features.usage.models import AccountRow, Draw, Grant, OwnQuota
from ratelimit_app.features.usage.restore import Balance, LedgerQuestion
from ratelimit_app.models.database import primary

# Usage is saved in the order that it arrives. Only a backlog is known to be older than a grant.
_BACKLOG_SECONDS = 5


@dataclass
class Purse:
    """One account's grants, draws and own quota, as read from the database."""

    own_quota: int | None = None
    grants: dict[int, Grant] = field(default_factory=dict)  # By primary key.
    draws: list[Draw] = field(default_factory=list)  # Oldest first.
    changed: dict[int, Grant | Draw] = field(default_factory=dict)  # By `id`: new rows have no key.

    def drawn(self, first: int, end: int) -> int:
        """The granted units that were used on these days, which are ordinals."""
        own = (draw for draw in self.draws if first <= draw.day.toordinal() < end)
        return sum(draw.units for draw in own if draw.grant_id)

    def pay(self, entry: LedgerEntry, room: int) -> int:
        """Pay from the quota's `room`, and then from grants. Returns how much grants have paid."""
        if not self.grants:
            return 0
        from_quota = min(entry.counted, max(0, room))
        self._draw(entry, None, from_quota)
        owed = past_quota = entry.counted - from_quota
        for grant in sorted(self.grants.values(), key=soonest_ending):
            if grant.at < entry.counted_since + _BACKLOG_SECONDS:
                units = min(owed, grant.left_on(entry.day))
                self._draw(entry, grant, units)
                owed -= units
        self._draw(entry, None, owed)
        return past_quota - owed

    def refund(self, entry: LedgerEntry, first: int) -> int:
        """Undo the latest draws since the day `first`. Returns what has gone back to grants."""
        owed, returned = -entry.counted, 0
        for draw in reversed(self.draws):
            if owed and first <= draw.day.toordinal() <= entry.day.toordinal():
                units = min(owed, draw.units)
                self._change(draw, -units)
                owed -= units
                returned += units if draw.grant_id else 0
        return returned

    def _draw(self, entry: LedgerEntry, grant: Grant | None, units: int) -> None:
        if not units:
            return
        last = self.draws[-1] if self.draws else None
        if not last or (last.day, last.grant_id) != (entry.day, grant and grant.pk):
            last = Draw(**entry.account._asdict(), day=entry.day, grant=grant, units=0)
            self.draws.append(last)
        self._change(last, units)

    def _change(self, draw: Draw, units: int) -> None:
        draw.units += units
        self.changed[id(draw)] = draw
        if grant := self.grants.get(draw.grant_id or 0):
            grant.used += units
            self.changed[id(grant)] = grant


def soonest_ending(grant: Grant) -> tuple[date, int]:
    return grant.ends or date.max, grant.pk


def purses(accounts: Collection[Account], since: date, to_change: bool) -> dict[Account, Purse]:
    """Of those accounts that have one. It holds what matters to windows that began `since`."""
    found: defaultdict[Account, Purse] = defaultdict(Purse)
    for account, own in _rows(OwnQuota.objects.all(), accounts):
        found[account].own_quota = own.units
    for account, draw in _rows(Draw.objects.filter(day__gte=since), accounts):
        found[account].draws.append(draw)
    drawn_from = {draw.grant_id for purse in found.values() for draw in purse.draws}
    grants = Grant.objects.filter(units__gt=0).exclude(ends__lte=since)
    for account, grant in _rows(grants.select_for_update() if to_change else grants, accounts):
        if grant.unused or grant.pk in drawn_from:
            found[account].grants[grant.pk] = grant
    return dict(found)


def save(changed: Collection[Purse]) -> None:
    rows = [row for purse in changed for row in purse.changed.values()]
    grants = [row for row in rows if isinstance(row, Grant)]
    draws = [row for row in rows if isinstance(row, Draw)]
    Grant.objects.using(primary()).bulk_update(grants, ["used"], BATCH)
    Draw.objects.using(primary()).bulk_update([each for each in draws if each.pk], ["units"], BATCH)
    Draw.objects.using(primary()).bulk_create([each for each in draws if not each.pk], BATCH)


def of_questions(questions: Collection[LedgerQuestion], today: date) -> dict[Account, Balance]:
    accounts = {account for question in questions for account in question.accounts}
    since = date.fromordinal(min(question.since for question in questions))
    return {
        account: Balance(
            purse.own_quota,
            [
                (grant.granted_on.toordinal() if grant.ends else 0, grant.left_on(today))
                for grant in purse.grants.values()
            ],
            [(draw.day.toordinal(), draw.units) for draw in purse.draws if draw.grant_id],
        )
        for account, purse in purses(accounts, since, to_change=False).items()
    }


def _rows(rows: Any, accounts: Collection[Account]) -> Iterator[tuple[Account, Any]]:
    row: AccountRow
    for some in of_clients(rows.using(primary()).order_by("pk"), {a.client for a in accounts}):
        for row in some:
            if (account := Account(row.client, row.rule, row.unit)) in accounts:
                yield account, row
