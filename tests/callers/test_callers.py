"""Who a request is counted as."""

import pytest
from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.db import connection
from django.http import HttpResponse
from django.test import Client
from django.test.utils import CaptureQueriesContext
from rest_framework_simplejwt.tokens import AccessToken

from ratelimit_app.api import Limiter
from ratelimit_app.models import Tier
from tests.helpers import NO, OK, basic, passed, stats, statuses, without_middleware

pytestmark = pytest.mark.usefixtures("each_store")


@pytest.fixture
def plans(rule):
    Tier.objects.create(name="pro")
    rule({"tier": "anonymous", "rate": "2/hour"}, "3/hour", {"tier": "pro", "rate": "5/hour"})


def signed_in(user, how):
    if how == "token":
        return Client(headers=user.headers)
    if how == "jwt":
        return Client(headers={"Authorization": f"Bearer {AccessToken.for_user(user)}"})
    client = Client()
    client.force_login(user)
    return client


@pytest.mark.usefixtures("plans")
@pytest.mark.parametrize("how", ["token", "jwt", "session"])
@pytest.mark.parametrize(
    "view", ["items", "unthrottled", "skips-throttles", "cached", "wrapped", "nowhere"]
)
def test_users_behind_one_address_get_their_own_tier_and_counter(client, member, how, view):
    path = f"/api/{view}/"
    callers = [member("a", "pro"), member("b", "pro"), member("c")]
    assert [passed(signed_in(user, how), path, 7) for user in callers] == [5, 5, 3]
    assert passed(client, path, 7) == 2


@pytest.mark.usefixtures("plans")
def test_the_throttle_alone_knows_tiers(client, member, settings):
    without_middleware(settings)
    assert passed(client, "/api/items/", 7, headers=member("a", "pro").headers) == 5


@pytest.mark.usefixtures("plans")
def test_with_the_throttle_a_request_authenticates_once(client, member):
    headers = member("a", "pro").headers
    with CaptureQueriesContext(connection) as queries:
        client.get("/api/items/", headers=headers)
    assert len([query for query in queries if "authtoken" in query["sql"]]) == 1


@pytest.mark.usefixtures("plans")
def test_asking_the_views_authenticators_leaves_body_and_csrf_to_the_view(member):
    client = Client(enforce_csrf_checks=True)
    client.force_login(member("a", "pro"))
    post = {"data": {"n": 1}, "content_type": "application/json"}
    assert client.post("/api/unthrottled/", **post).status_code == 403
    client.cookies["csrftoken"] = token = "x" * 32
    response = client.post("/api/unthrottled/", headers={"X-CSRFToken": token}, **post)
    assert response.json() == {"user": "a", "data": {"n": 1}}
    assert response["X-RateLimit-Limit"] == "5"


@pytest.mark.usefixtures("plans")
@pytest.mark.parametrize("path", ["/api/private/", "/api/unthrottled/"])
def test_bad_tokens_pay_as_anonymous(client, path):
    assert statuses(client, path, 3, headers={"Authorization": "Token bad"}) == [401, 401, NO]


def test_the_highest_tier_wins_by_user_or_group(client, rule, member):
    user = member("a", "pro")
    user.groups.add(staff := Group.objects.create(name="staff"))
    Tier.objects.create(name="gold", rank=5).groups.add(staff)
    rule({"tier": "pro", "rate": "1/hour"}, {"tier": "gold", "rate": "9/hour"})
    assert client.get("/api/items/", headers=user.headers)["X-RateLimit-Limit"] == "9"
    user.groups.clear()
    assert client.get("/api/items/", headers=user.headers)["X-RateLimit-Limit"] == "1"


def test_a_tier_without_rows_uses_the_authenticated_ones(client, rule, member):
    rule("1/hour", {"tier": "authenticated", "rate": "4/hour"})
    assert passed(client, "/api/items/", 5, headers=member("a", "pro").headers) == 4


def test_renaming_a_tier_keeps_its_limits(client, rule, member):
    user = member("a", "pro")
    rule("1/hour", {"tier": "pro", "rate": "4/hour"})
    tier = Tier.objects.get()
    tier.name = "plus"
    tier.save()
    assert passed(client, "/api/items/", 5, headers=user.headers) == 4


