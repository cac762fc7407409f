"""The address header, and noticing a proxy that the settings do not trust."""

import html

import pytest
from asgiref.sync import async_to_sync
from django.core import checks

from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.callers.hidden_proxy import Arrival, advice
from ratelimit_app.models import Alert, Rule
from tests.helpers import NO, OK, rule_form

RULES = "/admin/ratelimit_app/rule/"
QUESTION = "Enforce this rule anyway"


@pytest.mark.parametrize("name", ["CF-Connecting-IP", "cf-connecting-ip", "HTTP_CF_CONNECTING_IP"])
@pytest.mark.parametrize(("trusted", "expected"), [(1, [OK, OK, NO]), (None, [OK, NO, NO])])
def test_only_the_named_header_is_read_and_only_from_a_trusted_proxy(
    either_client, rule, configure, name, trusted, expected
):
    configure(ADDRESS_HEADER=name, TRUSTED_PROXIES=trusted)
    rule("1/hour", key=["ip"])
    sent = [
        {"CF-Connecting-IP": f"1.1.1.{n % 2}", "X-Forwarded-For": f"6.6.6.{n}"} for n in range(3)
    ]
    assert [either_client.get("/page/", headers=each).status_code for each in sent] == expected


def meta(peer, **headers):
    return {"REMOTE_ADDR": peer} | {f"HTTP_{name.upper()}": text for name, text in headers.items()}


ADMIN = "8.8.8.8"
BARE_NGINX = meta("127.0.0.1", host="127.0.0.1:8000") | {"SERVER_PROTOCOL": "HTTP/1.0"}
LOOPBACK = '{"TRUSTED_PROXIES": ["127.0.0.1"]}'
CLOUDFLARE = '{"TRUSTED_PROXIES": 1, "ADDRESS_HEADER": "CF-Connecting-IP"}'
HIDDEN = {
    "bare nginx": (None, BARE_NGINX, LOOPBACK),
    "nginx that passes on the host": (None, meta("127.0.0.1", host="shop.example"), LOOPBACK),
    "bare nginx over HTTP/1.1": (
        None,
        meta("127.0.0.1", host="127.0.0.1:8000", referer="https://shop.example/admin/"),
        LOOPBACK,
    ),
    "two proxies on this machine": (
        None,
        meta("127.0.0.1", x_forwarded_for=f"{ADMIN}, 127.0.0.1"),
        LOOPBACK,
    ),
    "a socket": (None, meta(""), '{"TRUSTED_PROXIES": 1}'),
    "Cloudflare": (
        None,
        meta("172.64.0.1", cf_connecting_ip=ADMIN, x_forwarded_for=ADMIN),
        CLOUDFLARE,
    ),
    "Cloudflare before a trusted nginx": (
        1,
        meta("127.0.0.1", cf_connecting_ip=ADMIN, x_forwarded_for=f"{ADMIN}, 172.64.0.1"),
        CLOUDFLARE,
    ),
    "Google's balancer": (
        None,
        meta("35.191.0.1", x_forwarded_for=f"{ADMIN},34.1.1.1"),
        '{"TRUSTED_PROXIES": 2}',
    ),
    "Fly, with one hop trusted": (
        1,
        meta("172.16.0.2", x_forwarded_for=f"{ADMIN}, 66.1.1.1", fly_client_ip=ADMIN),
        '{"TRUSTED_PROXIES": 1, "ADDRESS_HEADER": "Fly-Client-IP"}',
    ),
    "one of Heroku's routers": (
        None,
        meta("10.1.44.7", x_forwarded_for=ADMIN),
        '{"TRUSTED_PROXIES": 1}',
    ),
    "DigitalOcean, which is behind Cloudflare": (
        None,
        meta("10.244.0.9", do_connecting_ip=ADMIN, cf_connecting_ip=ADMIN),
        '{"TRUSTED_PROXIES": 1, "ADDRESS_HEADER": "DO-Connecting-IP"}',
    ),
    "a second balancer node": (
        ["10.0.0.1"],
        meta("10.0.0.2", x_forwarded_for=ADMIN),
        '{"TRUSTED_PROXIES": ["10.0.0.1", "10.0.0.2"]}',
    ),
}
SOUND = {
    "no proxy": (None, meta(ADMIN, host="shop.example")),
    "none, and the settings say so": (0, BARE_NGINX),
    "a developer's machine": (None, meta("127.0.0.1", host="localhost:8000")),
    "the demo": (["127.0.0.1"], meta("127.0.0.1", host="127.0.0.1:8000")),
    "a container on that machine": (None, meta("172.17.0.1", host="[::1]:8000")),
    "a trusted proxy": (1, meta("10.0.0.1", x_forwarded_for=f"6.6.6.6, {ADMIN}")),
    "an admin on the office's network": (
        1,
        meta("10.0.0.1", host="shop.example", x_forwarded_for="10.9.9.9"),
    ),
    "a CDN and nginx, both trusted": (
        2,
        meta("", x_forwarded_for=f"{ADMIN}, 172.64.0.1", x_real_ip="172.64.0.1"),
    ),
}


def notices(admin_client, arrival):
    return admin_client.get("/admin/ratelimit_app/dashboard/", **arrival).context["notices"]


