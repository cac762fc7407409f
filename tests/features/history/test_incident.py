"""What alerts and the dashboard say of a flood and of an overload."""

import time
import types

import django
import pytest
from django.contrib import admin
from django.urls import path

from ratelimit_app import checks
from ratelimit_app.admin import register
from ratelimit_app.features.history import alerts
from ratelimit_app.features.shedding import overloads
from ratelimit_app.features.shedding.site import SiteShedding
from ratelimit_app.models import Alert
from ratelimit_app.process import runtime
from tests.features.history.test_alerts import check
from tests.helpers import command, passed

pytestmark = pytest.mark.django_db
DASHBOARD = "/admin/ratelimit_app/dashboard/"


def flood(client):
    for address, times in [("203.0.113.9", 60), ("198.51.100.1", 30), ("198.51.100.2", 20)]:
        passed(client, "/page/", times, REMOTE_ADDR=address)


@pytest.mark.parametrize("key", ["ip", "global"])
def test_a_flood_names_its_sources_until_they_are_erased(
    key, client, admin_client, rule, configure, settings, mailoutbox
):
    settings.ADMINS = ["ops@example.com" if django.VERSION >= (6,) else ("Ops", "ops@example.com")]
    configure(ALERTS={"mail_admins": True, "site_url": "https://example.com/"})
    rule("0/hour", key=[key], paths=["/page/"])
    flood(client)
    assert check() == ["blocks"]
    text, link = mailoutbox[0].body.splitlines()
    assert "from 203.0.113.9, 198.51.100.0/24, on the routes page" in text
    assert link == f"https://example.com{DASHBOARD}?rule=api"
    page = admin_client.get(f"{DASHBOARD}?rule=api")
    top = page.context["figures"].most_blocked["clients"]
    assert [(each.who, each.count) for each in top[:2]] == [
        ("203.0.113.9", 60),
        ("198.51.100.1", 30),
    ]
    assert "client/?address=203.0.113.9" in page.text
    command("forget", "--ip", "192.0.2.1")
    assert Alert.objects.exists()
    command("forget", "--ip", "203.0.113.9")
    assert not Alert.objects.exists()


def test_an_overloads_alert_says_when_it_has_ended_or_resumed(monkeypatch):
    def text_after(*shedding):
        monkeypatch.setattr(overloads, "current", lambda: shedding)
        runtime.current().feature(SiteShedding).check()
        return Alert.objects.get().translated

    shedding = overloads.RuleShedding("overload", False, "queue", ["anonymous"])
    assert "is overloaded" in text_after(shedding)
    assert "is overloaded" in text_after()
    Alert.objects.update(until=time.time() + alerts.CALM_SECONDS - 61)
    assert "has ended" in text_after()
    assert "is overloaded" in text_after(shedding)


@pytest.mark.parametrize("is_registered", [False, True])
def test_a_site_with_its_own_admin_is_told_what_to_call(settings, is_registered):
    own, other = admin.AdminSite(name="own"), admin.AdminSite(name="other")
    if is_registered:
        register(own)
    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("other/", other.urls), path("own/", own.urls)]
    settings.ROOT_URLCONF = urls
    hints = [message.hint for message in checks.check_admin_site()]
    assert ["admin.register(site)" in hint for hint in hints] == ([] if is_registered else [True])


def test_a_request_that_two_shared_counters_refuse_counts_once(client, admin_client, rule):
    for name in ("hourly", "daily"):
        rule("0/hour", name=name, key=["global"], paths=["/page/"])
    flood(client)
    top = admin_client.get(DASHBOARD).context["figures"].most_blocked["clients"]
    assert [each.count for each in top] == [60, 30, 20]
