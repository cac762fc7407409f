"""API keys and OAuth applications, with no code from the site."""

import time
from datetime import timedelta
from importlib.util import find_spec

import pytest
import time_machine
from django.db import connection
from django.utils import timezone
from oauth2_provider.models import AccessToken, Application
from rest_framework_api_key.models import APIKey

from project.shop.models import Organisation, OrganisationKey
from ratelimit_app.api import Limiter
from ratelimit_app.models import Record, Tier
from ratelimit_app.process import runtime
from tests.helpers import (
    NO,
    OK,
    act,
    basic,
    command,
    find,
    keep_rules_for_threads,
    passed,
    save_preset,
    statuses,
    without_middleware,
)

OAUTH_VIEWS = ["/api/oauth/", "/api/oauth-unthrottled/", "/api/oauth-plain/"]
OAUTH_VIEWS += ["/api/ninja/oauth"] if find_spec("oauth2_provider.contrib.ninja") else []


@pytest.fixture(autouse=True)
def _plans(on_redis, rule):
    Tier.objects.create(name="pro")
    rows = {"tier": "anonymous", "rate": "2/hour"}, "3/hour", {"tier": "pro", "rate": "5/hour"}
    rule(*rows, paths=["/api/**"])


def key_headers(name, **fields):
    return {"Authorization": f"Api-Key {APIKey.objects.create_key(name=name, **fields)[1]}"}


def token_headers(client, name):
    """A new token, got as a program gets it."""
    Application.objects.get_or_create(
        name=name,
        client_id=name,
        client_type="confidential",
        authorization_grant_type="client-credentials",
        defaults={"client_secret": "secret"},
    )
    grant = {"grant_type": "client_credentials"}
    token = client.post("/o/token/", grant, headers=basic(name, "secret")).json()["access_token"]
    return {"Authorization": f"Bearer {token}"}


@pytest.mark.parametrize("path", ["/api/key/", "/api/key-unthrottled/", "/api/items/"])
def test_each_key_has_its_own_counter_and_tier(either_client, admin_client, path):
    keys = [key_headers(name) for name in ("Gold", "Plain")]
    act(admin_client, find(admin_client, "gold"), "tier", assigned="pro")
    assert [passed(either_client, path, 7, headers=each) for each in keys] == [5, 3]
    assert passed(either_client, "/api/items/", 7) == 2


def test_the_throttle_alone_knows_keys(client, settings):
    without_middleware(settings)
    assert [passed(client, "/api/key/", 5, headers=key_headers(n)) for n in "ab"] == [3, 3]


def test_a_key_model_a_parser_and_a_header_of_the_sites_own(client, settings):
    acme = Organisation.objects.create(name="Acme")
    for name in "ab":
        key = OrganisationKey.objects.create_key(name=name, organisation=acme)[1]
        bearer = {"Authorization": f"Bearer {key}"}
        assert statuses(client, "/api/bearer-key/", 4, headers=bearer) == [OK, OK, OK, NO]
    settings.API_KEY_CUSTOM_HEADER = "HTTP_X_KEY"
    key = APIKey.objects.create_key(name="c")[1]
    assert statuses(client, "/api/key/", 4, headers={"X-Key": key}) == [OK, OK, OK, NO]


@pytest.mark.parametrize("path", ["/api/key/", "/api/items/"])
def test_a_key_that_is_not_valid_pays_as_anonymous(client, path):
    real = key_headers("real")
    prefix = APIKey.objects.get().prefix
    bad = [
        {"Authorization": f"Api-Key {prefix}.guess"},
        key_headers("revoked", revoked=True),
        key_headers("expired", expiry_date=timezone.now() - timedelta(days=1)),
        {"Authorization": "Api-Key \0"},
    ]
    client.raise_request_exception = False
    assert [passed(client, path, 1, headers=each) for each in bad] == [1, 1, 0, 0]
    assert passed(client, path, 5, headers=real) == 3


@pytest.mark.parametrize("path", OAUTH_VIEWS)
def test_an_applications_tokens_share_its_counter_and_tier(client, admin_client, path):
    first, second, other = (token_headers(client, name) for name in ("gold", "gold", "plain"))
    act(admin_client, find(admin_client, "gold"), "tier", assigned="pro")
    made_up = {"Authorization": "Bearer made-up"}
    assert passed(client, path, 4, headers=made_up) == 2
    assert statuses(client, path, 3, headers=first) == [OK] * 3
    assert [passed(client, path, 4, headers=each) for each in (second, other)] == [2, 3]


@pytest.mark.parametrize("path", OAUTH_VIEWS)
def test_a_users_token_counts_as_the_user(client, member, path):
    ada, headers = member("ada", "pro"), token_headers(client, "app")
    AccessToken.objects.update(user=ada)
    assert passed(client, path, 3, headers=headers) == 3
    assert passed(client, "/api/items/", 3, headers=ada.headers) == 2


def test_verifying_a_token_leaves_the_body_to_the_view(client):
    headers = token_headers(client, "app")
    response = client.post("/api/oauth-plain/", "{}", "application/json", headers=headers)
    assert (response.content, response["X-RateLimit-Limit"]) == (b"{}", "3")


