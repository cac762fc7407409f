from datetime import date, timedelta
from zoneinfo import ZoneInfo, available_timezones

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimit_app.rules.calendar import BillingCalendar, Month, day_of, midnight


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
    assert BillingCalendar(date(2020, 1, day)).month_of(date.fromisoformat(today)) == expected


@given(st.dates(date(2027, 1, 1), date(2029, 1, 1)), st.lists(st.integers(1, 31), min_size=2))
def test_months_follow_each_other_and_none_is_short_however_the_day_changes(first, days):
    last = BillingCalendar(date(2020, 1, days[0])).month_of(first)
    for day in days[1:]:
        calendar = BillingCalendar(date(2020, 1, day), last)
        assert calendar.month_of(last.end - timedelta(days=1)) == last
        following = calendar.month_of(last.end)
        assert following.start == last.end
        assert 28 <= (following.end - following.start).days <= 62
        assert BillingCalendar(date(2020, 1, day)).month_of(following.end).start == following.end
        last = following


@pytest.mark.parametrize(
    ("anchor", "today", "expected"),
    [
        ("2027-03-14", "2027-03-14", month("2027-03-14", "2027-04-14")),
        ("2027-03-14", "2027-04-03", month("2027-03-14", "2027-04-14")),
        ("2027-04-14", "2027-04-14", month("2027-04-14", "2027-05-14")),
        ("2027-03-14", "2027-03-13", month("2027-03-01", "2027-04-01")),
        ("2026-07-14", "2027-03-20", month("2027-03-01", "2027-04-01")),
    ],
)
def test_a_new_subscription_starts_a_month(anchor, today, expected):
    calendar = BillingCalendar(date.fromisoformat(anchor), month("2027-03-01", "2027-04-01"))
    assert calendar.month_of(date.fromisoformat(today)) == expected


@given(st.dates(date(2020, 1, 2), date(2027, 1, 1)), st.integers(2, 12), st.integers(0, 2000))
def test_longer_periods_follow_each_other_from_the_anchor(anchor, months, days):
    calendar, today = BillingCalendar(anchor, months=months), anchor + timedelta(days=days)
    period = calendar.month_of(anchor)
    assert period.start == anchor
    while period.end <= today:
        following = calendar.after(period)
        assert following.start == period.end
        assert 28 * months <= (period.end - period.start).days <= 31 * months
        period = following
    assert calendar.month_of(today) == period


def test_in_every_zone_a_day_starts_at_its_midnight_and_on_a_quarter_hour():
    """Usage is dated by its quarter hour. Clocks change from Friday to Sunday, some at midnight."""
    days = [date(2027, 1, 1) + timedelta(days=n) for n in range(365)]
    weekends = [day for day in days if day.weekday() >= 4]
    for zone in map(ZoneInfo, sorted(available_timezones())):
        for day in weekends:
            start = midnight(day, zone)
            assert day_of(start - 1, zone) < day == day_of(start, zone), zone
            assert start % 900 == 0, zone
