"""What people type works as meant, or is refused with the fix."""

from datetime import timedelta

import pytest
from django.utils import timezone

from ratelimit_app.models import AccessEntry, Rule, Tier
from tests.helpers import rule_form, without_middleware

pytestmark = pytest.mark.django_db
ADMIN = "/admin/ratelimit_app/"
ENTRIES = f"{ADMIN}accessentry/"


@pytest.fixture
def save_rule(admin_client):
    def save(**fields):
        form = rule_form({"rate": "5/hour"}, **fields)
        return admin_client.post(f"{ADMIN}rule/add/", form, follow=True).text

    return save


@pytest.fixture
def deny(admin_client):
    def save(addresses, **fields):
        form = {"action": "deny", "addresses": addresses, **fields}
        return admin_client.post(f"{ENTRIES}add/", form, follow=True).text

    return save


@pytest.mark.parametrize(
    "typed",
    [
        "/page/; /async/",
        "page/, async/",
        "/page/,/async/",
        "/page/ /async/",
        "/page/\uff0c/async/",
        "page/、async/\uff1b",
        '["/page/", "/async/"]',
        "'/page/',\r\n'/async/',\r\n",
        "“/page/” “/async/”",
    ],
)
def test_lists_of_paths(save_rule, typed):
    save_rule(paths=typed)
    assert Rule.objects.get().paths == ["/page/", "/async/"]


@pytest.mark.parametrize(
    ("typed", "fix"),
    [
        ("/api/items/:item-id", "/api/items/*"),
        ("/api/items/7/", "/api/items/*/"),
        ("/users/:id/", "/users/*/"),
        ("/users/ID/**", "/users/*/**"),
        ("host:8000/page/", "/page/"),
        ("example.com/users/:id/", "/users/*/"),
        ("/page/\n/asnyc/", "/async/"),
        ("/apii/**", "/api/**"),
        ("*", "/**"),
        ("/api/*", "/api/**"),
        ("/api/", "/api/**"),
        ("/admin", "/admin/**"),
        ("GET /page/", ""),
        ("/api/items/ POST", ""),
        ("/xmlrpc.php", ""),
    ],
)
def test_a_doubtful_path_is_saved_only_on_confirmation(admin_client, typed, fix):
    form = rule_form({"rate": "5/hour"}, paths=typed, despite_path="/another/")
    (doubt,) = admin_client.post(f"{ADMIN}rule/add/", form).context["mistakes"]
    assert (doubt.fix, Rule.objects.exists()) == (fix, False)
    assert ("under “Methods”" in doubt.reason) == (" " in typed)
    admin_client.post(f"{ADMIN}rule/add/", form | {"despite_path": doubt.path})
    again = admin_client.post(f"{ADMIN}rule/{Rule.objects.get().pk}/change/", form | {"cost": 2})
    assert again.status_code == 302


@pytest.mark.parametrize(
    "typed",
    ["/**", "/api/**", "/api/items/export/", "/api/items/*", "/de/shop/", "/users/*/", "/*/echo/"],
)
def test_a_path_of_the_sites_own_needs_no_confirmation(save_rule, typed):
    assert "In rule" not in save_rule(paths=typed)
    assert Rule.objects.exists()


@pytest.mark.parametrize(
    "typed", ["100/minute, 1000/day", "100/minute and 1,000/day", "100/minute 1000/day"]
)
def test_two_rates_in_one_row(admin_client, typed):
    page = admin_client.post(f"{ADMIN}rule/add/", rule_form({"rate": typed}))
    assert "a row of its own: 100/minute in one, and 1" in page.text


@pytest.mark.parametrize("typed", ["100/year", "100 per year", "100/1y"])
def test_a_year(admin_client, typed):
    admin_client.post(f"{ADMIN}rule/add/", rule_form({"rate": typed}))
    assert Rule.objects.get().limits.get().rate == "100/12 months"


@pytest.mark.parametrize(("typed", "saved"), [("GET/POST", ["GET", "POST"]), ("all", [])])
def test_methods(save_rule, typed, saved):
    save_rule(methods=typed)
    assert Rule.objects.get().methods == saved


@pytest.mark.parametrize("comma", "\uff0c、\uff1b")
def test_full_width_separators(save_rule, comma):
    lists = {"methods": ["GET", "PUT"], "key": ["ip", "route"], "lockout": ["1m", "5m"]}
    lists["only_with"] = [f"query:q = 你好{comma}世界", "query:page"]
    save_rule(**{name: comma.join(words) for name, words in lists.items()})
    assert Rule.objects.values(*lists).get() == lists


