"""Runs the recipes out of the docs."""

import inspect
import json
import re
import sys
import textwrap
import time
from types import SimpleNamespace

import pytest
import strawberry
from django import forms
from django.contrib.auth.models import Group
from django.contrib.auth.views import PasswordResetView
from django.http import HttpResponse
from django.urls import path
from django.utils import timezone
from django.utils.module_loading import import_string
from django.utils.text import slugify
from django.views.generic import FormView
from rest_framework.throttling import SimpleRateThrottle
from strawberry.django.views import AsyncGraphQLView, GraphQLView
from strawberry.schema.config import StrawberryConfig

from ratelimit_app import api, features, models
from ratelimit_app.process import runtime
from ratelimit_app.request.decide import decide
from ratelimit_app.rules.rates import Period
from ratelimit_app.rules.rule import Rule
from ratelimit_app.testing.fixtures import limits  # noqa: F401
from ratelimit_app.transfer import files as rule_files
from tests.docs import DOCS, block, names_from
from tests.helpers import NO, command, passed, rule_form
from tests.site import urls, views
from tests.site.views import Echo

pytestmark = pytest.mark.django_db


def test_plans(client, limits, member):  # noqa: F811
    midnight = Period(1, "day").edge(time.time(), timezone.get_default_timezone(), ahead=1)
    limits.advance(midnight - time.time() + 60)  # Well clear of the next.
    limits.apply(block("Plans", "toml"))
    free, pro = member("free"), member("pro")
    pro.groups.add(Group.objects.get(name="Pro plan"))
    callers = [{}, free.headers, pro.headers]
    assert [passed(client, "/api/items/", 35, headers=each) for each in callers] == [5, 10, 30]
    for admitted in (10, 5):
        limits.advance(60)
        assert passed(client, "/api/items/", 11, headers=free.headers) == admitted


def test_layers(client, load, member):
    load(block("Global", "toml"))
    noisy, quiet = member("noisy").headers, member("quiet").headers
    assert passed(client, "/api/items/", 40, headers=noisy) == 12
    assert passed(client, "/api/echo/", 40, headers=noisy) == 8
    assert passed(client, "/api/echo/", 40, headers=quiet) == 10


def test_a_more_generous_endpoint(client, load):
    load(block("One endpoint", "toml"))
    assert [passed(client, path, 35) for path in ("/api/items/", "/api/echo/")] == [30, 10]


def test_reporting_a_wrong_code(client, rule, member, serve, monkeypatch):
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace())
    auth = SimpleNamespace(is_right_code=lambda user, code: code == "right")
    monkeypatch.setitem(sys.modules, "shop.auth", auth)
    serve(names_from("Failures that Django", "abuse.md")["second_step"])
    rule("2/hour", count="failed_logins")
    client.force_login(member("ada"))
    codes = ["right", "a", "right", "b", "right"]
    assert [client.post("/", {"code": c}).status_code for c in codes] == [200, 400, 200, 400, 429]


def test_moving_from_drf(client, member, serve, monkeypatch):
    options = names_from("From DRF", "moving.md")["REST_FRAMEWORK"]
    monkeypatch.setattr(SimpleRateThrottle, "THROTTLE_RATES", options["DEFAULT_THROTTLE_RATES"])
    serve(Echo.as_view(throttle_classes=[*map(import_string, options["DEFAULT_THROTTLE_CLASSES"])]))
    assert [passed(client, "/", 12, headers=h) for h in ({}, member("a").headers)] == [3, 10]


def test_moving_from_django_ratelimit(client, serve):
    serve(names_from("From django-ratelimit", "moving.md")["remind"])
    assert [passed(client, "/", 5, method="post", data={"email": e}) for e in "abA"] == [3, 3, 0]


def test_moving_from_axes(client, load, member, clock):
    load(block("From django-axes", "toml", "moving.md"))
    guess = {"method": "post", "data": {"username": member("ada").username, "password": "wrong"}}
    assert passed(client, "/admin/login/", 5, **guess) == 3
    clock.sleep(3500)
    assert passed(client, "/admin/login/", 1, **guess) == 0
    command("reset", "--ip", "127.0.0.1")
    assert passed(client, "/admin/login/", 5, **guess) == 3


def test_every_rule_file_in_the_docs_imports(load, configure):
    configure(KEYS=dict.fromkeys(["organisation", "inbox", "phone"], "os.getcwd"))
    texts = "".join(page.read_text() for page in DOCS.rglob("*.md"))
    files = re.findall(r"```toml\n(.*?)```", texts, re.DOTALL)
    assert files
    for text in files:
        assert load(text, dry_run=True)


