from django.urls import path
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.utils import OpenApiResponse, extend_schema
from drf_spectacular.validation import validate_schema
from rest_framework.views import APIView

from ratelimit_app.schema import AutoSchema
from ratelimit_app.throttling import RuleThrottle, UserRateThrottle
from ratelimit_app.views import LimitsView


def view(throttles, responses):
    class View(APIView):
        schema, throttle_classes, authentication_classes = AutoSchema(), throttles, []

        @extend_schema(responses=responses)
        def get(self, request):
            pass

    return View.as_view()


def test_throttled_operations_show_their_429_and_headers(client, rule, settings):
    settings.REST_FRAMEWORK = {"DEFAULT_SCHEMA_CLASS": "ratelimit_app.schema.AutoSchema"}
    own = {200: str, 429: OpenApiResponse(description="Ours.")}
    views = {
        "rules": view([RuleThrottle], str),
        "own": view([UserRateThrottle], own),
        "free": view([], str),
    }
    routes = [path(name, each) for name, each in views.items()]
    schema = SchemaGenerator(patterns=routes).get_schema(public=True)
    validate_schema(schema)
    rules, own, free = (schema["paths"][f"/{name}"]["get"]["responses"] for name in views)
    assert (list(free), "headers" in free["200"], own["429"]["description"]) == (
        ["200"],
        False,
        "Ours.",
    )

    rule("1/hour")
    allowed, refused = client.get("/page/"), client.get("/page/")
    for status, response in [("200", allowed), ("429", refused)]:
        sent = {name for name in response.headers if "RateLimit" in name or name == "Retry-After"}
        assert set(rules[status]["headers"]) == set(own[status]["headers"]) == sent
    described = rules["429"]["content"][refused["Content-Type"]]["schema"]["properties"]
    assert list(described) == list(refused.json())


def test_the_view_of_ones_limits_has_a_schema(settings):
    settings.REST_FRAMEWORK = {"DEFAULT_SCHEMA_CLASS": "ratelimit_app.schema.AutoSchema"}
    routes = [path("limits", LimitsView.as_view(schema=AutoSchema()))]
    schemas = SchemaGenerator(patterns=routes).get_schema(public=True)["components"]["schemas"]
    balance = schemas["RateLimit"]["properties"]["balance"]
    assert (balance["type"], balance["nullable"]) == ("integer", True)
