"""Values in `only_with`, dotted fields, batches, and the key `network`."""

import json
import re
from fnmatch import fnmatchcase

import pytest
from django.http import HttpResponse
from hypothesis import given
from hypothesis import strategies as st

from ratelimit_app import api
from ratelimit_app.decorators import limit
from ratelimit_app.frameworks.django.incoming import RequestValues
from ratelimit_app.frameworks.edge import Descriptor, Edge
from ratelimit_app.models import Rule
from ratelimit_app.rules.patterns import Patterns
from ratelimit_app.rules.rulefile import RuleFileError
from ratelimit_app.wsgi import RateLimitMiddleware
from tests.helpers import NO, OK, command, passed, publish, rule_form, save_preset, stats

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
BOTS = ["header:User-Agent = *GPTBot*", "header:user-agent = ClaudeBot/*"]
GPTBOT = {"User-Agent": "Mozilla/5.0 (KHTML, like Gecko; compatible; gptbot/1.2)"}
TOOLS = {"key": ["user", "field:params.name"], "only_with": ["field:method = tools/call"]}
PADDINGS = pytest.mark.parametrize("padding", ["", "x" * 200_000], ids=["small", "large"])


def tool(name, padding=""):
    return {"jsonrpc": "2.0", "params": {"pad": padding, "name": name}, "method": "tools/call"}


def post(client, body, path="/hook/", **options):
    return client.post(path, json.dumps(body), content_type=JSON, **options)


@given(st.lists(st.text("aB*", min_size=1, max_size=6), max_size=3), st.text("Ab*", max_size=8))
def test_patterns_match_as_a_shell_does(patterns, text):
    expected = any(fnmatchcase(text.lower(), pattern.lower()) for pattern in patterns)
    assert Patterns(patterns).match(text) == expected


def test_a_pattern_that_would_make_a_regular_expression_hang():
    assert not Patterns(["*a" * 200 + "*b*a"]).match("a" * 1_000_000)


