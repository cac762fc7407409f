"""No click destroys anything."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission
from django.core.management import CommandError
from django.test import Client
from django.utils import timezone

from ratelimit_app.models import AccessEntry, Limit, Override, Rule, Tier
from tests.helpers import OK, act, command, find, passed, rule_form, save_preset

pytestmark = pytest.mark.django_db
ADMIN = "/admin/ratelimit_app/"
ENTRIES = f"{ADMIN}accessentry/"


def page_of(row):
    return f"{ADMIN}{row._meta.model_name}/{row.pk}/change/"


def opened(admin_client, row, *changes, **fields):
    """A rule's form as it stands now, with these changes to its limit rows."""
    rows = [{"id": each.pk, "rate": each.rate} for each in row.limits.all()]
    rows = [stored | change for stored, change in zip(rows, changes, strict=True)]
    version = admin_client.get(page_of(row)).context["version"]
    form = rule_form(*rows, version=version, mode=row.mode, **fields)
    return form | {"limits-INITIAL_FORMS": len(rows)}


def rates(name="api"):
    return sorted(Limit.objects.filter(rule__name=name).values_list("rate", flat=True))


def list_entry(client, action, addresses, **fields):
    form = {"action": action, "addresses": addresses, **fields}
    return client.post(f"{ENTRIES}add/", form, follow=True)


@pytest.fixture
def staff_with(client, member):
    def sign_in(*permissions):
        user = member("sam")
        user.is_staff = True
        user.save()
        user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
        client.force_login(user)
        return client

    return sign_in


def test_enforce_saves_the_edit_with_it(admin_client, client, rule):
    rule("2/hour", mode="shadow", paths=["/page/"])
    form = opened(admin_client, row := Rule.objects.get(), {"rate": "5/hour"})
    admin_client.post(page_of(row), form | {"_enforce": ""})
    assert passed(client, "/page/", 7) == 5


def test_a_refused_copy_leaves_out_the_ticked_rows(admin_client, rule):
    rule("2/hour", "9/day", paths=["/page/"])
    form = opened(admin_client, row := Rule.objects.get(), {"DELETE": "on"}, {})
    refused = admin_client.post(page_of(row), form | {"_saveasnew": ""})
    shown = refused.context["inline_admin_formsets"][0].formset
    assert [each["rate"].value() for each in shown] == ["9/day"]
    admin_client.post(page_of(row), form | {"_saveasnew": "", "name": "copy"})
    assert (rates(), rates("copy")) == (["2/hour", "9/day"], ["9/day"])


@pytest.mark.parametrize("way", ["list", "command"])
def test_off_and_on_again_restores_the_mode(admin_client, rule, way):
    for mode in ("shadow", "enforce"):
        rule("2/hour", name=mode, mode=mode, paths=["/page/"])
    chosen = {"_selected_action": list(Rule.objects.values_list("pk", flat=True))}
    if way == "command":
        command("disable", "shadow"), command("disable", "enforce")
    admin_client.post(f"{ADMIN}rule/", {"action": "switch_off", **chosen})
    assert {row.mode for row in Rule.objects.all()} == {"off"}
    admin_client.post(f"{ADMIN}rule/", {"action": "switch_on", **chosen})
    assert [row.name == row.mode for row in Rule.objects.all()] == [True, True]


@pytest.mark.parametrize("others_rates", [["3/hour"], ["3/minute", "4/day"]])
def test_an_old_form_is_refused_once_and_can_then_be_saved(admin_client, rule, others_rates):
    rule("2/hour", paths=["/page/"])
    form = opened(admin_client, row := Rule.objects.get(), {"rate": "5/hour"})
    rule(*others_rates, paths=["/page/"])
    refused = admin_client.post(page_of(row), form)
    assert "Someone has changed this since you opened it" in refused.text
    assert rates() == others_rates
    again = admin_client.post(page_of(row), form | {"version": refused.context["version"]})
    assert (again.status_code, rates()) == (302, ["5/hour"])


def test_an_old_form_of_a_tier_drops_no_new_member(admin_client, member):
    ada = member("ada", "pro")
    page = page_of(tier := Tier.objects.get())
    form = {"name": "pro", "rank": 5, "users": ada.pk}
    form["version"] = admin_client.get(page).context["version"]
    member("bob", "pro")
    assert "Someone has changed this" in admin_client.post(page, form).text
    assert tier.users.count() == 2


@pytest.mark.parametrize("lasting", ["allow", "deny"])
@pytest.mark.parametrize("brief", ["allow", "deny"])
def test_a_temporary_entry_never_destroys_a_lasting_one(
    admin_client, client, clock, lasting, brief
):
    def status():
        return client.get("/page/", REMOTE_ADDR="5.5.5.5").status_code

    expected = {"allow": OK, "deny": 403}
    clock.sleep(max(0, timezone.now().timestamp() - clock.time()))
    list_entry(admin_client, lasting, "5.5.5.5")
    list_entry(admin_client, brief, "5.5.5.5\n6.6.6.6", length="2 hours")
    assert status() == expected[brief]
    clock.sleep(3 * 3600)
    assert status() == expected[lasting]
    assert AccessEntry.objects.get(ends=None).action == lasting


def test_staff_who_may_only_add_cannot_lift_a_ban(staff_with):
    AccessEntry.objects.create(action="deny", network="5.5.5.5")
    refused = list_entry(staff_with("add_accessentry"), "allow", "5.5.5.5")
    assert "Lifting that needs the permission" in refused.text
    assert AccessEntry.objects.get().action == "deny"


