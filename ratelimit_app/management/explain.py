"""Which rules a request would meet, and why. It runs the real routes, with spending off."""

from collections.abc import Collection, Container
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, QueryDict
from django.utils import translation
from django.utils.translation import gettext as _

from ratelimit_app.callers import identity, membership
from ratelimit_app.callers.addresses import header_name, meta_key
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.history import records, search, standing
from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.features.shedding import overloads
from ratelimit_app.features.shedding.steps import Shedding
from ratelimit_app.frameworks.django import routing, socket_urls
from ratelimit_app.frameworks.django.coverage import unlimited_sockets
from ratelimit_app.frameworks.django.target import Target
from ratelimit_app.frameworks.django.visit import Visit
from ratelimit_app.process.health import idle_edge_rules
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decide import SYNC, decide
from ratelimit_app.request.decision import Decision, Denial, Rejection
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.hosts import host_name
from ratelimit_app.rules.keys import USER, is_account_field
from ratelimit_app.rules.paths import PathTree, pattern_segments, readings_of
from ratelimit_app.rules.rule import MESSAGES, REQUESTS, Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook, View
from ratelimit_app.rules.text import printable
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
    address: str  # With a remark, if it was not given.
    tier: str
    tier_reason: str
    outcome: str
    decision: Decision
    applying: list[Finding]
    others: list[Finding]


class Question(NamedTuple):
    """A request, as a person describes it."""

    method: str
    url: str
    user: str = ""
    address: str = ""
    client: str = ""
    headers: str = ""  # `Name: value`, one to a line.
    body: str = ""  # JSON or a form.


class _Imagined(Visit):
    """A request that nobody has sent. With no body, it has the subject's login form."""

    def __init__(
        self, request: HttpRequest, runtime: Runtime, subject: Subject, caller: Caller
    ) -> None:
        self._target = Target(request, runtime.engine.routes, routing.host_of(request))
        super().__init__(request, runtime, self._target)
        self.ticket = Ticket(
            runtime.engine, Caller(caller.origin, tenant=caller.tenant), Op.FORESEE
        )
        self._subject, self._caller = subject, caller

    def foresee(self, at_edge: tuple[Rule, ...], left_out: Collection[Rule]) -> Steps[Decision]:
        """Take the request through the edge and then the middleware, up to the first refusal."""
        routes = self.runtime.engine.routes

        def asked(rules: tuple[Rule, ...]) -> Route:
            return routes.of(tuple(rule for rule in rules if rule not in left_out))

        if at_edge:
            ticket = Ticket(self.runtime.engine, replace(self._caller), Op.FORESEE)
            yield from decide(ticket, asked(at_edge), self, SYNC)
            if not ticket.decision.allowed:
                return ticket.decision
        yield from self.arrive(self._target, asked(self._target.route.rules), SYNC)
        route = asked(self.whole_route().rules)
        if self.ticket.decision.allowed and (yield from self.decide_without_caller(route, SYNC)):
            yield from self.decide_with_caller(route, SYNC)
        return self.ticket.decision

    def field(self, name: str) -> object:
        if "CONTENT_LENGTH" in self.request.META:
            return super().field(name)
        username = identity.username_of(self._subject.row) or self._subject.username
        return username if is_account_field(name) else None

    def has_credentials(self) -> bool:
        return self._subject.row is not None

    def identify(self, parts: Container[str], caller: Caller) -> Steps[None]:
        yield from ()
        whole = self._caller
        caller.user, caller.username, caller.tier = whole.user, whole.username, whole.tier
        caller.clients, caller.values = whole.clients, whole.values | caller.values
        caller.lacks |= whole.lacks
        self.note_user(self._subject.row)


class _Target(NamedTuple):
    """What a request is for, as rules match it."""

    method: str
    spellings: tuple[str, ...]
    view: View
    host: str