@pytest.mark.parametrize(
    ("agent", "query", "status"),
    [
        (GPTBOT["User-Agent"], "q=cats", NO),
        ("claudebot/1.0", "q=CATS", NO),
        ("x" * 5000 + "GPTBot", "q=+cats+", NO),
        ("Firefox,ClaudeBot/1.0", "q=cats", NO),
        ("GPTBot", "q=cats&q=dogs", NO),
        ("GPTBot", "q=dogs&q=cats&q=", NO),
        ("GPTBot", "q=007", NO),
        ("GPTBot", "q=dogs", OK),
        ("GPTBot", "q=dogs&q=mice", OK),
        ("GPTBot", "", OK),
        ("Not ClaudeBot/1.0", "q=cats", OK),
        ("", "q=cats", OK),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_entry_point_agrees(client, rule, on_redis, tmp_path, agent, query, status):
    only_with = [*BOTS, "query:q = cats", "query:q=7"]
    rule("0/hour", only_with=only_with, key=["network"])
    assert client.get(f"/page/?{query}", headers={"User-Agent": agent}).status_code == status
    told = command("explain", "GET", f"/page/?{query}", "--header", f"User-Agent: {agent}")
    assert told.startswith("Refused" if status == NO else "Admitted" if agent else "It depends")
    log = tmp_path / "access.log"
    log.write_text(
        f'192.0.2.1 - - [01/Jan/2026:00:00:00 +0000] "GET /page/?{query} HTTP/1.1" 200 1 "-" '
        f'"{agent}"\n'
    )
    report = json.loads(command("replay", log, "--json"))
    assert report["rules"]["api"]["blocked"] == (status == NO) if agent else report["unjudged"]

    rule("0/hour", only_with=only_with, key=["network"], name="edge", edge=True)
    publish()
    heard = []
    service = RateLimitMiddleware(lambda environ, start: start("200 OK", []) or [], on_redis.url)
    environ = {"REQUEST_METHOD": "GET", "HTTP_USER_AGENT": agent, "QUERY_STRING": query}
    service(environ, lambda status, headers: heard.append(int(status[:3])))
    service.process.close()
    edge = Edge(None, on_redis.url)
    entries = {"path": f"/?{query}", "method": "GET", "remote_address": "192.0.2.1"}
    described = Descriptor(entries | {"header:user-agent": agent}, 1)
    heard.append(edge.process.engine.drive(edge.decide([described])).status)
    edge.process.close()
    assert heard == [status, status]


def test_a_part_alone_is_an_alternative_that_takes_any_value(client, rule):
    rule("0/hour", only_with=["query:q = cats", "query:q"])
    assert client.get("/page/?q=dogs").status_code == NO


def test_values_of_routes_arguments_and_hooks(client, rule, member, configure):
    rule("0/hour", only_with=["route = item-*", "kwarg:pk = 7"], name="seven")
    assert [passed(client, p, 1) for p in ("/api/items/07/", "/api/items/8/", "/users/7/")] == [
        0,
        1,
        1,
    ]
    configure(
        KEYS={"plan": lambda request: {"a": "Free-1", "b": "pro", "": None}[request.user.username]}
    )
    rule("0/hour", only_with=["plan = free*"])
    callers = [{}, *(member(name).headers for name in ("a", "b", "raises"))]
    assert [client.get("/api/items/", headers=h).status_code for h in callers] == [OK, NO, OK, NO]
    told = [command("explain", "GET", "/api/items/", "--user", name) for name in "ab"]
    assert [each[:8] for each in told] == ["Refused ", "Admitted"]
    assert "- api: It is only for requests with plan = free*." in told[1]


def test_stacked_decorators_with_different_values_count_apart(db, client, serve):
    def view(request):
        return HttpResponse()

    for model in "ab":
        view = limit("2/hour", only_with=f"field:model = {model}")(view)
    serve(view)
    sent = [passed(client, "/", 3, method="post", data={"model": model}) for model in "abc"]
    assert sent == [2, 2, 3]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("header:User-Agent =", "Give a value after ="),
        ("header:User-Agent != curl", "cannot be tested"),
        ("header:User-Agent = *a*, *b*", "several values"),
        ("header:User-Agent = *a*|*b*", "several values"),
        ("header:User-Agent = .*bot.*", "regular expression"),
        ("ip = 10.*", "allow and deny list"),
        ("user = ada", "takes no value"),
        ("network", "tells no requests apart"),
        ("field:password = x", "password"),
    ],
)
def test_what_cannot_work_is_refused_in_a_file_and_in_the_form(admin_client, rule, entry, message):
    with pytest.raises(RuleFileError, match=message):
        rule("1/hour", only_with=[entry])
    form = rule_form({"rate": "1/hour"}, only_with=entry)
    page = admin_client.post("/admin/ratelimit_app/rule/add/", form)
    assert message in page.context["adminform"].form.errors["only_with"][0]


@pytest.mark.parametrize(
    "typed",
    [
        "user\r\nheader:X = *a, b (c)*\r\n\r\nquery:q = 1\r\n",
        "user, header: X=*a, b (c)*, query:q == 1",
        'user\nheader:X = "*a, b (c)*"\nquery:q = “1”',
        '["user", "header:X = *a, b (c)*", "query:q = 1"]',
        '[\n  "user",\n  "header:X = *a, b (c)*",\n  "query:q = 1",\n]',
    ],
)
def test_the_form_takes_entries_as_people_type_them(admin_client, load, typed):
    admin_client.post("/admin/ratelimit_app/rule/add/", rule_form({"rate": "1/h"}, only_with=typed))
    assert Rule.objects.get().only_with == ["user", "header:X = *a, b (c)*", "query:q = 1"]
    assert load(command("export")) == []


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("GPTBot", ["*GPTBot*"]),
        ("GPTBot/1.2", ["*GPTBot/1.2*"]),
        ("GPTBot*", ["*GPTBot*"]),
        ("*GPTBot$", ["*GPTBot*"]),
        ("*GPTBot|bingbot*", ["*GPTBot*", "*bingbot*"]),
        ("(GPTBot|bingbot)", ["*GPTBot*", "*bingbot*"]),
        ("*GPTBot* OR *bingbot*", ["*GPTBot*", "*bingbot*"]),
        ("*GPTBot\uff0cbingbot*", ["*GPTBot*", "*bingbot*"]),
        ("not *Outlook*", []),
    ],
)
def test_a_doubtful_user_agent_is_offered_the_form_that_works(
    admin_client, client, load, tmp_path, typed, meant
):
    add, entry = "/admin/ratelimit_app/rule/add/", f"header:User-Agent = {typed}"
    form = rule_form({"rate": "0/h"}, only_with=entry)
    (doubt,) = admin_client.post(add, form).context["mistakes"]
    assert doubt.fix.splitlines() == [f"header:User-Agent = {each}" for each in meant]
    assert admin_client.post(add, form | {"despite_path": entry}).status_code == 302
    assert passed(client, "/page/", 1, headers=GPTBOT) == 1

    (file := tmp_path / "rules.toml").write_text(exported := command("export"), encoding="utf-8")
    Rule.objects.all().delete()
    assert str(doubt) in command("lint", str(file))
    assert str(doubt) in load(exported, force=True)[-1]
    if meant:
        admin_client.post(add, form | {"name": "fixed", "only_with": doubt.fix})
        assert passed(client, "/page/", 1, headers=GPTBOT) == 0


