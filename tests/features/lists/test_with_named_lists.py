"""Messages and guards about single entries know what the named lists do."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from ratelimit_app import api
from ratelimit_app.features.address_lists.loading import load
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.lists import shutting_out
from ratelimit_app.models import AccessEntry
from tests.features.lists.test_saving import LIST, add
from tests.helpers import command, find

pytestmark = pytest.mark.django_db


def test_conflicts_name_the_list(admin_client):
    load("feed", ["5.5.5.0/24", "6.6.6.6", "6.60.0.1", "2a00:1::/48"], "deny")
    for inside in ("5.5.5.5", "6.6.6.6"):
        told = add(admin_client, "allow", inside)
        assert f"“Allow {inside}” is an exception to" in told
        assert "(on the list “feed”)" in told
    assert "still deny: “Deny 6.60.0.1” (on the list “feed”)." in command("allow", "6.32.0.0/11")
    assert "still deny: “Deny 2a00:1::/48”" in command("allow", "2a00::/16")
    assert command("allow", "5.5.5.0/24") == "5.5.5.0/24 is allowed permanently.\n"


def test_a_short_denial_says_how_long_a_list_goes_on_denying():
    load("feed", ["5.5.5.0/24"], "deny", ends=timezone.now() + timedelta(days=2))
    assert "5.5.5.5 stays denied until 20" in command("deny", "5.5.5.5", "--for", "1h")
    assert "is denied for 1 hour" in command("deny", "5.5.0.0/16", "--for", "1h")


def test_the_client_page_names_the_list(admin_client):
    load("feed", ["5.5.5.0/24"], "deny")
    load("friends", ["5.5.5.5"], "allow")
    assert "“Deny 5.5.5.0/24”.</b> (on the list “feed”)" in find(admin_client, "5.5.5.6").text
    page = find(admin_client, "5.5.5.5").text
    assert ("The list “friends” decides" in page, "403" in page.split("rl-facts")[1][:400]) == (
        True,
        False,
    )


def test_lists_count_in_shutting_oneself_out(admin_client):
    load("office", ["127.0.0.0/24"], "allow", ends=timezone.now() + timedelta(hours=2))
    assert "would shut you out" in add(admin_client, "deny", "127.0.0.0/8")
    assert "would shut you out" not in add(admin_client, "deny", "127.0.0.0/8", length="1h")
    own = AccessEntry.objects.create(action="allow", network="127.0.0.1")
    AccessEntry.objects.filter(action="deny").delete()
    load("office", ["127.0.0.0/24"], "deny")
    assert "you would be denied" in admin_client.post(f"{LIST}{own.pk}/delete/", {"post": 1}).text


def test_the_guard_judges_changes_to_lists(rf, admin_user):
    request = rf.get("/")
    request.user = admin_user
    wide = AddressList(name="wide", action="deny", networks="127.0.0.0/8")
    with pytest.raises(ValueError, match="/8 includes you"):
        shutting_out.check(request, [wide])
    office = load("office", ["127.0.0.1"], "allow")
    shutting_out.check(request, [wide])
    load("wide", ["127.0.0.0/8"], "deny")
    with pytest.raises(ValueError, match="would shut you out"):
        shutting_out.check(request, [], [office])


def test_staff_cannot_delete_the_list_that_lets_a_superuser_in(client, admin_user, member):
    login = {"username": "admin", "password": "password"}
    Client(REMOTE_ADDR="5.5.5.5").post("/admin/login/", login)
    office = load("office", ["5.5.5.0/24"], "allow")
    load("feed", ["5.5.0.0/16"], "deny")
    staff = member("sam")
    staff.is_staff = True
    staff.save()
    staff.user_permissions.add(Permission.objects.get(codename="delete_addresslist"))
    client.force_login(staff)
    page = client.post(f"/admin/ratelimit_app/addresslist/{office.pk}/delete/", {"post": "yes"})
    assert "Only a superuser" in page.text
    assert AddressList.objects.count() == 2


def test_a_denial_from_code_reads_no_list():
    load("feed", ["5.5.5.0/24"], "allow")
    with CaptureQueriesContext(connection) as queries:
        api.deny("5.5.0.0/16")
    assert not [query for query in queries if "addresslist" in query["sql"]]
