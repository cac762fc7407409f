"""Billing months, which start on a client's own day of the month."""

from calendar import monthrange
from datetime import date, datetime, time, tzinfo
from typing import NamedTuple


class Month(NamedTuple):
    """One client's billing month. `end` is the first day of the next."""

    start: date
    end: date


class BillingCalendar(NamedTuple):
    """A client's months. If its day has changed, the new day applies after the `last` month."""

    day: int = 1
    last: Month | None = None  # The latest month in which the client was seen.

    def month_of(self, today: date) -> Month:
        last = self.last
        if last and last.start <= today < last.end:
            return last
        if last and last.end <= today:
            # The next month lasts at least a month, and then until the billing day.
            earliest = _on_day(last.end, last.end.day, months=1)
            end = _on_day(earliest, self.day, months=int(_on_day(earliest, self.day) < earliest))
            if today < end:
                return Month(last.end, end)
        behind = int(today < _on_day(today, self.day))
        return Month(_on_day(today, self.day, -behind), _on_day(today, self.day, 1 - behind))

    def after(self, month: Month) -> Month:
        return BillingCalendar(self.day, month).month_of(month.end)


def day_of(moment: float, zone: tzinfo) -> date:
    return datetime.fromtimestamp(moment, zone).date()


def midnight(day: date, zone: tzinfo) -> int:
    """The Unix time at which the day starts."""
    return int(datetime.combine(day, time(), zone).timestamp())


def _on_day(within: date, day: int, months: int = 0) -> date:
    """That day of a month, or the month's last day if it is too short."""
    year, month = divmod(within.year * 12 + within.month - 1 + months, 12)
    return date(year, month + 1, min(day, monthrange(year, month + 1)[1]))