@pytest.mark.parametrize("setup", HIDDEN)
def test_the_admins_own_request_shows_a_proxy_and_the_setting(admin_client, configure, setup):
    trusted, arrival, setting = HIDDEN[setup]
    configure(TRUSTED_PROXIES=trusted)
    (notice,) = notices(admin_client, arrival)
    assert f"RATELIMIT = {setting}" in html.unescape(notice)


@pytest.mark.parametrize("setup", SOUND)
def test_a_sound_site_is_left_alone(admin_client, configure, setup):
    trusted, arrival = SOUND[setup]
    configure(TRUSTED_PROXIES=trusted)
    assert notices(admin_client, arrival) == []


def test_development_under_any_name_is_left_alone(admin_client, settings):
    settings.DEBUG = True
    assert notices(admin_client, meta("192.168.1.7", host="laptop.lan:8000")) == []


def test_visitors_cannot_raise_the_warning(admin_client, client, rule):
    rule("99/hour", key=["ip"], paths=["/page/"])
    for n in range(20):
        client.get("/page/", headers={"User-Agent": str(n), "X-Forwarded-For": f"8.8.8.{n}"})
    assert notices(admin_client, {}) == []
    assert not Alert.objects.exists()


@pytest.fixture
def behind_nginx(admin_client):
    admin_client.defaults |= {"HTTP_HOST": "shop.example"}


ROW = {"rate": "9/hour"}


@pytest.mark.parametrize("key", ["ip", "user", "ip, field:username"])
def test_the_form_asks_before_it_enforces_a_rule_by_address(admin_client, behind_nginx, key):
    page = admin_client.post(f"{RULES}add/", rule_form(ROW, key=key)).text
    assert QUESTION in page
    assert page.count("{&quot;TRUSTED_PROXIES&quot;: [&quot;127.0.0.1&quot;]}") == 1
    assert not Rule.objects.exists()
    admin_client.post(f"{RULES}add/", rule_form(ROW, key=key, despite_proxy="on"))
    assert Rule.objects.get().mode == "enforce"


@pytest.mark.parametrize(
    "form",
    [
        rule_form(ROW, key="ip", mode="shadow"),
        rule_form(ROW, key="global"),
        rule_form(ROW | {"tier": "authenticated"}),
    ],
    ids=["shadow", "global", "signed-in users only"],
)
def test_it_does_not_ask_about_other_rules(admin_client, behind_nginx, form):
    assert admin_client.post(f"{RULES}add/", form).status_code == 302


def test_nor_about_a_new_rate_or_once_the_setting_has_changed(
    admin_client, behind_nginx, rule, configure
):
    rule("5/hour", paths=["/hook/"])
    page, other_limit = f"{RULES}{Rule.objects.get().pk}/change/", {"rate": "99/day"}
    assert QUESTION in admin_client.post(page, rule_form(other_limit, paths="/**")).text
    assert admin_client.post(page, rule_form(other_limit, paths="/hook/")).status_code == 302
    configure(TRUSTED_PROXIES=1)
    form, named = rule_form(ROW, name="new"), {"X-Forwarded-For": ADMIN}
    assert admin_client.post(f"{RULES}add/", form, headers=named).status_code == 302


def test_the_lists_switch_sends_the_operator_to_the_form(admin_client, behind_nginx, rule):
    rule("5/hour", key=["ip"], mode="shadow")
    action = {"action": "enforce", "_selected_action": Rule.objects.get().pk}
    assert "change its mode on its page" in admin_client.post(RULES, action, follow=True).text
    assert Rule.objects.get().mode == "shadow"


@pytest.mark.parametrize(("trusted", "counted"), [(None, "10.0.0.1"), (1, "8.8.8.8")])
def test_a_page_shows_how_the_viewers_request_arrived(admin_client, configure, trusted, counted):
    configure(TRUSTED_PROXIES=trusted)
    page = admin_client.get(
        "/admin/ratelimit_app/dashboard/address/",
        REMOTE_ADDR="10.0.0.1",
        headers={"X-Forwarded-For": "<b>, 8.8.8.8"},
    ).text
    assert f"This request counts as {counted}<" in page
    assert "<code>&lt;b&gt;, 8.8.8.8</code>" in page


@pytest.mark.parametrize(
    ("given", "ids"),
    [
        ({}, ["W004"]),
        ({"ADDRESS_HEADER": "X-Real-IP"}, ["W004", "W005"]),
        ({"TRUSTED_PROXIES": 0}, []),
    ],
)
def test_the_deployment_check_asks_for_the_setting(configure, given, ids, on_redis):
    configure(**given)
    messages = checks.run_checks(tags=["ratelimit_app"], include_deployment_checks=True)
    assert sorted(message.id[-4:] for message in messages) == ids


def test_a_trusted_proxy_that_names_nobody_is_told_only_of_the_header():
    arrival = Arrival({"REMOTE_ADDR": "10.0.0.1"}, Proxies(["10.0.0.1"]))
    sentence, line = advice(arrival.finding()).splitlines()
    assert "trusted proxy at 10.0.0.1" in sentence
    assert line.startswith("proxy_set_header")


def test_bare_nginx_is_noticed_under_asgi_too(async_client, admin_user):
    async_client.force_login(admin_user)
    for version, count in (("1.0", 1), ("1.1", 0)):
        async_client.defaults = {"http_version": version}
        page = async_to_sync(async_client.get)("/admin/ratelimit_app/dashboard/")
        assert len(page.context["notices"]) == count
