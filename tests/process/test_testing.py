"""The helpers for a site's own tests, on a site whose settings name a Redis that is not there."""

from datetime import timedelta

import pytest
from django.conf import settings
from django.test import SimpleTestCase, TestCase, override_settings

from ratelimit_app.api import Limiter
from ratelimit_app.decorators import limit
from ratelimit_app.testing import Limits, RateLimitTestMixin
from ratelimit_app.testing.fixtures import limits  # noqa: F401
from tests.helpers import passed
from tests.site import views

RULES = """
    [[rules]]
    name = "api"
    paths = ["/**"]
    limits = [{ rate = "2/day" }]
"""
once = Limiter("1/hour", name="once")


@pytest.mark.parametrize("path", ["/page/", "/async/", "/api/items/"])
def test_rules_time_and_the_off_switch(either_client, limits, path):  # noqa: F811
    limits.apply(RULES)
    assert passed(either_client, path, 3) == 2
    limits.advance(timedelta(hours=25))
    limits.apply(RULES.replace("2/day", "3/day"))
    assert passed(either_client, path, 4) == 3
    limits.clear()
    assert passed(either_client, path, 4) == 3
    limits.off()
    assert passed(either_client, path, 4) == 4


def test_decorators_follow_too_without_a_database(client, limits, serve):  # noqa: F811
    serve(limit("1/minute", key="ip")(views.page))
    assert passed(client, "/", 2) == 1
    limits.advance(60)
    assert passed(client, "/", 2) == 1
    limits.off()
    assert passed(client, "/", 2) == 2


def test_a_setting_that_a_test_changes_meanwhile_does_not_outlive_it():
    with Limits() as own, override_settings(APPEND_SLASH=False):
        own.off()
    assert settings.APPEND_SLASH


@override_settings(RATELIMIT={})
class TestWithUnittest(RateLimitTestMixin, SimpleTestCase):
    def test_waiting_moves_the_clock(self):
        assert once.spend()
        assert not once.spend()
        assert once.wait(timeout=3600)

    test_the_next_starts_clean = test_waiting_moves_the_clock


class TestWithADatabase(RateLimitTestMixin, TestCase):
    def setUp(self):
        self.limits.advance(1)

    def test_rules(self):
        self.limits.apply(RULES)
        assert passed(self.client, "/page/", 3) == 2

    def test_rules_are_gone(self):
        assert passed(self.client, "/page/", 3) == 3


@pytest.mark.parametrize("rate", ["1000/hour", "1000/month"])
def test_usage_needs_no_database_in_a_test_that_has_none(django_user_model, caplog, rate):
    limiter = Limiter(rate, name="words", unit="tokens")
    assert limiter.settle(django_user_model(pk=5), 300).remaining == 700
    assert caplog.messages == []
