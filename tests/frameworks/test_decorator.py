import functools
import gc

import pytest
from django.contrib.auth.models import Group
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.http import HttpResponse, StreamingHttpResponse
from django.utils.decorators import method_decorator
from django.views import View
from django.views.generic import RedirectView
from rest_framework.decorators import api_view
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimit_app import api
from ratelimit_app.decorators import limit
from ratelimit_app.models import Rule
from ratelimit_app.process import runtime
from ratelimit_app.rules.text import digest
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
    "make", [lambda: limit("5/mn"), lambda: limit(), lambda: limit(rule="api", key="ip")]
)
def test_a_mistake_is_refused_at_import(make):
    with pytest.raises(ImproperlyConfigured):
        make()


def on_method(decorate):
    return type("Sub", (View,), {"get": decorate(Plain.get)}).as_view()


@pytest.mark.parametrize("make", [lambda decorate: decorate(views.page), on_method])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", [None, "shared"])
@pytest.mark.parametrize(
    "loose",
    [{"rate": "100/minute"}, {"rate": "5/day"}, {"rate": "2/day", "mode": "shadow"}],
    ids=["another period", "another amount", "shadow"],
)
def test_every_stacked_limit_applies(client, serve, make, order, name, loose):
    limits = [
        limit(loose["rate"], key="ip", name=name, mode=loose.get("mode", "enforce")),
        limit("3/day", key="ip", name=name),
    ]
    outer, inner = limits[::order]
    serve(make(lambda view: outer(inner(view))))
    assert statuses(client, "/", 5) == [OK, OK, OK, NO, NO]
    ((allowed, blocked, _),) = stats().values()
    assert (allowed, blocked) == (2 if "mode" in loose else 3, 2)


def hiding_its_name(view):
    return lambda request: view(request)


class Callable:
    def __call__(self, request):
        return HttpResponse()


TWINS = {
    "as_view": lambda: twice(RedirectView.as_view(url="/page/")),
    "viewset": lambda: twice(views.Items.as_view({"get": "list"})),
    "lambda": lambda: twice(lambda request: HttpResponse()),
    "one function twice": lambda: limit("2/hour")(views.page),
    "partial": lambda: twice(functools.partial(views.page)),
    "callable object": lambda: twice(Callable()),
    "wrapper": lambda: twice(hiding_its_name(views.page)),
    "class from a factory": lambda: twice(subclass(Plain)).as_view(),
    "method from a factory": lambda: on_method(twice),
}


@pytest.mark.parametrize("kind", TWINS)
def test_views_of_one_name_have_their_own_counters(client, serve, kind):
    first, second = TWINS[kind](), TWINS[kind]()
    serve(first, second, first)
    assert [passed(client, f"/{n}/", 3) for n in range(3)] == [2, 2, 0]


def test_a_view_that_is_decorated_anew_for_each_request_keeps_its_counter(client, serve):
    made = []

    def view(request):
        made.append(twice(views.page))
        return made[-1](request)

    serve(view)
    assert passed(client, "/", 5) == 2


@limit("2/day", key="ip")
def released(request):
    return HttpResponse()


def test_a_view_keeps_the_counter_that_it_had_in_0_1(client, serve, on_redis):
    serve(released)
    client.get("/")
    counter = digest(f"code ('ip',) () {__name__} released  1d.fixed_window", size=6)
    assert [key.decode()[-8:] for key in on_redis.client.scan_iter()] == [counter]


@pytest.mark.parametrize("alone", [False, True])
def test_a_view_that_a_charge_stops_commits_nothing(client, serve, settings, monkeypatch, alone):
    def view(request):
        Group.objects.create(name="half-way")
        api.charge(request, 5)

    if alone:
        without_middleware(settings)
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    serve(twice(view))
    assert client.get("/", headers={"Accept": "text/html"}).status_code == NO
    assert not Group.objects.exists()


def test_a_function_that_takes_no_request_is_told_so():
    with pytest.raises(TypeError, match="Limiter"):
        twice(lambda number: number)(1)


def holding_a_slot():
    return limit(concurrent=1)(lambda request: HttpResponse("part"))


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("wrap", [lambda view: view, api_view()], ids=["plain", "DRF"])
def test_slots_of_views_that_a_view_calls_are_released(
    client, serve, settings, alone, is_streamed, wrap
):
    if alone:
        without_middleware(settings)
    inner = [holding_a_slot(), holding_a_slot()]
    response_class = StreamingHttpResponse if is_streamed else HttpResponse
    serve(wrap(lambda request: response_class(view(request).content for view in inner)))
    gc.disable()
    try:
        assert [client.get("/").getvalue() for _ in range(3)] == [b"partpart"] * 3
    finally:
        gc.enable()


def test_the_slot_of_a_response_that_nobody_closes_is_released(rf):
    view = limit(concurrent=1)(views.stream)
    response = view(rf.get("/"))
    assert view(rf.get("/")).status_code == NO
    del response
    gc.collect()  # Errors that redis-py handles as it connects leave tracebacks that refer to it.
    assert runtime.current().engine.held_slots.job.run_and_wait(5)
    assert view(rf.get("/")).status_code == OK


def test_one_request_object_pays_for_each_call(rf):
    view, request = twice(views.page), rf.get("/")
    assert [view(request).status_code for _ in range(3)] == [OK, OK, NO]
