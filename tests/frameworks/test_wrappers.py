"""How the ASGI wrapper reads paths and redirects. `deployment/test_services.py` has servers."""

import asyncio

import pytest

from ratelimit_app.asgi import RateLimitMiddleware
from tests.helpers import NO, OK, publish


def statuses(url, status=OK, headers=(), **scope):
    """What two requests get from a service whose application always gives this answer."""
    heard = []

    async def application(scope, receive, send):
        await send({"type": "http.response.start", "status": status, "headers": headers})

    async def hear(message):
        heard.append(message.get("status"))

    publish()
    service = RateLimitMiddleware(application, url)
    for _ in range(2):
        asyncio.run(service({"type": "http", "headers": [], **scope}, None, hear))
    service.process.close()
    return list(filter(None, heard))


@pytest.mark.parametrize(
    ("root_path", "path"),
    [("/api", "/api/api-keys/"), ("/api", "/api-keys/"), ("/", "/api-keys/"), ("", "/api-keys/")],
)
def test_only_a_whole_mount_point_is_taken_off_the_path(rule, on_redis, root_path, path):
    rule("1/hour", paths=["/api-keys/"])
    assert statuses(on_redis.url, root_path=root_path, path=path) == [OK, NO]


@pytest.mark.parametrize(("location", "second"), [(b"/go/", 307), (b"http://[/go/", NO)])
def test_a_redirect_is_free_only_if_it_adds_a_slash(rule, on_redis, location, second):
    rule("1/hour", paths=["/go"])
    assert statuses(on_redis.url, 307, [(b"location", location)], path="/go") == [307, second]
