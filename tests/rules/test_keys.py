"""The table of key kinds. What each kind reads is tested in `enforcement/test_keys.py`."""

from pathlib import Path

import pytest

from ratelimit_app.process import runtime
from ratelimit_app.rules.keys import KINDS, KeyKind, Need, Owner, key_part
from ratelimit_app.wsgi import RateLimitMiddleware
from tests.helpers import NO, OK, command, publish


@pytest.fixture
def new_kind(monkeypatch):
    """One more row, as a contributor would add it: a counter for each first segment."""
    kind = KeyKind(
        "section",
        Need.ADDRESS,
        Owner.TARGET,
        read=lambda request, name: request.path.split("/")[1],
        is_secret=False,
        works_without_django=True,
        in_logs=True,
    )
    monkeypatch.setitem(KINDS, kind.name, kind)
    key_part.cache_clear()
    yield
    key_part.cache_clear()


@pytest.mark.usefixtures("new_kind")
def test_one_row_is_all_that_a_kind_needs(client, admin_client, rule, on_redis, tmp_path):
    assert "<code>section</code>" in admin_client.get("/admin/ratelimit_app/rule/add/").text
    rule("1/hour", key=["Section"], exclude=["/admin/**"])
    paths = ["/api/items/", "/api/echo/", "/page/"]
    assert [client.get(path).status_code for path in paths] == [OK, NO, OK]
    assert command("explain", "GET", "/api/other/").startswith("Refused by api")

    publish()
    heard = []
    service = RateLimitMiddleware(lambda environ, start: start("200 OK", []) or [], on_redis.url)
    for path in paths:
        service(
            {"REQUEST_METHOD": "GET", "PATH_INFO": path}, lambda status, _: heard.append(status)
        )
    service.process.close()
    assert [int(status[:3]) for status in heard] == [OK, NO, OK]

    line = '192.0.2.1 - - [01/Mar/2027:00:00:00 +0000] "GET {} HTTP/1.1" 200 1\n'
    Path(log := tmp_path / "log").write_text("".join(map(line.format, paths)))
    assert "1  api\n" in command("replay", log)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_kinds_example_is_a_valid_key(rule, kind):
    rule("1/hour", key=[kind.example])
    assert runtime.up_to_date().rulebook.rules["api"].parts[0].kind is kind


@pytest.mark.parametrize(
    ("text", "is_in_logs"),
    [("header:User-Agent", True), ("header:X-Key", False), ("field:to", False), ("own", False)],
)
def test_what_an_access_log_has(text, is_in_logs):
    assert key_part(text).is_in_logs is is_in_logs
