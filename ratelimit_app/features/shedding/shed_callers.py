"""Sheds a caller that was shed a moment ago, without the queries that check its credentials.

What is remembered only ever refuses a request. One that is admitted is identified as usual.
"""

from collections.abc import Hashable
from dataclasses import replace

from ratelimit_app.callers import signs
from ratelimit_app.frameworks.django.incoming import RequestSource
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.policy import Plan
from ratelimit_app.rules.text import digest
from ratelimit_app.stores.steps import Steps

_REMEMBERED_SECONDS = 10
_MAX_REMEMBERED = 10_000


def shed_again(plan: Plan, source: RequestSource, ticket: Ticket, runtime: Runtime) -> Steps[None]:
    remembered = runtime.shed_callers.get(_key(plan, source, ticket, runtime))
    if remembered and remembered[0] > runtime.engine.clock.monotonic() and not ticket.is_exempt:
        unknown, ticket.caller = ticket.caller, replace(remembered[1], origin=ticket.caller.origin)
        yield from ticket.shed_or_enter(plan, source.waited, may_shed=True)
        if ticket.decision.allowed:
            ticket.caller = unknown


def remember(plan: Plan, source: RequestSource, ticket: Ticket, runtime: Runtime) -> None:
    if ticket.caller.user is None or any(rule.only_with for rule in plan.shedding):
        return
    known, now = runtime.shed_callers, runtime.engine.clock.monotonic()
    if (key := _key(plan, source, ticket, runtime)) and known.get(key, (0,))[0] <= now:
        if len(known) >= _MAX_REMEMBERED:
            known.clear()
        known[key] = (now + _REMEMBERED_SECONDS, ticket.caller)


def _key(plan: Plan, source: RequestSource, ticket: Ticket, runtime: Runtime) -> Hashable:
    """An edit of the rules, the lists or the overrides makes new keys."""
    request, rulebook = source.request, runtime.snapshot
    if not any(credentials := [signs.session(request), *signs.tokens(request)]):
        return None
    sender = digest(f"{ticket.caller.tenant} {credentials}")
    return sender, source.route(), plan, id(rulebook.access), id(rulebook.overrides)
