"""What a page says is what a request gets."""

import html
import re

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from ratelimit_app.features.history import records
from ratelimit_app.models import AccessEntry, Override, Record, Rule, Tier
from ratelimit_app.process import runtime
from tests.deployment.sites import redis_caches
from tests.helpers import NO, OK, act, basic, command, find, grant, passed, rule_form, statuses
from tests.servers import free_port

pytestmark = pytest.mark.usefixtures("each_store")
ADMIN = "/admin/ratelimit_app/"
FAR = {"REMOTE_ADDR": "192.0.2.6"}
LOGIN = {"paths": ["/login/"], "count": "failed_logins", "lockout": ["1m"]}


def signed_in(user):
    client = Client()
    client.force_login(user)
    return client


def said(page):
    return " ".join(map(str, page.context["messages"]))


def guess(client, name, times=1, **options):
    data = {"username": name, "password": "wrong"}
    return statuses(client, "/login/", times, "post", data=data, **FAR | options)


@pytest.fixture
def scanners(rule):
    rule("3/10 minutes", name="scanners", key=["ip"], count=["404"], lockout=["10m"])


@pytest.mark.parametrize("mode", [None, "shadow", "enforce"])
def test_a_denied_user_is_refused_wherever_they_are_signed_in(client, admin_user, rule, mode):
    if mode:
        rule("100/hour", mode=mode)
    AccessEntry.objects.create(action="deny", user=admin_user)
    client.force_login(admin_user)
    for path in ("/page/", "/async/", "/api/items/", "/admin/", f"{ADMIN}rule/", "/nowhere/"):
        assert client.get(path).status_code == 403, path
        assert "403" in command("explain", "GET", path, "--user", "admin").splitlines()[0]


def test_a_denied_token_is_refused_where_no_rule_applies(either_client, member):
    AccessEntry.objects.create(action="deny", user=(eve := member("eve")))
    for path in ("/api/items/", "/api/unthrottled/"):
        assert either_client.get(path, headers=eve.headers).status_code == 403
        assert either_client.get(path).status_code == OK


def test_nobody_is_looked_up_on_an_uncovered_path_without_need(client, member):
    def is_untouched(sender):
        with CaptureQueriesContext(connection) as queries:
            varies = sender.get("/page/").get("Vary", "")
        return "Cookie" not in varies and not any("auth_user" in q["sql"] for q in queries)

    ada = signed_in(member("ada"))
    assert is_untouched(ada)
    AccessEntry.objects.create(action="deny", user=member("eve"))
    assert is_untouched(client)
    assert not is_untouched(ada)


def test_an_allowed_users_own_404s_do_not_count(admin_client, client, member, scanners):
    AccessEntry.objects.create(action="allow", user=(ada := member("ada")))
    assert statuses(signed_in(ada), "/nowhere/", 6, **FAR) == [404] * 6
    assert statuses(client, "/nowhere/", 4, **FAR) == [404] * 3 + [NO]
    assert "can still get it refused: scanners" in find(admin_client, "ada").text


@pytest.mark.parametrize("way", ["token", "session"])
@pytest.mark.parametrize("missing", ["/nowhere/", "/status/404/"])
def test_support_finds_a_refusal_by_address_from_the_name(
    admin_client, member, scanners, way, missing
):
    ada = member("ada")
    sender = signed_in(ada) if way == "session" else Client()
    headers = ada.headers if way == "token" else {}
    assert statuses(sender, missing, 3, headers=headers, **FAR) == [404] * 3
    runtime.current().names.clear()  # As in another worker.
    assert sender.get("/api/items/", headers=headers, **FAR).status_code == NO
    page = find(admin_client, "ada")
    assert "Locked out for another" in page.text
    assert "Still refused by scanners" in said(act(admin_client, page, "reset"))
    assert sender.get("/page/", headers=headers, **FAR).status_code == NO
    act(admin_client, find(admin_client, FAR["REMOTE_ADDR"]), "reset")
    assert sender.get("/page/", headers=headers, **FAR).status_code == OK


def test_a_name_that_no_admitted_request_has_proved_is_not_recorded(client, member, scanners):
    ada = member("ada")
    statuses(client, "/nowhere/", 3, headers=basic("ada", "wrong"), **FAR)
    for headers in (basic("ada", "right"), ada.headers):
        assert client.get("/api/items/", headers=headers, **FAR).status_code == NO
    runtime.catch_up()
    assert set(Record.objects.values_list("user", "username")) == {("", "")}


def test_resetting_a_user_does_not_free_the_address_that_guessed(
    admin_client, client, rule, member
):
    member("bob")
    rule("2/hour", name="by-address", key=["ip"], **LOGIN)
    assert guess(client, "bob", 3) == [OK, OK, NO]
    page = act(admin_client, find(admin_client, "bob"), "reset")
    assert "Still refused by by-address" in said(page)
    assert guess(client, "bob") == [NO]


