"""The client page's facts and resets, Explain's doubts, and the figures behind the dashboard."""

import re
import time

import pytest
from django.core.cache import cache
from django.core.management import CommandError
from django.http import HttpResponse
from django.urls import path

from ratelimit_app import api
from ratelimit_app.features.history import records
from ratelimit_app.models import AccessEntry, Record, Rule
from ratelimit_app.process import runtime
from tests.helpers import NO, OK, act, command, find, passed, statuses
from tests.site import urls

pytestmark = pytest.mark.usefixtures("each_store")
ADMIN = "/admin/ratelimit_app/"
FAR = {"REMOTE_ADDR": "192.0.2.6"}


def facts(page):
    section = page.text.split('id="rl-facts">')[1].split("</section>")[0]
    return " ".join(re.sub("<[^>]+>", "", section).split())


def verdict(*arguments):
    return command("explain", *arguments).splitlines()[0]


@pytest.fixture
def ada(client, member, settings):
    def priced(request):
        api.charge(request, int(request.GET["n"]), unit="tokens")
        return HttpResponse()

    routes = [*urls.urlpatterns, path("priced/", priced, name="priced")]
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": routes})
    client.force_login(user := member("ada"))
    return user


def test_a_customer_whose_calls_cost_more_than_is_left(admin_client, client, rule, ada):
    rule("780/month", name="tokens", paths=["/priced/"], unit="tokens")
    assert client.get("/priced/?n=400").status_code == OK
    explained = ("GET", "/priced/", "--user", "ada")
    assert "refused if the view charges more than 380 tokens" in verdict(*explained)
    assert client.get("/priced/?n=400").status_code == NO
    assert verdict(*explained).startswith("It depends. If the view charges 400 tokens, as it last")
    page = find(admin_client, "ada")
    assert "by tokens: GET priced, from 127.0.0.1. It asked for 400 tokens. That ends in" in facts(
        page
    )
    assert 'class="rl-full"' in page.text
    assert "That has ended." in facts(act(admin_client, page, "reset"))
    assert [client.get(f"/priced/?n={n}").status_code for n in (400, 900)] == [OK, NO]
    assert "900 tokens. That is more than the limit ever" in facts(find(admin_client, "ada"))


def test_the_main_button_resets_only_what_refuses(admin_client, client, rule, ada):
    rule("2/minute", "9/month", paths=["/priced/"], lockout=["1h"])
    rule("900/month", name="tokens", paths=["/priced/"], unit="tokens")
    assert statuses(client, "/priced/?n=100", 3) == [OK, OK, NO]
    page = act(admin_client, find(admin_client, "ada"), "reset")
    left = client.get("/priced/?n=100")["RateLimit"]
    assert re.findall(r"r=(\d+)", left) == ["1", "6", "600"]
    act(admin_client, page, "reset", counter=re.search(r'value="(tokens [^"]+)"', page.text)[1])
    assert re.findall(r"r=(\d+)", client.get("/priced/?n=100")["RateLimit"]) == ["0", "5", "800"]


@pytest.mark.parametrize("each_store", ["redis"], indirect=True)
def test_resetting_the_day_leaves_earlier_days_in_the_month(admin_client, client, rule, ada, clock):
    while not 2 < time.gmtime(clock.time()).tm_mday < 25:
        clock.sleep(86400)
    rule("2/day", "9/month", paths=["/page/"])
    assert passed(client, "/page/", 3) == 2
    clock.sleep(86400)
    assert passed(client, "/page/", 3) == 2
    act(admin_client, find(admin_client, "ada"), "reset")
    cache.clear()
    assert re.findall(r"r=(\d+)", client.get("/page/")["RateLimit"]) == ["1", "6"]


def test_a_user_at_a_denied_address_is_told_why(admin_client, client, member):
    AccessEntry.objects.create(action="deny", network="192.0.2.0/24", note="a botnet")
    headers = member("bob").headers
    for where in ({}, FAR):
        client.get("/api/items/", headers=headers, **where)
    page = find(admin_client, "bob")
    assert "Gets 403 because of the entry “Deny 192.0.2.0/24”. (a botnet)" in facts(page)
    assert "Still denied by the entry “Deny 192.0.2.0/24”" in act(admin_client, page, "reset").text
    assert "Still denied" in command("reset", "--user", "bob")


def test_a_token_at_an_address_that_has_guessed(admin_client, client, rule, member):
    rule("2/hour", name="guessing", key=["ip"], count=["401"], only_with=["header:Authorization"])
    headers = member("bob").headers
    statuses(client, "/api/echo/", 2, headers={"Authorization": "Token x"}, **FAR)
    asked = ("GET", "/api/echo/", "--ip", FAR["REMOTE_ADDR"])
    assert verdict(*asked, "--user", "bob") == (
        "It depends. If it has header:Authorization: Refused by guessing, for another 30 min. "
        "Otherwise it is admitted."
    )
    header = f"Authorization: {headers['Authorization']}"
    assert verdict(*asked, "--header", header).startswith("Refused by guessing")
    assert "Tier: authenticated" in command("explain", "GET", "/api/echo/", "--header", header)


