"""The allow and deny list."""

from datetime import timedelta

import pytest
from django.utils import timezone

from ratelimit_app.decorators import limit
from ratelimit_app.features.lists.parsing import read_networks
from ratelimit_app.models import AccessEntry
from ratelimit_app.testing import Limits
from tests.helpers import NO, OK, stats, statuses, without_middleware
from tests.site import views

pytestmark = pytest.mark.django_db
LIST = "/admin/ratelimit_app/accessentry/"


def entry(action, target, **fields):
    who = {"network": target} if isinstance(target, str) else {"user": target}
    return AccessEntry.objects.create(action=action, **who, **fields)


def test_a_denied_address_gets_403_everywhere_with_no_redis_call(either_client, rule, on_redis):
    rule("9/hour", paths=["/api/**"])
    entry("deny", "127.0.0.0/8")
    on_redis.client.config_resetstat()
    for path in ("/page/", "/api/items/", "/nowhere/"):
        response = either_client.get(path)
        assert (response.status_code, response.json()["detail"]) == (403, "Access is denied.")
        assert "Retry-After" not in response
    assert not [name for name in on_redis.client.info("commandstats") if "eval" in name]
    assert stats()["(deny list)"] == (0, 3, 0)


@pytest.mark.parametrize(
    ("address", "status"),
    [
        ("10.9.9.9", 403),
        ("10.1.9.9", OK),
        ("::ffff:10.1.2.3", 403),
        ("10.2.0.1", 403),
        ("2001:db8:1::1", OK),
        ("2001:db8:2::1", 403),
        ("11.0.0.1", NO),
    ],
)
@pytest.mark.parametrize("alone", [False, True])
def test_the_longest_prefix_wins(client, rule, settings, address, status, alone):
    if alone:
        without_middleware(settings)
    rule("0/hour")
    for network in ("10.1.0.0/16", "10.2.0.0/16", "2001:db8:1::/48"):
        entry("allow", network)
    for network in ("10.1.2.3", "10.0.0.0/8", "10.2.0.0/16", "2001:db8::/32", "nonsense"):
        entry("deny", network)
    assert client.get("/api/items/", REMOTE_ADDR=address).status_code == status


@pytest.mark.parametrize("path", ["/api/items/", "/api/unthrottled/"])
@pytest.mark.parametrize("key", ["ip", "user"])
def test_users_are_listed_once_known(either_client, rule, member, path, key):
    rule("1/hour", key=[key], paths=[path])
    entry("allow", ada := member("ada"))
    entry("deny", eve := member("eve"))
    assert statuses(either_client, path, 3, headers=ada.headers) == [OK] * 3
    assert statuses(either_client, path, 1, headers=eve.headers) == [403]
    assert statuses(either_client, path, 2) == [OK, NO]


def test_a_deny_is_final(client, rule, member):
    rule("9/hour")
    entry("allow", ada := member("ada"))
    entry("deny", eve := member("eve"))
    entry("allow", "192.0.2.1")
    entry("deny", "192.0.2.2")
    for user, address in [(eve, "192.0.2.1"), (ada, "192.0.2.2")]:
        assert (
            client.get("/api/items/", headers=user.headers, REMOTE_ADDR=address).status_code == 403
        )


def test_user_entries_do_not_make_a_guard_wait_for_authentication(client, rule, member):
    rule("1/hour", key=["ip"], count=["401"])
    entry("allow", member("ada"))
    assert statuses(client, "/api/echo/", 2, headers={"Authorization": "Token x"}) == [401, NO]


def test_decorators_follow_the_list_and_entries_end(client, serve, settings):
    without_middleware(settings)
    serve(limit("0/hour")(views.page))
    with Limits() as limits:
        entry("deny", "127.0.0.1", ends=timezone.now() + timedelta(hours=1))
        allowed = entry("allow", "127.0.0.0/24")
        assert client.get("/").status_code == 403
        limits.advance(3602)
        assert client.get("/").status_code == OK
        allowed.delete()
        assert client.get("/").status_code == NO


def test_a_list_is_read_as_people_paste_it():
    pasted = (
        '\ufeff# from the firewall\r\n 192.0.2.1, "192.0.2.2";192.0.2.3:443\r\n\r\n'
        "198.51.100.7 / 24 ; SBL1\n2001:DB8:0::1/128\t192.0.2.1 # again\n10.0.0.0 - 10.0.0.255\n"
    )
    addresses = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
    assert read_networks(pasted) == [*addresses, "198.51.100.0/24", "2001:db8::1", "10.0.0.0/24"]


def add(admin_client, addresses="", action="deny", **fields):
    return admin_client.post(f"{LIST}add/", {"action": action, "addresses": addresses, **fields})


def test_bad_lines_are_named_and_nothing_is_saved(admin_client):
    page = add(admin_client, "192.0.2.1\n192.0.2.300\n\n<b>\n10.0.0.1-x\n10.0.0.0/33").text
    assert [n for n in range(1, 7) if f"Line {n} is not" in page] == [2, 4, 5, 6]
    assert not AccessEntry.objects.exists()


def test_nobody_can_shut_themselves_out(admin_client, admin_user):
    for fields in ({"addresses": "127.0.0.0/8"}, {"user": admin_user.pk}):
        assert "would shut you out" in add(admin_client, **fields).text
    add(admin_client, "127.0.0.1", "allow")
    own = f"{LIST}{AccessEntry.objects.get().pk}/"
    assert add(admin_client, "0.0.0.0/0").status_code == 302
    moved = admin_client.post(f"{own}change/", {"action": "allow", "addresses": "127.0.0.2"})
    assert "would shut you out" in moved.text
    assert "you would be denied" in admin_client.post(f"{own}delete/", {"post": "yes"}).text
    admin_client.post(f"{own}change/", {"action": "allow", "addresses": "127.0.0.1", "note": "me"})
    assert [e.note for e in AccessEntry.objects.all()] == ["", "me"]
