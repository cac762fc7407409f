"""Billing months, which start on a client's own day of the month."""

from calendar import monthrange
from datetime import date, datetime, time, tzinfo
from typing import NamedTuple

THE_FIRST = date(2000, 1, 1)  # The anchor of a client that has none.
UNKNOWN_ANCHOR = date.min  # For the keeper to look up, which a service cannot do.


class Month(NamedTuple):
    """One client's billing month. `end` is the first day of the next."""

    start: date
    end: date


class BillingCalendar(NamedTuple):
    """A client's periods, which start on the anchor's day of the month.

    An anchor after the start of the `last` month is a new subscription, and starts a period at
    once. Any other change of the day applies after that month.
    """

    anchor: date = THE_FIRST
    last: Month | None = None  # The latest month in which the client was seen.
    months: int = 1  # In a period. Longer ones follow the anchor's month too, and have no `last`.

    def month_of(self, today: date) -> Month:
        last = self.last
        day = self.anchor.day
        if last and not last.start < self.anchor <= today:
            if last.start <= today < last.end:
                return last
            # The next month lasts at least a month, and then until the billing day.
            earliest = _on_day(last.end, last.end.day, months=1)
            end = _on_day(earliest, day, months=int(_on_day(earliest, day) < earliest))
            if last.end <= today < end:
                return Month(last.end, end)
        behind = int(today < _on_day(today, day))
        first = _month_number(self.anchor) if self.anchor > THE_FIRST else 0
        behind += (_month_number(today) - behind - first) % self.months
        return Month(_on_day(today, day, -behind), _on_day(today, day, self.months - behind))

    def after(self, month: Month) -> Month:
        return self._replace(last=month if self.months == 1 else None).month_of(month.end)


def day_of(moment: float, zone: tzinfo) -> date:
    return datetime.fromtimestamp(moment, zone).date()


def midnight(day: date, zone: tzinfo) -> int:
    """The Unix time at which the day starts."""
    return int(datetime.combine(day, time(), zone).timestamp())


def _month_number(day: date) -> int:
    return day.year * 12 + day.month - 1


def _on_day(within: date, day: int, months: int = 0) -> date:
    """That day of the month that is `months` later, or its last day if it is too short."""
    year, month = divmod(_month_number(within) + months, 12)
    return date(year, month + 1, min(day, monthrange(year, month + 1)[1]))