@pytest.mark.parametrize("path", ["/api/key/", "/api/oauth-plain/"])
@pytest.mark.parametrize("way", ["signals", "bulk update"])
def test_a_repeat_caller_costs_no_sql_and_a_revoked_one_is_noticed(
    client, path, way, django_capture_on_commit_callbacks
):
    headers = key_headers("k") if "key" in path else token_headers(client, "app")
    client.get(path, headers=headers)
    keep_rules_for_threads()
    queries = []
    with connection.execute_wrapper(lambda run, *args: queries.append(args[0]) or run(*args)):
        assert client.get(path, headers=headers)["X-RateLimit-Limit"] == "3"
    assert len(queries) == 1  # The view's own.

    if way == "signals":
        with django_capture_on_commit_callbacks(execute=True):
            for key in APIKey.objects.all():
                key.revoked = True
                key.save()
            for token in AccessToken.objects.all():
                token.revoke()
        runtime.current().refresh()
    else:
        APIKey.objects.update(revoked=True)
        AccessToken.objects.update(expires=timezone.now())
        assert client.get(path, headers=headers)["X-RateLimit-Limit"] == "3"
    with time_machine.travel(time.time() + (0.1 if way == "signals" else 60)):
        assert client.get(path, headers=headers)["X-RateLimit-Limit"] == "2"


def test_support_finds_frees_and_denies_a_key_and_never_sees_its_secret(client, admin_client):
    headers, key = key_headers("Warehouse"), APIKey.objects.get()
    secret = headers["Authorization"].split()[1]
    assert passed(client, "/api/key/", 4, headers=headers) == 3
    for text in ("warehouse", key.prefix, f"api_key:{key.prefix}", secret):
        page = find(admin_client, text)
        assert page.context["subject"].row == key
    assert "3 of 3 used" in page.text
    shown = f"{page.text} {list(Record.objects.values())}"
    assert secret.partition(".")[2] not in shown
    assert key.hashed_key[-20:] not in shown

    client_id = f"api_key:{key.prefix}"
    assert command("explain", "GET", "/api/key/", "--client", client_id).startswith("Refused")
    command("reset", "--client", client_id)
    assert Limiter(rule="api").spend(key).remaining == 2
    assert passed(client, "/api/key/", 4, headers=headers) == 2
    act(admin_client, page, "deny", seconds=0)
    assert client.get("/api/key/", headers=headers).json()["detail"] == "Access is denied."


@pytest.mark.parametrize("header", ["Authorization", "X-Key"])
def test_the_preset_stops_key_guessing(client, admin_client, rule, settings, header):
    if header == "X-Key":
        settings.API_KEY_CUSTOM_HEADER = "HTTP_X_KEY"
    rule("1/hour", mode="off")
    save_preset(admin_client, "login")
    tokens = [{"Authorization": f"Bearer x{n}"} for n in range(5)]
    assert all(passed(client, "/api/oauth-plain/", 1, headers=each) for each in tokens)
    expected = 25 if header == "Authorization" else 30
    keys = [{header: f"Api-Key guess{n}"} for n in range(40)]
    assert sum(passed(client, "/api/key/", 1, headers=each) for each in keys) == expected


def test_an_applications_owner_is_another_client(client, admin_client, member):
    headers, owner = token_headers(client, "app"), member("owner")
    Application.objects.update(user=owner)
    assert [
        passed(client, "/api/oauth/", 2, headers=headers),
        passed(client, "/api/items/", 1, headers=owner.headers),
    ] == [2, 1]
    assert Limiter(rule="api").peek(Application.objects.get()).remaining == 1
    Limiter(rule="api").spend(Application.objects.get())
    assert "Reset 1 counter." in act(admin_client, find(admin_client, "app"), "reset").text
    assert [
        Limiter(rule="api").peek(key).remaining for key in (Application.objects.get(), owner)
    ] == [3, 2]


def test_the_preset_stops_secret_guessing(client, admin_client):
    save_preset(admin_client, "login")
    guess = {"grant_type": "client_credentials", "client_id": "a", "client_secret": "guess"}
    assert passed(client, "/o/token/", 35, method="post", data=guess) == 30


def test_pages_say_whose_a_key_is_and_that_it_is_dead(admin_client, client, rule):
    rule("9/hour", {"tier": "anonymous", "rate": "0/hour"}, paths=["/api/**"])
    keys = [APIKey.objects.create_key(name="deploy") for _ in range(2)]
    (key, secret), its_id = keys[0], f"api_key:{keys[0][0].prefix}"
    explain = ("explain", "GET", "/api/key/", "--ip", "192.0.2.1")
    for how in (["--client", its_id], ["--header", f"Authorization: Api-Key {secret}"]):
        assert command(*explain, *how).startswith("Admitted.")
    key.revoked = True
    key.save()
    for how in (["--client", its_id], ["--header", f"Authorization: Api-Key {secret}"]):
        assert command(*explain, *how).startswith(
            "This key is revoked. So the request counts as anonymous. Refused by api"
        )
    assert "This key is revoked." in find(admin_client, secret).text
    assert "This key is revoked." not in find(admin_client, secret + "x").text
    assert (
        client.get("/api/key/", headers={"Authorization": f"Api-Key {secret}"}).status_code == 429
    )
    assert find(admin_client, "deploy").text.count("This key is revoked.") == 1
    assert "This key is revoked." in find(admin_client, its_id).text
    key.delete()
    page = admin_client.get(
        "/admin/ratelimit_app/dashboard/client/", {"id": its_id, "client": "#a"}
    )
    assert "This client has been deleted" in page.text


def test_a_key_at_an_address_that_is_blocked_for_guessing(client, rule):
    rule("1/hour", key=["ip"], count=["401"], only_with=["header:Authorization"])
    key, _ = APIKey.objects.create_key(name="deploy")
    client.get("/api/key/", headers={"Authorization": "Api-Key a.b"})
    told = command("explain", "GET", "/api/key/", "--client", f"api_key:{key.prefix}")
    assert told.startswith("Refused by api")
