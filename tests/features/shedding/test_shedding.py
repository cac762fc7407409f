"""`shed_load`, from each entry point, with a socket that says how long a request has waited."""

import socket
import struct
import sys
import time
from types import SimpleNamespace

import pytest
import time_machine
from django.http import HttpResponse
from django.urls import path
from rest_framework.authentication import BaseAuthentication
from rest_framework.authtoken.models import Token

from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.conf import AlertSettings
from ratelimit_app.decorators import limit
from ratelimit_app.features.history import alerts
from ratelimit_app.features.shedding import overloads
from ratelimit_app.features.shedding.queue_time import QueueTimer, can_be_known
from ratelimit_app.features.shedding.site import SiteShedding
from ratelimit_app.middleware import RateLimitMiddleware
from ratelimit_app.models import AccessEntry, Alert, Rule, Tier
from ratelimit_app.process import runtime
from tests.helpers import (
    basic,
    command,
    find,
    grant,
    rule_form,
    save_preset,
    stats,
    without_middleware,
)
from tests.site.urls import urlpatterns
from tests.site.views import Echo

DASHBOARD = "/admin/ratelimit_app/dashboard/"


def after(seconds):
    info = struct.pack("20xI28xI", 536, int(seconds * 1000))
    return {"gunicorn.socket": SimpleNamespace(getsockopt=lambda *option: info)}


@pytest.fixture
def overload(client, clock, monkeypatch):
    """A growing queue. Without credentials, it stops just before a request is shed."""
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("socket.TCP_INFO", 11, raising=False)

    def flood(path="/api/echo/", **options):
        for number in range(30 if options else 15):
            clock.sleep(0.11)
            client.get(path, REMOTE_ADDR=f"192.0.2.{number}", **after(number * 0.08), **options)
        clock.sleep(0.11)

    return flood


@pytest.mark.parametrize(
    ("url", "has_middleware"),
    [("/page/", True), ("/api/echo/", True), ("/api/unthrottled/", True), ("/api/echo/", False)],
)
def test_the_lowest_tier_is_shed_and_spends_nothing(
    url, has_middleware, each_store, rule, member, client, overload, settings
):
    if not has_middleware:
        without_middleware(settings)
    ada = member("ada", "pro")
    rule(name="overload", shed_load=True)
    rule("100/day", key=["global"])
    overload(url)

    left = int(client.get(url, headers=ada.headers, **after(2)).headers["X-RateLimit-Remaining"])
    refusals = [client.get(url, **after(2)) for _ in range(30)]
    assert {each.status_code for each in refusals} == {503}
    waits = {int(each["Retry-After"]) for each in refusals}
    assert len(waits) > 3
    assert waits <= set(range(3, 16))
    assert refusals[0].json()["detail"].startswith("The site is overloaded.")
    assert "X-RateLimit-Remaining" not in refusals[0]
    assert "no-store" in refusals[0]["Cache-Control"]
    assert client.get(url).headers["X-RateLimit-Remaining"] == str(left - 1)  # It has not waited.
    assert stats()["overload"][1] == 30


def test_shedding_needs_no_redis_no_sql_and_sends_no_mail(
    on_redis, rule, client, overload, django_assert_num_queries, settings, mailoutbox, monkeypatch
):
    settings.ADMINS = ["ops@example.com"]
    rule("1000/hour", shed_load=True)
    overload()
    monkeypatch.setitem(settings.DATABASES["default"], "ATOMIC_REQUESTS", True)
    on_redis.client.config_resetstat()
    with django_assert_num_queries(0):
        response = client.get("/api/echo/", **after(2))
    assert response.json()["type"].endswith("#temporary-reduced-capacity")
    assert response.json()["detail"].startswith("The site is overloaded.")
    assert "cmdstat_evalsha" not in on_redis.client.info("commandstats")
    assert not mailoutbox


def test_in_calm_times_it_asks_for_no_user(rule, client):
    rule(shed_load=True)
    assert "Cookie" not in client.get("/page/").get("Vary", "")


def test_who_is_spared(rule, member, client, admin_client, overload):
    eve, ada = member("eve"), member("ada")
    Tier.objects.create(name="pro")
    AccessEntry.objects.create(network="203.0.113.1", action="allow")
    rule(shed_load=True, exclude=["/hook/"])
    grant(admin_client, "ada", tier="pro")
    overload(headers=eve.headers)

    def status(url="/page/", sender=client, **options):
        return sender.get(url, **after(2), **options).status_code

    assert status(headers=eve.headers) == status() == 503
    assert status(headers=ada.headers) == status(REMOTE_ADDR="203.0.113.1") == 200
    assert status("/hook/") == 200
    assert status("/admin/auth/user/", admin_client) == 200
    assert status("/page/", admin_client) == 503


