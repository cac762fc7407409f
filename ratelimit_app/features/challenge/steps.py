"""Reads a request's pass, and offers a challenge with a refusal that a pass would lift."""

from functools import cache, partial
from importlib.resources import files
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.templatetags.static import static

from ratelimit_app.features.challenge import passes
from ratelimit_app.frameworks.django.refusals import CHALLENGE
from ratelimit_app.frameworks.django.visit import Visit
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket

_SCRIPT = "ratelimit_app/challenge.js"


class Challenges(SiteFeature):
    """Passes that browsers earn by a moment's work, when a rule with `challenge` refuses them."""

    def attach(self, route: Route) -> None:
        if route.is_request and any(rule.challenge for rule in route.rules):
            route.add_step(_read_pass)
            route.after_spending.append(_offer_if_refused)


def _read_pass(ticket: Ticket, route: Route, request: Incoming) -> None:
    caller = ticket.caller
    if passes.HAS_PASS not in caller.values:
        caller.pass_id = passes.pass_in(request.header("Cookie"), ticket.engine.now())
        # A forged pass counts as none, so that a flood of them shares one cached refusal.
        caller.note(passes.HAS_PASS, [] if caller.pass_id else None)


def _offer_if_refused(ticket: Ticket, route: Route, request: Incoming) -> None:
    if ticket.decision.allowed or request.method != "GET":
        return
    if isinstance(request, Visit) and request.in_middleware:
        vars(request.request)[CHALLENGE] = partial(_challenge, ticket.caller, ticket.engine.now())


def _challenge(caller: Caller, now: float, decision: Decision) -> dict[str, Any] | None:
    """The context of `challenge.html`, if the page of this refusal is to have it."""
    if not passes.would_help(decision, caller):
        return None
    caller.is_challenged = True
    return passes.new_puzzle(now) | {"script": _script(), "script_url": _script_url()}


@cache
def _script() -> str:
    return files("ratelimit_app").joinpath(f"static/{_SCRIPT}").read_text("utf-8")


def _script_url() -> str:
    """The script's URL, for sites that forbid inline scripts. Empty if it is on another host."""
    try:
        url = static(_SCRIPT)
    except (ImproperlyConfigured, ValueError):  # No STATIC_URL, or not collected yet.
        return ""
    return url if url.startswith("/") and not url.startswith("//") else ""
