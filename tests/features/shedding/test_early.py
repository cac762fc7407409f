"""`EarlyRefusals`, in front of Django's real ASGI handler, in a process with no room left."""

import asyncio
import subprocess
import sys

import httpx
import pytest
from asgiref.sync import async_to_sync
from django.core.handlers.asgi import ASGIHandler
from django.core.signals import request_finished, request_started
from django.db import close_old_connections
from rest_framework.authentication import BaseAuthentication

from ratelimit_app.conf import MIDDLEWARE
from ratelimit_app.features.shedding.steps import Shedding
from ratelimit_app.features.shedding.symptoms import Symptom
from ratelimit_app.middleware import EarlyRefusals
from ratelimit_app.models import AccessEntry, Tier
from ratelimit_app.process import runtime
from ratelimit_app.signals import request_blocked
from tests.helpers import grant, stats
from tests.site.views import Echo

EARLY, LATE, SERVED = (503, False), (503, True), (200, True)
SECRET = {"X-Secret": "ada"}
known = {}


def user_of(request):
    return known.get(request.headers.get("X-Secret"))


def own_middleware(get_response):
    def middleware(request):
        request.user = user_of(request) or request.user
        return get_response(request)

    return middleware


class OwnAuthentication(BaseAuthentication):
    def authenticate(self, request):
        return user_of(request) and (user_of(request), None)


class OwnView(Echo):
    def get_authenticators(self):
        return [OwnAuthentication()]


@pytest.fixture
def ada(member, monkeypatch):
    monkeypatch.setitem(known, "ada", member("ada", "pro"))
    return known["ada"]


@pytest.fixture
def send(db):
    """Gives the response, with an `outcome`: its status, and whether Django has seen it."""

    def send(url="/page/", method="GET", is_wrapped=True, ignoring=(), **options):
        handler, seen = ASGIHandler(), []

        async def django(*arguments):
            seen.append(True)
            await handler(*arguments)

        application = EarlyRefusals(django, ignoring=ignoring) if is_wrapped else django
        client = httpx.AsyncClient(
            transport=httpx.ASGITransport(application), base_url="http://testserver"
        )
        response = async_to_sync(client.request)(method, url, **options)
        response.outcome = (response.status_code, bool(seen))
        return response

    for signal in (request_started, request_finished):  # It would end the test's transaction.
        signal.disconnect(close_old_connections)
    yield send
    for signal in (request_started, request_finished):
        signal.connect(close_old_connections)


@pytest.fixture
def overload(send):
    """Anonymous callers do not fit, and each would wait a second."""

    def begin(in_flight=11):
        send()
        shedder = runtime.current().feature(Shedding).shedder
        shedder.symptom = Symptom.QUEUE
        shedder._usual = 0.1
        held.extend(shedder.enter(0, "held") for _ in range(in_flight))

    held = []
    return begin


def test_it_sheds_only_under_overload_and_the_refusal_is_counted(rule, send, overload):
    rule(name="overload", shed_load=True)
    assert send().outcome == SERVED
    overload()
    blocks = []
    request_blocked.connect(receiver := lambda block, **_: blocks.append(block))
    early, late = send(), send(is_wrapped=False)
    request_blocked.disconnect(receiver)
    assert (early.outcome, late.outcome) == (EARLY, LATE)
    assert early.json().keys() == late.json().keys()
    assert early.headers["Cache-Control"] == late.headers["Cache-Control"]
    assert 3 <= int(early.headers["Retry-After"]) <= 15
    assert stats()["overload"][1] == len(blocks) == 2
    assert send("/api/echo/").outcome == send(method="HEAD").outcome == EARLY


def test_a_browser_gets_the_page_in_its_language(rule, send, overload):
    rule(shed_load=True)
    overload()
    page = send(headers={"Accept": "text/html", "Accept-Language": "de"})
    assert page.outcome == EARLY
    assert 'lang="de"' in page.text


def test_a_script_on_another_origin_can_read_the_refusal(rule, send, overload, settings):
    settings.MIDDLEWARE = ["corsheaders.middleware.CorsMiddleware", MIDDLEWARE]
    settings.CORS_ALLOWED_ORIGINS = ["https://app.example"]
    rule(shed_load=True)
    overload()
    own, other = (send(headers={"Origin": f"https://{n}.example"}) for n in ("app", "other"))
    assert own.outcome == other.outcome == EARLY
    assert own.headers["Access-Control-Allow-Origin"] == "https://app.example"
    assert "Access-Control-Allow-Origin" not in other.headers


