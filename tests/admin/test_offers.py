"""The rule list offers what the presets have, and a site's saved rules lack."""

import pytest
from django.contrib.auth.models import Permission

from ratelimit_app.admin.presets import PRESETS
from ratelimit_app.models import Rule
from tests.helpers import save_preset

RULES = "/admin/ratelimit_app/rule/"


@pytest.fixture
def older_rules(rule):
    """As earlier presets saved them, with rates, names and modes of the site's own."""
    login = {"paths": ["/admin/login/"], "methods": ["POST"], "count": "failed_logins"}
    rule("7/hour", name="sign-in", key=["ip", "field:username"], mode="shadow", **login)
    bearer = {"only_with": ["header:Authorization"], "key": ["ip"], "count": ["401"]}
    rule("9/hour", name="token-guessing", **bearer)
    rule("8/hour", name="scanners", key=["ip"], count=["404"])


def offered(client):
    return [offer.id for offer, _ in client.get(RULES).context["offers"]]


def accept(client):
    return client.post(f"{RULES}accept/", {"offer": "presets"})


def test_presets_as_saved_lack_nothing(admin_client):
    for name in PRESETS:
        save_preset(admin_client, name)
    assert offered(admin_client) == []


def test_one_click_updates_the_rules_and_keeps_the_sites_choices(admin_client, older_rules):
    assert offered(admin_client) == ["presets"]
    accept(admin_client)
    rules = {row.name: row.as_data() for row in Rule.objects.all()}
    accept(admin_client)
    assert Rule.objects.count() == len(rules)
    assert offered(admin_client) == []

    presets = {each["name"]: each for each in [*PRESETS["login"](), *PRESETS["scanners"]()]}
    for name, rate in (("token-guessing", "9/hour"), ("scanners", "8/hour")):
        assert rules[name]["prefetch"]
        assert "mode" not in rules[name]
        assert rules[name]["limits"] == [{"rate": rate}]
        assert rules[name]["distinct"] == presets[name]["distinct"]
    (by_account,) = (each for each in rules.values() if each["key"] == ["field:username"])
    assert by_account["known_browsers"]
    assert by_account["mode"] == "shadow"
    assert by_account["paths"] == ["/admin/login/"]
    history = admin_client.get(f"{RULES}{Rule.objects.get(name='scanners').pk}/history/")
    assert "+ prefetch = true" in history.text


def test_what_the_site_takes_out_again_is_not_offered_again(admin_client, older_rules):
    accept(admin_client)
    Rule.objects.filter(name="scanners").update(prefetch=False)
    Rule.objects.get(name="login-by-address").delete()
    assert offered(admin_client) == []


@pytest.mark.parametrize("may", [["view"], ["view", "change"], ["view", "add"]])
def test_it_needs_a_post_and_permission(client, admin_client, django_user_model, older_rules, may):
    user = django_user_model.objects.create(username="staff", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=[f"{m}_rule" for m in may]))
    client.force_login(user)
    assert "Update the rules" not in client.get(RULES).text
    assert accept(client).status_code == 403
    assert admin_client.get(f"{RULES}accept/?offer=presets").status_code == 405
    assert offered(admin_client) == ["presets"]
