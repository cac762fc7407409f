"""Which rules a request would meet, and why."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from urllib.parse import quote

from django.utils.translation import gettext as _

from ratelimit_app.admin_base.formats import tier_name
from ratelimit_app.admin_base.sentences import condition_in_words
from ratelimit_app.callers import api_keys, credentials, lookup, membership
from ratelimit_app.callers.addresses import Proxies, header_name
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.explain.imagined import (
    DescribedRequest,
    ImaginedRequest,
    MatchedUrl,
    environ_of,
    proved_by_headers,
    request_for,
)
from ratelimit_app.explain.verdict import Verdict
from ratelimit_app.features.history import records, search, standing
from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.frameworks.django import routing
from ratelimit_app.process.health import idle_edge_rules
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.paths import PathTree, pattern_segments, readings_of
from ratelimit_app.rules.rule import MESSAGES, REQUESTS, Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook


@dataclass
class RuleMatch:
    """One rule, and why it applies to the request or does not."""

    rule: Rule
    reason: str
    standing: "standing.Standing | None" = None  # Only if the rule applies.


@dataclass
class Explanation:
    """What would become of a request, and the part that each rule has in it."""

    route: str
    address: str  # With a remark, if it was not given.
    tier: str
    tier_reason: str
    outcome: str
    decision: Decision
    applying: list[RuleMatch]
    others: list[RuleMatch]


def explain(described: DescribedRequest, runtime: Runtime) -> Explanation:
    """Say what a request would get. Raises ValueError for an unknown client, or for bad input."""
    described = described.tidied()
    rulebook = runtime.rulebook
    other = lookup.one_client(described.client, runtime) if described.client else None
    named = _holder_of_credentials(described, other, runtime)
    given, remark = _given_address(described, runtime.config.proxies)
    address, guess = (given, "") if given else _likely_address(named or other)
    sender = search.named(None, address, runtime)
    if not ((named or sender).is_visible or other):
        raise ValueError(_("Give one of this tenant’s users or clients."))
    if rejected := named and named.why_rejected:
        other = None
    elif named:
        sender = replace(named, origin=sender.origin)
    request, target = request_for(sender, described)
    caller = sender.caller(runtime, request)
    if other:
        other.add_to(caller, runtime)

    idle = idle_edge_rules(runtime)
    at_edge = rulebook.match_at_edge(target.method, quote(request.path_info, "/;"), target.host)
    edge_rules = () if idle else at_edge
    rules = [*edge_rules, *rulebook.match(*target)]
    # A client such as an organisation sends no requests itself: its users and keys do.
    left_out = [r for r in rules if other and caller.user is None and r.key == (USER,)]
    usual = _key_header(named)

    def imagine(account: str = "", assumed: Collection[str] = ()) -> ImaginedRequest:
        return ImaginedRequest(request, runtime, sender, caller, account, [*usual, *assumed])

    def foresee(account: str = "", assumed: Collection[str] = ()) -> Decision:
        return runtime.engine.drive(imagine(account, assumed).foresee(edge_rules, left_out))

    caller.test(p for r in rules for p in r.needed_parts if p.patterns and not p.kind.read)
    imagined = imagine()
    decision = runtime.engine.drive(imagined.foresee(edge_rules, left_out))
    parts = {part.text: part for rule in rules for part in rule.needed_parts if part.kind.read}
    unknown = Caller(caller.origin, tenant=caller.tenant, address_tier=caller.address_tier)
    for each in (caller, unknown):
        runtime.engine.drive(imagined.read(list(parts.values()), each))
    # As much of the caller as is known when each rule is applied.
    callers = {r: unknown if r.acts_before_authentication else caller for r in rules}
    applying = [
        RuleMatch(
            rule,
            _why(rule, target, as_known, rulebook) + _remarks(rule, as_known, caller, runtime),
            standing.of_caller(rule, as_known, runtime),
        )
        for rule, as_known in callers.items()
        if rule not in left_out and as_known.lacks.isdisjoint(rule.conditions)
    ]
    standings = {each.rule: each.standing for each in applying if each.standing}
    standing.read(standing.with_last_costs(list(standings.values())), runtime)
    reasons = dict.fromkeys(left_out, _("It counts per user or API key, and none was given."))
    if idle:
        reason = _("It is for the edge, and no Envoy service has reported for a minute.")
        reasons |= dict.fromkeys(at_edge, reason)
    others = [
        RuleMatch(
            rule, reasons.get(rule) or _why(rule, target, callers.get(rule, caller), rulebook)
        )
        for rule in rulebook.rules.values()
        if rule not in standings
    ]

    about = other if other and not described.user else sender
    tier = membership.tier_of(about, caller)
    imagined.note_user(sender.row)
    # A path that an edge rule covers may be another service's.
    is_served = bool(request.resolver_match or at_edge or routing.will_be_redirected(request))
    verdict = Verdict(imagined, decision, caller, standings, bool(given), is_served)
    skipped = [rule for rule in rules if rule not in standings and rule not in left_out]
    outcome = verdict.in_words(skipped, records.email_of(sender.row) or "", foresee)
    if rejected:
        consequence = _("So the request counts as anonymous.")
        outcome = f"{rejected} {consequence} {outcome} "
        outcome += _("A view that checks these credentials rejects them.")
    if routing.will_be_redirected(request):
        outcome += " " + _("Django redirects this path, so also ask about the one it leads to.")
    return Explanation(
        route=imagined.route(),
        address=f"{sender.origin.address}{guess}{remark}",
        tier=tier,
        tier_reason=membership.tier_reason(about, tier, runtime),
        outcome=outcome,
        decision=decision,
        applying=applying,
        others=others,
    )


def _holder_of_credentials(
    described: DescribedRequest, other: Subject | None, runtime: Runtime
) -> Subject | None:
    """The user, key or application that sends the request. `other` is the client that was given."""
    if described.user:
        return search.named(described.user, None, runtime)
    if other:
        return other if other.holds_credentials else None
    return proved_by_headers(described, runtime)


def _given_address(described: DescribedRequest, proxies: Proxies) -> tuple[str, str]:
    """The client's address, and a remark on it. A lone header counts as a trusted proxy's."""
    if not (forwarded := environ_of(described).get(proxies.meta_key)):
        return described.address, ""
    address = proxies.client(described.address, forwarded).address
    if address and proxies.trusts(described.address):
        return str(address), _(" (from %s)") % proxies.header
    remark = _(" (%s names no address that TRUSTED_PROXIES believes)") % proxies.header
    return described.address, remark


def _likely_address(subject: Subject | None) -> tuple[str, str]:
    if address := subject and records.last_address(subject):
        return address, _(" (none was given; this is where the client was last recorded)")
    return "127.0.0.1", _(" (none was given)")


def _key_header(subject: Subject | None) -> list[str]:
    """The condition that any request with an API key or an application's token meets."""
    if not (subject and subject.holds_credentials) or credentials.is_user(subject.row):
        return []
    header = api_keys.header() if isinstance(subject.row, api_keys.models()) else None
    return [f"header:{header_name(header or 'Authorization').title()}"]


