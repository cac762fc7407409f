"""Posts that fail the CSRF check.

Another site may have chosen their values, so they spend nothing from rules that count by a value.
"""

from django.http import HttpRequest, HttpResponseBase

from ratelimit_app.conf import middleware_position
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import ROUTE
from ratelimit_app.rules.rule import FAILED_LOGINS, Rule
from ratelimit_app.stores.base import Charge
from ratelimit_app.stores.steps import Steps


def has_failed(request: HttpRequest, response: HttpResponseBase) -> bool:
    """Whether the response is a refusal by that check. Django sends no signal for it."""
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


def refund_values(ticket: Ticket) -> Steps[None]:
    yield from ticket.refund([rule for rule in ticket.rules if _is_by_value(ticket, rule)])
    # Without their readings, rules that count statuses have nothing to spend from.
    ticket.readings = [r for r in ticket.readings if not _is_by_value(ticket, r.meter.rule)]


def without_values(ticket: Ticket, charges: list[Charge]) -> list[Charge]:
    return [charge for charge in charges if not _is_by_value(ticket, charge[0].rule)]


def _is_by_value(ticket: Ticket, rule: Rule) -> bool:
    if rule.count == FAILED_LOGINS:  # It is refunded anyway, unless a password was checked.
        return False
    values = ticket.caller.values
    return any(p.is_value and p.text != ROUTE and values.get(p.text) for p in rule.parts)
