"""For random rules, lists, overrides and callers, the pages foretell the next real request."""

import random

import pytest
from django.test import Client

from ratelimit_app.models import AccessEntry, Record, Tier
from tests.helpers import NO, act, find

EXPLAIN = "/admin/ratelimit_app/dashboard/explain/"
ADDRESSES = ["192.0.2.1", "192.0.2.2", "198.51.100.7"]
API = ["/api/items/", "/api/unthrottled/"]
PLAIN = ["/page/", "/async/", "/nowhere/"]
TARGETS = [
    {"paths": ["/**"], "exclude": ["/admin/**"]},
    {"paths": ["/api/**"]},
    {"paths": ["/api/**", "/page/"], "exclude": ["/api/items/"]},
    {"paths": ["/page/", "/nowhere/"], "methods": ["GET"]},
    {"paths": ["/api/**"], "methods": ["POST"]},
    {"views": ["item-list", "page"]},
]
KEYS = [["user"], ["user"], ["ip"], ["user", "route"], ["global"]]


def add_rules(dice, rule):
    def row(**fields):
        rate = f"{dice.randint(1, 4)}/{dice.choice(['minute', 'hour', 'day'])}"
        algorithm = dice.choice(["token_bucket", "fixed_window", "sliding_window", "sliding_log"])
        return {"rate": rate, "algorithm": algorithm, **fields}

    for number in range(dice.randint(1, 4)):
        fields = {**dice.choice(TARGETS), "key": dice.choice(KEYS)}
        fields["mode"] = dice.choice(["enforce"] * 4 + ["shadow", "off"])
        if fields["key"] != ["global"] and dice.random() < 0.3:
            fields["lockout"] = ["2m", "3h"]
        if dice.random() < 0.25:
            fields["count"] = ["404"]
        if dice.random() < 0.3:
            fields["only_with"] = [
                dice.choice(["header:Authorization", "header:User-Agent = *bot*"])
            ]
        by_tier = [row(tier="pro"), row(tier="anonymous"), {"tier": "pro", "rate": "unlimited"}]
        others = [dice.choice(by_tier)] if dice.random() < 0.5 else []
        rule(row(), *others, name=f"r{number}", **fields)


def change_something(dice, admin_client, users):
    who = dice.choice([*users, *ADDRESSES])
    if dice.random() < 0.4:
        target = {"network": who} if who in ADDRESSES else {"user": who}
        AccessEntry.objects.create(action=dice.choice(["allow", "deny"]), **target)
    elif dice.random() < 0.7:
        terms = dice.choice([{"multiplier": 2}, {"multiplier": 1, "tier": "pro"}])
        act(admin_client, find(admin_client, str(who)), "override", seconds=3600, **terms)
    else:
        act(admin_client, find(admin_client, str(who)), "reset")


def refusing_rules(admin_client, who):
    standings = find(admin_client, who).context["standings"]
    return {s.rule for s in standings if not (s.decision or s.is_waived or s.is_anothers)}


@pytest.mark.parametrize("seed", range(12))
def test_explain_and_the_client_page_agree_with_the_next_request(
    seed, on_redis, admin_client, rule, member, clock
):
    dice = random.Random(seed)
    Tier.objects.create(name="pro")
    users = [member("ada", "pro"), member("bob")]
    sessions = {user: Client() for user in users}
    for user, session in sessions.items():
        session.force_login(user)
    add_rules(dice, rule)

    for _ in range(25):
        if dice.random() < 0.15:
            change_something(dice, admin_client, users)
        if dice.random() < 0.03:
            users[1].is_active = False
            users[1].save()
        clock.sleep(dice.choice([0, 0, 0, 20, 130]))
        user, address = dice.choice([*users, None]), dice.choice(ADDRESSES)
        path = dice.choice(API + PLAIN)
        has_token = user and user.is_active and path in API and dice.random() < 0.5
        sender = sessions[user] if user and not has_token else Client()
        asked = {"path": path, "user": user or "", "address": address}

        headers = {"User-Agent": dice.choice(["Firefox", "GPTBot"])} | (
            user.headers if has_token else {}
        )
        unsaid = admin_client.get(EXPLAIN, asked).context["explanation"].outcome
        asked["headers"] = "\n".join(map(": ".join, headers.items()))
        asked["user"] = "" if has_token else asked["user"]
        foretold = admin_client.post(EXPLAIN, asked).context["explanation"]
        on_page = refusing_rules(admin_client, str(user if user and user.is_active else address))
        response = sender.get(path, REMOTE_ADDR=address, headers=headers)

        decision = foretold.decision
        expected = (404 if path == "/nowhere/" else 200) if decision.allowed else decision.status
        assert response.status_code == expected, asked
        assert decision.allowed or not unsaid.startswith("Admitted"), asked
        user = user if user and user.is_active else None
        enforced = [each.rule for each in foretold.applying if each.rule.mode == "enforce"]
        own = {r.name for r in enforced if r.key == ("user",) and not r.is_guard}
        if expected == NO:
            assert int(response["Retry-After"]) == decision.retry_after, asked
            assert own & on_page >= own & set(decision.blocked_by), asked
            # Support finds the cause from the name or, if nothing has proved that, the address.
            found = refusing_rules(admin_client, address)
            found |= refusing_rules(admin_client, str(user or address))
            assert found & set(decision.blocked_by), asked
        elif (
            decision.allowed
            and "allow list" not in foretold.outcome
            and "depends" not in foretold.outcome
        ):
            assert not own & on_page, asked


