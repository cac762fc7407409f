"""A kind of client, as the docs define it."""

import sys
from html import unescape
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser, Group
from django.core import checks
from django.test import RequestFactory

from project.shop import models as shop
from project.shop.models import Organisation, OrganisationKey
from ratelimit_app.api import Limiter
from ratelimit_app.clients import ClientKind, Users
from ratelimit_app.models import AccessEntry, Member, Override, Tier
from ratelimit_app.process import runtime
from tests.docs import block, names_from
from tests.helpers import OK, act, command, find, passed

PATH = "/api/items/"


@pytest.fixture
def organisations(monkeypatch):
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "shop.models", shop)
    return names_from("Kinds of your own", "callers.md")["Organisations"]


@pytest.fixture(autouse=True)
def acme(on_redis, configure, organisations, load, member):
    configure(KEYS={"organisation": organisations})
    load(block("An organisation", "toml"))
    acme = Organisation.objects.create(name="Acme")
    acme.ada, acme.bob = member("ada", "pro"), member("bob")
    acme.members.add(acme.ada, acme.bob)
    return acme


def left(client, user):
    return int(client.get(PATH, headers=user.headers)["X-RateLimit-Remaining"])


def test_members_in_two_tiers_share_one_quota_by_the_organisations_tier(either_client, acme):
    members = (acme.ada, acme.bob)
    assert [passed(either_client, PATH, 15, headers=m.headers) for m in members] == [15, 5]
    Organisation.objects.update(plan="pro")
    assert passed(either_client, PATH, 35, headers=acme.bob.headers) == 30


def test_one_request_is_held_to_the_organisations_plan_and_to_the_users(
    client, admin_client, acme, rule
):
    rule("3/hour", {"tier": "pro", "rate": "7/hour"})
    policy = client.get(PATH, headers=acme.ada.headers)["RateLimit-Policy"]
    assert [each.rule for each in find(admin_client, "acme").context["standings"]] == [
        "organisation"
    ]
    assert policy == '"api";q=7;w=3600, "organisation";q=20;w=2592000'


def test_with_no_organisation_a_rule_uses_the_address_or_skips(client, member, rule):
    loner = member("eve", "pro")
    assert "RateLimit" not in client.get(PATH, headers=loner.headers)
    rule("1/hour", {"tier": "pro", "rate": "3/hour"}, key=["organisation"])
    assert passed(client, PATH, 5, headers=loner.headers) == 3
    assert passed(client, PATH, 5, headers=loner.headers, REMOTE_ADDR="192.0.2.1") == 3


@pytest.mark.parametrize("answer", [lambda: 1 / 0, lambda: 7, lambda: Group(pk=1)])
def test_a_kind_that_fails_skips_nothing(client, acme, organisations, answer):
    organisations.from_request = lambda self, request: answer()
    assert passed(client, PATH, 25, headers=acme.bob.headers) == 20


@pytest.mark.parametrize("period", ["hour", "month"])
def test_turning_a_function_into_a_class_keeps_the_counters(
    client, acme, configure, organisations, rule, period
):
    configure(KEYS={"organisation": lambda request: request.user.organisations.first()})
    rows = f"20/{period}", {"tier": "pro", "rate": f"50/{period}"}
    rule(*rows, name="organisation", key=["organisation"])
    assert [passed(client, PATH, 6, headers=m.headers) for m in (acme.ada, acme.bob)] == [6, 6]
    configure(KEYS={"organisation": organisations})
    assert passed(client, PATH, 15, headers=acme.bob.headers) == 8


def test_it_is_found_explained_and_reset(client, admin_client, acme):
    passed(client, PATH, 21, headers=acme.bob.headers)
    for text in ("Acme", " acme ", f"organisation:{acme.pk}"):
        page = find(admin_client, text)
        assert (page.context["subject"].row, "20 of 20 used" in page.text) == (acme, True)
    assert [record.who for record in page.context["records"]] == ["Acme"]
    link = f"?id=organisation%3A{acme.pk}"
    assert link in admin_client.get("/admin/ratelimit_app/dashboard/").text
    for who in (["--client", "Acme"], ["--user", "ada"]):
        assert command("explain", "GET", PATH, *who).startswith("Refused by organisation")

    bobs = find(admin_client, "bob")
    assert f'{link}">Acme</a>' in bobs.text
    assert "20 of 20 used" in bobs.text
    assert "Still refused by organisation" in act(admin_client, bobs, "reset").text
    assert "Reset 1 counter." in act(admin_client, page, "reset").text
    assert left(client, acme.ada) == 19


