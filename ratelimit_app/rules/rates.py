"""Rates and periods, read as people type them."""

import re
import unicodedata
from dataclasses import dataclass
from datetime import date, tzinfo

from ratelimit_app.rules.calendar import day_of, midnight
from ratelimit_app.rules.words import gettext as _

DAY = 86_400
MAX_AMOUNT = 10**12  # Of a fixed window, and of a cost that code gives.
MAX_WHOLE = 10**9  # Of any other rate, and of the numbers in a rule.
MAX_LOG_AMOUNT = 10_000
MAX_SECONDS = 366 * DAY
UNLIMITED = "unlimited"
# Suggested rates have one of these amounts, and leave this share of clients alone.
ROUND_AMOUNTS = (*(step * 10**power for power in range(9) for step in (1, 2, 5)), MAX_WHOLE)
UNTOUCHED = 0.999

# Outside calendar windows, a month is 30 days.
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": DAY, "week": 7 * DAY, "month": 30 * DAY}
_MEAN_MONTH = 2_629_746
_SPELLINGS = {
    "second": ("s", "sec", "secs", "second", "seconds"),
    "minute": ("m", "min", "mins", "minute", "minutes"),
    "hour": ("h", "hr", "hrs", "hour", "hours"),
    "day": ("d", "day", "days"),
    "week": ("w", "wk", "wks", "week", "weeks"),
    "month": ("mo", "month", "months"),
}
_UNITS = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings}
_PERIOD = re.compile(r"([0-9]{1,9})? ?([a-z]+)")
_RATE = re.compile(
    r"(?P<amount>[0-9]{1,15}|[0-9]{1,3}(?:[, _][0-9]{3}){1,4}) ?(?:requests?|reqs?)? ?"
    r"(?:/ ?|(?:per|an?|every) )(?P<period>.+)"
)


@dataclass(frozen=True, slots=True)
class Period:
    """A length of time as a count and a unit, such as 5 minutes."""

    count: int
    unit: str

    @classmethod
    def of(cls, seconds: int) -> "Period":
        """The period in its largest whole unit, so that `60s` and `minute` are one period."""
        unit = next(u for u in reversed(_SECONDS) if u != "month" and seconds % _SECONDS[u] == 0)
        return cls(seconds // _SECONDS[unit], unit)

    @property
    def seconds(self) -> int:
        return self.count * _SECONDS[self.unit]

    @property
    def mean_seconds(self) -> int:
        """The average length of a calendar window."""
        return self.count * _MEAN_MONTH if self.unit == "month" else self.seconds

    @property
    def label(self) -> str:
        return f"{self.count}{_SPELLINGS[self.unit][0]}"

    @property
    def follows_calendar(self) -> bool:
        return self.unit in ("day", "week", "month")

    def __str__(self) -> str:
        return self.unit if self.count == 1 else f"{self.count} {self.unit}s"

    def edge(self, moment: float, zone: tzinfo, ahead: int = 0) -> int:
        """The Unix time at which the calendar window that contains `moment` starts.

        With `ahead`, the start of the window that many windows later.
        """
        today = day_of(moment, zone)
        if self.unit == "month":
            month = ((today.year * 12 + today.month - 1) // self.count + ahead) * self.count
            first_day = date(month // 12, month % 12 + 1, 1)
        else:
            days = self.seconds // DAY  # Ordinal 1 is a Monday, so weeks start on Mondays.
            first_day = date.fromordinal(((today.toordinal() - 1) // days + ahead) * days + 1)
        return midnight(first_day, zone)


MONTH = Period(1, "month")


@dataclass(frozen=True, slots=True)
class Rate:
    """An amount for each period, such as 100 a minute."""

    amount: int
    period: Period

    def __str__(self) -> str:
        return f"{self.amount}/{self.period}"


def parse_period(text: str) -> Period:
    found = _PERIOD.fullmatch(_tidy(text))
    if not found or found[2] not in _UNITS:
        raise ValueError(_("%r is not a length of time. Examples: 30s, 5m, 1h, 2 days.") % text)
    period = Period(int(found[1] or 1), _UNITS[found[2]])
    if not 0 < period.seconds <= MAX_SECONDS:
        raise ValueError(_("%r must be between a second and a year.") % text)
    return period if period.unit == "month" else Period.of(period.seconds)


def parse_rate(text: str) -> Rate | None:
    """Read a rate such as `100/minute`. `unlimited` is None."""
    tidy = _tidy(text)
    if tidy == UNLIMITED:
        return None
    if len(rates := re.split(r"(?<=[a-z]) ?(?:[,;+&]|\band\b| (?=[\d,]+ ?/)) ?(?=\d)", tidy)) > 1:
        raise ValueError(
            _("Give each rate a row of its own: %(first)s in one, and %(second)s in the next.")
            % {"first": rates[0], "second": rates[1]}
        )
    found = _RATE.fullmatch(re.sub(r"(?<=[/ ])(1 ?)?(y|yr|year)\Z", "12 months", tidy))
    try:
        period = parse_period(found["period"]) if found else None
    except ValueError:
        period = None
    if not found or not period:
        raise ValueError(
            _(
                "%r is not a rate. Write a whole number and a period of up to a year: "
                "100/minute, 5/10m, 1,000 per day, 10000/month, or unlimited."
            )
            % text
        )
    amount = int(re.sub("[, _]", "", found["amount"]))
    if amount > MAX_AMOUNT:
        words = {"rate": text, "most": f"{MAX_AMOUNT:,}"}
        raise ValueError(_("%(rate)r is over the largest amount, %(most)s.") % words)
    return Rate(amount, period)


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())
