"""Whether a request has failed Django's CSRF check. Django sends no signal for that."""

from django.http import HttpRequest, HttpResponseBase

from ratelimit_app.conf import middleware_position


def has_failed(request: HttpRequest, response: HttpResponseBase) -> bool:
    if request.method in ("GET", "HEAD", "OPTIONS", "TRACE") or not request.resolver_match:
        return False
    if response.status_code == 403 and isinstance(data := getattr(response, "data", None), dict):
        return str(data.get("detail")).startswith("CSRF Failed: ")  # DRF checks by itself.
    # The check logs its refusal at once, and marks each request that it accepts.
    return (
        getattr(response, "_has_been_logged", False)
        and response.status_code < 500
        and not getattr(request, "csrf_processing_done", False)
        and not getattr(request.resolver_match.func, "csrf_exempt", False)
        and middleware_position("django.middleware.csrf.CsrfViewMiddleware") is not None
    )
