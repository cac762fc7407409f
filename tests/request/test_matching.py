"""Which requests a rule covers."""

import pytest

from ratelimit_app.conf import MIDDLEWARE
from tests.helpers import NO, OK, stats, statuses, without_middleware


@pytest.mark.parametrize(
    ("fields", "covered", "free"),
    [
        ({"paths": ["/api/**"]}, ["/api/", "/api/items/7/", "/api/nowhere"], ["/apix/", "/page/"]),
        ({"paths": ["/users/*/"]}, ["/users/1/"], ["/users/", "/users/1/x/"]),
        ({"paths": ["/page"]}, ["/page/", "/p%61ge/"], ["/page.pdf"]),
        ({"paths": ["/api/items/"]}, ["/api/items.json", "/api/items.json/"], ["/api/items/1/"]),
        ({"paths": ["/api/items/1/"]}, ["/api/items/1.json"], ["/api/items/2.json"]),
        ({"paths": ["/api/"]}, ["/api/.json"], ["/api/items.json"]),
        ({"paths": ["/shop/"]}, ["/en/shop/", "/de/shop/"], ["/xx/shop/"]),
        ({"paths": ["/en/shop/"]}, ["/en/shop/", "/de/shop/"], ["/page/"]),
        ({"paths": ["/de/**"]}, ["/de/shop/"], ["/en/shop/", "/page/"]),
        (
            {"paths": ["/**"], "exclude": ["/api/items/", "/shop/"]},
            ["/api/items/1/"],
            ["/api/items/", "/api/items.json", "/de/shop/"],
        ),
        ({"views": ["item-list", "shop"]}, ["/api/items.json", "/de/shop/"], ["/api/items/1/"]),
        ({"views": ["admin:login"]}, ["/admin/login/"], ["/admin/"]),
        ({"views": ["user"], "exclude": ["/users/1/"]}, ["/users/2/"], ["/users/1/"]),
        ({"scopes": ["exports"]}, ["/api/items/export/"], ["/api/items/"]),
        ({"scopes": ["item.retrieve"]}, ["/api/items/1/"], ["/api/items/"]),
        ({"paths": []}, [], ["/page/", "/api/items/"]),
    ],
)
@pytest.mark.parametrize("key", ["ip", "user"])
def test_coverage(client, rule, fields, covered, free, key):
    rule("0/hour", key=[key], **fields)
    assert [path for path in covered + free if client.get(path).status_code == NO] == covered


@pytest.mark.parametrize(
    "fields", [{"views": ["item-list"]}, {"scopes": ["item.list"]}, {"paths": ["/api/items/"]}]
)
def test_the_throttle_alone_matches_alike(client, rule, settings, fields):
    without_middleware(settings)
    rule("0/hour", **fields)
    assert statuses(client, "/api/items.json", 1) + statuses(client, "/api/items/1/", 1) == [NO, OK]


def test_get_includes_head(client, rule):
    rule("0/hour", methods=["get"])
    responses = [send("/api/items/") for send in (client.get, client.head, client.post)]
    assert [response.status_code for response in responses] == [NO, NO, 201]


def test_a_wildcard_shares_one_counter(client, rule):
    rule("2/hour", paths=["/users/*/"])
    assert [client.get(f"/users/{pk}/").status_code for pk in (1, 2, 3)] == [OK, OK, NO]


def test_a_mount_prefix_is_not_part_of_the_path(client, rule):
    rule("0/hour", paths=["/page/"])
    assert client.get("/page/", SCRIPT_NAME="/mounted").status_code == NO


@pytest.mark.usefixtures("each_store")
@pytest.mark.parametrize("path", ["/page", "/shop/", "/shop", "/de/shop"])
@pytest.mark.parametrize("key", ["ip", "user"])
@pytest.mark.parametrize("ours_first", [False, True])
def test_a_redirect_for_a_slash_or_language_pays_once(
    client, rule, settings, path, key, ours_first
):
    if ours_first:
        without_middleware(settings)
        settings.MIDDLEWARE = [MIDDLEWARE, *settings.MIDDLEWARE]
    rule("2/hour", key=[key])
    assert statuses(client, path, 3, follow=True) == [OK, OK, NO]
    assert stats() == {"api": (2, 1, 0)}


def test_a_missing_slash_pays_when_nothing_redirects(client, rule, settings):
    settings.APPEND_SLASH = False
    rule("1/hour", key=["ip"])
    assert statuses(client, "/page", 2) == [404, NO]
