"""`count = "failed_logins"`, on the login views that sites really use."""

import logging

import pytest
from django.contrib.auth import authenticate, get_user_model
from django.http import HttpResponse
from django.test import Client

from ratelimit_app.models import Record
from ratelimit_app.process import runtime
from tests.helpers import NO, OK, basic, stats, statuses

pytestmark = pytest.mark.usefixtures("each_store")
JSON = {"content_type": "application/json"}
WAYS = [
    ("/login/", {}),
    ("/admin/login/", {}),
    ("/api/token/", {}),
    ("/api/token/", JSON),
    ("/api/jwt/", {}),
    ("/api/jwt/", JSON),
]


@pytest.fixture(autouse=True)
def _site(each_store, rule, member):
    for name in ("ada", "eve"):
        user = member(name)
        user.is_staff = True
        user.save()
    rule("3/hour", name="login", key=["ip", "field:username"], count="failed_logins")


def attempts(client, *pairs, path="/login/", **options):
    """Whether each `username:password` was let through to the view."""
    posts = [dict(zip(("username", "password"), pair.split(":"), strict=True)) for pair in pairs]
    return [client.post(path, post, **options).status_code != NO for post in posts]


@pytest.mark.parametrize(("path", "options"), WAYS)
def test_good_logins_are_free_and_failures_are_counted(either_client, path, options):
    assert all(attempts(either_client, *["ada:right"] * 5, path=path, **options))
    guesses = ["ada:a", " ADA:b", "ada:c", "ada:d", "ada:right", "eve:right"]
    assert attempts(either_client, *guesses, path=path, **options) == [1, 1, 1, 0, 0, 1]


def test_known_and_unknown_accounts_get_the_same_answer(client):
    def answers(name):
        responses = [client.post("/api/jwt/", {"username": name, "password": "x"}) for _ in "1234"]
        return [(r.status_code, r.content, r.get("Retry-After")) for r in responses]

    assert answers("ada") == answers("nobody")


def test_logging_in_clears_ones_own_failures(client):
    assert all(attempts(client, "ada:a", "ada:b", "ada:right", "ada:a", "ada:b", "ada:c"))


@pytest.mark.parametrize(
    ("between", "path"),
    [("ada:", "/login/"), ("eve:right", "/login/"), ("ada:right", "/api/token/")],
)
def test_nothing_else_clears_them(client, between, path):
    attempts(client, "ada:a", "ada:b")
    assert attempts(client, between, path=path) == [True]
    assert attempts(client, "ada:c", "ada:d") == [True, False]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "names", [("gross", "groß"), ("Bob", "bob"), ("Émile+1", "émile+1"), ("νίκος", "ΝΊΚΟΣ")]
)
def test_an_account_whose_name_folds_to_the_same_cannot_clear_them(client, member, names, order):
    victim, guesser = names[::order]
    member(victim)
    if get_user_model().objects.filter(username=guesser).exists():
        pytest.skip("This database takes the two for one account, as MariaDB does.")
    member(guesser)
    tries = [f"{victim}:a", f"{victim}:b", f"{guesser}:right", f"{victim}:c", f"{victim}:d"]
    assert attempts(client, *tries) == [1, 1, 1, 1, 0]


def test_a_name_that_only_resembles_another_clears_its_own(client, member):
    member("rosse"), member("rose")
    tries = ["rosse:a", "rosse:b", "rosse:right", "rosse:c", "rosse:d"]
    assert attempts(client, *tries) == [True] * 5


def test_the_count_per_address_is_never_cleared(client, rule):
    rule("3/hour", name="address", key=["ip"], count="failed_logins")
    tries = ["a:x", "eve:right", "b:x", "eve:right", "c:x", "d:x"]
    assert attempts(client, *tries) == [1, 1, 1, 1, 1, 0]


def test_blank_usernames_from_one_address_do_not_affect_another(client, rule):
    rule("1/hour", name="login", key=["field:username"], count="failed_logins")
    assert statuses(client, "/api/defaults/", 2, "post", headers=basic("", "x")) == [403, NO]
    assert attempts(client, ":x", "ada:right", REMOTE_ADDR="192.0.2.2") == [True, True]


def test_a_view_that_does_not_pass_the_request_to_authenticate(either_client, serve):
    serve(lambda request: HttpResponse(str(authenticate(**request.POST.dict()))))
    assert attempts(either_client, *["ada:x"] * 4, path="/") == [1, 1, 1, 0]


def test_a_csrf_failure_checks_no_password_and_costs_nothing():
    assert all(attempts(Client(enforce_csrf_checks=True), *["ada:x"] * 5))


def test_an_attempt_that_another_rule_refuses_costs_nothing(client, rule):
    rule("0/hour")
    attempts(client, *["ada:x"] * 5)
    rule("0/hour", mode="off")
    assert attempts(client, *["ada:x"] * 4) == [1, 1, 1, 0]


def test_a_guess_counts_even_when_its_answer_is_replaced(client, rule):
    rule("1/hour", name="login", key=["ip"], count="failed_logins")
    rule({"tier": "anonymous", "rate": "0/hour"})
    guesses = [basic("ada", "x"), basic("ada", "right")]
    assert [client.get("/api/defaults/", headers=each).status_code for each in guesses] == [NO, NO]


def test_no_password_reaches_a_key_or_a_log(client, rule, on_redis, caplog):
    caplog.set_level(logging.DEBUG)
    attempts(client, *["ada:hunter2"] * 5)
    (record,) = (record for record in caplog.records if record.name == "ratelimit_app.blocks")
    assert record.ratelimit["who"] == "127.0.0.1 + ada"
    assert "hunter2" not in f"{caplog.text} {record.ratelimit} {on_redis.client.keys()}"
    assert stats()["login"] == (3, 2, 0)
    assert client.get("/page/").status_code == OK


def test_a_rule_that_needs_the_user_still_counts_failures(client, rule):
    rule("2/hour", name="login", key=["user"], count="failed_logins")
    assert statuses(client, "/api/defaults/", 3, headers=basic("ada", "x")) == [403, 403, NO]


def test_the_failure_that_runs_the_limit_out_starts_the_lock(client, rule, caplog):
    rule("2/minute", name="login", key=["ip"], count="failed_logins", lockout=["1h"])
    assert attempts(client, "ada:a", "ada:b") == [True, True]
    assert "locked_out: rule='login'" in caplog.text
    assert client.post("/login/")["Retry-After"] == "3600"


def test_good_logins_in_flight_start_no_lock(client, rule, serve):
    rule("1/hour", name="login", key=["ip"], count="failed_logins", lockout=["1d"])
    serve(
        lambda request: HttpResponse(status=client.get("/1/").status_code), lambda r: HttpResponse()
    )
    assert [client.get(path).status_code for path in ("/0/", "/1/")] == [NO, OK]


def test_lockouts_that_are_read_together_are_each_recorded(client, rule):
    fields = {"key": ["ip", "field:username"], "count": "failed_logins", "lockout": ["1h"]}
    rule("9/hour", name="login", cost=5, **fields)
    process = runtime.up_to_date()
    process.engine.events_at_once = 100
    assert attempts(client, "ada:wrong", "eve:wrong") == [True, True]
    process.catch_up()
    lockouts = Record.objects.filter(event="locked_out")
    assert sorted(lockouts.values_list("username", "count")) == [("ada", 1), ("eve", 1)]