def test_requests_count_from_the_wrapper_on(rule, overload):
    rule(shed_load=True)
    overload(in_flight=0)
    statuses, passed, all_are_in = [], [], asyncio.Event()

    def count(outcomes, outcome):
        outcomes.append(outcome)
        if len(statuses) + len(passed) == 10:
            all_are_in.set()

    async def slow_to_reach_the_middleware(*arguments):
        count(passed, True)
        await all_are_in.wait()

    async def note(message):
        if "status" in message:
            count(statuses, message["status"])

    async def crowd():
        application = EarlyRefusals(slow_to_reach_the_middleware)
        scope = {"type": "http", "method": "GET", "path": "/page/"}
        await asyncio.gather(*(application(dict(scope), None, note) for _ in range(10)))

    async_to_sync(crowd)()
    assert statuses == [503] * 8
    assert not runtime.current().feature(Shedding).approaching


@pytest.mark.parametrize(
    "case",
    [
        *("excluded", "allowed address", "allowed user", "staff", "shadow", "override"),
        *("header condition", "user condition", "token", "session", "TIER", "KEYS"),
        *("authentication class", "view's method", "middleware", "redirect"),
    ],
)
def test_it_never_refuses_what_the_middleware_would_admit(
    case, rule, send, overload, ada, member, client, admin_client, configure, serve, settings
):
    url, headers, fields, status = "/page/", SECRET, {}, 200
    match case:
        case "excluded":
            fields = {"exclude": ["/page/"]}
        case "allowed address":
            AccessEntry.objects.create(network="127.0.0.0/8", action="allow")
        case "allowed user":
            AccessEntry.objects.create(user=ada, action="allow")
            headers = ada.headers
        case "staff":
            url = "/admin/auth/user/"
            headers = {"Cookie": f"sessionid={admin_client.cookies['sessionid'].value}"}
        case "shadow":
            fields = {"mode": "shadow"}
        case "header condition":
            fields = {"only_with": ["header:User-Agent = *bot*"]}
        case "user condition":
            fields = {"only_with": ["user"]}
        case "token":
            headers = ada.headers
        case "session":
            client.force_login(ada)
            headers = {"Cookie": f"sessionid={client.cookies['sessionid'].value}"}
        case "TIER":
            configure(TIER=lambda request: user_of(request) and "pro")
        case "KEYS":
            configure(KEYS={"bot": lambda request: None if user_of(request) else "yes"})
            fields = {"only_with": ["bot"]}
        case "authentication class":
            serve(Echo.as_view(authentication_classes=[OwnAuthentication]))
            url = "/"
        case "view's method":
            serve(OwnView.as_view())
            url = "/"
        case "middleware":
            settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.own_middleware"]
        case "redirect":
            settings.MIDDLEWARE = ["django.middleware.security.SecurityMiddleware", MIDDLEWARE]
            settings.SECURE_SSL_REDIRECT, status = True, 301
    rule(shed_load=True, **fields)
    if case == "override":
        grant(admin_client, "127.0.0.1", tier=Tier.objects.get().name)
    overload()
    assert send(url, headers=headers, is_wrapped=False).status_code == status
    assert send(url, headers=headers).outcome == (status, True)


def test_a_site_can_vouch_for_its_middleware(rule, send, overload, settings):
    own = "tests.deployment.site.middleware.name_the_worker"
    settings.MIDDLEWARE = [own, *settings.MIDDLEWARE]
    rule(shed_load=True)
    overload()
    assert send().outcome == LATE
    assert send(ignoring=[own]).outcome == EARLY
    assert send(ignoring=[own], headers={"Origin": "https://app.example"}).outcome == LATE


def test_the_presets_form_says_what_an_asgi_site_lacks(send, admin_client, configure):
    url = "/admin/ratelimit_app/rule/add/?preset=overload"
    headers = {"Cookie": f"sessionid={admin_client.cookies['sessionid'].value}"}
    assert "application = EarlyRefusals(" in send(url, headers=headers, is_wrapped=False).text
    assert "EarlyRefusals" not in send(url, headers=headers).text
    configure(TIER=lambda request: None)
    assert "EarlyRefusals refuses nothing" in send(url, headers=headers).text
    # This comes last, since Django's client has later requests close the test's connection.
    assert "EarlyRefusals" not in admin_client.get(url).text


def test_it_can_be_imported_before_django_is_set_up():
    subprocess.run([sys.executable, "-c", "import ratelimit_app.middleware"], check=True)
