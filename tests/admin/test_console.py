"""The dashboard, the client page, explain, and the rule's own page."""

import csv
import io
import re
import time
from urllib.parse import urlsplit

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, Permission
from django.core.management import CommandError
from django.template.loader import render_to_string
from django.test import Client
from django.urls import path

from ratelimit_app.decorators import limit
from ratelimit_app.features.history import totals
from ratelimit_app.models import AccessEntry, Record, Rule, Tier
from ratelimit_app.process import runtime
from tests.helpers import NO, OK, act, command, find, passed, rule_form, statuses
from tests.site import urls, views

pytestmark = pytest.mark.usefixtures("each_store")
DASHBOARD = "/admin/ratelimit_app/dashboard/"
API = {"paths": ["/api/**"]}


@pytest.fixture
def busy(client, rule, member):
    """Ada is over her limit, an address is near its own, and a guesser is locked out."""
    ada = member("ada", "pro")
    rule("10/day", {"tier": "pro", "rate": "3/day"}, paths=["/api/items/**"])
    rule("1/day", name="trial", mode="shadow", paths=["/api/items/**"])
    rule(
        "1/hour",
        name="login",
        paths=["/login/"],
        key=["ip", "field:username"],
        count="failed_logins",
        lockout=["2h"],
    )
    passed(client, "/api/items/", 5, headers=ada.headers)
    passed(client, "/api/items/1/", 9, REMOTE_ADDR="192.0.2.1")
    guess = {"data": {"username": "=1+<b>", "password": "x"}, "REMOTE_ADDR": "192.0.2.6"}
    passed(client, "/login/", 2, method="post", **guess)
    return ada


@pytest.mark.parametrize("period", ["1h", "1d", "1w", "30d"])
def test_the_dashboards_figures(admin_client, busy, period):
    figures = admin_client.get(DASHBOARD, {"period": period}).context["figures"]

    def table(rows):
        return {row["name"]: (row["allowed"], row["blocked"], row["would_block"]) for row in rows}

    assert table([figures.total]) == {"": (13, 3, 10)}
    assert figures.total["share"] == pytest.approx(100 * 3 / 16)
    assert table(figures.rules) == {"api": (12, 2, 0), "login": (1, 1, 0), "trial": (2, 0, 12)}
    assert table(figures.tiers)["pro"] == (3, 2, 2)
    assert table(figures.routes)["item-detail"] == (9, 0, 8)
    assert [sum(bar[name] for bar in figures.chart["bars"]) for name in totals.FIGURES] == [
        13,
        3,
        10,
    ]
    top = figures.most_blocked
    assert [(r.who, r.count) for r in top["clients"]] == [("ada", 2), ("192.0.2.6 + =1+<b>", 1)]
    assert not top["is_approximate"]
    assert {each.who for each in figures.near} == {"ada", "192.0.2.1"}
    assert [(each.rule, each.decision.retry_after > 7000) for each in figures.lockouts] == [
        ("login", True)
    ]


@pytest.mark.parametrize("site", ["admin", "staff"])
def test_every_link_leads_somewhere_on_the_same_site(admin_client, busy, site):
    start = f"/{site}/ratelimit_app/dashboard/"
    page = admin_client.get(start).text
    assert "=1+<b>" not in page
    assert "=1+&lt;b&gt;" in page
    links = set(re.findall(r'<a href="([^"#]+)"', page[page.index('class="rl-console"') :]))
    assert len(links) > 20
    for link in (link.replace("&amp;", "&") for link in links):
        assert urlsplit(link).path.startswith(f"/{site}/") or link.startswith("?")
        assert admin_client.get(start + link if link[0] == "?" else link).status_code == OK, link


def test_a_new_site_is_told_what_to_do_first(admin_client):
    assert "Nothing is limited yet" in admin_client.get(DASHBOARD).text


def test_the_csv_is_safe_in_a_spreadsheet(admin_client, client, busy, rule):
    rule("0/hour", name="mail", paths=["/hook/"], key=["field:email"])
    client.post("/hook/", {"email": " @SUM(1);=2"})
    text = admin_client.get(DASHBOARD, {"csv": 1}).content.decode("utf-8-sig")
    rows = list(csv.reader(io.StringIO(text)))
    assert ["rule", "api", "12", "2", "0"] in rows
    assert ["client", "'@sum(1);'=2", "", "1", ""] in rows


