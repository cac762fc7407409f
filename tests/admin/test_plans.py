"""Presets and plans that could do harm, and what a rule's summary and the list say."""

import time
import tomllib

import pytest
import time_machine
from django.contrib.auth import authenticate
from django.contrib.auth.forms import AuthenticationForm
from django.contrib.auth.models import Group
from django.http import HttpResponse
from django.urls import path
from django.views import View

from ratelimit_app.admin.presets import PRESETS
from ratelimit_app.models import Rule, Tier
from tests.docs import DOCS
from tests.helpers import act, find, passed, rule_form, save_preset
from tests.site import urls

pytestmark = pytest.mark.django_db
ADMIN = "/admin/ratelimit_app/"
CUT = "which is less than the lower tier"


class PrefixedLogin(View):
    def post(self, request):
        authenticate(request, username=request.POST["login-username"], password="x")
        return HttpResponse()


class TwoForms(PrefixedLogin):
    login_prefix, login_form_class = "login", AuthenticationForm


@pytest.mark.parametrize("view", [PrefixedLogin, TwoForms])
def test_a_login_with_an_unexpected_field_gets_five_guesses(admin_client, client, settings, view):
    routes = [*urls.urlpatterns, path("shop/login/", view.as_view(), name="login")]
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": routes})
    save_preset(admin_client, "login")
    guess = {"method": "post", "data": {"login-username": "ada"}}
    assert passed(client, "/shop/login/", 9, **guess) == 5
    notices = " ".join(admin_client.get(f"{ADMIN}rule/").context["notices"])
    assert ("name the account in field:login-username" in notices) == (view is PrefixedLogin)


def test_missing_images_lock_nobody_out(admin_client, client, settings):
    settings.MEDIA_URL, settings.STATIC_URL = "media/", "https://cdn.example.com/"
    save_preset(admin_client, "scanners")
    assert (Rule.objects.get().mode, Rule.objects.get().exclude[0]) == ("shadow", "/media/**")
    Rule.objects.update(mode="enforce")
    assert sum(passed(client, f"/media/{n}.png", 1) for n in range(65)) == 65
    assert sum(passed(client, f"/wp-admin/{n}/", 1) for n in range(65)) == 60


@pytest.mark.parametrize("count", [1, 7, 48])
def test_api_plans_give_each_tier_more_than_the_one_below(admin_client, count):
    Tier.objects.bulk_create(Tier(name=f"t{n}", rank=n) for n in range(count))
    (preset,) = PRESETS["api"]()
    assert len({row["rate"] for row in preset["limits"]}) == 4 + 2 * count
    save_preset(admin_client, "api")
    assert CUT not in admin_client.get(f"{ADMIN}rule/").text


@pytest.mark.parametrize(
    ("low", "high", "is_cut"),
    [
        (["500/month"], ["5000/month"], False),
        (["5000/month"], ["500/month"], True),
        (["1000/day"], ["5000/month"], True),
        (["10/minute", "1000/day"], ["600/minute"], False),
        (["10/minute", "1000/day"], ["20000/day"], False),
        (["unlimited"], ["9/second"], True),
        ([{"concurrent": 3}], [{"concurrent": 2}], True),
        ([], ["1/hour"], False),
    ],
)
def test_a_higher_tier_that_gets_less(admin_client, rule, low, high, is_cut):
    Tier.objects.bulk_create([Tier(name="low", rank=1), Tier(name="high", rank=2)])
    rows = [("low", row) for row in low] + [("high", row) for row in high]
    rule(
        *({"tier": t, **({"rate": r} if isinstance(r, str) else r)} for t, r in rows),
        paths=["/page/"],
    )
    pages = (
        "rule/",
        f"rule/{Rule.objects.get().pk}/change/",
        f"tier/{Tier.objects.first().pk}/change/",
    )
    assert {CUT in admin_client.get(ADMIN + page).text for page in pages} == {is_cut}


def test_a_new_top_tier_with_no_rows_is_warned_of(admin_client, rule, member):
    member("ada", "pro")
    rule("500/month", {"tier": "pro", "rate": "5000/month"}, paths=["/api/**"])
    saved = admin_client.post(
        f"{ADMIN}tier/add/", {"name": "top", "rank": 9, "_continue": ""}, follow=True
    )
    assert CUT in " ".join(map(str, saved.context["messages"]))
    assert "api</a>: 500/month (it has no row of its own)" in saved.text
    assert CUT in act(admin_client, find(admin_client, "ada"), "tier", assigned="top").text


def test_a_tier_that_its_groups_members_would_not_get(admin_client, member):
    member("ada", "free").groups.add(group := Group.objects.create(name="Paying"))
    form = {"name": "pro", "rank": 0, "groups": group.pk}
    page = admin_client.post(f"{ADMIN}tier/add/", form, follow=True).text
    assert "Members who get “free” instead, which has rank 0: 1." in page
    assert "It has the same rank as free." in page


def test_the_demos_plans_rise(admin_client, load, configure):
    configure(KEYS={"organisation": "os.getcwd"})
    load(text := (DOCS.parent / "project" / "rules.toml").read_text())
    assert len(tomllib.loads(text)["tiers"]) == 3
    assert CUT not in admin_client.get(f"{ADMIN}rule/").text


def test_the_summary_names_the_methods_and_the_other_rules(admin_client, rule):
    rule("1/hour", name="api", paths=["/api/**"])
    rule("1/hour", name="by-view", views=["item-list"], hosts=["a.com"])
    rule("1/hour", name="reads", paths=["/api/**"], methods=["GET"])
    rule("1/hour", name="elsewhere", paths=["/**"], exclude=["/api/**"])
    form = rule_form({"rate": "1/hour"}, paths="/api/items/", methods="post, put")
    summary = admin_client.post(f"{ADMIN}rule/preview/", form).text
    assert "It covers POST, PUT on these routes" in summary
    assert "same requests too:</b> api, by-view</p>" in summary


def test_the_list_says_when_a_rule_last_matched(admin_client, client, rule):
    def matched():
        page = admin_client.get(f"{ADMIN}rule/").text
        return page.split('rl-matched">')[1].split("<")[0].replace("\xa0", " ")

    rule("9/hour", paths=["/page/"])
    assert matched() == "No match on record"
    client.get("/page/")
    assert matched() == "Matched just now"
    with time_machine.travel(time.time() + 3.5 * 3600):
        assert matched() == "Last matched 3 hours ago"


def test_the_presets_together_get_no_warning_of_a_lower_tier(admin_client):
    for name in ("api", "crowds"):
        save_preset(admin_client, name)
    assert "which is less than" not in admin_client.get("/admin/ratelimit_app/rule/").text