def test_a_login_that_is_locked_under_its_e_mail_address(client, rule, member):
    member("bob")
    rule("1/hour", key=["ip", "field:username"], count="failed_logins", paths=["/login/"])
    client.post("/login/", {"username": "Bob@example.com", "password": "x"})
    asked = ("POST", "/login/", "--user", "bob", "--ip", "127.0.0.1")
    assert verdict(*asked).startswith("It depends. If it signs in as bob@example.com: Refused")
    assert verdict(*asked, "--body", "username=bob") == "Admitted."


def test_a_deactivated_user_and_a_shadow_lockout(admin_client, client, rule, ada):
    rule("1/hour", paths=["/page/"], lockout=["1h"], mode="shadow")
    passed(client, "/page/", 3)
    page = find(admin_client, "ada").text
    assert ("If enforced, it would be locked out" in page, "Locked out" in page) == (True, False)
    assert f"/admin/auth/user/{ada.pk}/change/" in page
    ada.is_active = False
    ada.save()
    assert facts(find(admin_client, "ada")).startswith("This user is deactivated.")
    assert "Tier: anonymous" in command("explain", "GET", "/page/", "--user", "ada")
    told = verdict(
        "GET", "/api/items/", "--header", f"Authorization: {ada.headers['Authorization']}"
    )
    assert told.startswith("This user is deactivated.")
    assert told.endswith("rejects them.")


def test_a_deleted_user_who_is_found_by_name(admin_client, client, rule, ada):
    rule("1/hour", paths=["/page/"])
    passed(client, "/page/", 2)
    by_counter = f"{ADMIN}dashboard/client/?client=u{ada.pk}"
    assert "deleted" not in facts(admin_client.get(by_counter))
    ada.delete()
    for page in (find(admin_client, "ada"), admin_client.get(by_counter)):
        assert facts(page).startswith("This client has been deleted.")


def test_lifting_a_lockout_says_that_the_limit_still_refuses(admin_client, client, rule, ada):
    rule("1/hour", paths=["/page/"], lockout=["1m"])
    passed(client, "/page/", 2)
    page = find(admin_client, "ada")
    lock, limit = re.findall('name="counter" value="(.*?)"', page.text)
    assert "Still refused by api." in act(admin_client, page, "reset", counter=lock).text
    assert "Still refused" not in act(admin_client, page, "reset", counter=limit).text
    assert passed(client, "/page/", 1) == 1


@pytest.mark.parametrize("key", ["ip", "user"])
def test_a_path_that_django_redirects(client, rule, settings, key):
    settings.MIDDLEWARE = ["django.middleware.common.CommonMiddleware", *settings.MIDDLEWARE]
    rule("1/hour", key=[key], paths=["/page/"])
    passed(client, "/page/", 2)
    told = verdict("GET", "/page", "--ip", "127.0.0.1")
    assert told.startswith("Refused") == (client.get("/page").status_code == NO)
    assert "Django redirects this path" in told


def test_records_keep_addresses_and_methods_apart_within_bounds(client, rule, ada):
    rule("0/hour", paths=["/hook/"])
    sent = [("192.0.2.1", "get", 7), ("192.0.2.2", "get", 3), ("192.0.2.2", "post", 2)]
    for address, method, times in sent * 2:
        passed(client, "/hook/", times, method=method, REMOTE_ADDR=address)
    runtime.catch_up()

    def merged():
        Record.objects.update(start=0)
        return {
            (r.address, r.method.lower(), r.count)
            for r in records.merged(Record.objects.all(), 60, 0)
        }

    assert merged() == {(address, method, 2 * times) for address, method, times in sent}
    for n in range(50):
        client.get("/hook/", REMOTE_ADDR=f"198.51.100.{n}")
    runtime.catch_up()
    assert len(merged()) <= 6
    assert sum(count for *_, count in merged()) == 74


def test_show_all_is_a_ranking_and_the_event_filter_works_after_a_link(admin_client, client, rule):
    rule("0/hour", key=["ip"], paths=["/page/"])
    rule("0/hour", name="trial", key=["ip"], paths=["/page/"], mode="shadow")
    for n in range(1, 13):
        passed(client, "/page/", n, REMOTE_ADDR=f"192.0.2.{n}")

    def follow(page, text):
        link = re.search(rf'href="([^"]+)">(<b>\d+</b> )?{text}', page.text)[1].replace(
            "&amp;", "&"
        )
        return admin_client.get(link if link[0] == "/" else page.request["PATH_INFO"] + link)

    dashboard = admin_client.get(f"{ADMIN}dashboard/")
    ranking = follow(dashboard, "Show all<").context["top"]["clients"]
    assert [record.count for record in ranking] == list(range(12, 0, -1))
    filtered = follow(follow(dashboard, "blocked,"), "Would be blocked<")
    assert {record.rule for record in filtered.context["cl"].result_list} == {"trial"}