def test_it_can_be_put_in_a_tier_unless_its_code_names_one(client, admin_client, acme):
    page = act(admin_client, find(admin_client, "acme"), "tier", assigned="pro")
    assert (left(client, acme.bob), page.context["tier_reason"]) == (49, "assigned to the tier")
    tier_page = admin_client.get(f"/admin/ratelimit_app/tier/{Tier.objects.get().pk}/change/")
    assert ">Acme</a>" in tier_page.text
    act(admin_client, page, "tier", assigned="")
    assert left(client, acme.bob) == 18
    Organisation.objects.update(plan="pro")
    page = find(admin_client, "acme")
    assert (page.context["placing"], page.context["tier"]) == (None, "pro")
    assert page.context["tier_reason"] == "named by Organisations.tier()"


def test_an_override_reaches_every_member_and_nobody_else(client, admin_client, acme, rule, member):
    act(admin_client, find(admin_client, "acme"), "override", multiplier=2, seconds=3600)
    assert [left(client, acme.ada), left(client, acme.bob)] == [39, 38]
    rule("2/hour", paths=["/api/key/"], key=["ip"])
    options = {"multiplier": 5, "seconds": 3600, "rules": ["api"]}
    rule("1/hour", name="organisation", mode="off")
    act(admin_client, find(admin_client, "acme"), "override", **options)
    callers = [acme.bob, member("eve")]
    limits = [client.get("/api/key/", headers=u.headers)["X-RateLimit-Limit"] for u in callers]
    assert limits == ["10", "2"]


@pytest.mark.parametrize(("action", "status"), [("allow", OK), ("deny", 403)])
def test_a_list_entry_reaches_every_member(client, admin_client, acme, rule, action, status):
    rule("1/hour", name="organisation", paths=[PATH], key=["ip"])
    form = {"action": action, "other_client": "acme"}
    assert admin_client.post("/admin/ratelimit_app/accessentry/add/", form).status_code == 302
    assert [client.get(PATH, headers=acme.bob.headers).status_code for _ in "12"] == [status] * 2
    assert [client.get(PATH).status_code for _ in "12"] == [OK, 429]
    assert "The entry is for Acme." in find(admin_client, "bob").text


def test_nobody_denies_their_own_organisation(admin_client, admin_user, acme):
    acme.members.add(admin_user)
    assert (
        "would shut you out"
        in act(admin_client, find(admin_client, "acme"), "deny", seconds=0).text
    )


def test_a_name_that_two_clients_have_is_not_guessed(admin_client, acme):
    other = Organisation.objects.create(name="ACME")
    assert len(find(admin_client, "acme").context["found"]) == 2
    form = {"action": "deny", "other_client": "acme"}
    answer = admin_client.post("/admin/ratelimit_app/accessentry/add/", form)
    assert f"organisation:{other.pk}" in unescape(answer.text)


def test_a_deleted_client_leaves_nothing_behind(admin_client, acme):
    Organisation.objects.create(name="Other")
    for page in (find(admin_client, "acme"), find(admin_client, "other")):
        act(admin_client, page, "tier", assigned="pro")
        act(admin_client, page, "allow", seconds=0)
        act(admin_client, page, "override", multiplier=2, seconds=3600)
    acme.delete()
    for model in (Member, AccessEntry, Override):
        runtime.current().kinds.forget_deleted(model)
    assert [m.objects.get().who for m in (Member, AccessEntry, Override)] == ["Other"] * 3


def test_code_finds_what_a_request_would(client, acme):
    Organisation.objects.create(pk=acme.bob.pk + 1000, name="Unrelated")
    Organisation.objects.filter(pk=acme.pk).update(plan="pro")
    acme.refresh_from_db()
    request = RequestFactory().get("/", headers=acme.bob.headers)
    limiter = Limiter(rule="organisation")
    keys = [acme, acme.pk, f"0{acme.pk}", acme.bob, request, {"organisation": acme}]
    assert [limiter.spend(key).remaining for key in keys] == [49, 48, 47, 46, 45, 44]
    assert [async_to_sync(limiter.apeek)(key).remaining for key in keys] == [44] * 6
    assert left(client, acme.ada) == 43
    for wrong in (AnonymousUser(), Group.objects.create(name="g")):
        with pytest.raises(ValueError, match="key"):
            limiter.spend(wrong)


def test_in_code_users_with_no_organisation_share_nothing(rule, member):
    rule("2/hour", key=["organisation"])
    assert [Limiter(rule="api").spend(member(name)).remaining for name in "xy"] == [1, 1]


