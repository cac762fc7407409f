from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimit_app.rules.calendar import BillingCalendar, Month


def month(start, end):
    return Month(date.fromisoformat(start), date.fromisoformat(end))


@pytest.mark.parametrize(
    ("day", "today", "expected"),
    [
        (1, "2027-12-31", month("2027-12-01", "2028-01-01")),
        (14, "2027-01-13", month("2026-12-14", "2027-01-14")),
        (14, "2027-01-14", month("2027-01-14", "2027-02-14")),
        (31, "2027-02-27", month("2027-01-31", "2027-02-28")),
        (31, "2027-02-28", month("2027-02-28", "2027-03-31")),
        (30, "2028-02-29", month("2028-02-29", "2028-03-30")),
    ],
)
def test_a_month_starts_on_the_billing_day_or_a_shorter_months_last(day, today, expected):
    assert BillingCalendar(day).month_of(date.fromisoformat(today)) == expected


@given(st.dates(date(2027, 1, 1), date(2029, 1, 1)), st.lists(st.integers(1, 31), min_size=2))
def test_months_follow_each_other_and_none_is_short_however_the_day_changes(first, days):
    last = BillingCalendar(days[0]).month_of(first)
    for day in days[1:]:
        calendar = BillingCalendar(day, last)
        assert calendar.month_of(last.end - timedelta(days=1)) == last
        following = calendar.month_of(last.end)
        assert following.start == last.end
        assert 28 <= (following.end - following.start).days <= 62
        assert BillingCalendar(day).month_of(following.end).start == following.end
        last = following