def test_made_up_credentials_buy_nothing(rule, client, overload):
    rule(shed_load=True)
    overload()
    for headers in ({"Authorization": "Token made-up"}, {"Cookie": f"sessionid={'x' * 32}"}):
        assert client.get("/page/", headers=headers, **after(2)).status_code == 503


def test_tiers_go_by_rank(rule, member, client, overload):
    users = {name: member(name, name) for name in ("basic", "gold")}
    Tier.objects.filter(name="basic").update(rank=-5)
    rule(shed_load=True)
    overload(headers=users["basic"].headers)
    seen = {name: client.get("/page/", headers=u.headers, **after(2)) for name, u in users.items()}
    assert {name: each.status_code for name, each in seen.items()} == {"basic": 503, "gold": 200}


def test_it_ends(rule, client, clock, overload):
    rule(shed_load=True)
    overload()
    clock.sleep(3)
    client.get("/page/")
    clock.sleep(3)
    assert client.get("/page/", **after(2)).status_code == 200


@pytest.mark.parametrize(("mode", "status"), [("enforce", 503), ("shadow", 200)])
def test_the_console_says_when_why_and_whom(mode, status, rule, client, admin_client, overload):
    rule(name="overload", shed_load=True, mode=mode)
    overload()
    assert client.get("/page/", **after(2)).status_code == status
    assert stats()["overload"][1:] == ((1, 0) if mode == "enforce" else (0, 1))
    act = "is refusing" if mode == "enforce" else "is a shadow rule, and would refuse"
    text = f"requests wait over a second for a worker. Rule overload {act} anonymous callers"
    assert text in admin_client.get(DASHBOARD).text
    assert "shed under overload" in find(admin_client, "127.0.0.1").text
    assert ("may be refused" in command("explain", "GET", "/page/")) == (mode == "enforce")
    labels = f'cause="queue",mode="{mode}",rule="overload",tier="anonymous"'
    assert f"ratelimit_shedding{{{labels}}} 1.0" in admin_client.get("/metrics").text
    for _ in range(2):
        runtime.current().feature(SiteShedding).check()
        alerts.check(AlertSettings(block_share=0.01, min_requests=1))
    assert text in Alert.objects.get().text

    with time_machine.travel(time.time() + 11):
        assert "ratelimit_overloaded 0.0" in admin_client.get("/metrics").text
        assert command("explain", "GET", "/page/").startswith("Admitted")


def test_the_admin_says_what_to_add_where_the_server_gives_no_signal(
    rule, admin_client, configure, overload
):
    def is_advised(**environ):
        return "proxy_set_header X-Request-Start" in admin_client.get(DASHBOARD, **environ).text

    assert not is_advised()
    rule(shed_load=True)
    header = {"HTTP_X_REQUEST_START": f"t={time.time():.3f}"}
    assert is_advised()
    assert is_advised(**header)
    assert not is_advised(**after(0))
    assert not is_advised(SERVER_SOFTWARE="WSGIServer/0.2")
    configure(TRUSTED_PROXIES=1)
    assert not is_advised(**header)


@pytest.mark.parametrize(
    "spelling", [("t={}", 1, 3), ("{}", 1000, 0), ("t={}", 10**6, 0), ("t={} D=118", 10**6, 0)]
)
def test_a_header_is_believed_only_by_a_process_that_has_been_busy(spelling, monkeypatch):
    clock = SimpleNamespace(now=1_800_000_000.0)
    ticks = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr("ratelimit_app.features.shedding.queue_time.time", ticks)
    timer, (form, per_second, digits) = QueueTimer(Proxies(["10.0.0.0/8"])), spelling

    def waited(claimed, idle=0.0, peer="10.0.0.1"):
        clock.now += idle
        header = form.format(f"{(clock.now - claimed) * per_second:.{digits}f}")
        seconds = timer.begin({"REMOTE_ADDR": peer, "HTTP_X_REQUEST_START": header})
        clock.now += 0.5
        timer.end()
        return seconds

    assert [waited(30, idle=1), waited(0.5), waited(30), waited(-9)] == [0, 0.5, 30, 0]
    assert waited(3, peer="192.0.2.1") == waited(30, idle=1) == waited(30) == 0