def explain(asked: Question, runtime: Runtime) -> Explanation:
    """Raises ValueError for an unknown user or client, or a bad address or header."""
    rulebook, user, address, client = runtime.rulebook, asked.user, asked.address, asked.client
    other = search.one_client(client, runtime) if client else None
    signed_in = search.named(user, None, runtime) if user else None
    signed_in = signed_in or (other if other and other.holds_credentials else None)
    address, remark = (address, "") if address else _likely_address(signed_in or other)
    sender = search.named(None, address, runtime)
    sender = replace(signed_in, origin=sender.origin) if signed_in else sender
    if not (sender.is_visible or other):
        raise ValueError(_("Give one of this tenant’s users or clients."))
    request, target = _request_for(sender, asked)
    caller = sender.caller(runtime, request)
    if other:
        other.add_to(caller, runtime)

    idle, source = idle_edge_rules(runtime), _Imagined(request, runtime, sender, caller)
    at_edge = rulebook.match_at_edge(target.method, quote(request.path_info, "/;"), target.host)
    rules = [*(() if idle else at_edge), *rulebook.match(*target)]
    # A client such as an organisation sends no requests itself: its users and keys do.
    unasked = [r for r in rules if other and caller.user is None and r.key == (USER,)]
    parts = {part.text: part for rule in rules for part in rule.needed_parts if part.kind.read}
    caller.test(p for r in rules for p in r.needed_parts if p.patterns and not p.kind.read)
    unknown = Caller(caller.origin, tenant=caller.tenant)
    for each in (caller, unknown):
        runtime.engine.drive(source.read(list(parts.values()), each))
    decision = runtime.engine.drive(source.foresee(() if idle else at_edge, unasked))
    # As much of the caller as is known when each rule is applied.
    callers = {r: unknown if r.acts_before_authentication else caller for r in rules}
    applying = [
        Finding(
            rule,
            _why(rule, target, as_known, rulebook) + _remarks(rule, as_known, caller, runtime),
            standing.of_caller(rule, as_known, runtime),
        )
        for rule, as_known in callers.items()
        if rule not in unasked and as_known.lacks.isdisjoint(rule.conditions)
    ]
    standing.read([finding.standing for finding in applying if finding.standing], runtime)
    reasons = dict.fromkeys(unasked, _("It counts per user or API key, and none was given."))
    for rule in at_edge if idle else ():
        reasons[rule] = _("It is for the edge, and no Envoy service has reported for a minute.")
    others = [
        Finding(
            rule,
            reasons.get(rule) or _why(rule, target, callers.get(rule, caller), rulebook),
        )
        for rule in rulebook.rules.values()
        if not any(finding.rule is rule for finding in applying)
    ]

    about = other if other and not user else sender
    tier = membership.tier_of(about, caller)
    source.note_user(sender.row)
    outcome = _outcome(decision, source, bool(applying), runtime)
    if decision.allowed and not (source.ticket.is_exempt or source.is_staff_in_admin):
        outcome = _outcome_of_overload(applying, caller, runtime) or outcome
    return Explanation(
        route=source.route(),
        address=f"{sender.origin.address}{remark}",
        tier=tier,
        tier_reason=membership.tier_reason(about, tier, runtime),
        outcome=outcome,
        decision=decision,
        applying=applying,
        others=others,
    )


def _likely_address(subject: Subject | None) -> tuple[str, str]:
    if subject and (own := records.about(subject).exclude(address="")).exists():
        # Anyone can type a name into a login form, so a verified request says more.
        record = own.exclude(user="").first() or own[0]
        return record.address, _(" (none was given; this is where the client was last recorded)")
    return "127.0.0.1", _(" (none was given, so limits by address may not be this caller’s)")


def _request_for(sender: Subject, asked: Question) -> tuple[HttpRequest, _Target]:
    bare, parts, method = (
        sender.request(),
        urlsplit(asked.url.strip()),
        asked.method.strip().upper(),
    )
    own = {"REQUEST_METHOD": method, "HTTP_HOST": parts.netloc, "wsgi.url_scheme": "http"}
    request = WSGIRequest(bare.META | own | _environ(asked.headers, asked.body))
    vars(request).update({n: v for n, v in vars(bare).items() if n in ("user", "auth", "tenant")})
    request.GET = QueryDict(parts.query)
    request.path = request.path_info = "/" + unquote(parts.path).removeprefix("/")
    language = translation.get_language_from_path(request.path_info) or translation.get_language()
    vars(request)["LANGUAGE_CODE"] = language
    with translation.override(language):
        if not routing.resolved(request):
            vars(request)["urlconf"] = socket_urls.of_site()[0] or None
        request.resolver_match = match = routing.resolved(request)
    view, host = routing.view_of(match, method), host_name(request.META["HTTP_HOST"])
    return request, _Target(method, routing.spellings(request), view, host)