def test_resetting_an_address_leaves_other_customers_out_of_it(admin_client, client, rule, member):
    rule("1/hour", paths=["/api/**"])
    ada = member("ada")
    for headers in ({}, ada.headers):
        assert passed(client, "/api/items/", 2, headers=headers, **FAR) == 1
    page = act(admin_client, find(admin_client, "192.0.2.6"), "reset")
    assert said(page) == "Reset 1 counter."
    assert "Reset shared counter" not in page.text
    assert [passed(client, "/api/items/", 1, headers=h, **FAR) for h in ({}, ada.headers)] == [1, 0]


def test_locked_out_now_lasts_as_long_as_the_refusal(admin_client, client, rule, clock):
    rule("2/hour", key=["ip", "field:username"], **LOGIN)
    guess(client, "bob", 3)
    clock.sleep(70)
    (locked,) = admin_client.get(f"{ADMIN}dashboard/").context["figures"].lockouts
    assert locked.decision.retry_after > 1000


def test_explain_tells_of_the_lockout_that_a_request_would_start(client, rule):
    rule("1/8 seconds", key=["ip"], lockout=["10m"])
    client.get("/page/")
    for _ in range(2):
        outcome, _, address, *_ = command("explain", "GET", "/page/").splitlines()
        assert "10 min. The request itself starts that lockout. No address was given" in outcome
        assert address.startswith("Address: 127.0.0.1 (none was given")
    assert client.get("/page/")["Retry-After"] == "600"


def test_a_save_offers_to_lift_the_rules_lockouts(admin_client, client, rule):
    rule("1/hour", key=["ip"], lockout=["1h"], paths=["/page/"])
    assert passed(client, "/page/", 2, **FAR) == 1
    url = f"{ADMIN}rule/{Rule.objects.get().pk}/"
    form = rule_form({"rate": "100/hour"}, key="ip", lockout="1h")
    assert "1 client stays locked out" in said(
        admin_client.post(f"{url}change/", form, follow=True)
    )
    assert passed(client, "/page/", 1, **FAR) == 0
    assert said(admin_client.post(f"{url}lift/", follow=True)) == "Lifted 1 lockout."
    assert passed(client, "/page/", 1, **FAR) == 1


def test_a_tier_that_would_lose_to_another_is_refused(admin_client, member):
    ada = member("ada", "free")
    tier = {"name": "pro", "users": ada.pk}
    refused = admin_client.post(f"{ADMIN}tier/add/", {**tier, "rank": 0})
    assert "ada would stay in the tier “free”" in refused.text
    assert admin_client.post(f"{ADMIN}tier/add/", {**tier, "rank": 1}).status_code == 302
    history = admin_client.get(f"{ADMIN}tier/{Tier.objects.get(name='pro').pk}/history/").text
    assert "+ user ada" in history
    assert "rank = 1" in history


def test_a_second_override_says_that_it_replaces_the_first(admin_client, rule, member):
    member("ada"), member("bob", "pro")
    rule("10/day", {"tier": "pro", "rate": "20/day"}, paths=["/api/**"])
    grant(admin_client, "ada", 10)
    page = grant(admin_client, "ada", tier="pro")
    assert "On api, this replaces" in said(page)
    states = {str(state) for *_, state in page.context["overrides"]}
    assert states == {"Yes.", "No: a newer override replaces it."}


def test_an_override_that_can_change_nothing_is_refused(admin_client, member, scanners):
    member("ada")
    page = grant(admin_client, "ada", 10, rules=["scanners"])
    assert "This would change nothing under “scanners”" in page.text
    assert not Override.objects.exists()


def test_a_tier_in_use_links_to_what_uses_it(admin_client, rule, member):
    member("ada"), member("bob", "pro")
    rule("10/day", {"tier": "pro", "rate": "20/day"})
    grant(admin_client, "ada", tier="pro")
    page = admin_client.post(f"{ADMIN}tier/{Tier.objects.get().pk}/delete/", {"post": "yes"}).text
    assert f"{ADMIN}rule/{Rule.objects.get().pk}/change/" in page
    assert f"{ADMIN}override/{Override.objects.get().pk}/change/" in page
    assert Tier.objects.exists()


def test_the_list_and_the_summary_say_what_counts_and_what_is_off(admin_client, scanners):
    listing = admin_client.get(f"{ADMIN}rule/").text
    assert "3/10 minutes" in listing
    assert "404" in listing.partition("field-limits_in_words")[2].partition("</td>")[0]
    Rule.objects.update(mode="off")
    assert (
        "This rule is off" in admin_client.get(f"{ADMIN}rule/{Rule.objects.get().pk}/change/").text
    )
    refused = admin_client.post(f"{ADMIN}rule/add/", rule_form({"rate": "x"}))
    assert "Correct the errors above" in refused.context["summary"]