def test_a_kernel_that_keeps_no_times_is_not_believed():
    proxies = Proxies([])
    sandboxed = SimpleNamespace(getsockopt=lambda level, name, size: b"\1".ljust(size, b"\0"))
    assert not can_be_known({"gunicorn.socket": sandboxed}, proxies)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as real,
    ):
        client.sendall(b"GET")
        assert can_be_known({"gunicorn.socket": real}, proxies) == (sys.platform == "linux")


def test_the_form(admin_client, settings):
    def save(**fields):
        form = rule_form(**{"paths": "/**", "shed_load": "on"} | fields)
        return admin_client.post("/admin/ratelimit_app/rule/add/", form, follow=True).text

    assert "needs from 1" in save(shed_load="")
    assert "Shed load with a rule of its own" in save(count="404")
    assert "Being shed locks nobody out" in save(lockout="1m")
    page = save()
    assert "covers a login: /admin/login/" in page
    assert "looks like a health check: /metrics" in page
    assert "If it covers a health check" in save(name="narrow", paths="/page/")
    for name in ("free", "pro"):
        Tier.objects.create(name=name)
    summary = admin_client.get("/admin/ratelimit_app/rule/add/?preset=overload").text
    assert "anonymous; authenticated; free + pro (together" in summary
    assert "shed_load = true" in command("export")

    routes = [*urlpatterns, path("healthz", lambda request: HttpResponse())]
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": routes})
    assert "looks like a health check: /metrics, /healthz" in save(name="other")
    save_preset(admin_client, "overload")
    assert {"/admin/login/", "/healthz", "/metrics"} < set(
        Rule.objects.get(name="overload").exclude
    )


def test_a_signature_that_is_valid_once_is_checked_once(rule, member, client, overload, serve):
    ada, seen = member("ada", "pro"), []

    class OneTime(BaseAuthentication):
        def authenticate(self, request):
            if signature := request.headers.get("X-Signature"):
                seen.append(signature)
                return ada, None
            return None

    serve(Echo.as_view(authentication_classes=[OneTime]))
    rule(shed_load=True)
    overload("/")
    assert client.get("/", headers={"X-Signature": "a"}, **after(2)).status_code == 200
    assert seen == ["a"]
    assert client.get("/", **after(2)).status_code == 503


def test_it_shows_among_many_other_blocks(rule, client, overload):
    rule("0/hour", name="shut", paths=["/hook/"])
    rule(shed_load=True, exclude=["/hook/"])
    overload()
    for number in [*range(40)] * 2:
        client.get("/hook/", REMOTE_ADDR=f"203.0.113.{number}")
    assert client.get("/page/", **after(2)).status_code == 503
    runtime.catch_up()
    assert [each.tiers for each in overloads.current()] == [["anonymous"]]


def test_a_decorator_sheds_too(db, client, overload, serve):
    serve(limit("1000/hour", shed_load=True)(lambda request: HttpResponse()))
    overload("/", headers={})
    assert client.get("/", **after(2)).status_code == 503


def test_a_site_may_use_the_name_scope(rule, rf):
    rule(shed_load=True)
    request = rf.get("/page/")
    request.scope = "read"
    assert RateLimitMiddleware(lambda request: HttpResponse())(request).status_code == 200


@pytest.mark.parametrize("url", ["/page/", "/api/echo/"])
def test_a_user_who_was_just_shed_is_shed_again_without_sql(
    url, rule, member, client, overload, django_assert_num_queries
):
    ada, bob = member("ada"), member("bob", "pro")
    rule("1000/hour", shed_load=True)
    overload(url, headers=ada.headers)
    with django_assert_num_queries(0):
        assert client.get(url, headers=ada.headers, **after(2)).status_code == 503
    assert client.get(url, headers=bob.headers, **after(2)).status_code == 200

    Token.objects.filter(user=ada).delete()  # What is remembered admits nobody as her.
    admitted = client.get(url, headers=ada.headers)
    assert admitted.status_code == 401 or admitted["X-RateLimit-Remaining"] == "999"
    AccessEntry.objects.create(network="127.0.0.1", action="allow")
    assert client.get(url, headers=ada.headers, **after(2)).status_code != 503


def test_shedding_tells_a_refused_address_nothing_of_a_password(
    on_redis, rule, member, client, overload
):
    url = "/api/basic-unthrottled/"
    member("ada", "pro")
    rule(name="overload", shed_load=True)
    rule("1/day", key=["ip"], paths=["/api/**"])
    client.get(url)
    overload("/page/")
    assert client.get("/page/", **after(2)).status_code == 503
    right, wrong = (client.get(url, headers=basic("ada", p), **after(2)) for p in ("right", "x"))
    assert (right.status_code, right.content) == (429, wrong.content)
    assert dict(right.headers) == dict(wrong.headers)
