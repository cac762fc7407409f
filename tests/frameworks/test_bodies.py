"""Rules keyed by a field, and bodies that are padded or huge."""

import bz2
import cProfile
import json
import pstats
import tracemalloc
from urllib.parse import urlencode

import pytest
from django.http import HttpResponse, QueryDict
from django.test import RequestFactory
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelimit_app.frameworks.django import bodies
from ratelimit_app.frameworks.django.body_fields import calls_in, paths_of
from ratelimit_app.frameworks.django.large_bodies import form_fields, json_fields
from ratelimit_app.middleware import RateLimitMiddleware
from ratelimit_app.rules.keys import key_part
from tests.helpers import NO, OK, stats, statuses
from tests.site import views

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
MIB = 1024 * 1024

texts = st.text('a "\\:,{}[]&=%+\n\u3000é😀', max_size=8) | st.builds(
    lambda padding, text: padding * 1200 + text,
    st.sampled_from(" \u3000\na😀"),
    st.text(max_size=3),
)
names = st.sampled_from(["name", "name", "name", "name.name", " name", "name "]) | texts
odd = st.sampled_from(["NaNcy", "-Infinity", "\\ud800", "a\\\\uD", "2a7e-7012", "\x01d"])
finite_floats = st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    texts | names | odd | st.integers() | finite_floats | st.none() | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=5,
)


NAMES = ["name", "name.name"]
PATHS = [path for name in NAMES for path in paths_of(name)]


def read(parsed):
    calls = calls_in([parsed], NAMES, True)
    return [key_part(f"field:{name}").values_in(call) for call in calls for name in NAMES]


