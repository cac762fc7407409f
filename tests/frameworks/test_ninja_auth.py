"""Callers whom django-ninja authenticates."""

from importlib.util import find_spec
from itertools import product

import ninja
import pytest
from asgiref.sync import sync_to_async
from django.contrib.auth import authenticate
from django.urls import path
from django.utils.version import get_version_tuple
from ninja import NinjaAPI
from ninja.decorators import decorate_view
from ninja.security import APIKeyHeader, APIKeyQuery, HttpBasicAuth, HttpBearer
from rest_framework.authtoken.models import Token

from ratelimit_app.decorators import limit
from ratelimit_app.models import Record, Tier
from ratelimit_app.process import runtime
from tests.helpers import NO, OK, basic, passed, statuses, without_middleware
from tests.site import urls

checked, ran = [], []


def token_row(key):
    checked.append(key)
    return Token.objects.select_related("user").filter(key=key).first()


class Bearer(HttpBearer):
    def __init__(self, answer=lambda request, token: token.user):
        super().__init__()
        self.answer = answer

    def authenticate(self, request, token):
        return (row := token_row(token)) and self.answer(request, row)


class AsyncBearer(HttpBearer):
    async def authenticate(self, request, token):
        return (row := await sync_to_async(token_row)(token)) and row.user


class Header(APIKeyHeader):
    def authenticate(self, request, key):
        return token_row(key)


class Query(APIKeyQuery):
    def authenticate(self, request, key):
        return token_row(key)


class Basic(HttpBasicAuth):
    def authenticate(self, request, username, password):
        return authenticate(request, username=username, password=password)


def sets_user(request, token):
    request.user = token.user
    return token.key


KNOW_THE_USER = {
    "bearer": Bearer(),
    "async-bearer": AsyncBearer(),
    "sets-user": Bearer(sets_user),
    "header": [AsyncBearer(), Header()],
    "query": Query(),
}
KNOW_A_VALUE = {
    "text": Bearer(lambda request, token: token.key),
    "claims": Bearer(lambda request, token: {"sub": token.key, "exp": len(checked)}),
    "row": Bearer(lambda request, token: Token(key=token.key)),
}
OTHERS = {
    "optional": [Bearer(), lambda request: "anonymous"],
    "true": Bearer(lambda request, token: True),
    "basic": Basic(),
}
api = NinjaAPI(urls_namespace="authenticated")

for name, auth in (KNOW_THE_USER | KNOW_A_VALUE | OTHERS).items():

    @api.api_operation(["GET", "POST"], f"/sync/{name}", auth=auth, operation_id=name)
    def sync_operation(request):
        ran.append(request.auth)

    @api.get(f"/async/{name}", auth=auth, operation_id=f"async-{name}")
    async def async_operation(request):
        ran.append(request.auth)


@api.get("/limited/function", auth=Bearer())
@limit("2/hour")
def function(request):
    return 1


@api.get("/limited/whole", auth=AsyncBearer())
@decorate_view(limit("2/hour"))
async def whole(request):
    return 1


STREAMS = []
if find_spec("ninja.streaming"):  # Older releases have no streams.
    from ninja.streaming import JSONL

    STREAMS = ["stream"]

    @api.get("/limited/stream", auth=Bearer(), response=JSONL[int])
    @limit("2/hour")
    def stream(request):
        yield 1


urlpatterns = [path("n/", api.urls), *urls.urlpatterns]


@pytest.fixture(autouse=True)
def _site(each_store, settings, rule):
    settings.ROOT_URLCONF = __name__
    Tier.objects.create(name="pro")
    rows = {"tier": "anonymous", "rate": "2/hour"}, "3/hour", {"tier": "pro", "rate": "5/hour"}
    rule(*rows, paths=["/n/sync/*", "/n/async/*"])
    checked.clear(), ran.clear()


def sent_by(user, name):
    key = user.auth_token.key if user else "made-up"
    if name == "query":
        return {"query_params": {"key": key}}
    return {"headers": {"key": key} if name == "header" else {"Authorization": f"Bearer {key}"}}


PAIRS = list(product(["sync", "async"], KNOW_THE_USER))
if get_version_tuple(ninja.__version__) < (1, 5):  # It cannot mix sync and async authentication.
    PAIRS = [
        ("sync", "bearer"),
        ("sync", "sets-user"),
        ("sync", "query"),
        ("async", "async-bearer"),
    ]


@pytest.mark.parametrize(("kind", "name"), PAIRS)
def test_each_user_has_their_own_counter_and_tier(either_client, member, kind, name):
    callers = [None, member("a", "pro"), member("b")]
    path = f"/n/{kind}/{name}"
    assert [passed(either_client, path, 7, **sent_by(u, name)) for u in callers] == [2, 5, 3]
    assert (len(checked), len(ran)) == (21, 8)


@pytest.mark.parametrize("name", KNOW_A_VALUE)
def test_a_verified_value_has_its_own_counter_and_stays_secret(client, member, name, caplog):
    callers = [member("a"), member("b"), None]
    assert [passed(client, f"/n/sync/{name}", 5, **sent_by(u, name)) for u in callers] == [3, 3, 2]
    runtime.catch_up()
    kept = f"{caplog.text} {list(Record.objects.values())}"
    assert "credential #" in kept
    assert callers[0].auth_token.key not in kept


def test_a_refused_write_is_not_carried_out(client, member):
    options = sent_by(member("a"), "bearer")
    assert statuses(client, "/n/sync/bearer", 4, "post", **options) == [OK, OK, OK, NO]
    assert len(ran) == 3


def test_a_wrong_password_counts_once(client, rule, member):
    member("ada")
    rule("3/hour", key=["ip"], count="failed_logins")
    assert statuses(client, "/n/sync/basic", 4, headers=basic("ada", "x")) == [401] * 3 + [NO]


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("name", ["function", "whole", *STREAMS])
def test_the_decorator_counts_by_user(either_client, member, settings, name, alone):
    if alone:
        without_middleware(settings)
    for user in (member("a"), member("b")):
        found = statuses(either_client, f"/n/limited/{name}", 3, **sent_by(user, name))
        assert found == [OK, OK, NO]


def test_a_decorator_around_the_whole_operation_counts_bad_tokens(client):
    assert statuses(client, "/n/limited/whole", 3, **sent_by(None, "")) == [401, 401, NO]


def test_the_admin_names_a_route_whose_callers_stay_anonymous(
    client, admin_client, member, rule, configure
):
    def notices():
        return admin_client.get("/admin/ratelimit_app/rule/").context["notices"]

    rule("100/hour", paths=["/n/**"])
    ada = member("ada")
    for name, user in (("bearer", ada), ("true", None)):
        statuses(client, f"/n/sync/{name}", 9, **sent_by(user, name))
    assert notices() == []
    statuses(client, "/n/sync/true", 5, **sent_by(ada, "true"))
    (notice,) = notices()
    assert "authenticated:sync_operation" in notice
    assert "ratelimit_app.clients.Users" in notice
    configure(KEYS={"user": "ratelimit_app.clients.Users"})
    assert notices() == []


def test_a_fallback_for_anonymous_callers_proves_nobody(client):
    assert [passed(client, "/n/sync/optional", 4, REMOTE_ADDR=f"192.0.2.{n}") for n in "12"] == [
        2,
        2,
    ]