@pytest.mark.parametrize(
    "value", ["x" * 60_000, "a\0b", "\ud800"], ids=["huge", "NUL", "surrogate"]
)
def test_odd_input_is_limited_and_shown(admin_client, client, rule, value):
    rule("1/hour", paths=["/hook/"], key=["field:username"])
    post = {"data": {"username": value}, "content_type": "application/json"}
    assert statuses(client, "/hook/", 2, "post", **post) == [OK, NO]
    assert admin_client.get(DASHBOARD).context["figures"].most_blocked["clients"][0].count == 1
    odd = value[:3000].replace("\ud800", "%")
    for page in ("", "client/", "explain/"):
        query = dict.fromkeys(("rule", "q", "user", "path", "address", "method"), odd)
        assert admin_client.get(DASHBOARD + page, query, follow=True).status_code == OK
        assert admin_client.get(DASHBOARD + page, {"user": odd, "name": odd}).status_code == OK


@pytest.mark.parametrize("search", ["ada", " ADA ", "Ada@Example.com"])
def test_a_customer_is_found_and_freed(admin_client, client, busy, search):
    page = find(admin_client, search)
    assert "<b>pro</b> (assigned to the tier)" in page.text
    assert "3/day: 3 of 3 used" in page.text
    assert [(record.event, record.rule) for record in page.context["records"]].count(
        ("blocked", "api")
    )
    assert "Reset 1 counter." in act(admin_client, page, "reset").text
    assert passed(client, "/api/items/", 5, headers=busy.headers) == 3
    assert passed(client, "/api/items/", 5, REMOTE_ADDR="192.0.2.1") == 1
    assert LogEntry.objects.get().object_repr == "ada"


def test_a_tier_by_group_says_which(admin_client, member):
    member("bob").groups.add(group := Group.objects.create(name="Paying"))
    Tier.objects.create(name="gold").groups.add(group)
    assert "<b>gold</b> (member of the group “Paying”)" in find(admin_client, "bob").text


@pytest.mark.parametrize("search", ["=1+<B>", "192.0.2.6"])
def test_a_locked_out_login_is_freed_by_its_username_or_its_address(
    admin_client, client, busy, search
):
    page = find(admin_client, search)
    assert "Locked out for another" in page.text
    act(admin_client, page, "reset")
    guess = {"data": {"username": "=1+<b>", "password": "x"}, "REMOTE_ADDR": "192.0.2.6"}
    assert admin_client.get(DASHBOARD).context["figures"].lockouts == []
    assert passed(client, "/login/", 1, method="post", **guess) == 1


def test_a_key_is_found_by_its_value_which_is_shown_nowhere(admin_client, client, rule):
    rule("2/day", key=["header:X-Key"], **API)
    headers = {"X-Key": "sk-secret"}
    passed(client, "/api/items/", 1, headers=headers)
    assert "1 of 2 used" in find(admin_client, "sk-secret").text
    passed(client, "/api/items/", 2, headers=headers)
    page = find(admin_client, "sk-secret")
    assert "sk-secret" not in f"{page.text} {page.redirect_chain} {list(Record.objects.values())}"
    assert "2 of 2 used" in find(admin_client, Record.objects.first().who.split()[-1]).text
    act(admin_client, page, "reset")
    assert passed(client, "/api/items/", 3, headers=headers) == 2


def test_a_reset_leaves_shared_counters_unless_they_are_chosen(admin_client, client, rule, member):
    rule("1/day", key=["global"], **API)
    headers = member("ada").headers
    rule("9/day", name="own", **API)
    passed(client, "/api/items/", 2, headers=headers)
    page = act(admin_client, find(admin_client, "ada"), "reset")
    assert "used by others too" in page.text
    assert "Still refused by api" in page.text
    assert passed(client, "/api/items/", 1, headers=headers) == 0
    act(admin_client, page, "reset", counter=re.search(r'value="(api \* [^"]+)"', page.text)[1])
    assert passed(client, "/api/items/", 1, headers=headers) == 1