def test_most_blocked_counts_requests_and_its_links_keep_the_period(admin_client, client, rule):
    rule("0/hour", name="one", key=["ip"], paths=["/page/", "/async/"])
    rule("0/hour", name="two", key=["ip"], paths=["/page/"])
    passed(client, "/page/", 4, **FAR)
    passed(client, "/async/", 5)
    page = admin_client.get(f"{ADMIN}dashboard/", {"period": "1h"})
    top = page.context["figures"].most_blocked["clients"]
    assert [(r.who, r.count) for r in top] == [("127.0.0.1", 5), ("192.0.2.6", 4)]

    assert f"{ADMIN}record/?period=1h&amp;event__exact=blocked" in page.text
    Record.objects.filter(client="127.0.0.1").update(start=0)
    listed = (
        admin_client.get(f"{ADMIN}record/?period=1h&event__exact=blocked").context["cl"].result_list
    )
    assert {record.who for record in listed} == {"192.0.2.6"}


def test_a_merge_keeps_each_routes_count(client, rule):
    rule("0/hour", key=["ip"])
    for path, times in (("/page/", 30), ("/api/items/", 1), ("/page/", 2)):
        passed(client, path, times)
        runtime.catch_up()
    Record.objects.update(start=0)
    merged = records.merged(Record.objects.all(), 60, 0)
    assert {r.route: r.count for r in merged} == {"page": 32, "item-list": 1}


def test_a_table_that_is_cut_says_so(admin_client, client, rule):
    rule("0/hour", key=["ip"], paths=["/page/"])
    for n in range(11):
        client.get("/page/", REMOTE_ADDR=f"192.0.2.{n}")
    assert "These are the top 10." in admin_client.get(f"{ADMIN}dashboard/").text


def test_support_can_end_an_override_and_every_link_opens(rule, member):
    member("ada")
    rule("10/day", paths=["/api/**"])
    support = member("sam")
    support.is_staff = True
    support.save()
    names = ["view_dashboard", "reset_client", "add_accessentry", "add_override"]
    support.user_permissions.set(Permission.objects.filter(codename__in=names))
    browser = signed_in(support)
    act(browser, find(browser, "ada"), "allow", seconds=0)
    page = grant(browser, "ada", 5)

    pages = page.text + browser.get(f"{ADMIN}dashboard/").text + browser.get("/admin/").text
    links = {html.unescape(link) for link in re.findall(rf'href="({ADMIN}[^"]*)"', pages)}
    assert {link for link in links if browser.get(link, follow=True).status_code != OK} == set()
    assert "Ended" in said(act(browser, page, "end", override=Override.objects.get().pk))
    assert find(browser, "ada").context["overrides"] == []


def test_the_login_lockout_page_leads_back_to_the_form(client, rule):
    rule("1/150 seconds", key=["ip"], **LOGIN)
    guess(client, "bob")
    page = client.post(
        "/login/?next=/a", {"username": "bob"}, headers={"Accept": "text/html"}, **FAR
    )
    assert "Too many wrong passwords" in page.text
    assert '<a href="/login/?next=/a">' in page.text
    assert "try again in 3 minutes" in page.text


def test_with_redis_down_a_reset_changes_nothing_and_says_so(admin_client, client, rule, settings):
    settings.CACHES = redis_caches(f"redis://127.0.0.1:{free_port()}")
    settings.RATELIMIT = {}
    rule("1/hour", key=["ip"], paths=["/page/"])
    assert passed(client, "/page/", 2, **FAR) == 1
    page = act(admin_client, find(admin_client, "192.0.2.6"), "reset")
    assert "nothing was changed" in said(page)
    assert passed(client, "/page/", 1, **FAR) == 0
    assert not LogEntry.objects.exists()


def test_a_customer_at_a_denied_address_is_found_by_name(admin_client, client, member):
    AccessEntry.objects.create(action="deny", network="192.0.2.6")
    headers = member("ada").headers
    assert client.get("/api/items/", headers=headers).status_code == OK
    assert client.get("/api/items/", headers=headers, **FAR).status_code == 403
    (record,) = find(admin_client, "ada").context["records"]
    assert (record.rule, record.address) == ("(deny list)", "192.0.2.6")
    assert command("explain", "GET", "/api/items/", "--user", "ada").startswith("Refused with 403")


def test_explain_asks_about_the_address_of_a_locked_login(client, rule, member):
    member("bob")
    rule("2/hour", key=["ip", "field:username"], **LOGIN)
    guess(client, "bob", 3)
    assert command("explain", "POST", "/login/", "--user", "bob").startswith("Refused by api")
