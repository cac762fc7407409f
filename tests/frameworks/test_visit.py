"""When a Django request is decided, and explain on the same routes."""

from unittest.mock import Mock

import pytest
from django.http import HttpResponse, StreamingHttpResponse
from rest_framework.decorators import api_view
from rest_framework.response import Response

from ratelimit_app.frameworks.django import stages
from ratelimit_app.frameworks.django import visit as visit_module
from ratelimit_app.frameworks.django.ending import ClosedVisit
from ratelimit_app.frameworks.django.joining import visit_of
from ratelimit_app.frameworks.django.visit import VISIT, Visit
from ratelimit_app.models import AccessEntry
from tests.helpers import NO, OK, command


@pytest.mark.parametrize("key", ["ip", "user"])
def test_a_visit_lasts_until_its_response_closes(client, serve, rule, key):
    def view(request):
        seen.append((visit := visit_of(request)).stage)
        return StreamingHttpResponse(seen.append(visit.stage) or "part" for _ in range(1))

    seen = []
    rule("9/hour", key=[key])
    serve(view)
    request = (response := client.get("/")).wsgi_request
    assert isinstance(vars(request)[VISIT], Visit)
    assert response.getvalue() == b"part"
    assert seen == [stages.DECIDED, stages.ANSWERED]
    assert isinstance(vars(request)[VISIT], ClosedVisit)


@pytest.mark.parametrize(("key", "point"), [("ip", "arrive"), ("user", "throttle")])
def test_where_a_drf_request_is_decided(client, serve, rule, key, point):
    def before_drf(request):
        applied.append(bool(visit_of(request).ticket.rules))
        return drf_view(request)

    applied, drf_view = [], api_view()(lambda request: Response())
    vars(before_drf).update(vars(drf_view))
    rule("9/hour", key=[key])
    serve(before_drf)
    assert client.get("/")["X-RateLimit-Remaining"] == "8"
    assert applied == [point == "arrive"]


@pytest.mark.parametrize(("url", "status"), [("/page/", OK), ("/missing/", 404)])
def test_a_request_is_decided_once_if_no_rule_waits(either_client, rule, monkeypatch, url, status):
    rule("9/hour", name="scanners", mode="shadow", key=["ip"], count=["404"])
    rule("9/hour", name="tokens", key=["user"], only_with=["header:Authorization"])
    rule(name="overload", shed_load=True)
    monkeypatch.setattr(visit_module, "decide", decide := Mock(wraps=visit_module.decide))
    assert either_client.get(url).status_code == status
    assert decide.call_count == 1


@pytest.mark.parametrize(("other_key", "passes"), [("header:X-Team", 2), ("route", 3)])
def test_rules_are_gone_through_at_the_view_only_if_one_needs_it(
    either_client, rule, monkeypatch, other_key, passes
):
    rule("9/hour", name="scanners", key=["ip"], count=["404"])
    rule("1/hour", key=["user", other_key])
    monkeypatch.setattr(visit_module, "decide", decide := Mock(wraps=visit_module.decide))
    assert either_client.get("/page/").status_code == OK
    assert decide.call_count == passes
    assert either_client.get("/page/").status_code == NO


def answer_from_cache(get_response):
    return lambda request: HttpResponse()


def test_a_shadow_rule_on_the_path_does_not_hide_the_rules_of_a_view_that_is_not_reached(
    client, rule, settings
):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.answer_from_cache"]
    rule("9/hour", name="scanners", mode="shadow", key=["ip"], count=["404"])
    rule("1/hour", paths=[], views=["user"], key=["ip"])
    assert [client.get("/users/1/").status_code for _ in range(2)] == [OK, NO]


def test_a_middleware_that_is_listed_twice_charges_once(either_client, rule, settings, serve):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, settings.MIDDLEWARE[-1]]
    rule("9/hour")
    serve(lambda request: HttpResponse())
    assert either_client.get("/")["X-RateLimit-Remaining"] == "8"


def test_explain_knows_that_staff_are_exempt_on_our_pages(admin_client, rule):
    rule("0/hour")
    page = "/admin/ratelimit_app/rule/"
    assert admin_client.get(page).status_code == OK
    assert command("explain", "GET", page, "--user", "admin").startswith("Admitted without limit")
    assert command("explain", "GET", page).startswith("Refused by api")


def test_with_limits_switched_off_an_admin_page_does_not_bring_the_deny_list_back(
    admin_client, client, configure
):
    configure(ENABLED=False)
    AccessEntry.objects.create(network="192.0.2.1")
    admin_client.get("/admin/ratelimit_app/dashboard/")
    assert client.get("/page/", REMOTE_ADDR="192.0.2.1").status_code == OK
