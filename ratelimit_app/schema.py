"""For drf-spectacular: throttled operations show their 429 and the rate-limit headers."""

from copy import deepcopy
from typing import Any

from drf_spectacular import openapi

from ratelimit_app.throttling import Throttle


def _header(kind: str, description: str) -> dict[str, Any]:
    return {"description": description, "schema": {"type": kind}}


_HEADERS = {
    "RateLimit-Policy": _header("string", "Each limit: `q` units in `w` seconds."),
    "RateLimit": _header("string", "Each limit: `r` units are left, and more come in `t` seconds."),
    "X-RateLimit-Limit": _header("integer", "The most that the tightest limit admits at once."),
    "X-RateLimit-Remaining": _header("integer", "What is left of the tightest limit."),
    "X-RateLimit-Reset": _header("integer", "The Unix time at which the tightest limit has more."),
}
_DETAIL = {"detail": {"type": "string"}}
_PROBLEM = {
    "type": {"type": "string", "format": "uri"},
    "title": {"type": "string"},
    "status": {"type": "integer"},
    **_DETAIL,
    "retry_after": {"type": "integer", "nullable": True},
    "violated-policies": {"type": "array", "items": {"type": "string"}},
}
_REFUSAL = {
    "description": "Too many requests.",
    "content": {
        "application/json": {"schema": {"type": "object", "properties": _DETAIL}},
        "application/problem+json": {"schema": {"type": "object", "properties": _PROBLEM}},
    },
}
_RETRY_AFTER = {"Retry-After": _header("integer", "Seconds until a retry is admitted.")}


class AutoSchema(openapi.AutoSchema):
    """A schema class that adds the 429 response and rate-limit headers to throttled operations.

    Responses and headers that a view declares with `extend_schema` are not changed.
    """

    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        operation = super().get_operation(*args, **kwargs)
        throttles = [t if isinstance(t, type) else type(t) for t in self.view.throttle_classes]
        if operation and any(issubclass(throttle, Throttle) for throttle in throttles):
            responses = operation["responses"]
            responses.setdefault("429", deepcopy(_REFUSAL))
            for status, response in responses.items():
                ours = _HEADERS | _RETRY_AFTER if status == "429" else _HEADERS
                if "$ref" not in response:
                    response["headers"] = deepcopy(ours) | response.get("headers", {})
        return operation
