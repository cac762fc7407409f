"""The response to a refused request."""

import logging
from datetime import timedelta
from functools import partial

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template import TemplateDoesNotExist, loader
from django.utils import timezone

from ratelimit_app.core.decision import Decision, RateLimited
from ratelimit_app.stores.steps import Steps

logger = logging.getLogger("ratelimit_app")


class _Problem(HttpResponse):
    """Skips `HttpResponse`'s conversion of content, since a flood makes many of these."""

    def __init__(self, decision: Decision) -> None:
        HttpResponseBase.__init__(self, "application/problem+json", decision.status)
        self._container = [decision.body()]


def refuse(request: HttpRequest, decision: Decision) -> Steps[HttpResponse]:
    """Without its headers, which `responses.finish` adds."""
    prefers_html = "text/html" in request.META.get("HTTP_ACCEPT", "").partition("json")[0]
    if prefers_html and (page := (yield partial(_page, request, decision))):
        return HttpResponse(page, status=decision.status)
    return _Problem(decision)


def answer(request: HttpRequest, refusal: RateLimited) -> Steps[HttpResponse]:
    """For a view that was stopped, perhaps by a limit other than the request's own."""
    response = yield from refuse(request, refusal.decision)
    for name, value in refusal.decision.headers().items():
        response.headers[name] = value
    return response


def as_exception(decision: Decision, in_api_view: bool) -> Exception:
    """A refusal that stops a view. DRF's goes to the site's exception handler."""
    if not in_api_view:
        return RateLimited(decision)
    from rest_framework.exceptions import PermissionDenied, Throttled

    if decision.status == 403:
        return PermissionDenied(decision.detail)
    if decision.hopeless:
        return Throttled(detail=decision.detail)  # With a wait, DRF would add that waiting helps.
    throttled = Throttled(decision.retry_after)
    throttled.status_code = decision.status
    return throttled


def _page(request: HttpRequest, decision: Decision) -> str | None:
    context = {
        "decision": decision,
        "retry_after": decision.retry_after,
        # `timeuntil` rounds down, and a wait must not be understated.
        "retry_at": timezone.now() + timedelta(seconds=decision.retry_after + 59),
    }
    try:
        return loader.render_to_string(f"ratelimit_app/{decision.status}.html", context, request)
    except TemplateDoesNotExist:  # An API site need not configure templates.
        return None
    except Exception:
        logger.exception("The page for a refusal failed to render, so JSON was sent.")
        return None