@pytest.mark.parametrize(
    ("typed", "fix"), [("/api/ecoh/", "/api/echo/"), ("/api/", "/api/**"), ("/nowhere/", "")]
)
def test_a_doubtful_exception(admin_client, typed, fix):
    form = rule_form({"rate": "5/hour"}, paths="/**", exclude=f"/robots.txt {typed}")
    (doubt,) = admin_client.post(f"{ADMIN}rule/add/", form).context["mistakes"]
    assert (doubt.field, doubt.path, doubt.fix) == ("exclude", typed, fix)


def test_names_that_differ_only_in_case(admin_client, save_rule, rule):
    save_rule(name="api")
    save_rule(name="API")
    for name in ("pro", "Pro"):
        admin_client.post(f"{ADMIN}tier/add/", {"name": name, "rank": 0})
    assert (Rule.objects.count(), Tier.objects.count()) == (1, 1)


def test_a_count_without_the_middleware_is_refused(save_rule, settings):
    without_middleware(settings)
    assert "this rule needs RateLimitMiddleware" in save_rule(count="404")
    assert not Rule.objects.exists()


@pytest.mark.parametrize(
    ("typed", "networks"),
    [
        ("198.51.100.0 255.255.255.0", ["198.51.100.0/24"]),
        ("198.51.100.7/24", ["198.51.100.0/24"]),
        ("5.5.5.5; FE80::1", ["5.5.5.5", "fe80::1"]),
        ("::ffff:6.6.6.0/120", ["6.6.6.0/24"]),
        ("5.5.5.6 ; added: 2024-01-01", ["5.5.5.6"]),
        ("5.5.5.6 ; 12:30:00 by the night shift", ["5.5.5.6"]),
    ],
)
def test_entries(deny, typed, networks):
    deny(typed)
    assert sorted(AccessEntry.objects.values_list("network", flat=True)) == networks


def test_a_slip_that_would_deny_a_quarter_of_all_addresses(deny):
    assert "would mean all of 192.0.0.0/2" in deny("203.0.113.7/2")
    assert not AccessEntry.objects.exists()


@pytest.mark.parametrize("typed", ["4 hours", "4h", "in 4 hours", "240 minutes"])
def test_durations(deny, typed):
    deny("5.5.5.5", length=typed)
    left = AccessEntry.objects.get().ends - timezone.now()
    assert timedelta(hours=3.9) < left <= timedelta(hours=4)


def test_an_end_that_has_passed_is_refused_with_the_zone(deny):
    page = deny("5.5.5.5", ends="2020-01-01T10:00")
    assert "This time has passed. Times are in Europe/Berlin" in page


def test_searches(admin_client, member, rule, deny):
    def search(text):
        return admin_client.post(f"{ADMIN}dashboard/client/", {"q": text}, follow=True)

    rule("5/hour", key=["ip", "field:username"], paths=["/login/"])
    header = member("Maria.Lopez").headers["Authorization"]
    for text in ("maria.lopez", header, header.removeprefix("Token ")):
        assert search(text).context["subject"].label == "Maria.Lopez"
    assert "No client, address or key matches" in search("marai").text
    deny("45.5.1.0/24\n45.5.2.0/24")
    found = admin_client.get(ENTRIES, {"q": "45.5.1.9"}).context["cl"].result_list
    assert [entry.network for entry in found] == ["45.5.1.0/24"]


@pytest.mark.parametrize(("typed", "fix"), [("1M", "“months”"), ("forever", "leave it empty")])
def test_durations_that_are_unclear(deny, typed, fix):
    assert fix in deny("5.5.5.5", length=typed)
    assert not AccessEntry.objects.exists()


def test_searches_by_name_and_beyond_ascii(admin_client, client, member, rule):
    def found(text):
        page = admin_client.post(f"{ADMIN}dashboard/client/", {"q": text}, follow=True)
        one = page.context.get("subject")
        return [one.label] if one else [subject.label for subject, _ in page.context["found"]]

    user = member("Émile")
    user.first_name, user.last_name = "Jean", "Öztürk"
    user.save()
    for text in ("émile", "ÉMILE", "e\u0301mil", "öztürk", "jean öztürk", "Öztürk, Jean"):
        assert found(text) == ["Émile"], text
    member("maria.lopez")
    rule("0/hour", key=["ip", "field:username"], paths=["/login/"])
    client.post("/login/", {"username": "maria"})
    assert found("maria") == ["maria", "maria.lopez"]
