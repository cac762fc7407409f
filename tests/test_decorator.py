import pytest
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework.decorators import api_view
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimit_app.decorators import limit
from ratelimit_app.models import Rule
from tests.helpers import NO, OK, passed, stats, statuses, without_middleware
from tests.site import views

pytestmark = pytest.mark.usefixtures("each_store")
twice = limit("2/hour")


class Plain(View):
    def get(self, request):
        return HttpResponse()


class Async(View):
    async def get(self, request):
        return HttpResponse()


class OnMethod(View):
    @twice
    def get(self, request):
        return HttpResponse()


class OnAsyncMethod(View):
    @twice
    async def get(self, request):
        return HttpResponse()


class OnHandler(APIView):
    throttle_classes = []

    @twice
    def get(self, request):
        return Response()


def subclass(base, name="Sub"):
    return type(name, (base,), {})


VIEWS = {
    "function": twice(views.page),
    "async function": twice(views.async_page),
    "class": twice(subclass(Plain)).as_view(),
    "async class": twice(subclass(Async)).as_view(),
    "as_view": twice(Plain.as_view()),
    "async as_view": twice(Async.as_view()),
    "method": OnMethod.as_view(),
    "async method": OnAsyncMethod.as_view(),
    "method_decorator": method_decorator(twice, name="dispatch")(subclass(Plain)).as_view(),
    "async method_decorator": method_decorator(twice, name="get")(subclass(Async)).as_view(),
    "DRF class": twice(subclass(views.Echo)).as_view(),
    "DRF handler": OnHandler.as_view(),
    "DRF function": api_view()(twice(lambda request: Response())),
}


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("alone", [False, True])
def test_every_kind_of_view(either_client, serve, settings, kind, alone):
    if alone:
        without_middleware(settings)
    serve(VIEWS[kind])
    responses = [either_client.get("/") for _ in range(3)]
    assert [(r.status_code, r["X-RateLimit-Remaining"]) for r in responses] == [
        (OK, "1"),
        (OK, "0"),
        (NO, "0"),
    ]
    assert responses[-1]["Retry-After"] == "1800"
    assert list(stats().values()) == [(2, 1, 0)]


@pytest.mark.parametrize("kind", ["DRF class", "DRF handler", "DRF function"])
def test_token_users_have_their_own_counters(client, serve, member, kind):
    serve(VIEWS[kind])
    assert [passed(client, "/", 3, headers=member(name).headers) for name in "ab"] == [2, 2]


def test_views_share_counters_only_by_name(client, serve):
    on_dispatch, shared = method_decorator(twice, name="dispatch"), limit("2/hour", name="both")
    own = [on_dispatch(subclass(Plain, name)).as_view() for name in "AB"]
    serve(*own, shared(views.page), shared(views.async_page))
    assert [passed(client, f"/{n}/", 3) for n in range(4)] == [2, 2, 2, 0]


def test_stacked_limits_are_all_or_nothing_with_the_rules(client, serve, rule):
    serve(limit("5/hour", key="ip")(limit("1/hour", methods="POST")(views.page)))
    rule("9/hour")
    assert statuses(client, "/", 3, "post") == [OK, NO, NO]
    assert client.get("/")["RateLimit"].count(";r=") == 2
    assert passed(client, "/", 9) == 3
    assert stats()["api"][0] == 5


@pytest.mark.parametrize("paths", [[], ["/"]])
def test_a_named_rule_follows_the_admin_and_is_paid_once(client, serve, rule, paths, caplog):
    serve(limit(rule="api")(views.page))
    rule("3/hour", paths=paths)
    assert passed(client, "/", 5) == 3
    Rule.objects.all().delete()
    assert passed(client, "/", 2) == 2


def test_without_the_middleware_it_frees_slots_and_answers_for_a_charge(client, serve, settings):
    without_middleware(settings)
    client.raise_request_exception = False
    serve(limit(concurrent=1)(views.broken), limit("5/hour")(views.bulk))
    assert statuses(client, "/0/", 2) == [500, 500]
    assert statuses(client, "/1/?n=3", 2) == [OK, NO]


@pytest.mark.parametrize(
    "make", [lambda: limit("5/mn"), lambda: limit(), lambda: limit("1/s", rule="api")]
)
def test_a_mistake_is_refused_at_import(make):
    with pytest.raises(ImproperlyConfigured):
        make()
