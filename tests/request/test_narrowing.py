"""`hosts`, `only_with`, `headers`, and reading a request as its view does."""

import json

import pytest
from django.contrib.auth import authenticate
from django.core.files.uploadedfile import SimpleUploadedFile
from django.http import HttpResponse

from ratelimit_app.decorators import limit
from ratelimit_app.models import Rule
from ratelimit_app.rules.rulefile import RuleFileError
from ratelimit_app.wsgi import RateLimitMiddleware
from tests.helpers import NO, OK, basic, command, passed, publish, rule_form, statuses

pytestmark = pytest.mark.usefixtures("each_store")
JSON, FORM = "application/json", "application/x-www-form-urlencoded"
UUID = "0b9e6a5c-3f0d-4c55-9d5e-7a1c2b3d4e5f"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("api.example.com", NO),
        ("API.Example.com.:8443", NO),
        ("a.b.example.org", NO),
        ("xn--bcher-kva.example", NO),
        ("example.org", OK),
        ("evilexample.org", OK),
        ("www.api.example.com", OK),
    ],
)
def test_hosts(client, rule, host, status):
    rule("0/hour", hosts=["https://Api.example.com:80/", "*.example.org.", "bücher.example"])
    assert client.get("/page/").status_code == OK
    assert client.get("/page/", HTTP_HOST=host).status_code == status
    told = command("explain", "GET", f"https://{host}/page/")
    assert told.startswith("Refused" if status == NO else "Admitted")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hosts": [".example.com"]}, r"give both example.com and \*.example.com"),
        ({"hosts": ["example.com/api/"]}, "A path belongs in paths"),
        ({"hosts": ["api.*.com"]}, "not a host name"),
        ({"only_with": ["ip"]}, "tells no requests apart"),
        ({"only_with": ["q"]}, "is unknown"),
    ],
)
def test_what_cannot_work_is_refused(rule, fields, message):
    with pytest.raises(RuleFileError, match=message):
        rule("1/hour", **fields)


@pytest.mark.parametrize(("typed", "stored"), [("", None), ("True", True), ("False", False)])
def test_the_form_and_the_file_agree(admin_client, load, typed, stored):
    form = rule_form({"rate": "1/hour"}, hosts="A.com, *.b.com", only_with="query:q", headers=typed)
    admin_client.post("/admin/ratelimit_app/rule/add/", form)
    row = Rule.objects.get()
    assert (row.hosts, row.only_with, row.headers) == (["a.com", "*.b.com"], ["query:q"], stored)
    assert load(command("export")) == []
    page = admin_client.get(f"/admin/ratelimit_app/rule/{row.pk}/change/")
    assert f'<option value="{typed}" selected>' in str(page.context["adminform"].form["headers"])


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("", OK),
        ("q=", OK),
        ("p=1", OK),
        ("q=a", NO),
        ("q=+", NO),
        ("q=a&q=", NO),
        ("p&" * 2000, NO),
    ],
    ids=lambda value: str(value)[:9],
)
def test_only_with_a_parameter(either_client, rule, query, status):
    rule("0/hour", only_with=["query:q"])
    assert either_client.get(f"/page/?{query}").status_code == status


@pytest.mark.parametrize("path", ["/hook/", "/api/echo/"])
@pytest.mark.parametrize(
    ("body", "content_type", "applies"),
    [
        ("", JSON, False),
        ('{"other": 1}', JSON, False),
        ('{"to": null}', JSON, False),
        ("other=1&to=", FORM, False),
        ('{"to": 0}', JSON, True),
        ('{"to": ["a"]}', JSON, True),
        ('{"to": "a"}', FORM, True),
        ("to=a&to=", FORM, True),
        ("{broken", JSON, True),
        ("<to>a</to>", "text/xml", True),
        ("other=" + "x" * 70_000, FORM, False),
    ],
    ids=range(11),
)
def test_only_with_a_field(client, rule, path, body, content_type, applies):
    rule("0/hour", only_with=["field:to"])
    for method in ("POST", "PUT"):
        assert (client.generic(method, path, body, content_type).status_code == NO) is applies


def test_only_with_a_file(client, rule):
    rule("0/hour", only_with=["field:photo"])
    posts = [{"photo": SimpleUploadedFile("a", b"a")}, {"caption": "a"}]
    assert [client.post("/hook/", each).status_code for each in posts] == [NO, OK]


def test_only_with_a_user_or_a_hook(client, rule, member, configure):
    configure(KEYS={"paying": lambda request: {"ada": "yes", "bob": None}[request.user.username]})
    callers = [{}, *(member(name).headers for name in ("ada", "bob", "raises"))]
    rule("0/hour", only_with=["user", "paying"])
    assert [client.get("/api/items/", headers=h).status_code for h in callers] == [OK, NO, OK, NO]


def test_the_decorator_takes_them(client, serve):
    serve(
        limit("1/hour", hosts="a.com", only_with="query:q", headers=False)(lambda r: HttpResponse())
    )
    assert statuses(client, "/?q=1", 2) + statuses(client, "/", 2, HTTP_HOST="a.com") == [OK] * 4
    responses = [client.get("/?q=1", HTTP_HOST="a.com") for _ in range(2)]
    assert [(r.status_code, "RateLimit" in r) for r in responses] == [(OK, False), (NO, False)]


def test_a_wrapper_follows_hosts_only_with_and_the_method_in_any_case(rule, on_redis):
    rule("0/hour", hosts=["a.com"], only_with=["query:q"], methods=["POST"])
    publish()
    service = RateLimitMiddleware(lambda environ, start: start("200 OK", []) or [], on_redis.url)
    heard = []
    for host, query in (("A.com:80", "q=1"), ("a.com", "q=1&q="), ("a.com", ""), ("b.com", "q=1")):
        environ = {"REQUEST_METHOD": "post", "HTTP_HOST": host, "QUERY_STRING": query}
        service(environ, lambda status, headers: heard.append(int(status[:3])))
    service.process.close()
    assert heard == [NO, NO, OK, OK]


