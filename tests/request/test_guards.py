"""Counting statuses, lockouts, presets, and what risk systems hear."""

import logging

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from ratelimit_app import signals
from ratelimit_app.models import Rule, Tier
from ratelimit_app.rules.rulefile import RuleFileError
from ratelimit_app.testing import Limits
from tests.helpers import (
    NO,
    OK,
    basic,
    passed,
    save_preset,
    stats,
    statuses,
    without_middleware,
)

pytestmark = pytest.mark.usefixtures("each_store")


@pytest.mark.parametrize("covering", [{"paths": ["/**"]}, {"views": ["echo"]}])
def test_token_guessing_is_stopped_before_authentication(either_client, rule, member, covering):
    right = member("ada").headers
    rule("2/hour", name="guessing", key=["ip"], count=["401"], **covering)
    rule("99/hour")
    assert statuses(either_client, "/api/echo/", 4, headers=right) == [OK] * 4
    wrong = {"Authorization": "Token x"}
    assert statuses(either_client, "/api/echo/", 3, headers=wrong) == [401, 401, NO]
    assert statuses(either_client, "/api/echo/", 1, headers=right) == [NO]


def test_basic_guesses_that_drf_answers_with_403_count_as_401(client, rule, member):
    member("ada")
    rule("2/hour", key=["ip"], count=[401])
    assert statuses(client, "/api/defaults/", 3) + statuses(client, "/status/403/", 3) == [403] * 6
    assert statuses(client, "/api/defaults/", 3, headers=basic("ada", "x")) == [403, 403, NO]


def test_a_guess_counts_even_when_another_rule_replaces_its_answer(client, rule, member):
    rule("2/hour", name="guessing", key=["ip"], count=["401"])
    rule({"tier": "anonymous", "rate": "0/hour"})
    assert statuses(client, "/api/echo/", 2, headers={"Authorization": "Token x"}) == [NO, NO]
    assert client.get("/api/echo/", headers=member("ada").headers).status_code == NO


@pytest.mark.parametrize("key", ["ip", "user"])
def test_scanners(client, rule, key):
    rule("2/hour", key=[key], count="404", headers=True)
    assert statuses(client, "/page", 5, follow=True) == [OK] * 5
    responses = [client.get("/wp-login.php") for _ in range(3)]
    assert [(r.status_code, r["X-RateLimit-Remaining"]) for r in responses] == [
        (404, "1"),
        (404, "0"),
        (NO, "0"),
    ]
    assert client.get("/page/").status_code == NO


def test_one_success_an_hour_and_our_own_refusals_never_count(client, rule):
    rule("1/hour", count=["2XX"])
    rule("1/hour", name="errors", count=["429"])
    assert [client.get(f"/status/{n}/").status_code for n in (400, 400, 201, 200)] == [
        400,
        400,
        201,
        NO,
    ]
    assert client.get("/page/").json()["violated-policies"] == ["api"]


@pytest.mark.parametrize("path", ["/page/", "/api/items/"])
def test_counting_5xx_is_a_circuit_breaker(client, rule, path):
    client.raise_request_exception = False
    with Limits() as limits:
        rule("2/minute", key=["global"], count=["5xx"])
        assert statuses(client, "/broken/", 3) == [500, 500, 503]
        assert (client.get(path).status_code, client.get(path)["Retry-After"]) == (503, "30")
        limits.advance(30)
        assert statuses(client, path, 3) == [OK] * 3


def test_a_shadow_rule_can_count_statuses(client, rule):
    rule("2/hour", key=["ip"], count=["404"], mode="shadow", lockout=["1h"])
    assert statuses(client, "/nowhere/", 4) == [404] * 4
    assert stats() == {"api": (2, 0, 2)}


def test_counting_is_refused_without_the_middleware(rule, settings):
    without_middleware(settings)
    with pytest.raises(RuleFileError, match="needs RateLimitMiddleware"):
        rule("1/hour", count=["401"])


