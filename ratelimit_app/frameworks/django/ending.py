"""The end of a visit: its outcome is counted, its response gets headers, and it closes."""

from dataclasses import dataclass
from functools import partial

from django.contrib.auth import get_user_model
from django.http import HttpResponseBase

from ratelimit_app.callers import credentials, identity
from ratelimit_app.frameworks.django import csrf, headers, responses, stages
from ratelimit_app.frameworks.django.visit import VISIT, Visit
from ratelimit_app.request.events import Credentials
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import field_text
from ratelimit_app.rules.rule import ANONYMOUS, FAILED_LOGINS
from ratelimit_app.stores.steps import Steps


@dataclass(slots=True)
class ClosedVisit:
    """What a request keeps in place of its visit, once the response has closed."""

    ticket: Ticket
    had_response: bool


def end(
    visit: Visit, response: HttpResponseBase | None, signals_on_close: bool = False
) -> Steps[None]:
    """Count the outcome, add the headers, release the slots and send the signals.

    There is no response if the view has raised, or has returned plain data.
    """
    ticket = visit.ticket
    status = None if response is None else response.status_code
    visit.response = response
    try:
        if ticket.caller.values and response and csrf.has_failed(visit.request, response):
            yield from csrf.refund_values(ticket)
        if ticket.states or (status or 0) >= ticket.lowest_counted_status:
            yield from ticket.count(visit, status)
    finally:
        visit.stage = stages.ANSWERED
        visit.response = None
        _record(visit, status or 0)
    # A streamed body keeps its slots, and can still settle. Others end now, before the client
    # can ask again.
    is_streamed = response is not None and response.streaming
    if (ticket.states or ticket.slot_id) and not is_streamed:
        yield from ticket.close()
    if response is None:
        _close(visit, had_response=False, is_streamed=False)
    else:
        headers.add_to(response, ticket.decision)
        responses.finish(response, ticket, _close, visit, True, is_streamed)
    if (ticket.lockouts or not ticket.decision.allowed) and responses.has_receivers():
        send = partial(responses.send_signals, visit.request, ticket, visit.route())
        if signals_on_close and response is not None:
            responses.on_close(response, send)
        else:
            yield send
    if visit.runtime.saves_at_once or visit.runtime.in_tests:
        yield from visit.runtime.save_if_need_be()


def _record(visit: Visit, status: int) -> None:
    """Name the caller where that needs no query, and send the request's event."""
    request = visit.request
    ticket = visit.ticket
    caller = ticket.caller
    if not ticket.decision.allowed:
        if not caller.tier and visit.runtime.names:
            identity.recall_name(request, visit.runtime, caller)
        if visit.method == "POST" and not (caller.account() or ticket.decision.is_shed):
            caller.submitted_name = _login_name(visit) if ticket.decision.refusing else ""
    elif caller.user or hasattr(request, "auth") or hasattr(request, "_cached_user"):
        identity.remember_name(request, visit.runtime, caller)
    shown = credentials.shown(request) if caller.tier == ANONYMOUS else Credentials.NONE
    name = visit.destination.name if visit.destination else visit.route()
    covering = visit.destination.route.rules if caller.values and visit.destination else ()
    ticket.record(visit.method, name, status, shown, covering)


def _login_name(visit: Visit) -> str:
    """The account that a login names. A rule by address refuses it before the body is read."""
    rules = [rule for rule in visit.whole_route().rules if rule.count == FAILED_LOGINS]
    is_named_login = visit.route().endswith("login") or visit.path.rstrip("/").endswith("/login")
    if not (rules or is_named_login):
        return ""
    keyed = (part.name for rule in rules for part in rule.body_parts if part.names_account)
    usual = (get_user_model().USERNAME_FIELD, "username", "login", "email")
    names = tuple(dict.fromkeys((*keyed, *usual)))
    visit.read_body(names)
    values = (field_text(value) for value in map(visit.field, names) if isinstance(value, str))
    return next(filter(None, values), "")


def _close(visit: Visit, had_response: bool, is_streamed: bool) -> None:
    ticket = visit.ticket
    # The request and the visit refer to each other, which would delay freeing both.
    if getattr(visit.request, VISIT, None) is visit:
        setattr(visit.request, VISIT, ClosedVisit(ticket, had_response))
    visit.before_authentication = None
    if ticket.states or ticket.slot_id:
        if is_streamed:
            visit.runtime.engine.drive(ticket.close())
        if had_response and visit.runtime.saves_at_once:
            visit.runtime.save_now()
