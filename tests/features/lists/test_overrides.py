import pytest

from ratelimit_app.api import Limiter
from ratelimit_app.models import Override, Rule, Tier
from ratelimit_app.testing import Limits
from tests.helpers import OK, grant, passed

pytestmark = pytest.mark.usefixtures("each_store")
API = {"paths": ["/api/**"]}


def limits_told(client, path="/api/items/", **options):
    policy = client.get(path, **options)["RateLimit-Policy"]
    return {
        item.split('"')[1]: int(item.split("q=")[1].split(";")[0]) for item in policy.split(",")
    }


def test_a_multiplier_acts_at_once_keeps_usage_and_expires(
    admin_client, either_client, rule, member
):
    with Limits() as limits:
        rule({"rate": "2/month", "algorithm": "sliding_log"}, **API)
        ada, bob = member("ada"), member("bob")
        assert passed(either_client, "/api/items/", 3, headers=ada.headers) == 2
        assert "2 of 20 used" in grant(admin_client, "ada", 10).text
        assert passed(either_client, "/api/items/", 10, headers=ada.headers) == 10
        assert Limiter(rule="api").peek(ada).remaining == 8
        assert passed(either_client, "/api/items/", 3, headers=bob.headers) == 2
        limits.advance(3700)
        assert passed(either_client, "/api/items/", 1, headers=ada.headers) == 0


def test_another_tier_and_the_newest_override_wins(admin_client, client, rule, member):
    Tier.objects.create(name="pro")
    rule("2/day", {"tier": "pro", "rate": "50/day"}, **API)
    headers = member("ada").headers
    grant(admin_client, "ada", 3)
    grant(admin_client, "ada", tier="pro")
    assert limits_told(client, headers=headers) == {"api": 50}
    Override.objects.first().delete()
    assert limits_told(client, headers=headers) == {"api": 6}


def test_login_rules_and_shared_limits_are_raised_only_by_name(admin_client, client, rule, member):
    rule("9/day", name="own", key=["user", "route"], **API)
    rule("9/day", name="all", key=["global"], **API)
    rule("9/day", name="office", key=["ip"], **API)
    rule("9/day", name="guessing", count=["401"], **API)
    rule("9/day", name="api-login", **API)
    ada, bob = member("ada").headers, member("bob").headers

    def raised(headers):
        return {name for name, most in limits_told(client, headers=headers).items() if most == 18}

    grant(admin_client, "ada", 2)
    assert raised(ada) == {"own"}
    grant(admin_client, "ada", 2, rules=["all", "api-login"])
    assert (raised(ada), raised(bob)) == ({"own", "all", "api-login"}, set())


def test_a_users_override_on_a_rule_by_address(admin_client, client, rule, member):
    rule("9/day", key=["ip"], **API)
    headers = member("ada").headers
    grant(admin_client, "ada", 2, rules=["api"])
    assert [limits_told(client, headers=each) for each in (headers, {})] == [
        {"api": 18},
        {"api": 9},
    ]


@pytest.mark.parametrize(("key", "who"), [("ip", "127.0.0.1"), ("header:X-Key", "sk-1")])
def test_for_an_address_or_a_keys_value(admin_client, client, rule, key, who):
    rule("10/day", key=[key], **API)
    grant(admin_client, who, 0.5)
    assert limits_told(client, headers={"X-Key": "sk-1"}) == {"api": 5}
    assert limits_told(client, headers={"X-Key": "sk-2"}, REMOTE_ADDR="192.0.2.1") == {"api": 10}
    assert "sk-1" not in str(Override.objects.values())


@pytest.mark.parametrize("multiplier", [1, 0, -1, "nan", "x"])
def test_one_that_changes_nothing_or_is_no_number_is_refused(admin_client, member, multiplier):
    member("ada")
    assert "errorlist" in grant(admin_client, "ada", multiplier).text
    assert not Override.objects.exists()


def test_overrides_are_listed_and_edited(admin_client, member):
    member("ada")
    grant(admin_client, "ada", 2)
    pages = "/admin/ratelimit_app/override/"
    assert admin_client.get(pages).status_code == OK
    form = {"multiplier": 3, "ends": "2099-01-01T00:00"}
    admin_client.post(f"{pages}{Override.objects.get().pk}/change/", form)
    assert str(Override.objects.get()) == "ada: ×3"


def test_overrides_follow_a_renamed_rule_and_tier(admin_client, client, rule, member):
    tier = Tier.objects.create(name="pro")
    rule("2/day", {"tier": "pro", "rate": "50/day"}, **API)
    headers = member("ada").headers
    grant(admin_client, "ada", 2, tier="pro", rules=["api"])
    for row in (tier, Rule.objects.get()):
        row.name += "2"
        row.save()
    assert limits_told(client, headers=headers) == {"api2": 100}
