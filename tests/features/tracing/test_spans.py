"""Each entry point describes its request. `deployment/test_tracing.py` has the real servers."""

import asyncio

import pytest
from django.http import HttpResponse
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from ratelimit_app import asgi, wsgi
from ratelimit_app.decorators import limit
from tests.helpers import publish, without_middleware

ALLOWED_THEN_BLOCKED = [("allowed", "api"), ("blocked", "api")]


@pytest.fixture
def described(monkeypatch):
    """Sends two requests, each in a span. The real provider could be set only once."""
    provider = TracerProvider()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)

    def once(send):
        with provider.get_tracer(__name__).start_as_current_span("request") as span:
            send()
        return span.attributes.get("ratelimit.outcome"), span.attributes.get("ratelimit.rule")

    return lambda send: [once(send), once(send)]


def test_the_throttle_alone(described, client, rule, settings):
    without_middleware(settings)
    rule("1/hour")
    assert described(lambda: client.get("/api/echo/")) == ALLOWED_THEN_BLOCKED


@pytest.mark.parametrize("has_middleware", [True, False])
def test_the_decorator(described, either_client, db, serve, settings, has_middleware):
    if not has_middleware:
        without_middleware(settings)
    serve(limit("1/hour", name="api")(lambda request: HttpResponse()))
    assert described(lambda: either_client.get("/")) == ALLOWED_THEN_BLOCKED


def test_the_wsgi_wrapper(described, on_redis, rule):
    rule("1/hour")
    publish()
    service = wsgi.RateLimitMiddleware(lambda _, start: start("200 OK", []) or [], on_redis.url)
    said = described(lambda: list(service({"REQUEST_METHOD": "GET"}, lambda *answer: None)))
    service.process.close()
    assert said == ALLOWED_THEN_BLOCKED


def test_the_asgi_wrapper(described, on_redis, rule):
    async def answer(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    rule("1/hour")
    publish()
    service = asgi.RateLimitMiddleware(answer, on_redis.url)
    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    said = described(lambda: asyncio.run(service(scope, None, asyncio.Queue().put)))
    service.process.close()
    assert said == ALLOWED_THEN_BLOCKED
