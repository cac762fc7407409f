"""Runs the recipes out of the docs."""

import inspect
import re
import sys
import textwrap
import time
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import Group
from django.utils import timezone
from django.utils.module_loading import import_string
from django.utils.text import slugify
from rest_framework.throttling import SimpleRateThrottle

from ratelimit_app import features
from ratelimit_app.request.decide import decide
from ratelimit_app.rules.rates import Period
from ratelimit_app.rules.rule import Rule
from ratelimit_app.testing.fixtures import limits  # noqa: F401
from tests.docs import DOCS, block, names_from
from tests.helpers import passed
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
    options = names_from("Moving over from DRF")["REST_FRAMEWORK"]
    monkeypatch.setattr(SimpleRateThrottle, "THROTTLE_RATES", options["DEFAULT_THROTTLE_RATES"])
    serve(Echo.as_view(throttle_classes=[*map(import_string, options["DEFAULT_THROTTLE_CLASSES"])]))
    assert [passed(client, "/", 12, headers=h) for h in ({}, member("a").headers)] == [3, 10]


def test_moving_from_django_ratelimit(client, serve):
    serve(names_from("Moving over from django-ratelimit")["remind"])
    assert [passed(client, "/", 5, method="post", data={"email": e}) for e in "abA"] == [3, 3, 0]


def test_every_rule_file_in_the_docs_imports(load, configure):
    configure(KEYS={"organisation": "os.getcwd"})
    texts = "".join(page.read_text() for page in DOCS.glob("*.md"))
    files = re.findall(r"```toml\n(.*?)```", texts, re.DOTALL)
    assert files
    for text in files:
        assert load(text, dry_run=True)


def test_links_between_the_docs_lead_somewhere():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in map(slugify, headings), (page.name, anchor)


def test_the_architecture_page_quotes_decide_whole():
    assert block("One request", "python", "architecture.md") == inspect.getsource(decide)


def test_the_architecture_pages_feature_works(client, rule, monkeypatch):
    names = {}
    exec(textwrap.dedent(block("Adding a feature", "python", "architecture.md")), names)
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
