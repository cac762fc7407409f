"""Which rules a request would meet, and why. It is the real pipeline, with spending off."""

import time
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from django.http import HttpRequest, QueryDict
from django.utils import translation
from django.utils.translation import gettext as _

from ratelimit_app.console import clients, membership, standing
from ratelimit_app.console.subjects import Subject
from ratelimit_app.core.access import Verdict
from ratelimit_app.core.callers import Caller
from ratelimit_app.core.decision import Decision, Denial
from ratelimit_app.core.hosts import host_name
from ratelimit_app.core.keys import USER, is_account_field
from ratelimit_app.core.overrides import Override
from ratelimit_app.core.paths import PathTree, pattern_segments
from ratelimit_app.core.policy import Plan, Policy, View
from ratelimit_app.core.rules import REQUESTS, Mode, Rule
from ratelimit_app.enforcement import identity, routing
from ratelimit_app.enforcement.source import RequestSource
from ratelimit_app.engine.pipeline import Terms, decide
from ratelimit_app.engine.ticket import Ticket
from ratelimit_app.runtime.process import Runtime
from ratelimit_app.stores.base import Op
from ratelimit_app.stores.steps import Steps


@dataclass
class Finding:
    """One rule, and why it applies to the request or does not."""

    rule: Rule
    reason: str
    standing: "standing.Standing | None" = None  # Only if the rule applies.


@dataclass
class Explanation:
    """What would become of a request, and the part that each rule has in it."""

    route: str
    tier: str
    tier_reason: str
    outcome: str
    applying: list[Finding]
    others: list[Finding]


class _Imagined(RequestSource):
    """A request that nobody has sent. Its body is the login form of the person asked about."""

    def __init__(self, request: HttpRequest, runtime: Runtime, subject: Subject) -> None:
        super().__init__(request, runtime)
        self._subject = subject

    def field(self, name: str) -> object:
        username = identity.username_of(self._subject.row) or self._subject.username
        return username if is_account_field(name) else None

    def identify(self, plan: Plan, caller: Caller) -> Steps[Verdict | None]:
        """The caller is complete already."""
        yield from ()
        return self.verdict_on(self._subject.row)


class _Target(NamedTuple):
    """What a request is for, as rules match it."""

    method: str
    spellings: tuple[str, ...]
    view: View
    host: str


def explain(
    method: str, url: str, user: str, address: str, client: str, runtime: Runtime
) -> Explanation:
    """Raises ValueError for an unknown user or client, or an address that is not valid."""
    policy = runtime.snapshot.policy
    sender = clients.named(None, address or "127.0.0.1", runtime)
    other = clients.one_client(client, runtime) if client else None
    if user or (other and other.holds_credentials):
        holder = clients.named(user, None, runtime) if user or not other else other
        sender = replace(holder, origin=sender.origin)
    if not (sender.is_visible or other):
        raise ValueError(_("Give one of this tenant’s users or clients."))
    request, target = _request_for(sender, method, url)
    caller = sender.caller(runtime, request)
    if other:
        other.add_to(caller, runtime)

    plan, ticket = policy.match(*target), Ticket(runtime.engine, caller)
    # A client such as an organisation sends no requests itself: its users and keys do.
    unasked = [r for r in plan.rules if other and caller.user is None and r.key == (USER,)]
    plan = policy.plan(tuple(rule for rule in plan.rules if rule not in unasked))
    source = _Imagined(request, runtime, sender)
    decision = runtime.engine.drive(decide(ticket, plan, source, Terms(Op.LOOK)))
    rules = [rule for rule in plan.rules if caller.lacks.isdisjoint(rule.only_with)]
    overrides = runtime.snapshot.overrides.of(plan, caller, time.time())
    applying = [
        Finding(
            rule,
            _why(rule, target, caller, policy) + _remarks(rule, caller, overrides.get(rule), other),
            standing.of_caller(rule, caller, runtime),
        )
        for rule in rules
    ]
    standing.read([finding.standing for finding in applying if finding.standing], runtime)
    no_user = _("It counts per user or API key, and none was given.")
    others = [
        Finding(rule, no_user if rule in unasked else _why(rule, target, caller, policy))
        for rule in policy.rules.values()
        if rule not in rules
    ]

    about = other if other and not user else sender
    tier = membership.tier_of(about, caller)
    is_operator = source.verdict_on(sender.row) is Verdict.ALLOW
    outcome = _outcome(decision, ticket, bool(rules), is_operator, runtime)
    route, reason = source.route(), membership.tier_reason(about, tier, runtime)
    return Explanation(route, tier, reason, outcome, applying, others)


