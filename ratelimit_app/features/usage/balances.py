"""Clients' granted units and own quotas in the database, and paying for usage from them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import date

from django.db.models import QuerySet

from ratelimit_app.features.usage.ledger import Account, LedgerEntry
from ratelimit_app.features.usage.models import BATCH, Draw, Grant, OwnQuota, Row, of_clients
from ratelimit_app.features.usage.restore import Balance, LedgerQuestion
from ratelimit_app.models.database import primary

# A grant pays only for later usage. Usage counts as earlier if it began this long before the grant.
_BACKLOG_SECONDS = 5


@dataclass
class Purse:
    """One account's grants, draws and own quota, as read from the database."""

    own_quota: int | None = None
    grants: dict[int, Grant] = field(default_factory=dict)  # By primary key.
    draws: list[Draw] = field(default_factory=list)  # Oldest first.
    changed: dict[int, Grant | Draw] = field(
        default_factory=dict
    )  # By `id()`: new rows lack a key.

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
        for grant in sorted(self.grants.values(), key=_soonest_ending):
            if grant.at < entry.counted_since + _BACKLOG_SECONDS:
                units = min(owed, grant.left_on(entry.day))
                self._draw(entry, grant, units)
                owed -= units
        self._draw(entry, None, owed)
        return past_quota - owed

    def refund(self, entry: LedgerEntry, first: int) -> int:
        """Undo the latest draws since the day `first`. Returns what has gone back to grants."""
        owed = -entry.counted
        returned = 0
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


def _soonest_ending(grant: Grant) -> tuple[date, int]:
    return grant.ends or date.max, grant.pk


def purses(accounts: Collection[Account], since: int, to_change: bool) -> dict[Account, Purse]:
    """The purses of the accounts that have one, for windows that begin on day `since` or later."""
    first_day = date.fromordinal(since)
    found: defaultdict[Account, Purse] = defaultdict(Purse)
    for own in _rows(OwnQuota.objects.all(), accounts):
        found[own.account].own_quota = own.units
    for draw in _rows(Draw.objects.filter(day__gte=first_day), accounts):
        found[draw.account].draws.append(draw)
    drawn_from = {draw.grant_id for purse in found.values() for draw in purse.draws}
    grants = Grant.objects.filter(units__gt=0).exclude(ends__lte=first_day)
    for grant in _rows(grants.select_for_update() if to_change else grants, accounts):
        if grant.unused or grant.pk in drawn_from:
            found[grant.account].grants[grant.pk] = grant
    return dict(found)


def save(changed: Collection[Purse]) -> None:
    rows = [row for purse in changed for row in purse.changed.values()]
    grants = [row for row in rows if isinstance(row, Grant)]
    draws = [row for row in rows if isinstance(row, Draw)]
    Grant.objects.using(primary()).bulk_update(grants, ["used"], BATCH)
    Draw.objects.using(primary()).bulk_update([each for each in draws if each.pk], ["units"], BATCH)
    Draw.objects.using(primary()).bulk_create([each for each in draws if not each.pk], BATCH)


def of_question(question: LedgerQuestion, today: date) -> dict[Account, Balance]:
    found = purses(set(question.accounts), question.since, to_change=False)
    return {
        account: Balance(
            purse.own_quota,
            [
                (grant.granted_on.toordinal() if grant.ends else 0, grant.left_on(today))
                for grant in purse.grants.values()
            ],
            [(draw.day.toordinal(), draw.units) for draw in purse.draws if draw.grant_id],
        )
        for account, purse in found.items()
    }


def _rows(rows: QuerySet[Row], accounts: Collection[Account]) -> Iterator[Row]:
    for some in of_clients(rows.using(primary()).order_by("pk"), {a.client for a in accounts}):
        yield from (row for row in some if row.account in accounts)
