"""For random rules, lists, overrides and callers, the pages foretell the next real request."""

import random

import pytest
from django.test import Client

from ratelimit_app.models import AccessEntry, Tier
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
        clock.sleep(dice.choice([0, 0, 0, 20, 130]))
        user, address = dice.choice([*users, None]), dice.choice(ADDRESSES)
        path = dice.choice(API + PLAIN)
        has_token = user and path in API and dice.random() < 0.5
        sender = sessions[user] if user and not has_token else Client()
        asked = {"path": path, "user": user or "", "address": address}

        foretold = admin_client.get(EXPLAIN, asked).context["explanation"]
        on_page = refusing_rules(admin_client, str(user or address))
        response = sender.get(path, REMOTE_ADDR=address, headers=user.headers if has_token else {})

        decision = foretold.decision
        expected = (404 if path == "/nowhere/" else 200) if decision.allowed else decision.status
        assert response.status_code == expected, asked
        enforced = [each.rule for each in foretold.applying if each.rule.mode == "enforce"]
        own = {r.name for r in enforced if r.key == ("user",) and not r.is_guard}
        if expected == NO:
            assert int(response["Retry-After"]) == decision.retry_after, asked
            assert own & on_page >= own & set(decision.blocked_by), asked
            # Support finds the cause from the name or, if nothing has proved that, the address.
            found = refusing_rules(admin_client, address)
            found |= refusing_rules(admin_client, str(user or address))
            assert found & set(decision.blocked_by), asked
        elif decision.allowed and "allow list" not in foretold.outcome:
            assert not own & on_page, asked
