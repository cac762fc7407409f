import pytest
from django.contrib.auth import authenticate

from ratelimit_app.features.coverage.logins import seen_logins
from ratelimit_app.models import Alert, Marker, Record, Rule
from ratelimit_app.process import runtime
from tests.helpers import basic, command, passed, save_preset

pytestmark = [pytest.mark.django_db, pytest.mark.urls("tests.features.coverage.site")]
JSON = "application/json"
RULES = "/admin/ratelimit_app/rule/"


def seen():
    runtime.catch_up()
    return {route.path: route.fields for route in seen_logins()}


def test_a_failed_login_shows_its_route_and_field(either_client, each_store):
    either_client.post("/enter/", {"identity": "Ada", "password": "x"})
    either_client.post("/confirm/", {"password": "x"})
    body = {"account": {"name": "ada"}, "password": "x"}
    either_client.post("/teams/adas/session/", body, content_type=JSON)
    either_client.post("/api/tokens/", {"who": "ada", "password": "x"}, content_type=JSON)
    assert seen() == {
        "/enter/": ["identity"],
        "/teams/*/session/": ["account.name"],
        "/confirm/": [],
        "/api/tokens/": ["who"],
    }
    stored = Marker.objects.filter(name__startswith="login").values_list("value", flat=True)
    assert sorted(stored) == ["", "account.name", "identity", "who"]


def test_basic_credentials_and_code_outside_requests_are_no_logins(client):
    assert client.post("/api/orders/", {"a": 1}, headers=basic("ada", "x")).status_code == 401
    authenticate(username="ada", password="x")
    assert seen() == {}


def test_made_up_fields_do_not_pile_up(client):
    for number in range(10):
        client.post("/enter/", {f"decoy{number}": "ada", "identity": "ada", "password": "x"})
    assert len(seen()["/enter/"]) <= 3


def guess(client, times):
    form = {"identity": "ada", "password": "wrong"}
    return passed(client, "/enter/", times, method="post", data=form)


@pytest.mark.parametrize("changes", [{}, {"paths": "/enter/"}], ids=["missed", "wrong field"])
def test_one_click_covers_a_login_with_an_unknown_name(client, admin_client, each_store, changes):
    save_preset(admin_client, "login", **changes)
    client.post("/enter/", {"identity": "bob", "password": "x"}, REMOTE_ADDR="203.0.113.9")
    assert "Logins have failed at /enter/" in admin_client.get(RULES).text
    (alert,) = Alert.objects.filter(kind="login")
    assert "/enter/" in alert.text

    page = admin_client.post(f"{RULES}accept/", {"offer": "/enter/"}, follow=True)
    assert "Logins have failed" not in page.text
    assert guess(client, 60) == 5
    assert Rule.objects.filter(name="login-identity").get().key == ["ip", "field:identity"]


def test_a_site_without_login_rules_gets_no_alert(client):
    guess(client, 3)
    assert seen()
    assert not Alert.objects.exists()


def test_a_covered_login_names_its_accounts_and_is_not_shed(client, admin_client, member):
    member("dee")
    for name in ("login", "overload"):
        save_preset(admin_client, name)
    client.post("/enter/", {"identity": "bob", "password": "x"}, REMOTE_ADDR="203.0.113.9")
    admin_client.post(f"{RULES}accept/", {"offer": "/enter/"})
    assert "/enter/" in Rule.objects.get(name="overload").exclude

    def status(n):
        fields = {"identity": "dee", "password": "x"}
        return client.post("/enter/", fields, REMOTE_ADDR=f"10.0.{n}.1").status_code

    assert [status(n) == 429 for n in range(32)] == [False] * 30 + [True] * 2
    command("reset", "--user", "dee")
    assert set(Record.objects.filter(event="blocked").values_list("username")) == {("dee",)}
    assert status(33) != 429
