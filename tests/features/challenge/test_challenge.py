"""Who is offered a challenge, and what a pass is worth."""

import pytest

from ratelimit_app.features.challenge.passes import LIFETIME
from ratelimit_app.models import Rule, Tier
from tests.features.challenge.browser import HTML, puzzle_in, solve
from tests.helpers import NO, OK, command, rule_form


@pytest.fixture
def crowded(rule, visit):
    """The shared rate is used up."""
    rows = {"tier": "anonymous", "rate": "1/hour"}, {"tier": "verified-browser", "rate": "3/hour"}
    rule(*rows, name="crowds", key=["global"], challenge=True)
    assert visit().status_code == OK


def test_each_page_has_its_own_puzzle_and_the_true_wait_and_is_not_stored(crowded, visit):
    pages = [visit() for _ in range(3)]
    assert len({puzzle_in(page)["puzzle"] for page in pages}) == 3
    for page in pages:
        assert (page.status_code, page["Retry-After"]) == (NO, "3600")
        assert page["Cache-Control"] == "no-store, private"
        assert "try again in 60 minutes" in page.text


def test_those_who_share_a_pass_share_its_counter_and_get_no_second_challenge(crowded, visit):
    held, other = solve(visit()), solve(visit())
    pages = [visit(f"203.0.113.{number}", held) for number in range(4)]
    assert [page.status_code for page in pages] == [OK, OK, OK, NO]
    assert (pages[-1]["Retry-After"], puzzle_in(pages[-1])) == ("1200", {})
    assert visit(held=other).status_code == OK


def test_a_pass_that_is_changed_in_any_way_is_none(crowded, visit):
    issued, own, signature, answer = solve(visit()).split(".")
    for parts in (
        (int(issued) + 1, own, signature, answer),
        (f"0{issued}", own, signature, answer),
        (issued, "0" * 16, signature, answer),
        (issued, own, "0" * 32, answer),
        (issued, own, signature, int(answer) + 1),
        (issued, own, signature, f"0{answer}"),
        (issued, own, signature),
        ("9" * 5000,),
    ):
        assert puzzle_in(visit(held=".".join(map(str, parts))))


def test_a_pass_lasts_a_week(crowded, visit, clock):
    held = solve(visit())
    clock.sleep(LIFETIME - 2)
    assert [visit().status_code, visit(held=held).status_code] == [OK, OK]
    clock.sleep(2)
    assert puzzle_in(visit(held=held))


def test_only_a_get_of_a_page_is_challenged_but_a_pass_serves_every_request(crowded, visit, client):
    assert visit(Accept="application/json").json()["retry_after"] == 3600
    assert puzzle_in(visit(method="post")) == {}
    assert client.head("/page/", headers=HTML).status_code == NO
    assert visit(**{"HX-Request": "true"}).text.startswith("Too many requests. Please try")
    held = solve(visit())
    assert visit(held=held, method="post").status_code == OK
    assert visit(held=held, Accept="application/json").status_code == OK


def test_no_challenge_if_another_rule_refuses_too_and_that_rule_ignores_passes(
    crowded, visit, rule
):
    held = solve(visit())
    rule("1/hour", name="plain", key=["ip"])
    assert [visit(held=held).status_code for _ in range(2)] == [OK, NO]
    assert puzzle_in(visit()) == {}
    assert puzzle_in(visit("203.0.113.9"))


def test_no_challenge_if_a_pass_admits_nothing(rule, visit):
    rule("0/hour", {"tier": "verified-browser", "rate": "0/hour"}, challenge=True)
    assert puzzle_in(visit()) == {}


def test_a_user_is_not_challenged_and_does_not_use_a_pass(rule, client, member):
    rule("1/hour", {"tier": "verified-browser", "rate": "9/hour"}, challenge=True)
    client.get("/page/")
    client.cookies["ratelimit_pass"] = solve(client.get("/page/", headers=HTML))
    client.force_login(member("ada"))
    pages = [client.get("/page/", headers=HTML) for _ in range(2)]
    assert ([page.status_code for page in pages], puzzle_in(pages[1])) == ([OK, NO], {})


def test_a_sites_own_tier_of_that_name_keeps_its_rows(rule, client, member):
    Tier.objects.create(name="verified-browser")
    rule("1/hour", {"tier": "verified-browser", "rate": "2/hour"})
    client.force_login(member("ada", "verified-browser"))
    assert [client.get("/page/").status_code for _ in range(3)] == [OK, OK, NO]


@pytest.mark.parametrize("own", ["<html><BODY>Ours</BODY></html>", "Ours"])
def test_a_sites_own_page_gets_the_challenge(crowded, visit, settings, tmp_path, own):
    (tmp_path / "ratelimit_app").mkdir()
    (tmp_path / "ratelimit_app/429.html").write_text(own)
    settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]
    page = visit()
    assert ("Ours" in page.text, page.text.count("<dialog")) == (True, 1)
    assert visit(held=solve(page)).status_code == OK


def test_it_is_translated_and_loads_nothing_from_another_host(crowded, visit, settings):
    settings.LANGUAGES, settings.USE_THOUSAND_SEPARATOR = [("de", "German")], True
    settings.STATIC_URL = "https://cdn.example/static/"
    page = visit(**{"Accept-Language": "de"})
    assert ("Ihr Browser wird geprüft" in page.text, "cdn.example" in page.text) == (True, False)
    assert puzzle_in(page)["lifetime"] == "604800"


def test_the_dashboard_and_explain_tell_of_it(crowded, visit, admin_client):
    visit(Accept="application/json")
    visit()
    visit(held=solve(visit()))
    page = admin_client.get("/admin/ratelimit_app/dashboard/").text
    assert ("<b>2</b> challenges sent" in page, "<b>1</b> served with a" in page) == (True, True)
    assert "A pass would lift this." in command("explain", "GET", "/page/")


@pytest.mark.parametrize(
    ("tier", "fields", "problem"),
    [
        ("verified-browser", {"challenge": "on"}, None),
        ("anonymous", {"challenge": "on"}, "Add a limit for the tier verified-browser"),
        ("verified-browser", {}, "Only a rule with a challenge has"),
    ],
)
def test_the_admin_saves_a_challenge_only_with_its_rows(admin_client, tier, fields, problem):
    form = rule_form({"tier": tier, "rate": "9/hour"}, **fields)
    page = admin_client.post("/admin/ratelimit_app/rule/add/", form)
    assert Rule.objects.exists() == (problem is None)
    assert problem is None or problem in page.text


def test_htmx_gets_a_sentence_unless_it_asks_for_json(rule, visit):
    rule("1/minute")
    htmx = {"HX-Request": "true", "Accept": "*/*"}
    visit()
    assert visit(**htmx).text == "Too many requests. Please try again in 60 seconds."
    assert visit(**htmx | {"Accept": "application/json"}).json()["retry_after"] == 60
