"""Parses the times that logs write."""

import re
from datetime import UTC, datetime
from functools import lru_cache

# `strptime` is not used, because its month names depend on the locale.
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_COMMON_LOG = re.compile(r"(\d\d)/([A-Za-z]{3})/(\d{4}):(.+)")
_NUMBER = re.compile(r"\d+(\.\d+)?(e\+\d+)?")
_MAX_SECONDS = 10**11  # The year 5138. A larger number must be in a finer unit.


@lru_cache(maxsize=1024)
def unix_time(written: str | float) -> int:
    """The time in whole seconds, or a ValueError. A time without an offset is in UTC."""
    if not isinstance(written, str) or _NUMBER.fullmatch(written):
        return _from_number(float(written))
    if found := _COMMON_LOG.fullmatch(written):
        day, month, year, rest = found.groups()
        written = f"{year}-{_MONTHS.index(month) + 1:02}-{day}T{rest}"
    moment = datetime.fromisoformat(written.replace("/", "-").replace(" +", "+").replace(" -", "-"))
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def _from_number(number: float) -> int:
    for per_second in (1, 10**3, 10**6, 10**9):
        if 0 <= number / per_second < _MAX_SECONDS:
            return int(number / per_second)
    raise ValueError(f"{number} is not a time.")
