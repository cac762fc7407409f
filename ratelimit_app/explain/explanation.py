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


def explain(asked: DescribedRequest, runtime: Runtime) -> Explanation:
    """Raises ValueError for an unknown user or client, or a bad address or header."""
    asked = asked.tidied()
    rulebook = runtime.rulebook
    other = lookup.one_client(asked.client, runtime) if asked.client else None
    named = search.named(asked.user, None, runtime) if asked.user else None
    named = named or (other if other and other.holds_credentials else None)
    named = named or (None if other else proved_by_headers(asked, runtime))
    given, remark = _given_address(asked, runtime.config.proxies)
    address, guess = (given, "") if given else _likely_address(named or other)
    sender = search.named(None, address, runtime)
    if not ((named or sender).is_visible or other):
        raise ValueError(_("Give one of this tenant’s users or clients."))
    if rejected := named and named.why_rejected:
        other = None
    elif named:
        sender = replace(named, origin=sender.origin)
    request, target = request_for(sender, asked)
    caller = sender.caller(runtime, request)
    if other:
        other.add_to(caller, runtime)

    idle = idle_edge_rules(runtime)
    at_edge = rulebook.match_at_edge(target.method, quote(request.path_info, "/;"), target.host)
    rules = [*(() if idle else at_edge), *rulebook.match(*target)]
    # A client such as an organisation sends no requests itself: its users and keys do.
    unasked = [r for r in rules if other and caller.user is None and r.key == (USER,)]
    usual = _key_header(named)

    def foresee(
        account: str = "", assumed: Collection[str] = ()
    ) -> tuple[ImaginedRequest, Decision]:
        own = ImaginedRequest(request, runtime, sender, caller, account, [*usual, *assumed])
        return own, runtime.engine.drive(own.foresee(() if idle else at_edge, unasked))

    caller.test(p for r in rules for p in r.needed_parts if p.patterns and not p.kind.read)
    source, decision = foresee()
    parts = {part.text: part for rule in rules for part in rule.needed_parts if part.kind.read}
    unknown = Caller(caller.origin, tenant=caller.tenant, address_tier=caller.address_tier)
    for each in (caller, unknown):
        runtime.engine.drive(source.read(list(parts.values()), each))
    # As much of the caller as is known when each rule is applied.
    callers = {r: unknown if r.acts_before_authentication else caller for r in rules}
    applying = [
        RuleMatch(
            rule,
            _why(rule, target, as_known, rulebook) + _remarks(rule, as_known, caller, runtime),
            standing.of_caller(rule, as_known, runtime),
        )
        for rule, as_known in callers.items()
        if rule not in unasked and as_known.lacks.isdisjoint(rule.conditions)
    ]
    standings = {each.rule: each.standing for each in applying if each.standing}
    standing.read(standing.with_last_costs(list(standings.values())), runtime)
    reasons = dict.fromkeys(unasked, _("It counts per user or API key, and none was given."))
    for rule in at_edge if idle else ():
        reasons[rule] = _("It is for the edge, and no Envoy service has reported for a minute.")
    others = [
        RuleMatch(
            rule, reasons.get(rule) or _why(rule, target, callers.get(rule, caller), rulebook)
        )
        for rule in rulebook.rules.values()
        if rule not in standings
    ]

    about = other if other and not asked.user else sender
    tier = membership.tier_of(about, caller)
    source.note_user(sender.row)
    # A path that an edge rule covers may be another service's.
    is_served = bool(request.resolver_match or at_edge or routing.will_be_redirected(request))
    verdict = Verdict(source, decision, caller, standings, bool(given), is_served)
    skipped = [rule for rule in rules if rule not in standings and rule not in unasked]
    outcome = verdict.in_words(skipped, records.email_of(sender.row) or "", foresee)
    if rejected:
        consequence = _("So the request counts as anonymous.")
        outcome = f"{rejected} {consequence} {outcome} "
        outcome += _("A view that checks these credentials rejects them.")
    if routing.will_be_redirected(request):
        outcome += " " + _("Django redirects this path, so also ask about the one it leads to.")
    return Explanation(
        route=source.route(),
        address=f"{sender.origin.address}{guess}{remark}",
        tier=tier,
        tier_reason=membership.tier_reason(about, tier, runtime),
        outcome=outcome,
        decision=decision,
        applying=applying,
        others=others,
    )


def _given_address(asked: DescribedRequest, proxies: Proxies) -> tuple[str, str]:
    """The client's address, and a remark. With only a header, a trusted proxy has sent that."""
    if not (forwarded := environ_of(asked).get(proxies.meta_key)):
        return asked.address, ""
    address = proxies.client(asked.address, forwarded).address
    if address and proxies.trusts(asked.address):
        return str(address), _(" (from %s)") % proxies.header
    return asked.address, _(" (%s names no address that TRUSTED_PROXIES believes)") % proxies.header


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
    """`caller` is what the rule knows of the `whole` caller."""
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
    override = (
        runtime.feature(Lists).overrides.of(route, caller, runtime.engine.clock.time()).get(rule)
    )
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