def test_a_limit_written_in_code_can_be_freed_too(admin_client, client, settings):
    routes = [*urls.urlpatterns, path("coded/", limit("1/day", key="ip")(views.page))]
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": routes})
    assert statuses(client, "/coded/", 2) == [OK, NO]
    page = find(admin_client, "127.0.0.1")
    assert "1/day: 1 of 1 used" in page.text
    act(admin_client, page, "reset")
    assert statuses(client, "/coded/", 2) == [OK, NO]


def test_allow_and_deny_buttons(admin_client, client, busy):
    page = find(admin_client, "ada")
    for action, status in [("allow", OK), ("deny", 403)]:
        assert f"On the {action} list" in act(admin_client, page, action, seconds=3600).text
        assert client.get("/api/items/", headers=busy.headers).status_code == status
    assert (
        "would shut you out"
        in act(admin_client, find(admin_client, "127.0.0.1"), "deny", seconds=0).text
    )
    assert (AccessEntry.objects.count(), LogEntry.objects.count()) == (2, 2)


def test_viewing_and_acting_need_separate_permissions(busy, member):
    viewer, support = Client(), member("support")
    support.is_staff = True
    support.save()
    viewer.force_login(support)
    pages = ("dashboard/", "dashboard/client/", "dashboard/explain/", "record/", "alert/")
    pages = [f"/admin/ratelimit_app/{page}" for page in pages]
    assert {viewer.get(page).status_code for page in pages} == {403}
    support.user_permissions.add(Permission.objects.get(codename="view_dashboard"))
    assert {viewer.get(page).status_code for page in pages} == {OK}
    page = find(viewer, "ada")
    assert 'value="override"' not in page.text
    for action in ("reset", "allow", "deny", "override"):
        assert act(viewer, page, action).status_code == 403
    support.user_permissions.add(Permission.objects.get(codename="reset_client"))
    assert viewer.get(f"{DASHBOARD}act/?user={busy.pk}&action=reset").status_code == 405
    assert act(viewer, page, "reset").status_code == OK


def test_reset_from_the_command_line(client, busy):
    assert command("reset", "--user", "ada", "--rule", "trial") == "Counters reset for ada: 1.\n"
    assert passed(client, "/api/items/", 1, headers=busy.headers) == 0
    command("reset", "--user", "ada")
    command("reset", "--ip", "192.0.2.1")
    assert passed(client, "/api/items/", 5, headers=busy.headers) == 3
    assert passed(client, "/api/items/", 11, REMOTE_ADDR="192.0.2.1") == 10
    for arguments in (["--user", "nobody"], ["--ip", "1.2.3"], ["--user", "ada", "--rule", "x"]):
        with pytest.raises(CommandError):
            command("reset", *arguments)


def test_explain_gives_each_rules_reason_and_spends_nothing(admin_client, client, busy, rule):
    rule("1/day", name="off", mode="off", **API)
    rule("1/day", name="posts", methods=["POST"], scopes=["item.list"])
    rule("1/day", name="rest", exclude=["/api/items/"], **API)
    lines = command("explain", "get", "http://x/api/items.json", "--user", "ada").splitlines()
    assert lines[0].startswith("Refused by api, for another")
    assert [re.sub(r"(?<=refused for ).*", "N s", line) for line in lines[1:]] == [
        "Tier: pro (assigned to the tier)",
        "Address: 127.0.0.1 (none was given; this is where the client was last recorded)",
        "Route: item-list",
        "+ api: Its path /api/items/** matches.",
        "    3/day: 0 of 3 left, refused for N s",
        "+ trial: Its path /api/items/** matches. As a shadow rule it refuses nobody.",
        "    1/day: 0 of 1 left, refused for N s",
        "- login: None of its paths, views or scopes match.",
        "- off: It is off.",
        "- posts: It is only for POST.",
        "- rest: It excludes /api/items/.",
    ]
    for _ in range(2):
        page = admin_client.get(f"{DASHBOARD}explain/?path=/api/items/&address=192.0.2.1").text
        assert "<h2>Admitted.</h2>" in page
        assert "9 of 10 used" in page
    assert "There is no user" in admin_client.get(f"{DASHBOARD}explain/?path=/&user=zed").text


