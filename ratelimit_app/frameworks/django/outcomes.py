"""What a response tells the rules that count outcomes, and the watch on the site's set-up."""

from functools import partial

from django.http import HttpRequest, HttpResponseBase

from ratelimit_app.callers import credentials
from ratelimit_app.features.history.setup_watch import is_unidentified
from ratelimit_app.frameworks import drf
from ratelimit_app.frameworks.django import routing
from ratelimit_app.process.site import Runtime
from ratelimit_app.request import settlement
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.stores.steps import Steps


def count_status(
    request: HttpRequest, response: HttpResponseBase, ticket: Ticket, runtime: Runtime
) -> Steps[None]:
    statuses = [response.status_code]
    # Bad credentials count as 401, also where they are answered with 403.
    if response.status_code == 403 and any(rule.counts_status(401) for rule in ticket.rules):
        are_bad = partial(credentials.are_bad, request, runtime)
        if drf.failed_authentication(response) or (yield are_bad):
            statuses.append(401)
    yield from settlement.count_status(ticket, statuses)


def watch_setup(
    request: HttpRequest, response: HttpResponseBase, ticket: Ticket, runtime: Runtime
) -> None:
    if 200 <= response.status_code < 300 and is_unidentified(ticket):
        runtime.setup_watch.note_anonymous(
            request, ticket, routing.route_of(request.resolver_match)
        )
    if ticket.caller.values and request.method in ("POST", "PUT", "PATCH"):
        plan = routing.plan_for_view(request, runtime.snapshot.policy)
        runtime.setup_watch.note_fields(plan.rules, ticket)
