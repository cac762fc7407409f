"""What does not apply to a request changes nothing in its response, and nor does a shadow rule."""

import random
from datetime import timedelta

import pytest
from django.conf import settings as site_settings
from django.contrib.auth import authenticate
from django.contrib.auth import middleware as auth_middleware
from django.db import connection
from django.http import HttpResponse
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import path
from django.utils import timezone
from ninja import NinjaAPI
from ninja.security import HttpBasicAuth
from rest_framework import authentication
from rest_framework.exceptions import AuthenticationFailed

from ratelimit_app.models import AccessEntry, Override
from ratelimit_app.process import runtime
from ratelimit_app.wsgi import RateLimitMiddleware
from tests.helpers import NO, OK, basic, commands_sent, publish, statuses
from tests.site import urls, views

checked = []


class DrfBasic(authentication.BasicAuthentication):
    def authenticate(self, request):
        checked.append("drf")
        return super().authenticate(request)


class NinjaBasic(HttpBasicAuth):
    def authenticate(self, request, username, password):
        checked.append("ninja")
        return authenticate(request, username=username, password=password)


ninja_api = NinjaAPI(urls_namespace="independence")
ninja_api.get("/", auth=NinjaBasic())(lambda request: str(request.auth))
AUTHENTICATION = {"authentication_classes": [DrfBasic, authentication.SessionAuthentication]}
urlpatterns = [
    path("v/plain/", views.page, name="plain"),
    path("v/personal/", lambda request: HttpResponse(str(request.user)), name="personal"),
    path("v/drf/", views.Echo.as_view(**AUTHENTICATION), name="drf"),
    path("v/private/", views.Private.as_view(**AUTHENTICATION), name="private"),
    path("v/bare/", views.Echo.as_view(throttle_classes=[], **AUTHENTICATION), name="bare"),
    path("v/ninja/", ninja_api.urls),
    *urls.urlpatterns,
]
VIEWS = ["plain", "personal", "drf", "private", "bare"]
PATHS = [*(f"/v/{name}/" for name in [*VIEWS, "ninja", "nowhere"]), "/v/drf"]


@pytest.fixture(autouse=True)
def _site(settings, monkeypatch):
    def get_user(request, get=auth_middleware.auth.get_user):
        checked.append("session")
        return get(request)

    settings.ROOT_URLCONF = __name__
    # It stands below ours, so a response has its header only if the request has got that far.
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.middleware.clickjacking.XFrameOptionsMiddleware",
    ]
    monkeypatch.setattr(auth_middleware.auth, "get_user", get_user)


def answer(response):
    cookies = sorted(response.cookies)
    return response.status_code, response.content, dict(response.headers), cookies


def session_of(user):
    client = Client()
    client.force_login(user)
    return {"Cookie": f"sessionid={client.cookies[site_settings.SESSION_COOKIE_NAME].value}"}


def rules_in_force(dice):
    for number in range(dice.randint(1, 2)):
        fields = {"name": f"r{number}", "key": dice.choice([["ip"], ["ip"], ["user"], ["global"]])}
        if dice.random() < 0.2:
            fields["count"] = ["401", "404"]
        if dice.random() < 0.2:
            fields["lockout"] = ["1h"]
        yield [f"{dice.randint(2, 12)}/hour"], fields | {"paths": ["/v/**"]}