@pytest.fixture
def heard():
    blocks = []

    def receiver(block, request, **kwargs):
        blocks.append(block)
        Group.objects.create(name=str(len(blocks)))
        raise RuntimeError

    for signal in (signals.request_blocked, signals.client_locked_out):
        signal.connect(receiver)
    yield blocks
    for signal in (signals.request_blocked, signals.client_locked_out):
        signal.disconnect(receiver)


@pytest.mark.parametrize("alone", [False, True])
def test_signals_are_sent_outside_the_requests_transaction(
    client, rule, member, settings, heard, monkeypatch, alone
):
    if alone:
        without_middleware(settings)
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    rule("1/minute", lockout=["1h"])
    responses = [client.get("/api/items/", headers=h) for h in [member("ada").headers] * 3]
    assert [response.get("Retry-After") for response in responses] == [None, "3600", "3600"]
    assert [(b.event, b.rule, b.who, b.route) for b in heard] == [
        (event, "api", "ada", "item-list") for event in ("blocked", "locked_out", "blocked")
    ]
    assert Group.objects.count() == 3
    assert stats() == {"api": (1, 2, 0)}


@pytest.mark.parametrize("path", ["/page/", "/api/items/"])
def test_a_flood_yields_few_log_lines(either_client, rule, heard, caplog, path):
    rule("0/hour", key=["query:key"])
    for n in range(100):
        either_client.get(path, {"key": f"secret-{n}\n"})
    assert len(heard) == 100
    assert 60 <= len([r for r in caplog.records if r.levelno >= logging.WARNING]) <= 61
    assert "secret" not in caplog.text
    assert caplog.records[0].ratelimit["who"].startswith("query:key #")


def test_a_username_cannot_forge_a_log_line(client, rule, caplog):
    rule("0/hour", key=["field:email"])
    client.post("/hook/", {"email": "a\nERROR b\0" + "c" * 9999})
    assert len(caplog.text.splitlines()) == 1
    assert len(caplog.text) < 400


def test_the_login_preset_is_saved_whole_and_a_stranger_cannot_turn_it_on_an_account(
    admin_client, client, member
):
    member("ada")
    save_preset(admin_client, "login")
    logins = ["/admin/login/", "/login/", "/api/token/", "/api/jwt/", "/staff/login/"]
    assert {rule.name: rule.paths for rule in Rule.objects.all()} == {
        "login": logins,
        "login-by-account": logins,
        "login-by-address": logins,
        "token-guessing": ["/**"],
    }

    def admitted(name, times, **options):
        data = {"username": name, "password": "x"}
        return passed(client, "/api/token/", times, method="post", data=data, **options)

    assert [admitted("ada", 9), admitted("ada", 1, REMOTE_ADDR="192.0.2.1")] == [5, 1]
    assert sum(admitted(f"user{n}", 1) for n in range(50)) == 45


@pytest.mark.parametrize(("preset", "rows"), [("api", 6), ("scanners", 1)])
def test_the_other_presets_save_as_they_are(admin_client, preset, rows):
    Tier.objects.create(name="pro")
    save_preset(admin_client, preset)
    assert Rule.objects.get(name=preset).limits.count() == rows


def test_the_presets_other_rules_follow_the_first_and_replace_nothing(admin_client, rule):
    rule("7/hour", name="token-guessing")
    save_preset(admin_client, "login", mode="shadow", paths="/hook/")
    by_address = Rule.objects.get(name="login-by-address")
    assert (by_address.mode, by_address.paths[-1]) == ("shadow", "/hook/")
    assert Rule.objects.get(name="token-guessing").limits.get().rate == "7/hour"


def test_the_preset_stops_token_guessing_and_spares_visitors(admin_client, client):
    save_preset(admin_client, "login")
    assert passed(client, "/api/private/", 40) == 40
    guesses = [{"Authorization": f"Token guess{n}"} for n in range(40)]
    assert sum(passed(client, "/api/private/", 1, headers=each) for each in guesses) == 30
    assert client.get("/page/").status_code == OK
