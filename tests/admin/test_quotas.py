"""Quotas on a client's page: what it shows, granting units, and a client's own quota."""

import re

import pytest
from django.contrib.auth.models import Group
from django.utils.html import strip_tags

from ratelimit_app import api
from ratelimit_app.api import Limiter
from ratelimit_app.clients import ClientKind
from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.models import Grant
from ratelimit_app.process import runtime
from tests.helpers import act, find, passed

PATH = "/api/items/"
API = {"paths": ["/api/**"]}
quota = Limiter(rule="api")


class Teams(ClientKind):
    model = Group

    def from_request(self, request):
        return request.user.groups.first() if request.user.is_authenticated else None


@pytest.fixture(autouse=True)
def ada(on_redis, member):
    return member("ada")


@pytest.fixture
def press(admin_client):
    def press(action, **fields):
        fields = {"rule": "api", "click": "one", **fields}
        return act(admin_client, find(admin_client, "ada"), action, **fields)

    return press


def words(page):
    return re.sub(r"\s+", " ", strip_tags(page.text))


def test_use_past_the_quota_the_balance_and_each_grant_are_shown(rule, ada, press, admin_client):
    rule({"rate": "7000/month", "overage": True}, unit="tokens", **API)
    quota.spend(ada, cost=8630)
    assert re.search(r"8,630 of 7,000 used.*Overage: 1,630\.", words(find(admin_client, "ada")))
    assert "Granted 5,000 tokens to ada" in words(press("top_up", units="5,000", note="<i>42"))
    assert "saved already" in words(press("top_up", units="5,000"))
    quota.spend(ada, cost=1200)
    page = find(admin_client, "ada")
    assert "7000 tokens/month: 9,830 of 13,630 used" in words(page)
    assert "Overage: 1,630. From granted units: 1,200. Balance: 3,800." in words(page)
    assert ("ada: +5,000 tokens" in page.text, "&lt;i&gt;42" in page.text) == (True, True)


@pytest.mark.parametrize(("action", "units"), [("take_back", "1000"), ("top_up", "-1,000")])
def test_taking_back_says_what_was_already_used(rule, ada, press, action, units):
    rule("100/month", unit="tokens", **API)
    api.grant(ada, "api", 1000)
    quota.spend(ada, cost=800)
    said = words(press(action, units=units))
    assert "Took back 300 tokens from ada, under api. Already used: 700." in said
    assert not quota.spend(ada)


@pytest.mark.parametrize("typed", ["5000", " 5 000 ", "5\N{NO-BREAK SPACE}000", "+5,000"])
def test_units_as_people_type_them(rule, ada, press, typed):
    rule("10/month", **API)
    press("top_up", units=typed)
    assert api.balance(ada, "api") == 5000


@pytest.mark.parametrize("typed", ["5.000", "5,00", "0", "5k", "", "9" * 20])
def test_an_error_keeps_what_was_typed(rule, press, typed):
    rule("10/month", **API)
    page = press("top_up", units=typed, note="Invoice 7", rolls_over="on")
    form = page.context["top_up"]
    assert (list(form.errors), form["units"].value(), Grant.objects.count()) == (
        ["units"],
        typed,
        0,
    )
    assert 'value="Invoice 7"' in page.text


def test_a_plan_of_zero_is_refused_until_units_are_granted(client, rule, ada, press, admin_client):
    rule("0/month", **API)
    assert passed(client, PATH, 1, headers=ada.headers) == 0
    assert "Still refused by api, until units are granted." in words(press("reset"))
    assert "Rolls over" in words(press("top_up", units="3", rolls_over="on"))
    explain = {"method": "GET", "path": PATH, "user": "ada"}
    url = "/admin/ratelimit_app/dashboard/explain/"
    assert admin_client.post(url, explain).context["explanation"].outcome == "Admitted."
    assert passed(client, PATH, 5, headers=ada.headers) == 3
    explained = admin_client.post(url, explain)
    assert "no wait will help" in explained.context["explanation"].outcome
    for page in (explained, press("reset")):
        assert "0/month: 3 of 3 used, refused until units are granted" in words(page)


def test_a_call_larger_than_the_plan_fits_once_units_are_granted(rule, ada, press):
    rule("100/month", unit="tokens", **API)
    assert [bool(quota.spend(ada, cost=cost)) for cost in (40, 500)] == [True, False]
    assert "40 of 100 used, a cost of 500 is refused until units" in words(press("reset"))
    assert "That has ended." in words(press("top_up", units="440"))
    assert quota.spend(ada, cost=500)


def test_the_form_starts_on_the_organisations_quota_that_refuses(
    client, configure, rule, ada, press, admin_client
):
    configure(KEYS={"team": Teams})
    ada.groups.add(team := Group.objects.create(name="Acme"))
    rule("100/month", **API)
    rule("2/month", name="shared", key=["team"], **API)
    assert passed(client, PATH, 3, headers=ada.headers) == 2
    assert "selected>shared: requests of Acme<" in find(admin_client, "ada").text
    assert "Acme: +4 requests" in words(press("top_up", rule="shared", units="4"))
    assert (api.balance(team, "shared"), passed(client, PATH, 9, headers=ada.headers)) == (4, 4)


def test_an_own_quota_is_set_and_ended(rule, ada, press):
    rule("10/month", **API)
    assert "Its own quota is 2,500, in place of 10." in words(press("own_quota", units="2,500"))
    assert quota.peek(ada).limit == 2500
    assert "Its own quota is" not in words(press("own_quota", units=""))
    assert quota.peek(ada).limit == 10


def test_overrides_that_an_older_keeper_publishes_still_apply():
    active, old = runtime.up_to_date(), {"clients": ["u1"], "ends": 1e12}
    published = [{**old, "multiplier": 2, "extra": 0}, {**old, "extra": 50}]
    active.follow(active.rulebook.with_lists({"overrides": published}))
    assert [each.multiplier for each in active.feature(Lists).overrides.all] == [2]
