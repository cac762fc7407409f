"""`@limit`, for function, class-based and async views."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from typing import Any, TypeVar, Unpack

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.http import HttpRequest, HttpResponseBase

from ratelimit_app.core.decision import RateLimited
from ratelimit_app.core.rules import Rule
from ratelimit_app.services import inline
from ratelimit_app.services.refusals import answer, as_exception
from ratelimit_app.services.responses import finish_alone
from ratelimit_app.services.visit import Visit
from ratelimit_app.stores.steps import Steps

V = TypeVar("V", bound=Callable[..., Any])


def limit(
    rate: str | None = None,
    /,
    *,
    rule: str | None = None,
    name: str | None = None,
    **options: Unpack[inline.Options],
) -> Callable[[V], V]:
    """Limit a view by `rate`, or by the admin's rule of the name `rule`.

    Each view has counters of its own; views that give the same `name` share theirs.
    """
    if rule:
        inline.check_named(rate, name, options)
        return _Decorator(rule, shared=True)
    keys = getattr(settings, "RATELIMIT", {}).get("KEYS", ())
    return _Decorator(inline.inline_rule(name or "view", rate, options, keys), shared=bool(name))


class _Decorator:
    def __init__(self, rule: Rule | str, shared: bool) -> None:
        self.rule = rule
        self.shared = shared
        self.rule_for = cache(self._rule_for)

    def __call__(self, view: Any) -> Any:
        if isinstance(view, type):
            view.dispatch = self(view.dispatch)  # type: ignore[attr-defined]
            return view
        # `method_decorator` hands us a partial of the bound method.
        bound_to = getattr(getattr(view, "func", None), "__self__", None)

        @wraps(view)
        def limited(*args: Any, **kwargs: Any) -> Any:
            is_method = not isinstance(getattr(args[0], "_request", args[0]), HttpRequest)
            instance, request = args[:2] if is_method else (bound_to, args[0])
            owner = getattr(view, "view_class", None) if instance is None else type(instance)
            name = getattr(view, "__name__", "view")
            place = (owner, name) if owner else (view.__module__, name)
            run = _Run(self, place, request, lambda: view(*args, **kwargs))
            # An async class's `dispatch` is a plain method that returns a coroutine.
            is_async = name == "dispatch" and getattr(owner, "view_is_async", False)
            return run.asynchronously() if is_async or iscoroutinefunction(view) else run.now()

        return markcoroutinefunction(limited) if iscoroutinefunction(view) else limited

    def _rule_for(self, rule: Rule, owner: type | str, function: str) -> Rule:
        # Stacked decorators that differ in key or methods must not share a counter.
        source = f"code {rule.key} {rule.methods}"
        if self.shared:
            return replace(rule, source=source)
        if isinstance(owner, str):
            return replace(rule, name=inline.as_name(function), source=f"{source} {owner}")
        whole_class = function in ("dispatch", "view")
        name = owner.__name__ if whole_class else f"{owner.__name__}.{function}"
        return replace(rule, name=inline.as_name(name), source=f"{source} {owner.__module__}")


class _Run:
    """One call of a decorated view. Where there is no middleware, it settles the response."""

    def __init__(
        self, decorator: _Decorator, place: tuple[Any, str], request: Any, view: Callable[[], Any]
    ) -> None:
        self.decorator, self.place, self.view = decorator, place, view
        self.visit = Visit.of(request)
        self.in_api_view = request is not self.visit.request
        self.settles = not self.visit.watched
        self.visit.watched = True
        if self.in_api_view:
            self.visit.enter_api_view(request.parser_context.get("view"))

    def now(self) -> HttpResponseBase:
        drive = self.visit.runtime.engine.drive
        try:
            try:
                drive(self._enter(is_async=False))
                response = self.view()
            except RateLimited as refusal:
                response = drive(answer(self.visit.request, refusal))
        except BaseException:
            drive(self._fail())
            raise
        return drive(self._settle(response))

    async def asynchronously(self) -> HttpResponseBase:
        drive = self.visit.runtime.engine.adrive
        try:
            try:
                await drive(self._enter(is_async=True))
                response = await self.view()
            except RateLimited as refusal:
                response = await drive(answer(self.visit.request, refusal))
        except BaseException:
            await drive(self._fail())
            raise
        return await drive(self._settle(response))

    def _enter(self, is_async: bool) -> Steps[None]:
        visit, given = self.visit, self.decorator.rule
        if not visit.in_middleware:
            yield from visit.start_late()
        policy = visit.runtime.snapshot.policy
        if isinstance(given, Rule):
            given = self.decorator.rule_for(given, *self.place)
        rule = inline.in_force(policy, given) if visit.runtime.config.enabled else None
        if rule and rule.covers_method(visit.request.method or ""):
            yield from visit.apply(policy.plan((rule,)), is_async)
        if not visit.ticket.decision.allowed:
            raise as_exception(visit.ticket.decision, self.in_api_view)

    def _settle(self, response: HttpResponseBase) -> Steps[HttpResponseBase]:
        if self.settles:
            yield from self.visit.settle(response)
            if not self.visit.api_view:  # Which finishes its own.
                finish_alone(self.visit.request, response, self.visit.ticket)
        return response

    def _fail(self) -> Steps[None]:
        if self.settles:
            yield from self.visit.ticket.release()
