"""The response to a refused request."""

import json
import logging
from datetime import timedelta

from django.http import HttpRequest, HttpResponse
from django.template import TemplateDoesNotExist, loader
from django.utils import timezone

from ratelimit_app.core.decision import Decision
from ratelimit_app.engine.steps import Steps

logger = logging.getLogger("ratelimit_app")


def refuse(request: HttpRequest, decision: Decision) -> Steps[HttpResponse]:
    before_json = request.META.get("HTTP_ACCEPT", "").partition("json")[0]
    page = (yield lambda: _page(request, decision)) if "text/html" in before_json else None
    if page is not None:
        return HttpResponse(page, status=decision.status)
    body = json.dumps(decision.problem())
    return HttpResponse(body, content_type="application/problem+json", status=decision.status)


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
