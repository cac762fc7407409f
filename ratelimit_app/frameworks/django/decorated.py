"""One call of a view that has `@limit`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from django.db import connections
from django.http import HttpResponse, HttpResponseBase

from ratelimit_app.frameworks import drf, ninja
from ratelimit_app.frameworks.code import inline
from ratelimit_app.frameworks.django import routing
from ratelimit_app.frameworks.django.ending import end
from ratelimit_app.frameworks.django.joining import join_or_begin
from ratelimit_app.frameworks.django.refusals import answer, as_exception
from ratelimit_app.frameworks.django.visit import Visit
from ratelimit_app.request.decide import ASYNC, SYNC, Terms, decide_all
from ratelimit_app.request.decision import RateLimited
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.steps import Steps


class DecoratedCall:
    """Applies a rule, calls the view, and answers for the visit if nothing further out will.

    With no rule it only answers. That is how a Ninja operation's response gets its headers.
    """

    def __init__(
        self,
        rule: Rule | inline.Named | None,
        request: Any,
        view: Callable[[], Any],
        returns_data: bool,
    ) -> None:
        self._rule = rule
        self._request = request
        self._view = view
        self._returns_data = returns_data  # It is the function of a Ninja operation.
        self._was_stopped = False
        self._waits_for_ninja = False

    def run(self) -> Any:
        visit, must_answer = self._enter()
        drive = visit.runtime.engine.drive
        response = None
        try:
            drive(self._decide(visit, SYNC))
            response = self._call_view()
            if self._waits_for_ninja:  # Its authentication has failed.
                drive(self._decide(visit, SYNC))
        except RateLimited as refusal:
            response = drive(self._refuse(visit, refusal))
        finally:
            if self._was_stopped:  # Only now, because the refusal's page may run queries.
                _roll_back_request()
            if must_answer:
                drive(end(visit, _if_response(response), self._was_stopped))
        return response

    async def arun(self) -> Any:
        visit, must_answer = self._enter()
        drive = visit.runtime.engine.adrive
        response = None
        try:
            await drive(self._decide(visit, ASYNC))
            response = await self._view()
            if self._waits_for_ninja:
                await drive(self._decide(visit, ASYNC))
        except RateLimited as refusal:
            response = await drive(self._refuse(visit, refusal))
        finally:
            if must_answer:
                await drive(end(visit, _if_response(response)))
        return response

    def _call_view(self) -> Any:
        try:
            return self._view()
        except RateLimited:
            self._was_stopped = True
            raise

    def _enter(self) -> tuple[Visit, bool]:
        api_view = drf.view_of(self._request)
        visit, must_answer = join_or_begin(self._request, api_view)
        visit.api_view = api_view or visit.api_view
        return visit, must_answer

    def _decide(self, visit: Visit, terms: Terms) -> Steps[None]:
        """Apply the rule, now or after Ninja's authentication. A refusal is raised."""
        if self._rule is None:
            return
        if not visit.in_middleware and not visit.runtime.ready:
            yield visit.runtime.get_ready
        rule = inline.in_force(visit.runtime, self._rule)
        rules: tuple[Rule, ...] = ()
        if rule and routing.is_narrowed_to(rule, visit.request):
            rules = (_apart_from(visit.ticket.rules, rule),)
        may_wait = not self._waits_for_ninja and any(r.need is Need.USER for r in rules)
        later = partial(self._decide, visit)
        self._waits_for_ninja = may_wait and ninja.after_authentication(visit.request, later)
        if self._waits_for_ninja:
            return
        yield from decide_all(visit.ticket, visit.runtime.engine.routes.of(rules), visit, terms)
        if not visit.ticket.decision.allowed:
            raise as_exception(visit.ticket.decision, self._request is not visit.request)

    def _refuse(self, visit: Visit, refusal: RateLimited) -> Steps[HttpResponse]:
        if self._returns_data and not visit.ticket.decision.allowed:
            raise ninja.as_exception(refusal.decision)
        return answer(visit.request, refusal)


def _roll_back_request() -> None:
    """Roll back what a view has written before a limit stopped it.

    Django would see to that, but the decorator catches the exception inside the transaction.
    """
    for connection in connections.all(initialized_only=True):
        if connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block:
            connection.set_rollback(True)


def _apart_from(applied: Sequence[Rule], rule: Rule) -> Rule:
    """The rule, with counters of its own if it is stacked on a limit with the same period."""
    if not rule.source:
        return rule
    for other in applied:
        if other.identity == rule.identity and other.as_data() != rule.as_data():
            rule = _stacked(rule)
    return rule


@lru_cache(maxsize=1024)
def _stacked(rule: Rule) -> Rule:
    return replace(rule, source=f"{rule.source} stacked")


def _if_response(returned: object) -> HttpResponseBase | None:
    """What a view has returned, if that is a response. A Ninja operation returns plain data."""
    return returned if isinstance(returned, HttpResponseBase) else None
