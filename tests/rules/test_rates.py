import pytest

from ratelimit_app.rules.rates import parse_rate


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("100/minute", "100/minute"),
        ("100/min", "100/minute"),
        ("100/m", "100/minute"),
        ("100/60s", "100/minute"),
        ("5/10m", "5/10 minutes"),
        (" 2 / Hour ", "2/hour"),
        ("1,000 per day", "1000/day"),
        ("1\u202f000\u00a0a day", "1000/day"),
        ("10 requests per 24 hours", "10/day"),
        ("\uff15/s", "5/second"),
        ("10000/month", "10000/month"),
        ("7/30d", "7/30 days"),
        ("0/minute", "0/minute"),
    ],
)
def test_rates_are_read_as_people_type_them(typed, meant):
    assert str(parse_rate(typed)) == meant
    assert parse_rate(meant) == parse_rate(typed)


def test_unlimited_is_explicit():
    assert parse_rate(" Unlimited") is None


@pytest.mark.parametrize(
    "typed",
    ["", "100", "2/mn", "10x", "-1/s", "1.5/s", "1.000/day", "1,5/s", "5/0m", "5/ms", "5/400d"],
)
def test_anything_else_is_refused_with_examples(typed):
    with pytest.raises(ValueError, match="100/minute, 5/10m"):
        parse_rate(typed)