def domain(request):
    return request.user.email.partition("@")[2]  # Raises for the anonymous.


def plan(request):
    return request.headers.get("X-Plan")


@pytest.mark.parametrize("path", ["/api/items/", "/api/unthrottled/"])
def test_a_key_of_the_sites_own_is_shared_and_falls_back_to_the_address(
    client, rule, member, configure, path
):
    configure(KEYS={"org": "tests.callers.test_callers.domain"})
    rule("3/hour", key=["org"])
    assert [passed(client, path, 2, headers=member(name).headers) for name in "ab"] == [2, 1]
    assert [passed(client, path, 4, REMOTE_ADDR=f"192.0.2.{n}") for n in (1, 2)] == [3, 3]


@pytest.mark.usefixtures("plans")
def test_the_tier_hook_comes_first(client, member, configure):
    configure(TIER="tests.callers.test_callers.plan")
    headers = member("a").headers

    def limit(**extra):
        return client.get("/api/items/", headers=headers | extra)["X-RateLimit-Limit"]

    assert [limit(), limit(**{"X-Plan": "pro"}), limit(**{"X-Plan": "nonsense"})] == ["3", "5", "3"]


def test_a_forged_header_changes_nothing_and_is_logged_once(client, rule, caplog):
    rule("2/hour", key=["ip"])
    forged = [{"X-Forwarded-For": f"203.0.113.{n}"} for n in range(3)]
    assert [client.get("/page/", headers=each).status_code for each in forged] == [OK, OK, NO]
    assert caplog.text.count('RATELIMIT = {"TRUSTED_PROXIES": ["127.0.0.1"]}') == 1


def test_clients_of_a_trusted_proxy_have_their_own_counters(client, rule, configure):
    configure(TRUSTED_PROXIES=["127.0.0.0/8"])
    rule("1/hour", key=["ip"])
    sent = ["203.0.113.1:50", "203.0.113.2", "9.9.9.9, 203.0.113.1:51"]
    responses = [client.get("/page/", headers={"X-Forwarded-For": each}) for each in sent]
    assert [response.status_code for response in responses] == [OK, OK, NO]


def test_staff_are_never_limited_on_our_admin_pages(admin_client, client, rule):
    rule("0/hour", key=["ip"])
    for page in ("", "rule/", "rule/add/", "tier/", "dashboard/"):
        assert admin_client.get(f"/admin/ratelimit_app/{page}").status_code == OK
    assert admin_client.get("/admin/jsi18n/").status_code == OK
    assert admin_client.get("/admin/auth/user/").status_code == NO
    assert admin_client.get("/page/ratelimit_app/").status_code == NO
    assert client.get("/admin/ratelimit_app/rule/").status_code == NO


@pytest.mark.usefixtures("plans")
def test_a_drf_view_behind_a_plain_one_moves_the_charge_to_its_user(client, member):
    member("ada", "pro")
    assert passed(client, "/api/wrapped-basic/", 7, headers=basic("ada", "right")) == 5
    assert passed(client, "/page/", 7, headers=basic("ada", "right")) == 2


def anything(request):
    return object()


def test_a_hook_that_returns_no_text_is_no_free_pass(client, rule, configure):
    configure(KEYS={"odd": "tests.callers.test_callers.anything"})
    rule("2/hour", key=["odd"])
    assert passed(client, "/page/", 4) == 2


def test_a_user_built_from_a_key_in_text_has_their_tier(rule, member):
    member("ada", "pro")
    rule("1/hour", {"tier": "pro", "rate": "5/hour"})
    model = get_user_model()
    from_token = model(pk=str(model.objects.get(username="ada").pk))
    assert Limiter(rule="api").peek(from_token).limit == 5


def test_a_write_that_was_served_over_the_limit_is_not_counted_as_blocked(client, rule, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.failing_middleware"]
    rule("1/hour")
    rule("9/hour", name="errors", count=["5xx"])
    assert statuses(client, "/page/", 2, "post") == [500, 500]
    assert stats() == {"api": (2, 0, 0), "errors": (2, 0, 0)}


def failing_middleware(get_response):
    return lambda request: HttpResponse(status=500)