def test_each_months_export_has_its_own_name(admin_client):
    pages = (
        admin_client.get(f"{ADMIN}usage/", {"csv": 1, "period": p}) for p in ("current", "previous")
    )
    names = {re.search(r"usage-\d{4}-\d\d\.csv", page["Content-Disposition"])[0] for page in pages}
    assert len(names) == 2


def search(admin_client, text):
    return admin_client.post(f"{ADMIN}dashboard/client/", {"q": text}, follow=True)


def test_only_a_single_exact_match_opens_a_page(admin_client, client, rule, member):
    rule("1/hour", paths=["/api/**"])
    member("smith")
    joann = member("joann")
    joann.first_name, joann.last_name = "Jo", "Smith"
    joann.save()
    passed(client, "/api/items/", 2, headers=joann.headers)
    for text, labels in [("ann@example.com", ["joann"]), ("smith", ["smith", "joann"])]:
        page = search(admin_client, text)
        assert [each.label for each, _ in page.context["found"]] == labels
        assert [each.label for each in page.context["blocked"]] == ["joann"]
        assert "Jo Smith, joann@example.com" in page.text
        assert page.request["REQUEST_METHOD"] == "GET"
    member("ann")
    assert search(admin_client, "ann@example.com").context["subject"].label == "ann"
    assert "Jo Smith, joann@example.com" in search(admin_client, "JoAnn").text


def test_a_command_names_the_users_that_it_cannot_choose_between(member):
    member("Ann"), member("ANN")
    with pytest.raises(CommandError, match=r"Ann \(Ann@example.com\)"):
        command("reset", "--user", "ann")


@pytest.mark.parametrize("count", ["failed_logins", "requests"])
def test_a_login_refused_by_address_shows_under_its_name(
    admin_client, either_client, rule, member, count
):
    member("bob"), member("eve")
    rule("1/hour", name="by-address", key=["ip"], count=count, paths=["/login/"])
    names = ["nobody", "Bob", "eve@example.com", *(f"guess{n}" for n in range(40))]
    answers = [either_client.post("/login/", {"username": n, "password": "x"}) for n in names]
    assert [each.status_code for each in answers] == [OK] + [NO] * 42
    for name in ("bob", "eve"):
        assert re.search("by by-address: POST.* That ends in", facts(find(admin_client, name)))
    assert [row["total"] for row in find(admin_client, "127.0.0.1").context["totals"]] == [42]


def test_a_clients_blocks_are_its_own(admin_client, client, rule, member):
    rule("0/hour", paths=["/api/**"])
    pro = member("pro")
    for user, route, times in [(pro, "items", 3), (pro, "echo", 1), (member("prof"), "echo", 2)]:
        passed(client, f"/api/{route}/", times, headers=user.headers)
    page = find(admin_client, "pro")
    assert [(row["rule"], row["total"]) for row in page.context["totals"]] == [
        ("api", 3),
        ("api", 1),
    ]
    for query, names in [(page.context["query"], {"pro"}), ("user=0", set())]:
        listed = admin_client.get(f"{ADMIN}record/", {"of": query}).context["cl"].result_list
        assert {record.who for record in listed} == names


@pytest.mark.parametrize("mode", ["off", "shadow"])
def test_a_rule_that_is_not_enforced_refuses_nobody(admin_client, client, rule, ada, mode):
    rule("1/hour", paths=["/page/"], lockout=["30m"])
    assert passed(client, "/page/", 2) == 1
    Rule.objects.update(mode=mode)
    assert passed(client, "/page/", 1) == 1
    page = find(admin_client, "ada")
    assert facts(page).endswith("That has ended.")
    assert "Locked out" not in page.text.split("Recent blocks")[0]
    assert admin_client.get(f"{ADMIN}dashboard/").context["figures"].lockouts == []


@pytest.mark.parametrize("who", ["ada", "192.0.2.6"])
def test_the_page_says_when_a_ban_ends(admin_client, ada, who):
    page = act(admin_client, find(admin_client, who), "deny", seconds=3600)
    assert "Denied until 2" in facts(page)
    act(admin_client, page, "deny", seconds=0, note="for good")
    page = act(admin_client, page, "deny", seconds=3600, note="again")
    assert "Denied permanently." in facts(page)
    assert list(map(str, page.context["messages"])) == [
        f"{who} stays denied permanently, as it was already."
    ]


def test_a_shed_clients_page_says_when_the_overload_has_ended(admin_client, client, rule, ada):
    rule("0/hour", paths=["/page/"])
    client.get("/page/")
    runtime.catch_up()
    Record.objects.update(overload="queue", meters=[])
    assert facts(find(admin_client, "ada")).endswith("The site is overloaded.")
    Record.objects.update(at=time.time() - 60)
    assert facts(find(admin_client, "ada")).endswith("was overloaded. That has ended.")
