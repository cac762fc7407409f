"""The Usage page, the command, `LimitsView`, and the recipes in the docs."""

import csv
import json
import sys
from datetime import date
from functools import partial
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser, Permission
from django.core.management import CommandError
from django.urls import path

from ratelimit_app import api
from ratelimit_app.api import Limiter
from ratelimit_app.features.usage import reading
from ratelimit_app.models import Rule
from tests.docs import block, names_from
from tests.helpers import NO, command, find

PAGE = "/admin/ratelimit_app/usage/"


@pytest.fixture(autouse=True)
def bob(on_redis, rule, ada, member, go_to, monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK", 1)
    rule("1000/month", {"tier": "pro", "rate": "unlimited"}, paths=["/none/"], unit="tokens")
    bob = member("=bob", "pro")
    for day, user, cost in (
        ("02-27", ada, 5),
        ("03-01", ada, 200),
        ("03-10", ada, 50),
        ("03-10", bob, 9000),
    ):
        go_to(f"2031-{day} 00:30")
        Limiter(rule="api").spend(user, cost=cost)
    return bob


def table(*args):
    return [
        list(row.values())[2:-3] for row in csv.DictReader(command("usage", *args).splitlines())
    ]


def test_the_command(ada):
    assert command("usage").startswith(
        "kind,id,name,rule,unit,used,since,until,rule_id,overage,granted\n"
    )
    assert table() == [
        ["ada", "api", "tokens", "250", "2031-03-01", "2031-03-31"],
        ["'=bob", "api", "tokens", "9000", "2031-03-01", "2031-03-31"],
    ]
    assert table("--since", "2031-02-27", "--until", "2031-3-1") == [
        ["ada", "api", "tokens", "205", "2031-02-27", "2031-03-01"]
    ]
    assert sorted(row[3] for row in table("--since", "2031-03-02")) == ["50", "9000"]
    previous = {"kind": "user", "id": str(ada.pk), "name": "ada", "rule": "api", "unit": "tokens"}
    previous |= {
        "used": 5,
        "since": "2031-02-01",
        "until": "2031-02-28",
        "rule_id": previous["rule"],
        "overage": 0,
        "granted": 0,
    }
    assert json.loads(command("usage", "--period", "previous", "--json")) == [previous]
    assert len(json.loads(command("usage", "--json"))) == 2
    assert json.loads(command("usage", "--json", "--until", "2020-01-01")) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--since", "03/04/2031"], "is not a date"),
        (["--until", "2031-02-30"], "is not a date"),
        (["--since", "2031-03-02", "--until", "2031-03-01"], "is after the last"),
        (["--since", "2031-03-02", "--period", "current"], "either a period or dates"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(CommandError, match=message):
        command("usage", *arguments)


def test_from_code(ada):
    assert [row["used"] for row in api.usage(ada)] == [250]
    assert [row["used"] for row in api.usage(ada, since=date(2031, 1, 1))] == [255]
    with pytest.raises(ValueError, match="no user"):
        api.usage(AnonymousUser())


def test_the_page(admin_client):
    page = admin_client.get(PAGE)
    assert [(row["tier"], row["total"]) for row in page.context["totals"]] == [
        ("pro", 9000),
        ("authenticated", 250),
    ]
    assert "25% of 1,000" in page.text
    (heaviest,) = admin_client.get(f"{PAGE}?tier=authenticated&period=previous").context["heaviest"]
    ((name, link),) = [(each["name"], each["query"]) for each in heaviest["rows"]]
    assert (
        admin_client.get(f"/admin/ratelimit_app/dashboard/client/?{link}").context["title"] == name
    )


def test_the_export_streams_under_either_server(admin_client, async_client, admin_user):
    async def over_asgi():
        await async_client.aforce_login(admin_user)
        response = await async_client.get(f"{PAGE}?tier=pro&csv")
        return b"".join([chunk async for chunk in response.streaming_content])

    body = b"".join(admin_client.get(f"{PAGE}?tier=pro&csv").streaming_content)
    assert body == async_to_sync(over_asgi)()
    assert [row["name"] for row in csv.DictReader(body.decode("utf-8-sig").splitlines())] == [
        "'=bob"
    ]


def test_the_page_needs_the_dashboards_permission(client, ada):
    ada.is_staff = True
    ada.save()
    client.force_login(ada)
    assert [client.get(url).status_code for url in (PAGE, f"{PAGE}?csv")] == [403, 403]
    ada.user_permissions.add(Permission.objects.get(codename="view_dashboard"))
    assert client.get(PAGE).status_code == 200


def test_a_clients_page_has_a_chart(admin_client):
    page = find(admin_client, "ada")
    assert [bar["used"] for bar in page.context["charts"][0]["bars"]] == [5, 200, 50]
    assert "250 in the billing month of March 1 to March 31" in page.text


def test_callers_see_what_they_have_used(client, ada, bob):
    def seen(user):
        (limit,) = client.get("/api/limits/", headers=user.headers).json()["limits"]
        return [limit[name] for name in ("unit", "limit", "used", "remaining", "renews_at")]

    assert seen(ada) == ["tokens", 1000, 250, 750, "2031-03-31T22:00:00Z"]
    assert seen(bob) == ["tokens", None, 9000, None, "2031-03-31T22:00:00Z"]
    Limiter(rule="api").settle(ada, 2000)
    assert seen(ada)[2:4] == [2250, 0]


def test_the_admin_says_when_redis_evicts(admin_client, on_redis):
    redis = on_redis.client
    redis.config_resetstat()
    assert admin_client.get(PAGE).context["notices"] == []
    redis.config_set("maxmemory-policy", "volatile-lru")
    redis.config_set("maxmemory", redis.info()["used_memory"] + 500_000)
    try:
        for number in range(50):
            redis.set(number, "x" * 50_000, ex=60)
    finally:
        redis.config_set("maxmemory", 0)
        redis.config_set("maxmemory-policy", "noeviction")
    (notice,) = admin_client.get(PAGE).context["notices"]
    redis.config_resetstat()
    assert notice.startswith("Redis is evicting keys")


@pytest.fixture
def shop(monkeypatch):
    def answer(prompt):
        if prompt == "fail":
            raise ConnectionError
        return SimpleNamespace(text="Hello.", tokens=700)

    async def stream(prompt):
        for _ in range(3):
            yield answer(prompt)

    shop = SimpleNamespace(model=SimpleNamespace(run=answer, stream=stream), invoiced=[])
    shop.billing = SimpleNamespace(add_invoice_line=lambda **line: shop.invoiced.append(line))
    monkeypatch.setitem(sys.modules, "shop", shop)
    return shop


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.parametrize(
    ("heading", "cost"), [("A model-backed", 700), ("A streamed answer", 2100)]
)
def test_the_recipes_for_a_model(client, load, settings, shop, member, heading, cost):
    load(block("A model-backed", "toml", "usage.md"), prune=True)
    view = names_from(heading, "usage.md")["complete"]
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": [path("api/complete/", view)]})
    eve = member("eve")

    def ask(prompt):
        response = client.post("/api/complete/", {"prompt": prompt}, headers=eve.headers)
        list(response)
        return response.status_code

    with pytest.raises(ConnectionError):
        ask("fail")
    assert api.usage(eve) == []
    admitted = 16_000 // cost + 1  # Until an estimate of 4,000 no longer fits in 20,000.
    assert [ask("hello") for _ in range(admitted + 1)] == [200] * admitted + [NO]
    assert [row["used"] for row in api.usage(eve)] == [admitted * cost]


def test_the_recipe_for_invoices_bills_one_rule_whatever_it_is_called(shop, ada, rule, go_to):
    rule("1000/month", name="tokens", unit="tokens")
    Limiter(rule="tokens").settle(ada, 70)
    go_to("2031-04-02 06:00")
    invoice = partial(names_from("Invoicing", "selling.md")["invoice"], column="used")
    invoice(command("usage", "--period", "previous").splitlines())
    renamed = Rule.objects.get(name="tokens")
    renamed.name = "words"
    renamed.save()
    invoice(command("usage", "--period", "previous").splitlines())
    customer = f"user:{ada.pk}"
    line = {"customer": customer, "tokens": 70, "idempotency_key": f"{customer} 2031-03-01"}
    assert shop.invoiced == [line, line]


def test_the_recipe_for_a_task(shop, rule, member):
    rule("5000/month", name="tokens", unit="tokens")
    recipe, eve, queue = names_from("Work in a task", "usage.md"), member("eve"), []
    assert [bool(recipe["start"](eve, "hi", lambda *a: queue.append(a))) for _ in "ab"] == [
        True,
        False,
    ]
    for _ in range(2):
        recipe["run"]("task-1", *queue[0])
    assert [row["used"] for row in api.usage(eve) if row["rule"] == "tokens"] == [700]