@pytest.mark.parametrize(
    ("fields", "is_shown", "status"),
    [
        ({"count": ["404", "5xx"]}, False, NO),
        ({"count": ["500", "503"]}, False, 503),
        ({"count": ["2xx", "4xx", "5xx"]}, True, NO),
        ({"count": ["5xx"], "headers": True}, True, 503),
        ({"headers": False}, False, NO),
    ],
)
def test_what_a_response_shows(client, rule, fields, is_shown, status):
    rule("1/hour", **fields)
    first, second = (client.get("/status/500/") for _ in range(2))
    assert ("RateLimit" in first, "X-RateLimit-Remaining" in second) == (is_shown, is_shown)
    assert (second.status_code, second["Retry-After"]) == (status, "3600")


def test_a_hidden_rule_does_not_show_through_another(client, rule):
    rule("2/hour", name="login", key=["ip"], count="failed_logins")
    rule("50/hour")
    response = client.post("/api/token/", {"username": "a", "password": "b"})
    assert (response["RateLimit"], response["X-RateLimit-Remaining"]) == ('"api";r=49;t=72', "49")


@pytest.mark.parametrize(
    "spellings",
    [
        ["7", "007", "%2B7", "7.0", "%207", "0_7", "٧", "0" * 31 + "7"],  # noqa: RUF001
        [UUID, UUID.upper(), UUID.replace("-", ""), f"{{{UUID}}}", f"urn:uuid:{UUID}"],
    ],
)
def test_the_spellings_of_an_id_share_a_counter(client, rule, spellings):
    rule("1/hour", key=["query:id"])
    assert sum(passed(client, f"/page/?id={each}", 1) for each in spellings) == 1
    rule("1/hour", key=["kwarg:pk"], name="kwarg")
    paths = [f"/api/items/{each}/?id=x{n}" for n, each in enumerate(spellings) if "." not in each]
    assert sum(passed(client, path, 1) for path in paths) == 1
    assert passed(client, "/api/items/8/?id=8", 1) == 1


def override_method(get_response):
    def middleware(request):
        asked = request.headers.get("X-HTTP-Method-Override") or request.GET.get("_method")
        request.method = asked or request.method
        return get_response(request)

    return middleware


@pytest.mark.parametrize("path", ["/hook/", "/api/echo/"])
@pytest.mark.parametrize(
    "how", [{"headers": {"X-HTTP-Method-Override": "GET"}}, {"query_params": {"_method": "GET"}}]
)
@pytest.mark.parametrize("has_rule_for_post", [False, True])
def test_a_rule_sees_the_method_that_the_view_sees(
    either_client, rule, settings, path, how, has_rule_for_post
):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.override_method"]
    rule("2/hour", key=["ip"], methods=["GET"])
    if has_rule_for_post:
        rule("3/hour", name="post", key=["ip"], methods=["POST"])
    assert statuses(either_client, path, 3, "post", **how) == [OK, OK, NO]
    assert passed(either_client, path, 4, method="post") == (3 if has_rule_for_post else 4)


def test_a_header_that_the_site_ignores_changes_nothing(client, rule):
    rule("2/hour", key=["ip"], methods=["POST"])
    asking = {"X-HTTP-Method-Override": "GET"}
    assert statuses(client, "/hook/", 3, "post", headers=asking) == [OK, OK, NO]


@pytest.mark.parametrize("reads", ["json", "form"])
@pytest.mark.parametrize("padding", [0, 70_000])
def test_a_body_that_is_both_json_and_a_form_buys_no_guess(client, rule, serve, reads, padding):
    def login(request):
        data = json.loads(request.body) if reads == "json" else request.POST
        return HttpResponse(str(authenticate(request, username=data["username"], password="x")))

    serve(login)
    rule("3/hour", key=["ip", "field:username"], count="requests" if padding else "failed_logins")
    client.post("/", *(({"username": "ada"}, JSON) if reads == "json" else ({"username": "ada"},)))
    admitted = 0
    for n in range(9):
        in_json, in_form = ("ada", n) if reads == "json" else (n, "ada")
        body = json.dumps({"username": in_json, "x": f"&username={in_form}&{'x' * padding}"})
        admitted += client.post("/", body, FORM).status_code != NO
    assert admitted == 2


def test_a_guess_that_we_and_the_view_both_check_counts_once(client, rule):
    rule("4/hour", name="login", key=["ip"], count="failed_logins")
    rule("99/hour")
    assert passed(client, "/api/basic-unthrottled/", 6, headers=basic("ada", "x")) == 4


def test_a_field_that_never_appears_is_flagged_until_it_does(client, admin_client, rule):
    def notices():
        return admin_client.get("/admin/ratelimit_app/rule/").context["notices"]

    rule("99/hour", paths=["/hook/"], key=["field:mail"])
    statuses(client, "/hook/", 9)
    assert notices() == []
    statuses(client, "/hook/", 5, "post", data={"email": "a@example.com"})
    (notice,) = notices()
    assert notice.startswith("Rule api reads field:mail, but")
    client.post("/hook/", {"mail": "a@example.com"})
    assert notices() == []


def test_headers_can_be_changed_to_and_from_automatic(rule):
    for fields in ({}, {"headers": False}, {}):
        rule("1/hour", only_with=["header:HTTP_X_KEY"], **fields)
        assert Rule.objects.get().headers == fields.get("headers")
    assert Rule.objects.get().only_with == ["header:X-KEY"]
