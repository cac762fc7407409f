"""The preset against scanners, on a site whose catch-all view answers the 404s, as a CMS's does."""

import pytest
from django.http import HttpResponseNotFound
from django.urls import re_path

from tests.helpers import NO, OK, save_preset
from tests.site import views

IMAGE_OVER_HTTP = {"Accept": "image/avif,image/webp,*/*;q=0.8", "Referer": "http://testserver/"}
IMAGE = IMAGE_OVER_HTTP | {"Sec-Fetch-Dest": "image"}


@pytest.fixture
def ask(admin_client, admin_user, client, settings):
    """Ask for so many missing URLs. Returns how many were answered, and the status of a page."""
    settings.SECRET_KEY = "seeded"  # It decides which embedded files count.
    admin_client.force_login(admin_user)
    save_preset(admin_client, "scanners", mode="enforce")
    routes = [re_path("^page/$", views.page), re_path("", lambda request: HttpResponseNotFound())]
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": routes})

    def ask(url, times, headers=None, method="get"):
        send = getattr(client, method)
        answers = [send(url.format(n), headers=headers).status_code for n in range(times)]
        return answers.count(404), client.get("/page/").status_code

    return ask


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        ("/photos/{}.JPG", {}),
        ("/photos/{}/", IMAGE),
        ("/thumbnail?id={}", IMAGE_OVER_HTTP),
        ("/chunks/{}.js", {"Sec-Fetch-Dest": "script"}),
        ("/chunks/{}.js.map", {"Sec-Fetch-Dest": "empty"}),
        ("/apple-touch-icon-{0}x{0}.png", {}),
        ("/reloaded/", {"Sec-Fetch-Dest": "document"}),
    ],
)
def test_a_visitor_is_not_locked_out(ask, url, headers):
    assert [ask(url, 70, headers) for _ in range(2)] == [(70, OK)] * 2


@pytest.mark.parametrize(
    ("url", "headers", "method"),
    [
        ("/panel{}/", {}, "get"),
        ("/invite/?code={}", {}, "get"),
        ("/hook.png", {}, "post"),
        ("/shell{}.php", IMAGE, "get"),
        ("/app{}/.git/config", IMAGE, "get"),
    ],
)
def test_a_scanner_is(ask, url, headers, method):
    assert ask(url, 70, headers, method) == (60, NO)


def test_a_scanner_that_poses_as_a_page_is_stopped_later(ask):
    answered, page = ask("/panel{}/", 1300, IMAGE)
    assert (700 < answered < 1300, page) == (True, NO)


def test_a_crawler_may_follow_a_dead_link_every_ten_seconds(ask, clock):
    for n in range(100):
        assert ask(f"/gone/{n}/", 2, {"Accept": "text/html"}) == (2, OK)
        clock.sleep(10)


def test_a_script_that_repeats_one_url_is_stopped(ask):
    assert ask("/wp-login.php", 70) == (60, NO)