def test_links_between_the_docs_lead_somewhere():
    for page in [DOCS.parent / "README.md", *DOCS.rglob("*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in map(slugify, headings), (page.name, anchor)


def test_the_architecture_page_quotes_decide_whole():
    assert block("One request", "python", "reference/architecture.md") == inspect.getsource(decide)


def test_the_architecture_pages_feature_works(client, rule, monkeypatch):
    names = {}
    exec(textwrap.dedent(block("Adding a feature", "python", "reference/architecture.md")), names)
    listed = features.classes
    monkeypatch.setattr(
        features, "classes", lambda has_django: [*listed(has_django), names["Agents"]]
    )
    monkeypatch.setattr(
        Rule, "needs_agent", property(lambda rule: rule.name == "api"), raising=False
    )
    rule("9/hour", paths=["/api/**"])
    rule("9/hour", name="pages", paths=["/page/"])
    assert client.get("/api/echo/").status_code == 403
    assert client.get("/api/echo/", headers={"User-Agent": "curl"}).status_code == 200
    assert client.get("/page/").status_code == 200


def mount(settings, url, view):
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": [path(url, view)]})


def post(client, url, body, **options):
    return client.post(url, body, content_type="application/json", **options)


def test_crawlers(client, load):
    load(block("Crawlers", "toml"))
    bots = [
        {"User-Agent": f"Mozilla/5.0 (compatible; {name}/1.0)"} for name in ("GPTBot", "ClaudeBot")
    ]
    assert [passed(client, "/page/", 15, headers=bot) for bot in bots] == [15, 5]
    assert sum(passed(client, "/page/", 2, REMOTE_ADDR=f"10.0.0.{n}") for n in range(200)) == 300


@pytest.fixture
def form_site(settings, configure, monkeypatch):
    def view(**fields):
        form_class = type("Form", (forms.Form,), fields)
        return FormView.as_view(
            form_class=form_class, template_name="admin/base.html", success_url="/"
        )

    routes = [
        path("accounts/signup/", view(email=forms.EmailField(), name=forms.CharField())),
        path("accounts/password_reset/", PasswordResetView.as_view(success_url="/")),
        path("reset/<uidb64>/<token>/", views.page, name="password_reset_confirm"),
        path("sms/", view(phone=forms.CharField())),
    ]
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": [*routes, *urls.urlpatterns]})
    hooks = names_from("Mail to one inbox") | names_from("Text messages")
    monkeypatch.setitem(sys.modules, "recipe", SimpleNamespace(**hooks))
    configure(KEYS={"inbox": "recipe.inbox", "phone": "recipe.phone"})


def from_many_addresses(client, url, bodies):
    posts = (client.post(url, body, REMOTE_ADDR=f"10.0.{n}.1") for n, body in enumerate(bodies))
    return [response.status_code for response in posts]


def test_sign_ups(client, load, form_site):
    assert not [line for line in load(block("Sign-ups", "toml")) if "!" in line]
    emails = ["typo"] * 5 + [f"user{n}@example.com" for n in range(4)]
    posts = (client.post("/accounts/signup/", {"email": e, "name": "a"}) for e in emails)
    assert [response.status_code for response in posts] == [200] * 5 + [302] * 3 + [NO]


@pytest.mark.parametrize("url", ["/accounts/signup/", "/accounts/password_reset/"])
def test_mail_to_one_inbox(client, load, form_site, url):
    load(block("Mail to one inbox", "toml"))
    names = ["ada", "ada+1", " ADA+x+y", "a.d.a", "bob"]
    emails = [*(f"{name}@gmail.com" for name in names), "ada@googlemail.com", "ada@example.com"]
    bodies = [{"email": email, "name": "a"} for email in emails]
    assert from_many_addresses(client, url, bodies) == [302, 302, 302, NO, 302, NO, 302]


def test_resets_from_one_address(client, load, form_site):
    load(block("Mail to one inbox", "toml"))
    bodies = [{"email": f"user{n}@example.com"} for n in range(25)]
    assert sum(client.post("/accounts/password_reset/", b).status_code == 302 for b in bodies) == 20


def test_text_messages(client, load, form_site):
    load(block("Text messages", "toml"))
    wide = "".join(chr(0xFF10 + int(digit)) for digit in "07700900123")
    phones = ["+44 7700 900123", "0044 (0)7700-900123", "07700900123", "07700 900123 x7", wide]
    bodies = [{"phone": phone} for phone in phones]
    assert from_many_addresses(client, "/sms/", bodies) == [302, 302, 302, NO, NO]
    bodies = [{"phone": f"07700 901{n:03}"} for n in range(220)]
    assert sum(client.post("/sms/", body).status_code == 302 for body in bodies[:12]) == 10
    assert from_many_addresses(client, "/sms/", bodies).count(302) == 200 - 13


@pytest.mark.parametrize(
    ("fields", "is_questioned"),
    [
        ('paths = ["/accounts/signup/"]\ncount = ["2xx"]', True),
        ('paths = ["/page/"]\ncount = ["200"]\nmethods = ["POST"]', True),
        ('paths = ["/accounts/signup/"]\ncount = ["2xx", "3xx"]', False),
        ('paths = ["/accounts/signup/"]\ncount = ["2xx"]\nmethods = ["GET"]', False),
        ('paths = ["/api/echo/"]\ncount = ["2xx"]\nmethods = ["POST"]', False),
        ('paths = ["/**"]\ncount = ["2xx"]', False),
    ],
)
def test_import_and_lint_question_2xx_on_a_form(load, form_site, fields, is_questioned):
    text = f'[[rules]]\nname = "a"\n{fields}\nlimits = [{{ rate = "1/hour" }}]'
    for lines in (load(text), rule_files.lint([("rules.toml", text.encode())])):
        assert ("count 302" in "".join(lines)) == is_questioned


def test_the_admin_questions_2xx_on_a_form_once(admin_client, form_site):
    url, signup = "/admin/ratelimit_app/rule/", "/accounts/signup/"
    form = rule_form({"rate": "1/hour"}, paths=signup, methods="POST", count="2xx")
    assert "despite_path" in admin_client.post(f"{url}add/", form).text
    assert admin_client.post(f"{url}add/", form | {"despite_path": signup}).status_code == 302
    stored = models.Rule.objects.get()
    form |= {"limits-INITIAL_FORMS": 1, "limits-0-id": stored.limits.get().pk}
    assert admin_client.post(f"{url}{stored.pk}/change/", form).status_code == 302


def test_mcp_tools(client, load, settings):
    def admitted(method, name):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"name": name}}
        return sum(post(client, "/mcp/", call).status_code == 200 for _ in range(12))

    mount(settings, "mcp/", views.page)
    load(block("A limit for each MCP", "toml"))
    assert [admitted("tools/call", name) for name in ("export", "a", "b")] == [2, 10, 10]
    assert admitted("tools/list", "a") == 12