def test_a_shadow_rules_page_shows_whom_it_would_block_and_enforces_it(admin_client, client, busy):
    trial = Rule.objects.get(name="trial")
    page = admin_client.get(f"/admin/ratelimit_app/rule/{trial.pk}/change/")
    clients = page.context["figures"].most_shadowed["clients"]
    assert [(record.who, record.count) for record in clients] == [("192.0.2.1", 8), ("ada", 4)]
    assert "Enforce this rule" in page.text
    admin_client.post(
        "/admin/ratelimit_app/rule/", {"action": "enforce", "_selected_action": trial.pk}
    )
    assert passed(client, "/api/items/", 3, REMOTE_ADDR="192.0.2.2") == 1


def test_a_rules_history_has_old_and_new_values_from_every_source(admin_client, rule):
    rule("1/hour", paths=["/page/"])
    row = Rule.objects.get()
    form = rule_form({"id": row.limits.get().pk, "rate": "2/hour"}) | {"limits-INITIAL_FORMS": 1}
    admin_client.post(f"/admin/ratelimit_app/rule/{row.pk}/change/", form)
    rule("3/hour", paths=["/page/"])
    command("disable", "api")
    changes = admin_client.get(f"/admin/ratelimit_app/rule/{row.pk}/history/").context["changes"]
    assert [
        (str(who), re.findall(r"([+-]) .*?(\d/hour|off|enforce)", text))
        for _, who, text, _ in changes
    ] == [
        ("ratelimit disable", [("-", "enforce"), ("+", "off")]),
        ("ratelimit import", [("-", "2/hour"), ("+", "3/hour")]),
        ("admin", [("-", "1/hour"), ("+", "2/hour")]),
        ("ratelimit import", [("+", "1/hour")]),
    ]


def test_under_a_flood_totals_stay_exact_and_records_bounded(admin_client, client, rule, member):
    rule("0/hour", paths=["/page/", "/api/**"])
    customer = member("ada").headers
    for n in range(700):
        client.get("/page/", REMOTE_ADDR=f"10.0.{n // 256}.{n % 256}" if n % 7 else "10.9.9.9")
    client.get("/api/items/", headers=customer)
    figures = admin_client.get(DASHBOARD).context["figures"]
    assert (figures.total["blocked"], figures.most_blocked["is_approximate"]) == (701, True)
    assert (figures.most_blocked["clients"][0].who, Record.objects.count()) == ("10.9.9.9", 30)
    assert Record.objects.filter(who="ada").exists()


def test_records_are_merged_and_then_pruned_with_the_history(client, busy):
    runtime.catch_up()
    passed(client, "/api/items/", 4, headers=busy.headers)
    runtime.catch_up()
    totals.roll_up(30, time.time() + 3 * 86_400)
    assert [r.count for r in Record.objects.filter(event="blocked", who="ada")] == [6]
    totals.roll_up(30, time.time() + 32 * 86_400)
    assert not Record.objects.exists()


def test_an_ipv6_client_is_found_by_its_network(admin_client, client, busy):
    guess = {"data": {"username": "ada", "password": "x"}, "REMOTE_ADDR": "2001:db8:5::1"}
    assert passed(client, "/login/", 2, method="post", **guess) == 1
    for search in ("2001:db8:5::/64 + ada", "2001:DB8:5::9"):
        assert "Locked out for another" in find(admin_client, search).text
    command("reset", "--ip", "2001:db8:5::/64")
    assert passed(client, "/login/", 1, method="post", **guess) == 1


def test_a_rule_that_has_gone_is_no_longer_shown_as_refusing(admin_client, busy):
    Rule.objects.filter(name="api").update(name="renamed")
    assert {each.rule for each in find(admin_client, "ada").context["standings"]} == {
        "renamed",
        "trial",
    }


def test_our_assets_carry_the_sites_nonce():
    assets = render_to_string("admin/ratelimit_app/assets.html", {"csp_nonce": "n", "script": "s"})
    assert assets.count('nonce="n"') == 2
