"""What saving a preset does, and says."""

import pytest
from django.contrib.auth.models import Permission

from ratelimit_app.admin.presets import PRESETS
from ratelimit_app.models import Rule, Tier
from tests.helpers import passed, rule_form, save_preset

RULES = "/admin/ratelimit_app/rule/"


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_says_if_it_saves_in_shadow_mode(admin_client, name):
    button = admin_client.get(f"{RULES}add/").text.split(f'?preset={name}">')[1].split("</a>")[0]
    save_preset(admin_client, name)
    is_shadow = name in ("api", "scanners", "crawlers", "crowds")
    assert {row.mode for row in Rule.objects.all()} == {"shadow" if is_shadow else "enforce"}
    assert ("shadow mode" in button) == is_shadow
    assert ("It is in shadow mode" in admin_client.get(RULES).text) == is_shadow


def test_api_plans_refuse_no_key_that_we_cannot_read(client, admin_client):
    save_preset(admin_client, "api")
    assert passed(client, "/api/items/", 25, headers={"X-Own-Key": "k"}) == 25


def test_the_tier_of_search_engines_is_added_only_with_a_rule(admin_client):
    page = admin_client.get(f"{RULES}add/?preset=crowds")
    assert "list NAME FILE --tier search-engines" in page.text
    row = {"tier": "search-engines", "rate": "9/minute"}
    assert "9 every minute" in admin_client.post(f"{RULES}preview/", rule_form(row)).text
    assert admin_client.post(f"{RULES}add/", rule_form(row, name="")).status_code == 200
    assert not Tier.objects.exists()
    save_preset(admin_client, "crowds")
    assert Tier.objects.get().name == "search-engines"
    assert "which is less than" not in admin_client.get(RULES).text


def test_a_preset_leaves_alone_a_rule_with_capitals_in_its_name(admin_client, rule, monkeypatch):
    """The login preset names rules after the fields of forms, such as `userName`."""
    fields = {"paths": ["/page/"], "limits": [{"rate": "5/hour"}]}
    preset = [{"name": name, **fields} for name in ("login", "login-userName")]
    monkeypatch.setitem(PRESETS, "login", lambda: preset)
    rule("9/hour", name="login-userName")
    save_preset(admin_client, "login")
    assert Rule.objects.get(name="login-userName").limits.get().rate == "9/hour"


def test_the_tier_of_search_engines_needs_the_permission_to_add_tiers(client, django_user_model):
    staff = django_user_model.objects.create(username="staff", is_staff=True)
    staff.user_permissions.add(Permission.objects.get(codename="add_rule"))
    client.force_login(staff)
    form = rule_form({"tier": "search-engines", "rate": "9/minute"})
    assert "is unknown" in client.post(f"{RULES}add/", form).text
    assert not Tier.objects.exists()