def _environ(headers: str, body: str) -> dict[str, Any]:
    environ: dict[str, Any] = {}
    for line in filter(str.strip, headers.splitlines()):
        name, colon, value = line.partition(":")
        if not colon:
            raise ValueError(_("Write a header as “Name: value”, not “%s”.") % printable(line))
        key = meta_key(header_name(name))
        environ[key] = f"{environ[key]},{value.strip()}" if key in environ else value.strip()
    environ["wsgi.input"] = BytesIO(content := body.strip().encode(errors="replace"))
    if content:
        usual = "json" if content.startswith((b"{", b"[")) else "x-www-form-urlencoded"
        environ["CONTENT_TYPE"] = environ.pop("HTTP_CONTENT_TYPE", f"application/{usual}")
        environ["CONTENT_LENGTH"] = str(len(content))
    return environ


def condition_in_words(condition: str) -> str:
    return condition.replace("\n", _(" or "))


def _why(rule: Rule, target: _Target, caller: Caller, rulebook: Rulebook) -> str:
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
    if caller is not whole and whole.user:
        remarks.append(_("It acts before the caller is known, even for one on the allow list."))
    route = runtime.engine.routes.of((rule,), is_request=False)
    override = (
        runtime.feature(Lists).overrides.of(route, caller, runtime.engine.clock.time()).get(rule)
    )
    owner = caller.owner(rule.key)
    if owner and owner is not caller.clients.get(USER):
        words: dict[str, object] = {"name": owner.name, "tier": owner.tier}
        remarks.append(_("%(name)s is in the tier %(tier)s.") % words)
    if rule.unit == MESSAGES:
        remarks.append(_("Each incoming WebSocket message spends from it."))
    elif rule.unit != REQUESTS:
        remarks.append(_("It admits a request while any %s are left.") % rule.unit)
    if rule.edge:
        remarks.append(_("The edge enforces it. There, a caller without a JWT is anonymous."))
    if rule.shed_load:
        remarks.append(_("While the site is overloaded, it sheds the lowest tiers."))
    if override:
        words = {
            "tier": override.tier or caller.tier_under(rule.key),
            "multiplier": override.multiplier,
        }
        remarks.append(_("An override gives the limits of %(tier)s, ×%(multiplier)g.") % words)
    return "".join(f" {remark}" for remark in remarks)


def _outcome(decision: Decision, source: _Imagined, has_rules: bool, runtime: Runtime) -> str:
    is_exempt = source.ticket.is_exempt and decision.allowed
    is_operator = source.is_staff_in_admin and routing.is_own_admin(source.request.resolver_match)
    if not runtime.config.enabled:
        return _("Admitted: rate limits are switched off in the settings.")
    if not source.request.resolver_match and routing.resolve_in(
        socket_urls.of_site()[1], source.path
    ):
        return _("Admitted without limit. %s") % unlimited_sockets()
    if isinstance(decision, Denial):
        return _("Refused with 403: the caller is on the deny list.")
    if isinstance(decision, Rejection):
        return _("Refused with %(status)d: %(detail)s") % decision.problem()
    if is_exempt and is_operator:
        return _("Admitted without limit: staff are never limited on the rate limiter’s pages.")
    if is_exempt:
        return _("Admitted without limit: the caller is on the allow list.")
    if has_rules and runtime.engine.store.fault:
        return _("Not known: Redis is down, and each process follows the rules’ outage settings.")
    if decision.allowed:
        return _("Admitted.")
    words = {"rules": ", ".join(decision.blocked_by), "seconds": decision.retry_after}
    if decision.true_wait is None:
        return _("Refused by %(rules)s, and no wait will help.") % words
    starts_lock = any(lock.starts_lock and not lock.meter.shadow for lock in decision.locks)
    lockout = _(" The request itself starts that lockout.") if starts_lock else ""
    return _("Refused by %(rules)s, for another %(seconds)d seconds.") % words + lockout


def _outcome_of_overload(applying: list[Finding], caller: Caller, runtime: Runtime) -> str:
    rulebook = runtime.rulebook
    route = runtime.engine.routes.of(tuple(each.rule for each in applying if each.rule.shed_load))
    for shedding in overloads.current() if route.rules else ():
        if shedding.rule in [rule.name for rule in route.rules] and not shedding.is_shadow:
            highest = max(map(rulebook.level_of, shedding.tiers))
            if runtime.feature(Shedding).level(route.rules, route, caller) <= highest:
                return _("Within its limits, but it may be refused. %s") % str(shedding)
    return ""