@pytest.mark.parametrize(
    ("entry", "hint"),
    [("User-Agent = *GPTBot*", "Did you mean 'header:User-Agent'?"), ("q = a", "query:NAME")],
)
def test_a_name_without_its_part(admin_client, entry, hint):
    form = rule_form({"rate": "1/h"}, only_with=entry)
    page = admin_client.post("/admin/ratelimit_app/rule/add/", form)
    assert hint in page.context["adminform"].form.errors["only_with"][0]


def test_the_rule_list_shows_and_searches_conditions(admin_client):
    save_preset(admin_client, "crawlers")
    page = admin_client.get("/admin/ratelimit_app/rule/?q=gptbot").text
    assert "only for requests with header:User-Agent = " in page
    assert "Except paths: /robots.txt" in page


def test_the_crawlers_preset_watches_and_then_slows_only_crawlers(admin_client, client):
    save_preset(admin_client, "crawlers")
    assert passed(client, "/page/", 25, headers=GPTBOT) == 25
    assert stats() == {"ai-crawlers": (20, 0, 5)}
    Rule.objects.update(mode="enforce")
    assert passed(client, "/page/", 1, headers=GPTBOT) == 0
    assert passed(client, "/robots.txt", 1, headers=GPTBOT) == 1
    assert "RateLimit" not in client.get("/page/", headers={"User-Agent": "Googlebot/2.1"})


def test_a_network_shares_a_counter_that_any_of_its_addresses_can_reset(client, rule):
    rule("1/hour", key=["network"])
    senders = [
        "192.0.2.1",
        "192.0.2.250",
        "192.0.3.1",
        "2001:db8:1:a::1",
        "2001:db8:1:b::1",
        "2001:db8:2::1",
    ]
    assert [passed(client, "/page/", 1, REMOTE_ADDR=each) for each in senders] == [1, 0, 1, 1, 0, 1]
    assert not api.Limiter(rule="api").peek("192.0.2.77")
    command("reset", "--ip", "192.0.2.9")
    assert passed(client, "/page/", 1, REMOTE_ADDR="192.0.2.1") == 1


@PADDINGS
@pytest.mark.parametrize("path", ["/hook/", "/api/echo/"])
def test_each_tool_has_its_own_counter(each_store, either_client, rule, path, padding):
    rule("2/hour", **TOOLS)
    bodies = [tool(name, padding) for name in ("a", "A ", "a", "b")]
    bodies += [{"method": "tools/list", "pad": padding}] * 3
    refused = [post(either_client, body, path).status_code == NO for body in bodies]
    assert refused == [0, 0, 1, 0, 0, 0, 0]


@PADDINGS
def test_a_field_of_the_very_name_counts_and_is_no_decoy(client, rule, padding):
    rule("1/hour", key=["field:params.name"])
    assert client.post("/hook/", {"params.name": "a"}).status_code == OK
    assert post(client, {"params.name": "a", "pad": padding}).status_code == NO
    assert post(client, tool("a", padding) | {"params.name": "b"}).status_code == NO