def bystanders(dice, rule, stranger):
    """Each adds something that must change nothing for the requests of the test."""

    def shadow(name, *limits, **fields):
        return lambda: rule(*limits or ["1/hour"], name=name, mode="shadow", **fields)

    def entry(action, **target):
        return lambda: AccessEntry.objects.create(action=action, **target)

    def override():
        ends = timezone.now() + timedelta(days=1)
        Override.objects.create(user=stranger, clients=[f"u{stranger.pk}"], multiplier=9, ends=ends)

    return {
        "shadow by user": shadow("s1", key=["user"]),
        "shadow by tier": shadow("s2", {"tier": "pro", "rate": "1/day"}, "2/day", key=["ip"]),
        "shadow by view": shadow("s3", views=dice.sample(VIEWS, 2), key=["ip"], lockout=["1m"]),
        "shadow slots": shadow("s4", {"concurrent": 1}),
        "shadow guard": shadow("s5", key=["ip"], count=["401", "404"]),
        "shadow logins": shadow("s6", key=["ip", "field:username"], count="failed_logins"),
        "shadow shedding": shadow("s7", shed_load=True),
        "another view": lambda: rule("0/hour", name="o1", views=["page"]),
        "another scope": lambda: rule("0/hour", name="o2", scopes=["exports"]),
        "another path": lambda: rule("1/month", name="o3", paths=["/api/**"]),
        "another method": lambda: rule("0/hour", name="o4", methods=["PUT"]),
        "another header": lambda: rule("0/hour", name="o5", only_with=["header:X-Other"]),
        "denied address": entry("deny", network="203.0.113.0/24"),
        "allowed address": entry("allow", network="198.51.100.1"),
        "denied user": entry("deny", user=stranger),
        "allowed user": entry("allow", user=stranger),
        "override": override,
    }


@pytest.mark.parametrize("seed", range(60))
def test_bystanders_change_nothing(seed, on_redis, rule, member):
    dice = random.Random(seed)
    ada, stranger = member("ada", "pro"), member("stranger")
    credentials = [{}, basic("ada", "right"), basic("ada", "wrong"), session_of(ada), ada.headers]
    credentials.append({"Cookie": f"sessionid={'x' * 32}"})
    requests = [
        (dice.choice(["GET", "GET", "POST"]), dice.choice(PATHS), dice.choice(credentials))
        for _ in range(30)
    ]
    for limits, fields in rules_in_force(dice):
        rule(*limits, **fields)

    def run():
        on_redis.client.flushall()
        runtime.reset()
        seen = []
        for method, url, headers in requests:
            checked.clear()
            # For up to a second, a cached refusal repeats the other limits' earlier figures.
            runtime.current().engine.refusal_cache.clear()
            response = Client().generic(method, url, headers=headers)
            seen.append((answer(response), len(checked) if response.status_code == NO else None))
        return seen

    alone = run()
    added = dict(dice.sample(list(bystanders(dice, rule, stranger).items()), 3))
    for add in added.values():
        add()
    for request, before, after in zip(requests, alone, run(), strict=True):
        assert after[0] == before[0], (list(added), request)
        # A client on the allow list has to be recognised before it is refused.
        assert after[1] == before[1] or "allowed user" in added, (list(added), request)


BESIDES = {
    "nothing": lambda rule, user: None,
    "a shadow rule on another view": lambda rule, user: rule(
        "1/hour", name="b", views=["page"], mode="shadow"
    ),
    "a shadow rule by user": lambda rule, user: rule("1/hour", name="b", mode="shadow"),
    "a denied user": lambda rule, user: AccessEntry.objects.create(action="deny", user=user),
    "an allowed user": lambda rule, user: AccessEntry.objects.create(action="allow", user=user),
    "a rule by user": lambda rule, user: rule(
        "3/day", {"tier": "anonymous", "rate": "2/day"}, name="b"
    ),
}


@pytest.mark.parametrize("is_denied", [False, True])
@pytest.mark.parametrize("besides", BESIDES)
@pytest.mark.parametrize("url", ["/v/private/", "/v/bare/", "/v/ninja/", "/v/personal/"])
@pytest.mark.parametrize("accept", ["application/json", "text/html"])
def test_an_address_that_is_refused_learns_nothing_of_a_password(
    either_client, rule, member, besides, url, accept, is_denied
):
    ada = member("ada")
    if is_denied:
        AccessEntry.objects.create(action="deny", user=ada)
    rule("2/hour", key=["ip"], paths=["/v/**"])
    BESIDES[besides](rule, member("other"))
    assert statuses(either_client, "/v/plain/", 2) == [OK, OK]
    guesses = [basic("ada", "right"), basic("ada", "wrong"), session_of(ada)]
    guesses.append({"Cookie": f"sessionid={'x' * 32}"})
    checked.clear()
    right, *others = (
        answer(either_client.get(url, headers=h | {"Accept": accept})) for h in guesses
    )
    assert right[0] == NO
    assert others == [right] * 3
    assert not checked or besides in ("an allowed user", "a rule by user")