def test_model_budgets(client, load, member, settings):
    def chat(request):
        api.settle(request, len(json.loads(request.body)["prompt"]) // 4, unit="tokens")
        return HttpResponse()

    mount(settings, "v1/chat/", chat)
    load(block("A budget for each model", "toml"))
    client.force_login(ada := member("ada"))
    bodies = [{"prompt": "x" * 200_000, "model": m} for m in ["large-2"] * 3 + ["small-1"] * 3]
    assert [post(client, "/v1/chat/", b).status_code for b in bodies] == [200, 200, 429] + [200] * 3
    mixed = post(client, "/v1/chat/", bodies[2:4])
    assert (mixed.status_code, "Send them separately" in mixed.json()["detail"]) == (400, True)
    used = {row["rule"]: row["used"] for row in api.usage(ada)}
    assert used == {"large-model": 100_000, "small-model": 150_000}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_graphql_cost(client, load, settings, caplog, is_async):
    code, names, resolved = block("A GraphQL cost", "python"), {}, []
    if is_async:
        code = re.sub(r"api\.(charge|settle)", r"await api.a\1", code)
        code = code.replace("def on_execute", "async def on_execute")
    exec(code, names)

    @strawberry.type
    class Query:
        @strawberry.field
        def a(self) -> int:
            resolved.append(1)
            return 1

    schema = strawberry.Schema(
        Query,
        extensions=[names["ChargePoints"]],
        config=StrawberryConfig(batching_config={"max_operations": 9}),
    )
    mount(
        settings, "graphql/", (AsyncGraphQLView if is_async else GraphQLView).as_view(schema=schema)
    )
    load(block("A GraphQL cost", "toml"))
    query = {"query": "{" + " ".join(f"a{n}: a" for n in range(600)) + "}"}
    first, second = (post(client, "/graphql/", query) for _ in range(2))
    assert (first.status_code, second.status_code, second["Retry-After"]) == (200, 429, "720")
    assert second.json()["errors"][0]["extensions"] == {"code": "RATE_LIMITED", "retryAfter": 720}
    assert len(resolved) == 600
    small = {"query": "{" + " ".join(f"a{n}: a" for n in range(150)) + "}"}
    batch = post(client, "/graphql/", [small] * 2)
    assert (batch["X-RateLimit-Remaining"], len(resolved)) == ("100", 900)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_calling_a_provider():
    clock = runtime.current().engine.clock
    call_provider, start = (
        names_from("Calling a provider", "code.md")["call_provider"],
        clock.time(),
    )
    answers = iter([HttpResponse(status=429, headers={"Retry-After": "4"}), HttpResponse()])
    assert call_provider(lambda: next(answers)).status_code == 200
    assert clock.time() - start == pytest.approx(4)