@PADDINGS
def test_a_batch_pays_for_each_call_or_for_none(each_store, client, rule, padding):
    rule("3/hour", **TOOLS)
    rule("9/hour", name="requests")
    other = {"method": "prompts/get", "params": {"name": "a"}}
    first = post(client, [other, tool("a", padding), 7, tool("b"), tool("a")])
    assert first["RateLimit"] == '"api";r=1;t=1200, "requests";r=8;t=400'
    refusal = post(client, [tool("b", padding), tool("a"), tool("a")])
    assert (refusal["Retry-After"], refusal.json()["violated-policies"]) == ("1200", ["api"])
    assert post(client, [tool("b", padding), tool("b"), tool("a")]).status_code == OK
    assert "costs 4, and api admits at most 3" in post(client, [tool("c")] * 4).json()["detail"]
    assert post(client, [other] * 9)["RateLimit"].startswith('"requests"')


def test_conditions_must_hold_of_one_call(client, rule):
    rule("0/hour", only_with=["field:method = tools/call", "field:params.name = a"])
    assert post(client, [tool("b"), {"method": "x", "params": {"name": "a"}}]).status_code == OK
    assert post(client, [tool("b"), tool("a")]).status_code == NO


def test_a_batch_is_billed_for_each_call(client, rule, member):
    rule("10/month", only_with=["field:params.name = a"])
    ada = member("ada")
    post(client, [tool("a"), tool("b"), tool("a")], "/api/echo/", headers=ada.headers)
    post(client, [tool("a")] * 9, "/api/echo/", headers=ada.headers)
    assert [row["used"] for row in api.usage(ada)] == [2]


def test_an_array_without_the_field_is_one_request(client, rule):
    rule("2/hour", key=["field:email"])
    assert [post(client, [{"sku": 1}] * 500).status_code for _ in range(3)] == [OK, OK, NO]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (json.dumps({"model": " " * 100_000 + "big"}), JSON),
        (json.dumps({"model": "x" * 100_000 + "huge"}), JSON),
        (json.dumps({"model": "ｂｉｇ"}), JSON),  # noqa: RUF001
        (json.dumps({"model": ["big"]}), JSON),
        ('{"model": 4.0}', JSON),
        ('{"model": "small", "model": "big"}', JSON),
        ('{"model": "big", "x": "&model=small&"}', FORM),
        ("model=big&model=small", FORM),
        ("model=big&model=small&x=" + "x" * 100_000, FORM),
    ],
    ids=range(9),
)
def test_no_spelling_slips_past_a_value(client, rule, body, content_type):
    rule("0/hour", only_with=["field:model = big", "field:model = *huge*", "field:model = 4"])
    assert client.generic("POST", "/hook/", body, content_type).status_code == NO


def test_explain_reads_a_body_on_its_page(admin_client, client, rule):
    rule("1/hour", **TOOLS, paths=["/hook/"])
    post(client, tool("a"))
    outcomes = []
    for body in (tool("a"), tool("b"), [tool("b")] * 2, [tool("b")] * 101):
        asked = {"method": "POST", "path": "/hook/", "body": json.dumps(body)}
        page = admin_client.post("/admin/ratelimit_app/dashboard/explain/", asked)
        outcomes.append(page.context["explanation"].outcome)
    assert re.fullmatch(r"Refused.*60 min.*\|Admitted.*\|.*no wait.*\|.*413.*", "|".join(outcomes))


def test_the_content_type_is_a_header_too(either_client, rule):
    rule("0/hour", only_with=["header:Content-Type = multipart/*"])
    assert [post(either_client, {}).status_code, either_client.post("/hook/").status_code] == [
        OK,
        NO,
    ]


def test_a_condition_is_read_once_for_all_rules_and_stages(either_client, rule, monkeypatch):
    rule("0/hour", name="by-address", key=["ip"], only_with=BOTS)
    rule("0/hour", name="by-user", key=["user"], only_with=BOTS)
    rule("9/hour", name="everyone", key=["user"])
    read = []
    monkeypatch.setattr(RequestValues, "header_value", lambda _, name: read.append(name) or "Lynx")
    assert either_client.get("/hook/").status_code == OK
    assert read == ["User-Agent"]
