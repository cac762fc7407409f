"""No save of the allow and deny list loses an entry, and real lists are read as published."""

import json
import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission
from django.contrib.auth.views import LogoutView
from django.urls import path
from django.utils import timezone
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelimit_app.features.lists.parsing import read_networks
from ratelimit_app.models import AccessEntry, Override
from tests.helpers import OK, command, grant
from tests.site import urls

pytestmark = pytest.mark.django_db
LIST = "/admin/ratelimit_app/accessentry/"
PUBLIC = [f"45.0.{n}.0/24" for n in range(30)]


def add(client, action, addresses="", **fields):
    form = {"action": action, "addresses": addresses, **fields}
    page = client.post(f"{LIST}add/", form, follow=True)
    return " ".join(map(str, page.context["messages"])) or page.text


def status(client, address):
    return client.get("/page/", REMOTE_ADDR=address).status_code


def test_saving_an_old_entry_keeps_a_newer_ban_and_says_so(admin_client, client):
    add(admin_client, "allow", "5.5.5.5", note="office")
    told = add(admin_client, "deny", "5.5.5.5", note="stolen", length="1h")
    assert "“Deny 5.5.5.5” (stolen) overrules “Allow 5.5.5.5” (office)" in told
    ban, old = AccessEntry.objects.all()
    form = {"action": "allow", "addresses": "5.5.5.5", "note": "office"}
    page = admin_client.post(f"{LIST}{old.pk}/change/", form, follow=True)
    assert (AccessEntry.objects.count(), status(client, "5.5.5.5")) == (2, 403)
    assert "(stolen) overrules" in page.text
    assert f'overruled by <a href="{LIST}{ban.pk}/change/">' in page.text


saves = st.tuples(
    st.sampled_from(["allow", "deny"]),
    st.sampled_from(["5.5.5.5", "5.5.5.5 5.5.5.6", "5.5.5.0/24 5.5.5.5"]),
    st.sampled_from(["", "a", "b"]),
    st.sampled_from(["", "1h", "2 days"]),
)


@settings(max_examples=25)
@given(st.lists(saves, min_size=2, max_size=5))
def test_a_save_takes_effect_and_at_most_extends_other_entries(admin_client, client, steps):
    never = timezone.now() + timedelta(days=9)

    def stored():
        return {
            e.pk: (e.action, e.network, e.note, e.ends or never) for e in AccessEntry.objects.all()
        }

    AccessEntry.objects.all().delete()
    for action, addresses, note, length in steps:
        before = stored()
        add(admin_client, action, addresses, note=note, length=length)
        after = stored()
        assert all(
            after[pk][:3] == old[:3] and after[pk][3] >= old[3] for pk, old in before.items()
        )
        assert status(client, "5.5.5.5") == (OK if action == "allow" else 403)
        add(admin_client, action, addresses, note=note, length=length)
        assert stored().keys() == after.keys()


def test_only_the_entry_that_applies_overrules(admin_client):
    for action in ("deny", "allow", "deny"):
        add(admin_client, action, "5.5.5.5")
    assert re.findall("overruled by <a.*?>“(\\w+)", admin_client.get(LIST).text) == ["Deny"]


@pytest.mark.parametrize(
    ("allowed", "is_saved"), [("5.5.5.5", False), ("5.5.5.0/25", False), ("5.5.0.0/16", True)]
)
def test_staff_who_may_only_add_make_no_hole_in_a_ban(client, member, allowed, is_saved):
    AccessEntry.objects.create(action="deny", network="5.5.5.0/24")
    staff = member("sam")
    staff.is_staff = True
    staff.save()
    staff.user_permissions.add(Permission.objects.get(codename="add_accessentry"))
    client.force_login(staff)
    add(client, "allow", allowed)
    assert (AccessEntry.objects.count(), status(client, "5.5.5.5")) == (1 + is_saved, 403)


def test_the_command_says_what_still_denies(client, member):
    AccessEntry.objects.create(action="deny", network="5.5.5.5")
    assert "but these entries still deny: “Deny 5.5.5.5”" in command("allow", "5.5.5.0/24")
    headers = member("ada").headers
    for address in ("5.5.6.6", "5.5.5.5"):
        client.get("/api/items/", headers=headers, REMOTE_ADDR=address)
    assert "still deny: “Deny 5.5.5.5”" in command("allow", "ada")


def test_a_denied_user_can_sign_out(client, member, settings):
    routes = [
        *urls.urlpatterns,
        path("bye/", LogoutView.as_view(next_page="/page/"), name="logout"),
    ]
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": routes})
    client.force_login(eve := member("eve"))
    AccessEntry.objects.create(action="deny", user=eve)
    refusal = client.get("/page/", headers={"Accept": "text/html"})
    assert (refusal.status_code, 'action="/bye/"' in refusal.text) == (403, True)
    assert client.post("/bye/", follow=True).status_code == OK


def test_a_published_list_leaves_out_private_networks_and_the_sites_proxies(
    admin_client, configure
):
    configure(TRUSTED_PROXIES=["45.0.3.9"])
    private = ["10.0.0.0/8", "127.0.0.0/8", "192.168.1.0/24", "fc00::/7"]
    told = add(admin_client, "deny", "\n".join(PUBLIC + private))
    assert f"proxies: 45.0.3.0/24, {', '.join(private)}." in told
    assert AccessEntry.objects.count() == 29
    add(admin_client, "deny", "10.0.0.0/8\n46.0.0.1")
    assert AccessEntry.objects.filter(network="10.0.0.0/8").exists()


@pytest.mark.parametrize(
    "text",
    [
        '{"cidr":"1.2.3.0/24","id":"L1"}\n{"cidr":"2001:db8::/32"}\n{"type":"metadata","size":1}\n',
        json.dumps(
            {
                "createDate": "2027-01-01T12:30:00",
                "time": "12:30:00",
                "prefixes": [{"ip_prefix": "1.2.3.0/24"}, {"ipv6_prefix": "2001:db8::/32"}] * 2,
            },
            indent=2,
        ),
        '\ufeff [ "1.2.3.0\\/24", "2001:DB8:0:0:0:0:0:0/32" ]',
    ],
)
def test_lists_in_json(text):
    assert read_networks(text) == ["1.2.3.0/24", "2001:db8::/32"]


def test_json_with_a_bad_address_or_with_none(admin_client):
    assert "Line 2 is not an address" in add(admin_client, "deny", '["1.2.3.4",\n"1.2.3.400"]')
    assert "There is no address or network in this" in add(admin_client, "deny", '{"error": "x"}')


def test_a_long_paste_is_sent_to_named_lists(admin_client):
    addresses = [f"45.0.0.{n}" for n in range(101)]
    assert "as a named list" in add(admin_client, "deny", "\n".join(addresses))
    assert not AccessEntry.objects.exists()
    assert "100 entries were saved" in add(admin_client, "deny", "\n".join(addresses[1:]))


@pytest.mark.parametrize(("length", "more"), [("2 days", timedelta(days=2)), ("", timedelta())])
def test_an_override_is_extended_by_a_duration(admin_client, member, rule, length, more):
    member("ada"), rule("9/day", paths=["/api/**"])
    grant(admin_client, "ada", 2)
    before = Override.objects.get()
    shown = timezone.localtime(before.ends).strftime("%Y-%m-%dT%H:%M")
    form = {"multiplier": 2, "ends": shown, "length": length}
    saved = admin_client.post(f"/admin/ratelimit_app/override/{before.pk}/change/", form)
    assert saved.status_code == 302
    assert abs(Override.objects.get().ends - before.ends - more) < timedelta(seconds=1)
