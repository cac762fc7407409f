"""Loading and deleting named lists, with the command and in the admin."""

import gzip
import io
import json
from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import CommandError
from django.utils import timezone

from ratelimit_app.features.address_lists import loading
from ratelimit_app.models import AccessEntry, AddressList, Tier
from tests.helpers import command

pytestmark = pytest.mark.django_db
PAGE = "/admin/ratelimit_app/addresslist/"
FEED = [f"45.0.0.{n}" for n in range(100, 200)]
LINES = "".join(f"{each}\n" for each in FEED).encode()
UNUSABLE = [
    (b"# Nothing today\n", "no address"),
    (b"<html>Bad gateway</html>\n", "Line 1 is not"),
    (gzip.compress(LINES, mtime=0), "not plain text"),
    (json.dumps(FEED).encode()[:500], "JSON is cut off"),
    (LINES[:-13], "middle of a line"),
    (LINES + b"192.0.0.0/2", "middle of a line"),
    (LINES[:550], "only the beginning"),
]


@pytest.fixture
def pipe(monkeypatch):
    def run(data, *options, name="feed"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return command("list", name, "-", *(options or ["--deny"]))

    return run


def listed():
    return {row.name: row.networks.split() for row in AddressList.objects.all()}


def save(client, row=None, data=None, **fields):
    file = {"file": SimpleUploadedFile("feed.txt", data)} if data else {}
    page = f"{PAGE}{row.pk}/change/" if row else f"{PAGE}add/"
    return client.post(page, {"name": "feed", "action": "deny", **file, **fields}, follow=True).text


def test_loading_again_replaces_and_deleting_touches_nothing_else(pipe):
    AccessEntry.objects.create(network="1.1.1.1")
    pipe(b"1.1.1.1", name="other")
    pipe(b"1.1.1.1\n2.2.2.2\n3.3.3.3")
    said = pipe(b"1.1.1.1\n4.4.4.4", "--allow", "--for", "1d")
    assert said == "feed: 2 listed: 1 added, 2 removed.\n"
    row = loading.stored("feed")
    assert (row.action, row.networks) == ("allow", "1.1.1.1\n4.4.4.4")
    assert abs(row.ends - row.loaded_at - timedelta(days=1)) < timedelta(minutes=1)
    command("list", "feed", "--delete")
    assert (listed(), AccessEntry.objects.count()) == ({"other": ["1.1.1.1"]}, 1)
    with pytest.raises(CommandError, match="The lists are: other"):
        command("list", "feed", "--delete")


def test_a_load_that_makes_a_temporary_list_permanent_says_so(pipe, admin_client):
    pipe(LINES, "--deny", "--for", "1d")
    assert "permanent" not in pipe(LINES, "--deny", "--for", "1d")
    assert "is now permanent. To keep it temporary, load it with --for" in pipe(LINES)
    assert "permanent" not in pipe(LINES)
    row = loading.load("feed", FEED, "deny", ends=timezone.now() + timedelta(days=1))
    assert "now permanent" not in save(admin_client, row, LINES, ends=as_shown(row.ends))
    assert loading.stored("feed").ends == row.ends
    assert "is now permanent" in save(admin_client, row, LINES)


def test_loading_a_list_that_has_ended_says_that_it_is_not_in_force(admin_client):
    row = loading.load("feed", FEED, "deny", ends=timezone.now() - timedelta(days=1))
    assert "it is not in force" in save(admin_client, row, LINES, ends=as_shown(row.ends))
    assert "not in force" not in save(admin_client, row, LINES, length="1d")


def as_shown(moment):
    return timezone.localtime(moment).strftime("%Y-%m-%dT%H:%M")


@pytest.mark.parametrize(("data", "why"), UNUSABLE, ids=range(len(UNUSABLE)))
def test_an_unusable_file_replaces_nothing(pipe, admin_client, data, why):
    row = loading.load("feed", FEED, "deny")
    with pytest.raises(CommandError, match=why) as error:
        pipe(data)
    assert error.value.returncode == 1
    assert why in save(admin_client, row, data)
    assert listed() == {"feed": FEED}


def test_a_short_file_that_is_whole(pipe, admin_client):
    for data, options in [(json.dumps(FEED[:50]).encode(), []), (LINES[:550], ["--force"])]:
        loading.load("feed", FEED, "deny")
        assert "50 removed" in pipe(data, "--deny", *options)
    row = loading.load("feed", FEED, "deny")
    assert "Choose the file again" in save(admin_client, row, force="on")
    assert "50 removed" in save(admin_client, row, LINES[:550], force="on")
    assert "50 added" in pipe(LINES.strip())


def test_the_total(pipe, admin_client, monkeypatch):
    loading.load("feed", FEED, "deny")
    monkeypatch.setattr(loading, "MAX_LISTED", 99)
    with pytest.raises(CommandError, match="would hold 101"):
        pipe(b"1.1.1.1", name="more")
    assert "would hold 101" in save(admin_client, name="more", addresses="1.1.1.1")
    assert "100 listed" in pipe(LINES)


def test_private_networks_are_left_out_of_a_deny_list(pipe, admin_client):
    assert "Left out" in pipe(b"10.0.0.0/8\n1.1.1.1\n")
    assert "Left out" not in pipe(b"10.0.0.0/8\n1.1.1.1\n", "--allow", name="other")
    assert "Left out" in save(admin_client, loading.stored("other"))
    assert listed() == {"feed": ["1.1.1.1"], "other": ["1.1.1.1"]}


def test_a_lists_tier_must_exist_follows_renames_and_is_protected(pipe, admin_client):
    with pytest.raises(CommandError, match="no tier 'bots'"):
        pipe(LINES, "--tier", "bots")
    tier = Tier.objects.create(name="bots")
    assert "Choose a tier" in save(admin_client, data=LINES, tier="bots")
    pipe(LINES, "--tier", "bots")
    tier.name = "crawlers"
    tier.save()
    assert loading.stored("feed").tier == "crawlers"
    page = admin_client.post(f"/admin/ratelimit_app/tier/{tier.pk}/delete/", {"post": "yes"})
    assert "Address list “feed”" in page.text


def test_the_pages(admin_client):
    assert "100 listed: 100 added" in save(admin_client, data=LINES)
    assert "already exists" in save(admin_client, addresses="1.1.1.1")
    row = loading.stored("feed")
    save(admin_client, row, addresses="8.8.8.0/24")
    save(admin_client, row, action="allow")
    assert [each.change_message for each in LogEntry.objects.order_by("pk")] == [
        "deny. 100 listed: 100 added, 0 removed.",
        "deny. 1 listed: 1 added, 100 removed.",
        "allow.",
    ]
    assert "1 added, 100 removed" in admin_client.get(f"{PAGE}{row.pk}/change/").text
    for text, found in {"8.8.8.8": 1, "8.8.8.0/24": 1, "fee": 1, "8.8.9.8": 0}.items():
        assert admin_client.get(PAGE, {"q": text}).context["cl"].result_count == found


def test_nobody_can_shut_themselves_out(admin_client):
    admin_client.defaults["REMOTE_ADDR"] = "8.8.8.8"
    assert "would shut you out" in save(admin_client, addresses="8.8.0.0/16")
    loading.load("office", ["8.8.8.0/24"], "allow", ends=timezone.now() + timedelta(hours=1))
    assert "would shut you out" in save(admin_client, addresses="8.8.0.0/16")
    office = loading.load("office", ["8.8.8.0/24"], "allow")
    assert "1 listed" in save(admin_client, addresses="8.8.0.0/16")
    assert "would shut you out" in save(admin_client, office, action="allow", addresses="9.9.9.9")
    delete = (f"{PAGE}{office.pk}/delete/", {"post": "yes"})
    assert "you would be denied" in admin_client.post(*delete).text
    AccessEntry.objects.create(network="8.8.0.0/16", action="allow")
    assert admin_client.post(*delete).status_code == 302


def test_staff_who_may_only_add_and_view(client, django_user_model):
    user = django_user_model.objects.create(username="sam", is_staff=True)
    names = ["add_addresslist", "view_addresslist"]
    user.user_permissions.set(Permission.objects.filter(codename__in=names))
    client.force_login(user)
    assert "permission to change lists" in save(client, data=LINES, action="allow")
    save(client, data=LINES)
    page = f"{PAGE}{loading.stored('feed').pk}/change/"
    assert FEED[0] in client.get(page).text
    assert client.post(page, {"action": "allow"}).status_code == 403
