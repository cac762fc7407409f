"""Managing clients from code and from the command line."""

import logging
from datetime import date, datetime, timedelta
from ipaddress import ip_address

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import AnonymousUser, User
from django.core.management import CommandError
from django.db import transaction
from django.utils import timezone

from ratelimit_app import api
from ratelimit_app.models import AccessEntry, Limit, Override, Rule, Tier
from tests.helpers import NO, OK, act, command, find, passed

pytestmark = pytest.mark.django_db
HOUR = timedelta(hours=1)


def status(client, address="5.5.5.5", **more):
    return client.get("/api/items/", REMOTE_ADDR=address, **more).status_code


@pytest.mark.parametrize("who", ["5.5.5.5", " 5.5.5.0/24\n", ip_address("::ffff:5.5.5.5")])
def test_an_address_is_denied_allowed_and_unlisted(client, rule, who):
    rule("0/hour")
    api.deny(who)
    assert (status(client), status(client, "6.6.6.6")) == (403, NO)
    api.allow(who, ends=HOUR)
    assert status(client) == OK
    assert (api.unlist(who), api.unlist(who), status(client)) == (2, 0, NO)


def test_a_user_is_denied_once_however_often_a_webhook_comes(client, member):
    ada, bob = member("ada"), member("bob")
    api.deny(bob)
    for ends in (HOUR, None, HOUR):
        api.deny(ada, ends=ends, note="chargeback")
    assert AccessEntry.objects.get(user=ada).ends is None
    assert status(client, headers=ada.headers) == 403
    api.unlist(ada)
    assert [status(client, headers=user.headers) for user in (ada, bob)] == [OK, 403]


def test_overrides_and_tiers(client, member, rule):
    ada = member("ada")
    Tier.objects.create(name="pro")
    rule("1/hour", {"tier": "pro", "rate": "5/hour"}, key=["user"])
    api.override(ada, ends=datetime.now() + timedelta(days=2), multiplier=2, rules="api")
    assert passed(client, "/api/items/", 3, headers=ada.headers) == 2
    api.set_tier(ada, "pro")
    assert status(client, headers=ada.headers) == OK
    api.set_tier(ada, None)
    assert not ada.ratelimit_tiers.exists()
    api.override("5.5.5.5", ends=HOUR, tier="pro")
    assert passed(client, "/api/items/", 7, REMOTE_ADDR="5.5.5.5") == 5


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda ada: api.deny("ada"), "pass its object"),
        (lambda ada: api.deny(""), "not an address"),
        (lambda ada: api.deny(None), "not an address"),
        (lambda ada: api.deny(AnonymousUser()), "not an address"),
        (lambda ada: api.deny(User(username="new")), "no saved user"),
        (lambda ada: api.deny("203.0.113.7/2"), "all of 192.0.0.0/2"),
        (lambda ada: api.deny(" ".join(f"5.5.5.{n}" for n in range(101))), "named list"),
        (lambda ada: api.deny(ada, ends=timezone.now()), "has passed"),
        (lambda ada: api.deny(ada, ends=timedelta()), "has passed"),
        (lambda ada: api.deny(ada, ends=date.max), "a datetime or a timedelta"),
        (lambda ada: api.allow(ada, note="x" * 201), "at most 200"),
        (lambda ada: api.override(ada, ends=HOUR), "other than 1"),
        (lambda ada: api.override(ada, ends=HOUR, multiplier=float("nan")), "from 0.01"),
        (lambda ada: api.override(ada, ends=HOUR, tier="gold"), "no tier 'gold'"),
        (lambda ada: api.override(ada, ends=HOUR, multiplier=2, rules=["x"]), "no rule 'x'"),
        (lambda ada: api.override(ada, ends=HOUR, multiplier=2, rules=["off"]), "It is off"),
        (lambda ada: api.set_tier(ada, "gold"), "no tier 'gold'"),
        (lambda ada: api.set_tier("5.5.5.5", None), "no saved user"),
    ],
)
def test_bad_arguments_save_nothing(member, rule, call, cause):
    rule("1/hour", name="off", mode="off")
    with pytest.raises(ValueError, match=cause):
        call(member("ada"))
    assert not (AccessEntry.objects.exists())
    assert not (Override.objects.exists())


def test_code_and_buttons_are_logged_alike_once_committed(
    admin_client, admin_user, caplog, django_capture_on_commit_callbacks
):
    caplog.set_level(logging.INFO, "ratelimit_app.clients")
    with django_capture_on_commit_callbacks(execute=True):
        act(admin_client, find(admin_client, "5.5.5.1"), "deny", seconds=0, note="spam")
        api.deny("5.5.5.2", note="spam", by=admin_user)
        api.deny("5.5.5.3")
        with transaction.atomic():
            api.deny("5.5.5.4", by=admin_user)
            transaction.set_rollback(True)
    assert [r.message for r in caplog.records if r.name == "ratelimit_app.clients"] == [
        "5.5.5.1: Deny 5.5.5.1: spam (by admin)",
        "5.5.5.2: Deny 5.5.5.2: spam (by admin)",
        "5.5.5.3: Deny 5.5.5.3 (by code)",
    ]
    logged = LogEntry.objects.order_by("pk")
    assert [each.get_edited_object().network for each in logged] == ["5.5.5.1", "5.5.5.2"]
    assert AccessEntry.objects.count() == 3


def test_the_command_denies(client, member):
    ada = member("ada")
    assert command("deny", "ada") == "ada is denied permanently.\n"
    assert command("deny", "5.5.5.5", "--for", "1h") == "5.5.5.5 is denied for 1 hour.\n"
    assert (status(client), status(client, "6.6.6.6", headers=ada.headers)) == (403, 403)
    api.allow("7.7.7.7")
    assert "still allow: “Allow 7.7.7.7”" in command("deny", "7.7.7.0/24")


@pytest.mark.parametrize(
    ("banned", "note"), [("5.5.5.5", "ratelimit deny"), ("5.5.5.5", ""), ("5.5.0.0/16", "")]
)
def test_a_short_denial_on_top_of_a_permanent_one_says_what_holds(admin_client, banned, note):
    api.deny(banned, note=note)
    told = command("deny", "5.5.5.5", "--for", "1h")
    assert ("5.5.5.5 stays denied permanently" in told, "1 hour" in told) == (True, False)
    page = act(admin_client, find(admin_client, "5.5.5.5"), "deny", seconds=3600)
    assert "5.5.5.5 stays denied permanently" in page.text


def test_allow_says_that_a_login_is_still_locked(client, member, rule):
    member("ada")
    rule("1/hour", name="login", key=["field:username"], count="failed_logins", lockout=["1h"])
    assert "locked" not in command("allow", "ada", "--for", "1s")
    AccessEntry.objects.all().delete()
    for _ in range(3):
        client.post("/admin/login/", {"username": "ada", "password": "wrong"})
    assert "locked by login. `ratelimit reset --user ada` frees it" in command("allow", "ada")
    command("reset", "--user", "ada")
    assert command("allow", "ada") == "ada is allowed permanently.\n"


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_enable_restores_the_mode(rule, mode):
    rule("0/hour", mode=mode)
    for name in ("disable", "disable", "enable"):
        command(name, "api")
    assert command("enable", "api") == f"Rule api is on, in {mode} mode.\n"
    assert Rule.objects.get().changes.latest("pk").command == "ratelimit enable"
    command("disable", "api")
    Limit.objects.update(rate="nonsense")
    with pytest.raises(CommandError, match="nonsense"):
        command("enable", "api")
    assert Rule.objects.get().mode == "off"