def _why(rule: Rule, target: MatchedUrl, caller: Caller, rulebook: Rulebook) -> str:
    """Say why the rule applies to the request, or why it does not."""

    def fitting(patterns: tuple[str, ...]) -> list[str]:
        tree: PathTree[str] = PathTree()
        for pattern in patterns:
            tree.add(pattern_segments(pattern, rulebook.languages), pattern)
        readings = readings_of(quote(target.spellings[0], "/;")) if rule.edge else ()
        return rulebook.find(tree, readings or target.spellings)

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
    if lacking := [part for part in rule.conditions if part in caller.lacks]:
        return _("It is only for requests with %s.") % "; ".join(map(condition_in_words, lacking))
    shadow = _(" As a shadow rule it refuses nobody.") if rule.mode is Mode.SHADOW else ""
    return _("Its %s matches.") % matches[0] + shadow


def _remarks(rule: Rule, caller: Caller, whole: Caller, runtime: Runtime) -> str:
    """Say what else to know of a rule that applies. `caller` is what it knows of the `whole`."""
    remarks = [
        _("No %s was given, so the address stands in for it.") % part.text
        for part in rule.parts
        if part.is_value and not caller.values.get(part.text)
    ]
    if rule.protects_account:
        remarks.append(_("It holds even for a caller on the allow list."))
    elif caller is not whole and whole.user:
        remarks.append(_("It acts before the caller is known, even for one on the allow list."))
    route = runtime.engine.routes.of((rule,), is_request=False)
    overrides = runtime.feature(Lists).overrides.of(route, caller, runtime.engine.clock.time())
    override = overrides.get(rule)
    owner = caller.owner(rule.key)
    if owner and owner is not caller.clients.get(USER):
        words: dict[str, object] = {"name": owner.name, "tier": tier_name(owner.tier)}
        remarks.append(_("%(name)s is in the tier %(tier)s.") % words)
    tier = (override and override.tier) or caller.rows_under(rule)
    if rule.limits and rule.is_unlimited_for(tier):
        remarks.append(_("It does not limit the tier %s.") % tier_name(tier))
    elif rule.unit == MESSAGES:
        remarks.append(_("Each incoming WebSocket message spends from it."))
    elif rule.unit != REQUESTS:
        remarks.append(_("It admits a request while any %s are left.") % rule.unit)
    if rule.edge:
        remarks.append(_("The edge enforces it. There, a caller without a JWT is anonymous."))
    if rule.shed_load:
        remarks.append(_("While the site is overloaded, it sheds the lowest tiers."))
    if override:
        words = {"tier": tier_name(tier), "multiplier": override.multiplier}
        remarks.append(_("An override gives the limits of %(tier)s, ×%(multiplier)g.") % words)
    return "".join(f" {remark}" for remark in remarks)