def in_chunks(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


@settings(max_examples=200)
@given(
    st.lists(st.tuples(names, values), max_size=4),
    st.booleans(),
    st.sampled_from(["", " \n"]),
    st.integers(1, 40),
)
def test_scanning_json_finds_what_parsing_would(members, is_ascii, space, size):
    pairs = (
        space.join(
            [
                "",
                json.dumps(name, ensure_ascii=is_ascii),
                ":",
                json.dumps(value, ensure_ascii=is_ascii),
                "",
            ]
        )
        for name, value in members
    )
    body = "{" + ",".join(pairs) + "}"
    for text in (body, f"[{body}, 7, {body}]"):
        scanned = json_fields(in_chunks(text, size + len(text) // 50), PATHS)
        assert read(scanned) == read(json.loads(text))


@settings(max_examples=200)
@given(st.lists(st.tuples(names, texts), max_size=4), st.integers(1, 40))
def test_scanning_a_form_finds_what_django_would(pairs, size):
    body = urlencode(pairs) + "&"
    found = form_fields(in_chunks(body, size + len(body) // 50), NAMES, "utf-8")
    assert found.getlist("name") == QueryDict(body).getlist("name")


def padded(size):
    """Bodies that all name ada."""
    return {
        "lists": (JSON, '{"pad": [' + "[]," * (size // 3) + '0], "username": "ada"}'),
        "a string": (JSON, '{"username": "ada", "pad": "' + "x" * size + '"}'),
        "decoys": (
            JSON,
            json.dumps({"username": "ada", "pad": [{"username": "x" * 99}] * (size // 120)}),
        ),
        "the value": (JSON, '{"\\u0075sername": "' + "\\u0020" * (size // 6) + 'ada"}'),
        "spaces": (JSON, '{"username"' + " " * size + ': "ada"}'),
        "escaped keys": (JSON, "{" + '"\\u0061":1,' * (size // 11) + '"username": "ada"}'),
        "a form": (FORM, "username=x&pad=" + "x" * size + "&username=" + "+" * 70_000 + "ada"),
    }


@pytest.mark.parametrize("path", ["/hook/", "/api/unthrottled/"])
@pytest.mark.parametrize("padding", padded(0))
def test_padding_buys_no_further_try(either_client, rule, path, padding):
    rule("1/hour", key=["ip", "field:username"])
    content_type, body = padded(200_000)[padding]
    assert either_client.post(path, {"username": "ada"}).status_code != NO
    assert either_client.post(path, body, content_type=content_type).status_code == NO


@pytest.mark.parametrize(
    "value", ["5d1c2a7e-7012-4c3b-9f00-1b2c3d4e5f60", "7e-702", "\x01d", "NaN"]
)
def test_a_value_has_one_counter_in_bodies_of_any_size(either_client, rule, value):
    rule("1/hour", key=["field:id"])
    small, large = {"id": value}, {"id": value, "pad": "x" * 70_000}
    assert either_client.post("/hook/", small, content_type=JSON).status_code == OK
    assert either_client.post("/hook/", large, content_type=JSON).status_code == NO


@pytest.mark.parametrize("odd", ["NaN", "-Infinity", '"\\ud83d"', '{"\\uDC00": 1}'])
@pytest.mark.parametrize("content_type", [JSON, FORM, "text/plain"])
@pytest.mark.parametrize("fields", [{"key": ["field:id"]}, {"only_with": ["field:id = 7"]}])
def test_what_msgspec_cannot_read_is_broken(client, rule, fields, content_type, odd):
    rule("1/hour", **fields)
    large = f'{{"odd": {odd}, "id": 7}}' + " " * 70_000
    assert statuses(client, "/hook/", 2, "post", data=large, content_type=content_type) == [OK, NO]


@pytest.mark.parametrize("form", ['{"id": %d, "pad": "', '{"id": %d, "a": "NaN"}\n{}', "[INFO] %d"])
def test_large_bodies_that_no_view_reads_as_json_count_by_address(client, rule, form):
    rule("2/hour", key=["field:id"])
    sent = [client.post("/hook/", form % n + " " * 70_000, content_type=JSON) for n in range(3)]
    assert [response.status_code for response in sent] == [OK, OK, NO]


@pytest.mark.parametrize("path", ["/body/", "/api/echo/"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_view_gets_a_large_body_whole(either_client, rule, path, encoding):
    rule("1/hour", key=["field:username"])
    data = {"pad": "é" * 600_000, "username": "ada"}
    body, content_type = json.dumps(data, ensure_ascii=False), f"{JSON}; charset={encoding}"
    response = either_client.post(path, body, content_type=content_type)
    answer = json.loads(response.content)
    assert answer.get("data", answer) == data
    assert either_client.post(path, {"username": "ada"}).status_code == NO


def peak_memory(request):
    middleware = RateLimitMiddleware(
        lambda request: middleware.process_view(request) or views.page(request)
    )
    middleware(RequestFactory().get("/"))
    tracemalloc.start()
    try:
        assert "RateLimit" in middleware(request)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("padding", sorted(padded(0).keys() - {"the value"}))
def test_a_huge_body_costs_a_few_mib(rule, padding):
    rule("9/hour", key=["field:username"])
    content_type, body = padded(10 * MIB)[padding]
    assert peak_memory(RequestFactory().post("/hook/", body, content_type)) < 3 * MIB


def test_a_charset_that_unpacks_is_not_unpacked(rule):
    rule("9/hour", key=["field:username"])
    request = RequestFactory().generic(
        "POST", "/api/echo/", bz2.compress(b" " * 20 * MIB), f"{JSON}; charset=bz2"
    )
    assert peak_memory(request) < 3 * MIB


@pytest.mark.parametrize("path", ["/login/", "/api/token/"])
def test_a_login_rule_refuses_a_large_body_unread_and_unpaid(either_client, rule, path):
    rule("3/hour", name="login", key=["ip", "field:username"], count="failed_logins")
    rule("3/hour", name="address", key=["ip"], count="failed_logins")
    guess = {"username": "ada", "password": "x"}
    for _ in range(4):
        refusal = either_client.post(path, guess | {"pad": "x" * 66_000}, content_type=JSON)
        assert refusal.status_code == 413
    assert refusal.json()["detail"] == "The body of a login may be 64 KiB at most."
    assert stats() == {"login": (0, 4, 0), "address": (0, 0, 0)}
    assert [either_client.post(path, guess).status_code == NO for _ in range(4)] == [0, 0, 0, 1]


def test_a_shadow_login_rule_refuses_nothing(client, rule):
    rule("3/hour", key=["field:username"], count="failed_logins", mode="shadow")
    assert client.post("/hook/", {"pad": "x" * 66_000}).status_code == OK


@pytest.mark.parametrize("size", [9, 3 * MIB])
def test_a_view_that_reads_wsgi_input_still_gets_the_body(client, serve, rule, size):
    rule("9/hour", key=["field:username"])
    serve(lambda request: HttpResponse(request.META["wsgi.input"].read(size)))
    assert client.post("/", b"x" * size, content_type=JSON).content == b"x" * size


@pytest.mark.parametrize("padding", padded(0))
def test_python_does_no_work_for_each_token_of_a_body(rule, padding):
    rule("9/hour", key=["field:username"])
    request = RequestFactory().post("/hook/", *reversed(padded(10 * MIB)[padding]))
    with cProfile.Profile() as profile:
        (call,) = bodies.calls(request, ["username"])
    assert call.field("username")
    assert pstats.Stats(profile).total_calls < 10_000


@pytest.mark.parametrize(
    ("body", "content_type", "detail"),
    [
        (lambda: '{"a": "' + "x" * 64 * MIB + '"}', JSON, "in utf-8 may be 67,108,864 bytes"),
        (lambda: ('{"a": "' + "x" * MIB + '"}').encode("utf-16"), JSON, "in utf-16 may be"),
        (lambda: "{" + "a" * 70_000, f"{JSON}; charset=punycode", "in punycode may be"),
        (lambda: '{"a":' + "[" * 30_000 + "]" * 30_000 + "}", JSON, "nested too deeply"),
        (lambda: '{"a":' + "[" * MIB + "]" * MIB + "}", JSON, "nested too deeply"),
        (lambda: json.dumps([{"username": "a"}] * 101), JSON, "100 calls at most"),
        (lambda: json.dumps([0] * MIB), JSON, "1,000 items at most"),
        (lambda: "username=" + "%20" * MIB, FORM, "The field username may be"),
        (lambda: "&" * MIB, FORM, "100,000 fields at most"),
    ],
)
def test_a_body_past_the_bounds_is_refused_unless_the_rule_is_a_shadow(
    client, rule, body, content_type, detail
):
    client.raise_request_exception = False
    rule("9/hour", key=["field:username"])
    refusal = client.generic("POST", "/api/echo/", body(), content_type)
    assert refusal.status_code == 413
    assert detail in refusal.json()["detail"]
    rule("9/hour", key=["field:username"], mode="shadow")
    assert client.generic("POST", "/hook/", body(), content_type).status_code == OK