def _request_for(sender: Subject, method: str, url: str) -> tuple[HttpRequest, _Target]:
    request, parts = sender.request(), urlsplit(url.strip())
    request.method = method = method.strip().upper()
    request.GET, request.META["HTTP_HOST"] = QueryDict(parts.query), parts.netloc
    request.path = request.path_info = "/" + unquote(parts.path).removeprefix("/")
    with translation.override(
        translation.get_language_from_path(request.path_info) or translation.get_language()
    ):
        request.resolver_match = match = routing.resolved(request)
    view, host = routing.view_of(match, method), host_name(parts.netloc)
    return request, _Target(method, routing.spellings(request), view, host)


def _why(rule: Rule, target: _Target, caller: Caller, policy: Policy) -> str:
    def fitting(patterns: tuple[str, ...]) -> list[str]:
        tree: PathTree[str] = PathTree()
        for pattern in patterns:
            tree.add(pattern_segments(pattern, policy.languages), pattern)
        return policy.find(tree, target.spellings)

    matches = [_("path %s") % pattern for pattern in fitting(rule.paths)]
    matches += [_("view %s") % name for name in rule.views if name in target.view.names]
    matches += [_("scope %s") % name for name in rule.scopes if name in target.view.scopes]
    if not rule.covers_requests:
        return _("It applies only where code names it.")
    if not matches:
        return _("None of its paths, views or scopes match.")
    if excluded := fitting(rule.exclude):
        return _("It excludes %s.") % excluded[0]
    if not rule.covers_method(target.method):
        return _("It is only for %s.") % ", ".join(rule.methods)
    if not rule.covers_host(target.host):
        advice = "" if target.host else _(" To ask about a host, give a whole URL.")
        return _("It is only for %s.") % ", ".join(rule.hosts) + advice
    if rule.mode is Mode.OFF:
        return _("It is off.")
    if lacking := [part for part in rule.only_with if part in caller.lacks]:
        return _("It is only for requests with %s.") % ", ".join(lacking)
    shadow = _(" As a shadow rule it refuses nobody.") if rule.mode is Mode.SHADOW else ""
    return _("Its %s matches.") % matches[0] + shadow


def _remarks(rule: Rule, caller: Caller, override: Override | None, client: Subject | None) -> str:
    remarks = [
        _("No %s was given, so the address stands in for it.") % part.text
        for part in rule.parts
        if part.is_value and not caller.values.get(part.text)
    ]
    if client and USER in rule.key and caller.user is None:
        remarks.append(_("No user was given, so the address stands in for one."))
    owner = caller.owner(rule.key)
    if owner and owner is not caller.clients.get(USER):
        words: dict[str, object] = {"name": owner.name, "tier": owner.tier}
        remarks.append(_("%(name)s is in the tier %(tier)s.") % words)
    if rule.unit != REQUESTS:
        remarks.append(_("It admits a request while any %s are left.") % rule.unit)
    if override:
        words = {
            "tier": override.tier or caller.tier_under(rule.key),
            "multiplier": override.multiplier,
        }
        remarks.append(_("An override gives the limits of %(tier)s, ×%(multiplier)g.") % words)
    return "".join(f" {remark}" for remark in remarks)


def _outcome(
    decision: Decision, ticket: Ticket, has_rules: bool, is_operator: bool, runtime: Runtime
) -> str:
    if not runtime.config.enabled:
        return _("Admitted: rate limits are switched off in the settings.")
    if isinstance(decision, Denial):
        return _("Refused with 403: the caller is on the deny list.")
    if ticket.is_exempt and is_operator:
        return _("Admitted without limit: staff are never limited on the rate limiter’s pages.")
    if ticket.is_exempt:
        return _("Admitted without limit: the caller is on the allow list.")
    if has_rules and runtime.engine.store.fault:
        return _("Not known: Redis is down, and each process follows the rules’ outage settings.")
    if decision.allowed:
        return _("Admitted.")
    words = {"rules": ", ".join(decision.blocked_by), "seconds": decision.retry_after}
    return _("Refused by %(rules)s, for another %(seconds)d seconds.") % words
