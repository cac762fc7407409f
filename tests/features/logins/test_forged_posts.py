"""Posts that fail the CSRF check, under rules by a value that names a victim."""

import pytest
from django.core.exceptions import PermissionDenied
from django.http import HttpResponseRedirect
from django.test import Client
from django.views.decorators.csrf import csrf_exempt

from ratelimit_app.conf import MIDDLEWARE
from tests.helpers import NO, OK, statuses

pytestmark = pytest.mark.usefixtures("on_redis")
PHONE = {"data": {"phone": "555"}, "headers": {"X-Phone": "555"}}


def posts(client, times, path="/users/7/?phone=555"):
    return statuses(client, path, times, "post", **PHONE)


def to_home(request, reason):
    return HttpResponseRedirect("/")


@pytest.fixture
def forger():
    return Client(enforce_csrf_checks=True)


@pytest.fixture(params=["before ours", "after ours"])
def _either_order(request, settings):
    if request.param == "after ours":
        settings.MIDDLEWARE = [MIDDLEWARE, *settings.MIDDLEWARE[:-1]]


@pytest.mark.usefixtures("_either_order")
@pytest.mark.parametrize("part", ["field:phone", "query:phone", "header:X-Phone", "kwarg:pk"])
def test_they_spend_nothing_of_the_victims(client, forger, rule, part):
    rule("2/hour", key=[part], lockout=["1h"])
    assert posts(forger, 4) + posts(client, 3) == [403] * 4 + [OK, OK, NO]


@pytest.mark.usefixtures("_either_order")
def test_nor_where_their_status_counts(client, forger, rule):
    rule("2/hour", key=["field:phone"], count=["2xx", "4xx"])
    assert posts(forger, 4) + posts(client, 3) == [403] * 4 + [OK, OK, NO]


def test_nor_with_the_sites_own_failure_view(client, forger, rule, settings):
    settings.CSRF_FAILURE_VIEW = f"{__name__}.to_home"
    rule("2/hour", key=["field:phone"])
    assert posts(forger, 4) + posts(client, 3) == [302] * 4 + [OK, OK, NO]


def test_nor_where_drf_checks(client, forger, rule, member):
    rule("2/hour", key=["field:phone"])
    forger.force_login(member("eve"))
    assert posts(forger, 4, "/api/echo/") + posts(client, 3) == [403] * 4 + [OK, OK, NO]


@pytest.mark.usefixtures("_either_order")
def test_their_address_still_pays(forger, rule):
    rule("2/hour", key=["field:phone"])
    rule("3/hour", name="address", key=["ip"])
    assert posts(forger, 4) == [403, 403, 403, NO]


@pytest.mark.parametrize("decorate", [csrf_exempt, lambda view: view])
def test_a_views_own_403_spends(client, rule, serve, decorate):
    def forbid(request):
        raise PermissionDenied

    serve(decorate(forbid))
    rule("2/hour", key=["field:phone"])
    assert posts(client, 3, "/") == [403, 403, NO]
