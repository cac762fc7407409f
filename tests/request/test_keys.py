"""Keys that are read from the request."""

import json

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from tests.helpers import NO, OK, without_middleware

pytestmark = pytest.mark.usefixtures("each_store")
JSON, FORM = "application/json", "application/x-www-form-urlencoded"


@pytest.mark.parametrize(
    ("key", "first", "same", "other"),
    [
        ("route", "/users/1/", "/users/2/", "/page/"),
        ("route", "/api/items/", "/api/items.json", "/api/items/1/"),
        ("kwarg:pk", "/users/1/", "/api/items/1/", "/users/2/"),
        ("query:a", "/page/?a=1", "/api/items/?a=2&a=1", "/page/?a=2"),
        ("query:a", "/page/", "/page/?a=", "/page/?a=%00" + "x" * 60_000),
    ],
    ids=lambda value: value[:20],
)
def test_what_shares_a_counter(either_client, rule, key, first, same, other):
    rule("1/hour", key=[key])
    assert [either_client.get(path).status_code for path in (first, same, other)] == [OK, NO, OK]


def test_a_missing_part_is_the_address_and_a_value_cannot_pose_as_one(client, rule):
    rule("1/hour", key=["header:X-Api-Key"])

    def status(address, **headers):
        return client.get("/page/", REMOTE_ADDR=address, **headers).status_code

    assert status("192.0.2.9", HTTP_X_API_KEY="192.0.2.1") == OK
    assert status("192.0.2.8", HTTP_X_API_KEY="192.0.2.1") == NO
    assert [status("192.0.2.1"), status("192.0.2.1"), status("192.0.2.2")] == [OK, NO, OK]


@pytest.mark.parametrize("path", ["/body/", "/api/echo/", "/api/unthrottled/"])
def test_a_field_is_one_value_however_it_is_sent(either_client, rule, path):
    rule("4/hour", key=["field:username"])
    post = either_client.post
    responses = [
        post(path, {"username": "Ada"}),
        post(path, "username=x&username=+ADA+", content_type=FORM),
        post(path, {"username": "\uff41da"}, content_type=JSON),
        post(path, {"username": " " * 5000 + "ada"}, content_type=JSON),
        post(path, {"username": "bob"}),
    ]
    assert [response["X-RateLimit-Remaining"] for response in responses] == list("32103")


@pytest.mark.parametrize("alone", [False, True])
def test_the_view_still_gets_its_body(either_client, rule, settings, alone):
    if alone:
        without_middleware(settings)
    rule("9/hour", key=["field:username"])
    data = {"username": "ada", "n": [1]}
    assert (
        either_client.post("/body/", data, content_type=JSON).content == json.dumps(data).encode()
    )
    assert either_client.post("/api/echo/", data, content_type=JSON).json()["data"] == data
    assert either_client.post("/api/echo/", "{broken", content_type=JSON).status_code == 400


@pytest.mark.parametrize("path", ["/body/", "/api/upload/"])
@pytest.mark.parametrize("megabytes", [3, 11])
def test_uploads_survive_and_their_fields_are_read(either_client, rule, path, megabytes):
    rule("1/hour", key=["field:username"])
    file = SimpleUploadedFile("f", b"x" * (size := megabytes * 1024 * 1024))
    assert either_client.post(path, {"f": file, "username": "ada"}).json() == {"f": size}
    assert either_client.post(path, {"username": "ada"}).status_code == NO


@pytest.mark.parametrize("path", ["/hook/", "/api/unthrottled/"])
@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b"{broken", JSON),
        (b"[1]", JSON),
        (b'{"username": {"a": 1}}', JSON),
        (b'{"username": null}', JSON),
        (b"{" * 100_000, JSON),
        (b"\xff\xfe\x00", JSON),
        (b"a=1&" * 5000, FORM),
        (b"--x\r\nnonsense", "multipart/form-data; boundary=x"),
        (b"x", "multipart/form-data"),
    ],
    ids=range(9),
)
def test_an_odd_body_counts_by_address(rule, path, body, content_type):
    client = Client(raise_request_exception=False)
    rule("1/hour", key=["field:username"])
    assert client.get(path).status_code == OK
    assert client.generic("POST", path, body, content_type).status_code == NO


def test_a_lone_surrogate_is_a_value_like_any_other(client, rule):
    rule("1/hour", key=["field:username"])
    body = b'{"username": "\\ud800"}'
    assert [client.generic("POST", "/hook/", body, JSON).status_code for _ in "12"] == [OK, NO]


@pytest.mark.parametrize("path", ["/page/", "/api/echo/"])
@pytest.mark.parametrize("options", [{}, {"content_type": JSON}])
def test_a_field_is_found_after_the_csrf_check_has_read_the_body(rule, member, path, options):
    client = Client(enforce_csrf_checks=True, headers={"X-CSRFToken": "x" * 32})
    client.cookies["csrftoken"] = "x" * 32
    client.force_login(member("ada"))
    rule("1/hour", key=["field:to"])
    responses = [client.post(path, {"to": to}, **options) for to in "aba"]
    assert [response.status_code == NO for response in responses] == [False, False, True]
