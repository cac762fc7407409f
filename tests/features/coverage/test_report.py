import json
import re
from html import unescape

import pytest
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.utils.decorators import method_decorator
from django.views import View

from ratelimit_app.admin.presets import PRESETS
from ratelimit_app.decorators import limit
from ratelimit_app.models import Rule
from tests.helpers import command, passed, save_preset

pytestmark = [pytest.mark.django_db, pytest.mark.urls("tests.features.coverage.site")]
PAGE = "/admin/ratelimit_app/rule/coverage/"


def rows():
    found = json.loads(command("coverage", "--json"))
    return {row["route"]: (row["level"], row["rules"]) for row in found}


@pytest.mark.parametrize(
    ("fields", "level", "admitted"),
    [
        ({}, "protected", 1),
        ({"methods": ["POST"]}, "protected", 1),
        ({"methods": ["GET"]}, "unprotected", 3),
        ({"mode": "shadow"}, "unprotected", 3),
        ({"only_with": ["header:X-Key"]}, "unprotected", 3),
        ({"count": ["404"], "key": ["ip"]}, "unprotected", 3),
        ({"hosts": ["testserver"]}, "partly", 1),
    ],
)
def test_a_level_says_what_requests_get(client, rule, fields, level, admitted):
    rule("1/day", paths=["/api/**"], **fields)
    assert rows()["/api/orders/"] == (level, ["api"])
    assert passed(client, "/api/orders/", 3, method="post") == admitted


def test_rules_that_are_off_or_reach_only_a_part(rule):
    rule("1/day", name="off", paths=["/enter/"], mode="off")
    rule("1/day", name="one-team", paths=["/teams/a/session/"])
    rule("1/day", name="posts", paths=["/confirm/"], methods=["POST"])
    rule({"tier": "anonymous", "rate": "1/day"}, name="guests", paths=["/api/tokens/"])
    rule("1/day", name="login", paths=["/admin/login/"])
    found = rows()
    assert found["/enter/"] == ("unprotected", [])
    assert found["/teams/*/session/"] == ("unprotected", ["one-team"])
    assert [found[path][0] for path in ("/confirm/", "/api/tokens/", "/admin/login/")] == [
        "partly"
    ] * 3
    assert next(iter(found)) == "/enter/"
    assert re.search(r"unprotected +/enter/ +off \(off\)", command("coverage"))


def test_the_command_names_a_guard_of_the_whole_site_once(rule):
    rule("30/hour", name="guessing", key=["ip"], count=["401"], exclude=["/confirm/"])
    rule("1/day", name="door", paths=["/enter/"])
    *routes, last = command("coverage").splitlines()
    assert last == "For the whole site: guessing (only 401)"
    assert {line.split()[1] for line in routes if "guessing (" in line or "door" in line} == {
        "/enter/"
    }


def test_presets_for_the_whole_site_protect_no_page(admin_client):
    for name in PRESETS.keys() - {"crowds"}:
        save_preset(admin_client, name)
    Rule.objects.update(mode="enforce")
    found = rows()
    assert found["/enter/"][0] == "unprotected"
    assert "scanners" in found["/enter/"][1]
    assert found["/admin/login/"][0] == found["/api/orders/"][0] == "protected"
    assert admin_client.get(PAGE).text.count("scanners (only 404)") == 1


def test_limits_in_code_count(serve, rule):
    def view(request):
        return HttpResponse()

    class Form(View):
        def get(self, request):
            return HttpResponse()

        @method_decorator(limit("1/day"))
        def post(self, request):
            return HttpResponse()

    rule("1/day", name="named", paths=[])
    serve(
        login_required(limit("1/day")(view)),
        limit(rule="named")(view),
        limit(rule="missing")(view),
        limit("1/day", mode="shadow")(view),
        Form.as_view(),
    )
    assert [rows()[f"/{number}/"] for number in range(5)] == [
        ("protected", ["@limit"]),
        ("protected", ["named"]),
        ("unprotected", []),
        ("unprotected", ["@limit"]),
        ("partly", ["@limit"]),
    ]


def test_a_link_starts_a_rule_for_the_route(admin_client):
    link = re.search(r'href="([^"]*paths=/teams[^"]*)"', admin_client.get(PAGE).text)[1]
    form = admin_client.get(unescape(link)).context["adminform"].form
    assert form.initial == {"name": "teams-session", "paths": ["/teams/*/session/"]}


def test_the_page_needs_permission(client, django_user_model):
    client.force_login(django_user_model.objects.create(username="staff", is_staff=True))
    assert client.get(PAGE).status_code == 403