def test_rules_by_address_and_by_user_are_still_one_call(client, rule, member, on_redis):
    rule("9/hour", key=["ip"])
    rule("9/hour", name="each")
    headers = member("ada").headers
    client.get("/api/items/", headers=headers)
    with commands_sent(on_redis) as commands:
        assert client.get("/api/items/", headers=headers)["RateLimit"].count(";r=7;") == 2
    assert [words[0] for words in commands] == ["EVALSHA"]


@pytest.mark.parametrize("has_throttle", [True, False])
def test_a_refusal_and_a_shadow_rule_leave_a_one_time_signature_alone(
    client, rule, member, serve, clock, has_throttle
):
    ada, used = member("ada"), set()

    class OneTime(authentication.BaseAuthentication):
        def authenticate(self, request):
            if (signature := request.headers["Authorization"]) in used:
                raise AuthenticationFailed
            used.add(signature)
            return ada, None

    options = {} if has_throttle else {"throttle_classes": []}
    serve(views.Private.as_view(authentication_classes=[OneTime], **options))
    rule("1/minute", key=["ip"], count=["404"])
    rule("9/hour", name="trial", mode="shadow")
    client.get("/nowhere/")
    with CaptureQueriesContext(connection) as queries:
        assert client.get("/", headers={"Authorization": "Signed 1"}).status_code == NO
    assert not queries
    clock.sleep(60)
    assert client.get("/", headers={"Authorization": "Signed 1"}).status_code == OK


def test_a_view_that_uses_the_user_still_varies_by_cookie(
    either_client, client, async_client, rule, member
):
    rule("9/hour")
    client.force_login(ada := member("ada"))
    async_client.force_login(ada)
    for url, varies in (("/v/plain/", False), ("/v/personal/", True)):
        checked.clear()
        response = either_client.get(url)
        assert ("Cookie" in response["Vary"], checked) == (varies, ["session"])
    assert response.text == "ada"


def test_a_wrapper_identifies_nobody_whom_an_address_rule_refuses(rule, on_redis):
    rule("1/hour", key=["ip"])
    rule("9/hour", name="trial", mode="shadow")
    publish()
    asked, heard = [], []
    service = RateLimitMiddleware(
        lambda environ, start: start("200 OK", []) or [], on_redis.url, identify=asked.append
    )
    for _ in range(2):
        service({"REQUEST_METHOD": "GET"}, lambda status, headers: heard.append(int(status[:3])))
    service.process.close()
    assert (heard, len(asked)) == ([OK, NO], 1)


def test_junk_tokens_raise_no_warning_but_a_view_that_checks_tokens_does(
    client, admin_client, rule, settings
):
    def checks_itself(request):
        return HttpResponse(status=OK if request.headers.get("X-Api-Key") == "right" else 401)

    def notices():
        return admin_client.get("/admin/ratelimit_app/rule/").context["notices"]

    routes = [path("v/own/", checks_itself, name="own"), *urlpatterns]
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": routes})
    rule("999/hour", paths=["/v/**"])
    client.get("/v/drf/", headers=basic("nobody", "x"))
    for url in ("/v/plain/", "/v/drf/", "/v/own/"):
        statuses(client, url, 9, headers={"X-Api-Key": "junk"})
    assert notices() == []
    statuses(client, "/v/own/", 5, headers={"X-Api-Key": "right"})
    (notice,) = notices()
    assert notice.startswith("Requests to own carry credentials")


def test_a_denied_user_spends_nothing_of_its_address(client, rule, member):
    AccessEntry.objects.create(action="deny", user=(ada := member("ada")))
    rule("1/hour", key=["ip"])
    rule("9/hour", name="each")
    assert statuses(client, "/api/echo/", 3, headers=ada.headers) == [403] * 3
    assert statuses(client, "/api/echo/", 2) == [OK, NO]
