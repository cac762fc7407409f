"""A rule's history, and "Restore this version"."""

import re

import pytest
from django.contrib.auth.models import Permission

from ratelimit_app.models import Change, Limit, Rule, Tier
from tests.helpers import command, rule_form

RULES = "/admin/ratelimit_app/rule/"
FIRST = {"key": ["ip"], "only_with": ["query:q = a, b"], "lockout": ["1m"], "headers": False}


def restore_links(client, pk):
    """Oldest first."""
    return [each.restore for each in client.get(f"{RULES}{pk}/history/").context["changes"]][::-1]


def save_as_shown(client, url):
    page = client.get(url)
    formset = page.context["inline_admin_formsets"][0].formset
    forms = [page.context["adminform"].form, formset.management_form, *formset]
    sent = {f.html_name: f.value() for form in forms for f in form if f.value() is not None}
    sent |= dict(re.findall(r'name="(restore)" value="(\d+)"', page.text))
    action = re.search(r'<form[^>]* action="([^"]*)"[^>]*id="rule_form"', page.text)[1]
    return client.post(action, sent | {"_continue": ""})


@pytest.mark.parametrize("later", [["9/hour"], ["9/hour", "9/day", "9/week"]])
def test_a_version_fills_in_the_form_and_saving_restores_it(admin_client, rule, later):
    rule({"rate": "1/hour", "burst": 3}, {"concurrent": 2}, **FIRST)
    first = command("export")
    rule(*later, methods=["POST"], adaptive=True)
    second, pk = command("export"), Rule.objects.get().pk
    link, current = restore_links(admin_client, pk)
    assert not current
    assert "3 at once" in admin_client.get(link).context["summary"]
    assert command("export") == second
    assert save_as_shown(admin_client, link).url == f"{RULES}{pk}/change/"
    assert command("export") == first
    assert [bool(each) for each in restore_links(admin_client, pk)] == [False, True, False]


def test_what_code_has_stored_is_kept_before_each_kind_of_change(admin_client):
    row = Rule.objects.create(name="api", paths=["/page/"])
    limit = row.limits.create(rate="1/hour")
    form = rule_form({"id": limit.pk, "rate": "9/hour"}) | {"limits-INITIAL_FORMS": 1}
    changes = [
        lambda: admin_client.post(f"{RULES}{row.pk}/change/", form),
        lambda: command("disable", "api"),
        lambda: admin_client.post(RULES, {"action": "enforce", "_selected_action": row.pk}),
    ]
    for number, change in enumerate(changes, 1):
        Limit.objects.update(rate=f"{number}/hour")
        change()
    kept = [each.data["limits"][0]["rate"][0] for each in Change.objects.order_by("pk")]
    assert kept == list("192233")
    assert len(restore_links(admin_client, row.pk)) == 6


@pytest.mark.parametrize("how", ["admin", "prune", "code"])
def test_a_deleted_rule_can_be_restored(admin_client, rule, load, how):
    rule("1/hour", "5/day", **FIRST)
    first, pk = command("export"), Rule.objects.get().pk
    rule("2/hour")
    if how == "admin":
        admin_client.post(f"{RULES}{pk}/delete/", {"post": "yes"})
    elif how == "prune":
        load('[[tiers]]\nname = "pro"', prune=True)
    Rule.objects.all().delete()
    Tier.objects.all().delete()
    assert f"{RULES}deleted/" in admin_client.get(RULES).text
    assert f"{RULES}{pk}/history/" in admin_client.get(f"{RULES}deleted/").text
    assert save_as_shown(admin_client, restore_links(admin_client, pk)[0]).status_code == 302
    assert command("export") == first
    assert "No rule has been deleted" in admin_client.get(f"{RULES}deleted/").text
    assert len(restore_links(admin_client, Rule.objects.get().pk)) == 4


def test_a_version_from_before_a_rename(admin_client, rule):
    rule("1/hour")
    (row := Rule.objects.get()).name = "renamed"
    row.save()
    save_as_shown(admin_client, restore_links(admin_client, row.pk)[0])
    assert Rule.objects.get().name == "api"


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_restored_rule_that_was_off_is_switched_on_in_shadow_mode(admin_client, rule, is_deleted):
    rule("1/hour", mode="shadow")
    command("disable", "api")
    rule("2/hour")
    pk = Rule.objects.get().pk
    if is_deleted:
        Rule.objects.all().delete()
    save_as_shown(admin_client, restore_links(admin_client, pk)[1])
    command("enable", "api")
    assert Rule.objects.get().mode == "shadow"


@pytest.mark.parametrize("from_list", [False, True])
def test_a_deletion_says_who(admin_client, admin_user, rule, from_list):
    rule("1/hour")
    pk = Rule.objects.get().pk
    sent = {"post": "yes", "action": "delete_selected", "_selected_action": pk}
    admin_client.post(RULES if from_list else f"{RULES}{pk}/delete/", sent)
    history = admin_client.get(f"{RULES}{pk}/history/").context["changes"]
    assert [each.who for each in history] == [admin_user, "ratelimit import"]
    assert f"<td>{admin_user}</td>" in admin_client.get(f"{RULES}deleted/").text


def test_a_row_for_a_tier_that_has_gone_does_not_become_everyones(admin_client, rule):
    Tier.objects.create(name="pro")
    rule({"tier": "pro", "rate": "99/hour"})
    rule("1/hour")
    Tier.objects.all().delete()
    page = save_as_shown(admin_client, restore_links(admin_client, Rule.objects.get().pk)[0])
    assert "&#x27;pro&#x27; is unknown" in page.text


def test_who_may_see_and_restore(client, admin_client, rule, django_user_model):
    for name in "ab":
        rule("1/hour", name=name)
        rule("2/hour", name=name)
    a, b = Rule.objects.values_list("pk", flat=True)
    other = restore_links(admin_client, b)[0].partition("?")[2]
    for url in (
        f"{a}/change/?{other}",
        f"add/?{other}",
        "add/?restore=x",
        f"add/?restore={'9' * 30}",
    ):
        assert admin_client.get(RULES + url).status_code == 404
    Rule.objects.filter(pk=b).delete()
    client.force_login(staff := django_user_model.objects.create_user("ada", is_staff=True))
    assert {client.get(RULES + url).status_code for url in ("deleted/", f"{b}/history/")} == {403}
    staff.user_permissions.add(Permission.objects.get(codename="view_rule"))
    assert not any(restore_links(client, a) + restore_links(client, b))
