"""When each of a request's rules is applied. `Visit` acts on this, and explain foretells it."""

from django.http import HttpRequest

from ratelimit_app.frameworks import drf
from ratelimit_app.frameworks.django import routing
from ratelimit_app.frameworks.django.incoming import RequestSource
from ratelimit_app.request.decide import may_be_denied, may_be_shed
from ratelimit_app.request.engine import Engine
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.policy import Plan
from ratelimit_app.rules.rule import Rule


def all_must_wait(request: HttpRequest) -> bool:
    """Staff are exempt on our admin pages, and a method that may be overridden is not sure yet."""
    return routing.may_be_own_admin(request.path_info) or routing.may_change_method(request)


def needs_user(plan: Plan, engine: Engine, source: RequestSource) -> bool:
    return (
        engine.rulebook.needs_user(plan)
        or may_be_denied(engine, source)
        or may_be_shed(plan, source)
    )


def waits_for_view(plan: Plan, engine: Engine, source: RequestSource) -> bool:
    """Whether the path and the address are not enough, given the rules that cover the path."""
    needs_more = plan.need > Need.ADDRESS or engine.rulebook.policy.covers_views
    return needs_more or needs_user(plan, engine, source)


def has_throttle(request: HttpRequest) -> bool:
    match = request.resolver_match
    return bool(match and drf.will_run_throttle(match.func))


def waits_for_throttle(plan: Plan, source: RequestSource) -> bool:
    """A caller who plainly has no credentials is shed before the view, and its transaction."""
    match = source.request.resolver_match
    if match is None or not has_throttle(source.request):
        return False
    is_anonymous = may_be_shed(plan, source) and not source.has_credentials()
    return not (is_anonymous and drf.has_only_known_authentication(match.func))


def guards_ahead(plan: Plan, engine: Engine, source: RequestSource) -> list[tuple[Rule, ...]]:
    """The groups of guards that are applied, each by itself, before the caller is known."""
    request, groups = source.request, []
    by_path = routing.plan_for_path(request, engine.rulebook.policy)
    if not all_must_wait(request):
        if not waits_for_view(by_path, engine, source):
            return []
        groups.append(by_path.guards(Need.ADDRESS))
    if request.resolver_match and (has_throttle(request) or needs_user(plan, engine, source)):
        groups.append(tuple(r for r in plan.guards(Need.VIEW) if not any(r in g for g in groups)))
    return [group for group in groups if group and not source.always_identifies()]