def test_nobody_can_shut_themselves_out_for_later(admin_client):
    list_entry(admin_client, "allow", "127.0.0.1", length="2m")
    assert "would shut you out" in list_entry(admin_client, "deny", "127.0.0.0/8").text
    list_entry(admin_client, "allow", "127.0.0.1")
    list_entry(admin_client, "deny", "127.0.0.0/8")
    allowing = AccessEntry.objects.get(action="allow")
    admin_client.post(f"{ENTRIES}{allowing.pk}/delete/", {"post": "yes"})
    deleting = {"action": "delete_selected", "_selected_action": allowing.pk, "post": "yes"}
    assert "you would be denied" in admin_client.post(ENTRIES, deleting).text
    assert AccessEntry.objects.count() == 2


def test_the_command_lets_an_address_back_in(client):
    AccessEntry.objects.create(action="deny", network="127.0.0.1")
    assert command("allow", "127.0.0.1", "--for", "1h") == "127.0.0.1 is allowed for 1 hour.\n"
    assert client.get("/page/").status_code == OK
    assert AccessEntry.objects.get(action="allow").ends < timezone.now() + timedelta(hours=1)
    with pytest.raises(CommandError, match="There is no client"):
        command("allow", "me")


@pytest.mark.parametrize(("paths", "is_warned"), [("/**", True), ("/page/", False)])
def test_a_rule_over_the_admins_login_gets_a_warning(admin_client, paths, is_warned):
    form = rule_form({"rate": "100/hour"}, paths=paths)
    saved = admin_client.post(f"{ADMIN}rule/add/", form, follow=True)
    assert ("covers the admin’s login" in saved.text) == is_warned


def test_a_double_click_grants_one_override(admin_client, rule, member):
    member("ada"), rule("9/day", paths=["/api/**"])
    for _ in range(2):
        act(admin_client, find(admin_client, "ada"), "override", multiplier=2, seconds=3600)
    assert Override.objects.count() == 1


@pytest.mark.parametrize("preset", ["api", "login", "scanners"])
def test_a_preset_saves_beside_a_rule_of_its_name(admin_client, rule, preset):
    rule("9/day", name=preset, paths=["/page/"])
    save_preset(admin_client, preset)
    assert Rule.objects.filter(name=f"{preset}-2").exists()
    assert rates(preset) == ["9/day"]


def test_staff_who_may_only_view_see_words(staff_with, rule):
    rule("9/day", paths=["/page/", "/api/**"], lockout=["1h"])
    page = staff_with("view_rule").get(page_of(Rule.objects.get())).text
    assert "/page/, /api/**" in page
    assert "[&quot;" not in page
    assert "Enter a path" not in page


def test_staff_who_cannot_view_users_give_names(staff_with, member):
    ada = member("Ada.L")
    staff = staff_with("add_tier", "add_accessentry")
    staff.post(f"{ADMIN}tier/add/", {"name": "pro", "rank": 0, "users": "ada.l, sam"})
    assert Tier.objects.get().users.count() == 2
    assert "There is no user" in list_entry(staff, "deny", "", user="adda").text
    list_entry(staff, "deny", "", user="Ada.L@example.com")
    assert AccessEntry.objects.get().user == ada


def test_support_cannot_deny_a_superuser_and_the_command_lets_one_back(
    staff_with, admin_client, admin_user
):
    support = staff_with("view_dashboard", "add_accessentry")
    assert "Only a superuser" in act(support, find(support, "admin"), "deny", seconds=0).text
    assert admin_client.get("/admin/").status_code == OK
    AccessEntry.objects.create(action="deny", user=admin_user)
    assert admin_client.get("/admin/").status_code == 403
    assert command("allow", "admin") == "admin is allowed permanently.\n"
    assert admin_client.get("/admin/").status_code == OK


def test_the_line_that_would_shut_you_out_is_named(admin_client):
    refused = list_entry(admin_client, "deny", "5.5.5.5\n127.0.0.0/8\n6.6.6.6")
    assert "127.0.0.0/8 includes you. This would shut you out" in refused.text


@pytest.mark.parametrize("denied", ["127.0.0.0/8", "127.0.0.1"])
def test_an_allow_entry_is_deleted_with_the_denial_that_it_overrides(admin_client, denied):
    AccessEntry.objects.create(action="deny", network=denied)
    AccessEntry.objects.create(action="allow", network="127.0.0.1")
    both = list(AccessEntry.objects.values_list("pk", flat=True))
    deleting = {"action": "delete_selected", "_selected_action": both}
    assert "you would be denied" not in admin_client.post(ENTRIES, deleting).text
    admin_client.post(ENTRIES, deleting | {"post": "yes"})
    assert not AccessEntry.objects.exists()


def test_support_cannot_deny_a_superusers_address(staff_with, admin_user, settings):
    def sign_in(address):
        credentials = {"username": "admin", "password": "password"}
        assert Client(REMOTE_ADDR=address).post("/admin/login/", credentials).status_code == 302

    support = staff_with("view_dashboard", "add_accessentry", "delete_accessentry")
    sign_in("5.5.5.5")
    assert "Only a superuser" in act(support, find(support, "5.5.5.5"), "deny", seconds=0).text
    assert "Only a superuser" in list_entry(support, "deny", "5.5.0.0/16").text
    office = AccessEntry.objects.create(action="allow", network="5.5.5.5")
    assert "Only a superuser" not in list_entry(support, "deny", "5.5.0.0/16").text
    assert "Only a superuser" in support.post(f"{ENTRIES}{office.pk}/delete/", {"post": 1}).text
    settings.SESSION_COOKIE_AGE = 0
    sign_in("6.6.6.6")
    assert "Only a superuser" not in list_entry(support, "deny", "6.6.6.6").text