@pytest.mark.parametrize("seed", range(6))
def test_admitted_is_never_said_of_a_login_or_a_cost_that_is_refused(
    seed, on_redis, admin_client, rule, member, clock
):
    dice, ada, client = random.Random(seed), member("ada"), Client()
    rule(
        "2/hour",
        name="login",
        paths=["/login/"],
        key=["ip", "field:username"],
        count="failed_logins",
        lockout=["2h"],
    )
    rule("9/hour", name="bulk", paths=["/api/bulk/"])
    cost = dice.randint(2, 5)
    for _ in range(25):
        clock.sleep(dice.choice([0, 0, 600]))
        asked = {"user": "ada", "address": "127.0.0.1", "method": "POST", "path": "/login/"}
        told = admin_client.post(EXPLAIN, asked).context["explanation"].outcome
        guess = {"username": dice.choice(["ada", "ada@example.com"]), "password": "x"}
        is_refused = client.post("/login/", guess).status_code == NO
        assert not (is_refused and told.startswith("Admitted"))

        asked |= {"method": "GET", "path": "/api/bulk/"}
        was_refused = Record.objects.filter(rule="bulk", event="blocked", asked=cost).exists()
        told = admin_client.post(EXPLAIN, asked).context["explanation"].outcome
        is_refused = client.get(f"/api/bulk/?n={cost}", headers=ada.headers).status_code == NO
        assert not (was_refused and is_refused and told.startswith("Admitted"))


@pytest.mark.parametrize("rows", [[], [{"tier": "authenticated", "rate": "unlimited"}]])
def test_a_rule_that_matches_says_if_it_does_not_limit_the_tier(admin_client, rule, member, rows):
    rule({"tier": "anonymous", "rate": "5/hour"}, *rows, paths=["/page/"])
    member("bob")

    def reason(user):
        asked = {"user": user, "method": "GET", "path": "/page/"}
        (finding,) = admin_client.post(EXPLAIN, asked).context["explanation"].applying
        return finding.reason

    assert reason("bob") == "Its path /page/ matches. It does not limit the tier authenticated."
    assert reason("") == "Its path /page/ matches."


@pytest.mark.parametrize("trusted", [None, 1, 2, ["10.0.0.0/8"]])
@pytest.mark.parametrize("peer", ["", "10.0.0.1", "192.0.2.9"])
def test_a_forwarded_address_is_read_as_in_a_request(
    trusted, peer, admin_client, client, rule, configure
):
    configure(TRUSTED_PROXIES=trusted)
    rule("1/hour", key=["ip"], paths=["/page/"])
    chain = "198.51.100.7, 203.0.113.5"
    sender = peer or ("10.0.0.1" if trusted else "127.0.0.1")
    client.get("/page/", REMOTE_ADDR=sender, headers={"X-Forwarded-For": chain})
    asked = {"path": "/page/", "address": peer, "headers": f"x-forwarded-for: {chain}"}
    found = admin_client.post(EXPLAIN, asked).context["explanation"]
    assert found.outcome.startswith("Refused by api")
    assert "X-Forwarded-For" in found.address


def test_a_request_line_is_understood_and_a_path_without_a_view_is_named(admin_client, rule):
    rule("0/hour", paths=["/page/"], methods=["POST"])
    for typed, outcome in [
        ("post /page/ HTTP/1.1", "Refused"),
        ("GET /page/", "Admitted"),
        ("GET /nowhere/", "No view serves"),
    ]:
        page = admin_client.post(EXPLAIN, {"method": "GET", "path": typed})
        assert page.context["explanation"].outcome.startswith(outcome)