def test_an_organisation_is_no_user_but_an_inline_limiter_takes_it(rule, acme):
    rule("2/hour")
    with pytest.raises(ValueError, match="counts per user"):
        Limiter(rule="api").spend(acme)
    inline = Limiter("5/hour", name="inline")
    assert [inline.spend(key).remaining for key in (acme, acme, acme.pk, acme.ada)] == [4, 3, 4, 4]


def test_the_recipe_for_keys_with_plans(client, configure, load, acme):
    configure(KEYS={"key": names_from("API keys with plans")["Keys"]})
    load(block("API keys with plans", "toml"), prune=True)
    owners = [acme, Organisation.objects.create(name="Rich", plan="pro")]
    keys = [OrganisationKey.objects.create_key(name="k", organisation=each)[1] for each in owners]
    callers = [{}, *({"Authorization": f"Api-Key {key}"} for key in keys)]
    assert [passed(client, PATH, 35, headers=each) for each in callers] == [2, 10, 30]


def test_a_subclass_of_users_takes_their_place(client, configure, organisations, acme, monkeypatch):
    auth = SimpleNamespace(user_of_signature={"signed": acme.bob}.get)
    monkeypatch.setitem(sys.modules, "shop.auth", auth)
    users = names_from("Authentication of your own", "callers.md")["SignedUsers"]
    configure(KEYS={"user": users, "organisation": organisations})
    signed = SimpleNamespace(headers={"X-Signature": "signed"})
    assert [left(client, signed), left(client, acme.ada)] == [19, 18]
    assert "RateLimit" not in client.get(PATH, headers={"X-Signature": "forged"})


@pytest.mark.parametrize(
    ("name", "base", "members", "message"),
    [
        ("user", ClientKind, {"model": Group, "from_request": print}, "subclass of Users"),
        ("x", ClientKind, {"from_request": print}, "must be a model"),
        ("x", ClientKind, {"model": Group}, "needs a from_request"),
        ("x", Users, {"search_fields": ["nmae"]}, "Cannot resolve keyword 'nmae'"),
        ("x", Users, {"search_fields": "username"}, "must be a list"),
        ("x", object, {}, "neither a function"),
    ],
)
def test_a_faulty_kind_is_a_check_error(configure, name, base, members, message):
    configure(KEYS={name: type("Kind", (base,), members)})
    (error,) = checks.run_checks(tags=["ratelimit_app"])
    assert message in error.msg


def test_a_tier_that_code_names_can_be_renamed(client, acme):
    Organisation.objects.update(plan="pro")
    assert left(client, acme.bob) == 49
    tier = Tier.objects.get()
    tier.name = "business"
    tier.save()
    assert left(client, acme.bob) == 48
    assert Limiter(rule="organisation").peek(acme, tier="pro").limit == 50


def test_an_organisation_that_authentication_returns_is_the_client(acme):
    request = RequestFactory().get("/")
    request.auth = acme
    assert [Limiter(rule="organisation").spend(key).remaining for key in (request, acme)] == [
        19,
        18,
    ]


def test_explaining_an_organisation_leaves_out_its_users_limits(rule):
    rule({"tier": "anonymous", "rate": "0/hour"})
    told = command("explain", "GET", PATH, "--client", "acme")
    assert told.startswith("Admitted")
    assert "- api: It counts per user or API key" in told


def test_each_of_a_callers_own_limits_names_its_tier(client, acme, rule):
    rule("3/hour")
    Organisation.objects.update(plan="pro")
    report = client.get("/api/limits/", headers=acme.bob.headers).json()
    tiers = {each["name"]: (each["tier"], each["paths"]) for each in report["limits"]}
    assert tiers == {"api": ("authenticated", ["/**"]), "organisation": ("pro", ["/api/**"])}


def test_blocks_are_counted_and_listed_under_one_tier(client, admin_client, acme, rule):
    rule(
        "0/hour",
        {"tier": "pro", "rate": "0/hour"},
        name="organisation",
        key=["organisation"],
        paths=["/api/**"],
    )
    acme.plan = "pro"
    acme.save()
    passed(client, "/api/items/", 3, headers=acme.bob.headers)
    for only in ({}, {"rule": "organisation"}):
        page = admin_client.get("/admin/ratelimit_app/dashboard/", only)
        (row,) = [row for row in page.context["figures"].tiers if row["blocked"]]
        query = {"tier": row["name"], "event__exact": "blocked", **only}
        listed = admin_client.get("/admin/ratelimit_app/record/", query).context["cl"].result_list
        assert sum(record.count for record in listed) == row["blocked"] == 3


def test_a_members_page_shows_the_organisations_override(admin_client, acme):
    act(admin_client, find(admin_client, "acme"), "override", multiplier=3, seconds=3600)
    assert "Acme: ×3" in find(admin_client, "bob").text
