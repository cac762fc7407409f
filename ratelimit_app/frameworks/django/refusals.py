"""The response to a refused request."""

import logging
import re
from contextlib import suppress
from datetime import timedelta
from functools import partial

from django.http import HttpRequest, HttpResponse
from django.template import TemplateDoesNotExist, context_processors, loader
from django.utils import timezone
from django.utils.http import escape_leading_slashes
from django.utils.translation import gettext as _
from django.utils.translation import npgettext

from ratelimit_app.callers.credentials import signed_in
from ratelimit_app.frameworks.django import headers, routing
from ratelimit_app.request.decision import OVERLOADED, PROBLEM, Decision, Denial, RateLimited
from ratelimit_app.rules.rule import FAILED_LOGINS
from ratelimit_app.stores.steps import Steps

logger = logging.getLogger("ratelimit_app")
# The request's attribute for a function that gives a decision's challenge, if it has one.
CHALLENGE = "ratelimit_challenge"
_END_OF_BODY = re.compile(r"</body\s*>(?!.*</body)|\Z", re.IGNORECASE | re.DOTALL)


def refuse(request: HttpRequest, decision: Decision) -> Steps[HttpResponse]:
    """The response to a refusal. Its headers are added later, as the request ends."""
    accepted = request.META.get("HTTP_ACCEPT", "")
    prefers_html = "text/html" in accepted.partition("json")[0]
    if "HTTP_HX_REQUEST" in request.META and (prefers_html or "json" not in accepted):
        return HttpResponse(_sentence(decision), "text/plain; charset=utf-8", decision.status)
    if prefers_html and (page := (yield partial(_page, request, decision))):
        return HttpResponse(page, status=decision.status)
    return HttpResponse(decision.as_refusal[0], PROBLEM, decision.status)


def answer(request: HttpRequest, refusal: RateLimited) -> Steps[HttpResponse]:
    """The whole response for a view that was stopped, by the request's limits or by another."""
    response = yield from refuse(request, refusal.decision)
    headers.add_to(response, refusal.decision)
    return response


def as_exception(decision: Decision, in_api_view: bool) -> Exception:
    """A refusal that stops a view. DRF's goes to the site's exception handler."""
    if not in_api_view:
        return RateLimited(decision)
    from rest_framework.exceptions import PermissionDenied, Throttled

    if decision.status == 403:
        return PermissionDenied(decision.detail)
    # Given a wait, DRF would say that waiting helps.
    has_wait = decision.retry_after and not decision.hopeless
    detail = OVERLOADED if decision.is_shed else None if has_wait else decision.detail
    throttled = Throttled(decision.retry_after if has_wait else None, detail)
    throttled.status_code = decision.status
    return throttled


def wait_in_words(seconds: int) -> str:
    """A wait, such as “3 minutes”. It is rounded up, so that it is never too short."""
    minutes = -(-seconds // 60)
    hours = -(-minutes // 60)
    days = -(-hours // 24)
    if seconds <= 120:
        return npgettext("try again in", "%d second", "%d seconds", seconds) % seconds
    if minutes <= 120:
        return npgettext("try again in", "%d minute", "%d minutes", minutes) % minutes
    if hours <= 48:
        return npgettext("try again in", "%d hour", "%d hours", hours) % hours
    return npgettext("try again in", "%d day", "%d days", days) % days


def _is_login(decision: Decision) -> bool:
    return any(reading.meter.rule.count == FAILED_LOGINS for reading in decision.refusing)


def _sentence(decision: Decision) -> str:
    """The refusal as plain text, for htmx, which puts it into a page that is open already."""
    if decision.hopeless:
        return _("This request is more than the limit allows.")
    heading = {
        403: _("Access is denied"),
        413: _("The request is too large"),
        429: _("Too many wrong passwords") if _is_login(decision) else _("Too many requests"),
    }.get(decision.status, _("Not available just now"))
    advice = _("Please try again in %(wait)s.") % {"wait": wait_in_words(decision.retry_after)}
    return f"{heading}. {advice}" if decision.retry_after else f"{heading}."


def _nonce(request: HttpRequest) -> str | None:
    """The nonce of Django's Content-Security-Policy, or of django-csp's. Reading it adds it."""
    nonce = getattr(request, "csp_nonce", None)
    if nonce is None and (processor := getattr(context_processors, "csp", None)):  # Django 6.
        nonce = processor(request)["csp_nonce"]
    with suppress(Exception):  # django-csp raises if it has written its header already.
        return None if nonce is None else str(nonce)
    return None


def _page(request: HttpRequest, decision: Decision) -> str | None:
    may_sign_out = isinstance(decision, Denial) and decision.is_of_client and signed_in(request)
    context = {
        "decision": decision,
        "retry_after": decision.retry_after,
        "wait": wait_in_words(decision.retry_after),
        # For a site's own template. `timeuntil` rounds down, so this is a minute later.
        "retry_at": timezone.now() + timedelta(seconds=decision.retry_after + 59),
        # A path that starts with two slashes would link to another host.
        "login_url": escape_leading_slashes(request.get_full_path()) if _is_login(decision) else "",
        "logout_url": routing.logout_url(request) if may_sign_out else "",
    }
    if nonce := _nonce(request):
        context["csp_nonce"] = nonce
    try:
        page = loader.render_to_string(f"ratelimit_app/{decision.status}.html", context, request)
        offer = vars(request).get(CHALLENGE)
        if not (challenge := offer and offer(decision)):
            return page
        # It is added to the finished page, so that it also works with a site's own 429.html.
        dialog = loader.render_to_string(
            "ratelimit_app/challenge.html", context | challenge, request
        )
        return _END_OF_BODY.sub(lambda end: dialog + end[0], page, count=1)
    except TemplateDoesNotExist:  # An API site need not configure templates.
        return None
    except Exception:
        logger.exception("The page for a refusal failed to render, so JSON was sent.")
        return None
