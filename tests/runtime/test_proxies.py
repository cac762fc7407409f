"""The address header, and noticing a proxy that the settings do not trust."""

import pytest
from django.core import checks

from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.callers.hidden_proxy import Arrival, Census
from ratelimit_app.models import Alert, Rule
from ratelimit_app.process import runtime
from ratelimit_app.process.proxy_watch import advice
from tests.helpers import NO, OK, rule_form, without_middleware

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


def visitor(n):
    return f"8.8.{n // 250}.{n % 250}"


def meta(peer, **headers):
    return {"REMOTE_ADDR": peer} | {f"HTTP_{name.upper()}": text for name, text in headers.items()}


def found(trusted, arrive):
    census, proxies = Census(), Proxies(trusted)
    for n in range(100):
        census.add(Arrival(arrive(n), proxies), f"browser {n}")
    finding = census.finding()
    return finding and (finding.setting.removeprefix("RATELIMIT = "), finding.is_header_missing)


HIDDEN = {
    "bare nginx": (None, lambda n: meta("127.0.0.1"), '{"TRUSTED_PROXIES": ["127.0.0.1"]}', True),
    "bare nginx on a trusted socket": (1, lambda n: meta(""), '{"TRUSTED_PROXIES": 1}', True),
    "Cloudflare, whose every address is new": (
        None,
        lambda n: meta(f"172.64.0.{n}", cf_connecting_ip=visitor(n), x_forwarded_for=visitor(n)),
        '{"TRUSTED_PROXIES": 1, "ADDRESS_HEADER": "CF-Connecting-IP"}',
        False,
    ),
    "Google's balancer": (
        None,
        lambda n: meta(f"35.191.0.{n % 9}", x_forwarded_for=f"{visitor(n)},34.1.1.1"),
        '{"TRUSTED_PROXIES": 2}',
        False,
    ),
    "Fly, with one hop trusted": (
        1,
        lambda n: meta(
            "172.16.0.2", x_forwarded_for=f"{visitor(n)}, 66.1.1.1", fly_client_ip=visitor(n)
        ),
        '{"TRUSTED_PROXIES": 1, "ADDRESS_HEADER": "Fly-Client-IP"}',
        False,
    ),
    "a second balancer node": (
        ["10.0.0.1"],
        lambda n: meta(f"10.0.0.{1 + n % 2}", x_forwarded_for=visitor(n)),
        '{"TRUSTED_PROXIES": ["10.0.0.1", "10.0.0.2"]}',
        False,
    ),
}


@pytest.mark.parametrize("setup", HIDDEN)
def test_a_hidden_proxy_is_noticed_with_the_setting_that_cures_it(setup):
    trusted, arrive, *expected = HIDDEN[setup]
    assert list(found(trusted, arrive)) == expected


SOUND = {
    "no proxy": (None, lambda n: meta(visitor(n))),
    "an office among the visitors": (None, lambda n: meta(visitor(max(n, 60)))),
    "a client that forges the header": (
        None,
        lambda n: meta(visitor(n)) if n < 30 else meta("6.6.6.6", x_forwarded_for=visitor(n)),
    ),
    "a trusted proxy": (1, lambda n: meta("10.0.0.1", x_forwarded_for=f"6.6.6.6, {visitor(n)}")),
    "a CDN and nginx, both trusted": (
        2,
        lambda n: meta("", x_forwarded_for=f"{visitor(n)}, 172.64.0.1", x_real_ip="172.64.0.1"),
    ),
}


@pytest.mark.parametrize("setup", SOUND)
def test_a_sound_site_is_left_alone(setup):
    assert found(*SOUND[setup]) is None


def visit_as_a_crowd(client, path="/page/"):
    for n in range(8):
        client.get(path, headers={"User-Agent": f"browser {n}"})
    runtime.catch_up()


@pytest.mark.parametrize("alone", [False, True])
def test_it_is_one_alert_even_with_no_rule_and_changes_no_trust(client, rule, settings, alone):
    if alone:
        without_middleware(settings)
    for _ in range(2):
        visit_as_a_crowd(client, "/api/items/")
    (alert,) = Alert.objects.all()
    assert alert.kind == "proxy"
    assert alert.text.splitlines()[1:] == [
        'RATELIMIT = {"TRUSTED_PROXIES": ["127.0.0.1"]}',
        "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;",
    ]
    rule("1/hour", key=["ip"])
    forged = [{"X-Forwarded-For": visitor(n)} for n in range(2)]
    assert [client.get("/api/items/", headers=each).status_code for each in forged] == [OK, NO]


def test_one_busy_client_is_no_proxy_and_zero_says_that_there_is_none(client, db, configure):
    for _ in range(40):
        client.get("/page/")
    runtime.catch_up()
    configure(TRUSTED_PROXIES=0)
    visit_as_a_crowd(client)
    assert not Alert.objects.exists()


ROW = {"rate": "9/hour"}


@pytest.mark.parametrize("key", ["ip", "user", "ip, field:username"])
def test_the_form_asks_before_it_enforces_a_rule_by_address(admin_client, client, key):
    visit_as_a_crowd(client)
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
def test_it_does_not_ask_about_other_rules(admin_client, client, form):
    visit_as_a_crowd(client)
    assert admin_client.post(f"{RULES}add/", form).status_code == 302


def test_nor_about_a_new_rate_or_once_the_setting_has_changed(
    admin_client, client, rule, configure
):
    rule("5/hour", paths=["/hook/"])
    visit_as_a_crowd(client)
    page, other_limit = f"{RULES}{Rule.objects.get().pk}/change/", {"rate": "99/day"}
    assert QUESTION in admin_client.post(page, rule_form(other_limit, paths="/**")).text
    assert admin_client.post(page, rule_form(other_limit, paths="/hook/")).status_code == 302
    configure(TRUSTED_PROXIES=1)
    assert admin_client.post(f"{RULES}add/", rule_form(ROW, name="new")).status_code == 302


def test_the_lists_switch_sends_the_operator_to_the_form(admin_client, client, rule):
    rule("5/hour", key=["ip"], mode="shadow")
    visit_as_a_crowd(client)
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
def test_the_deployment_check_asks_for_the_setting(configure, given, ids):
    configure(**given)
    messages = checks.run_checks(tags=["ratelimit_app"], include_deployment_checks=True)
    assert sorted(message.id[-4:] for message in messages) == ids


def test_a_trusted_proxy_that_names_nobody_is_told_only_of_the_header():
    arrival = Arrival({"REMOTE_ADDR": "10.0.0.1"}, Proxies(["10.0.0.1"]))
    sentence, line = advice(arrival.finding()).splitlines()
    assert "trusted proxy at 10.0.0.1" in sentence
    assert line.startswith("proxy_set_header")
