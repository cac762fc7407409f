"""The login preset, on the login views of third-party packages."""

import tomllib

import pytest
from allauth.account.models import EmailAddress
from django.core.cache import cache
from django.test import Client
from django.urls import reverse

from ratelimit_app.admin.presets import PRESETS
from ratelimit_app.models import Rule
from tests.docs import block
from tests.helpers import NO, passed, save_preset

JSON = {"content_type": "application/json"}
HEADLESS = "/_allauth/app/v1/auth/login"
WAYS = [
    ("/accounts/login/", "login", "{}", {}),
    ("/accounts/login/", "login", "{}@example.com", {}),
    (HEADLESS, "username", "{}", JSON),
    (HEADLESS, "email", "{}@example.com", JSON),
    ("/auth/login/", "username", "{}", JSON),
    ("/auth/login/", "email", "{}@example.com", {}),
    ("/jwt/", "username", "{}", JSON),
    ("/ninja-jwt/token/pair", "username", "{}", JSON),
    ("/admin/login/", "username", "{}", {}),
]


@pytest.fixture(autouse=True)
def _site(on_redis, member):
    member("ada")


def is_checked(path, data, **options):
    return Client().post(path, {"password": "wrong", **data}, **options).status_code != NO


@pytest.mark.parametrize(("path", "field", "name", "options"), WAYS)
def test_each_account_gets_five_guesses_and_colleagues_do_not_count(
    admin_client, path, field, name, options
):
    save_preset(admin_client, "login")
    assert all(is_checked(path, {field: name.format(f"u{n}")}, **options) for n in range(8))
    unused = {"/accounts/login/": "username", "/auth/login/": "login"}.get(path, "other")
    unused = "username" if (path, field) == ("/auth/login/", "email") else unused
    guesses = [{field: name.format("ada"), unused: f"n{n}"} for n in range(8)]
    assert sum(is_checked(path, guess, **options) for guess in guesses) == 5
    assert admin_client.get("/admin/ratelimit_app/rule/").context["notices"] == []


@pytest.mark.parametrize(("path", "field", "name", "options"), WAYS[:7])
def test_the_owner_gets_in_from_a_known_browser(admin_client, path, field, name, options):
    save_preset(admin_client, "login")
    owner, account = Client(), {field: name.format("ada")}
    right = account | {"password": "right"}
    status = owner.post(path, right, **options).status_code
    owner.cookies.pop("sessionid", None)
    addresses = [{"REMOTE_ADDR": f"198.51.{n}.1", **options} for n in range(32)]
    checked = [is_checked(path, account, **each) for each in addresses]
    assert (sum(checked), is_checked(path, right, **options)) == (30, False)
    cache.delete_pattern("allauth*")  # It has a limit by account of its own.
    assert owner.post(path, right, **options).status_code == status < 400


def test_the_preset_covers_every_login(admin_client):
    save_preset(admin_client, "login")
    rest_auth = reverse("rest_login")  # Its releases differ in the last slash.
    paths = {rule.name: set(rule.paths) for rule in Rule.objects.exclude(key=["ip"])}
    for suffix in ("", "-login", "-email"):
        assert paths.pop(f"login-by-account{suffix}") == paths[f"login{suffix}"]
    assert paths == {
        "login": {"/admin/login/", rest_auth, "/jwt/", "/o/token/", HEADLESS}
        | {HEADLESS.replace("app", "browser"), "/ninja-jwt/token/pair"},
        "login-login": {"/accounts/login/"},
        "login-email": {rest_auth, HEADLESS, HEADLESS.replace("app", "browser")},
    }


def test_a_user_of_ninja_jwt_has_their_tier(client, rule, member):
    member("bob", "pro")
    rule({"tier": "anonymous", "rate": "1/hour"}, {"tier": "pro", "rate": "3/hour"})
    login = {"username": "bob", "password": "right"}
    token = client.post("/ninja-jwt/token/pair", login, **JSON).json()["access"]
    assert passed(client, "/ninja-jwt/me", 5, headers={"Authorization": f"Bearer {token}"}) == 3


def test_the_docs_show_the_presets_rules():
    documented = tomllib.loads(block("Password guessing", "toml", "abuse.md"))["rules"]
    made = {rule["name"]: rule for rule in PRESETS["login"]()}
    for rule in documented:
        for field in ("key", "count", "lockout", "methods", "known_browsers", "distinct"):
            assert rule.get(field) == made[rule["name"]].get(field)


def test_a_rule_with_the_wrong_field_is_flagged_at_once(admin_client, rule):
    rule("5/hour", paths=["/accounts/login/"], key=["field:username"], count="failed_logins")
    (notice,) = admin_client.get("/admin/ratelimit_app/rule/").context["notices"]
    assert "/accounts/login/ names the account in field:login" in notice


@pytest.mark.parametrize("rival", [None, "email", "username", "second address"])
def test_a_login_by_e_mail_clears_failures_unless_it_is_anothers_too(rule, member, rival):
    rule("3/hour", key=["ip", "field:login"], count="failed_logins")
    eve = member("eve")
    if rival == "second address":
        EmailAddress.objects.create(user=eve, email="ada@example.com")
    elif rival:
        setattr(eve, rival, "ADA@example.com")
        eve.set_password("hers")
        eve.save()
    guess = {"login": "ada@example.com"}
    assert all(is_checked("/accounts/login/", guess) for _ in range(2))
    assert Client().post("/accounts/login/", guess | {"password": "right"}).status_code == 302
    assert sum(is_checked("/accounts/login/", guess) for _ in range(4)) == (1 if rival else 3)


@pytest.mark.parametrize("algorithm", ["token_bucket", "sliding_log"])
def test_each_aliased_guess_is_charged(client, rule, clock, algorithm):
    row = {"rate": "5/hour", "algorithm": algorithm}
    rule(row, name="small", key=["ip"], count="failed_logins")
    rule(row | {"rate": "50/hour"}, name="big", key=["ip"], count="failed_logins", headers=True)
    query = "{" + " ".join(f'g{n}: login(password: "{n}")' for n in range(20)) + "}"
    response = client.post("/graphql/", {"query": query}, **JSON)
    assert (len(response.json()["data"]), response["X-RateLimit-Remaining"]) == (20, "30")

    wait = int(client.post("/graphql/", {"query": query}, **JSON)["Retry-After"])
    assert wait == (16 * 720 if algorithm == "token_bucket" else 3600)
    clock.sleep(wait - 2)
    assert client.post("/graphql/", {"query": query}, **JSON).status_code == NO
    clock.sleep(2)
    assert client.post("/graphql/", {"query": query}, **JSON).status_code != NO
