"""Explain's answer in one paragraph. It says what the answer depends on, if that was not given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from django.utils.translation import gettext as _

from ratelimit_app.admin_base.formats import duration
from ratelimit_app.admin_base.sentences import condition_in_words
from ratelimit_app.explain.imagined import ImaginedRequest
from ratelimit_app.features.challenge import passes
from ratelimit_app.features.coverage.paths import unlimited_sockets
from ratelimit_app.features.history.standing import Standing
from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.features.shedding import overloads
from ratelimit_app.features.shedding.steps import Shedding
from ratelimit_app.frameworks.django import routing, socket_urls
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision, Denial, Rejection
from ratelimit_app.rules.keys import BY_ADDRESS, USER, key_part
from ratelimit_app.rules.rule import MESSAGES, REQUESTS, Rule

Foresee = Callable[..., Decision]  # Decides again, for another `account` or `assumed` conditions.
_MOST_TRIED = 20


@dataclass
class Verdict:
    """The decision on a request as it was described, with the counters of the rules that apply."""

    imagined: ImaginedRequest
    decision: Decision
    caller: Caller
    standings: Mapping[Rule, Standing]
    has_address: bool
    is_served: bool

    def in_words(self, skipped: Sequence[Rule], email: str, foresee: Foresee) -> str:
        """The answer. `skipped` are the rules whose conditions the request does not meet."""
        if certain := self._whatever_the_limits():
            return certain
        if not self.decision.allowed:
            refusing = [rule for rule in self.standings if rule.name in self.decision.blocked_by]
            is_denied = isinstance(self.decision, Denial) and not self.decision.is_of_client
            guesses = [*self._guessed_address(refusing, is_denied), *self._guessed_values(refusing)]
            remarks = [*self._challenge(), *self._list(is_denied), *guesses]
            return " ".join([_refusal(self.decision), *remarks])
        if refusals := [*self._refusals_otherwise(skipped, email, foresee), *self._refused_costs()]:
            return " ".join([_("It depends."), *refusals, _("Otherwise it is admitted.")])
        if self.imagined.ticket.is_exempt:
            return self._exemption()
        enforced = [rule for rule in self.standings if rule.is_enforced]
        has_bans = self.imagined.runtime.feature(Lists).access.has_addresses
        caveats = [*self._guessed_address(enforced, has_bans), *self._guessed_values(enforced)]
        caveats += self._costs()
        admitted = _("Admitted, as far as is known.") if caveats else _("Admitted.")
        if not self.is_served:
            admitted = _("No view serves this path, so expect 404. No limit refuses it.")
        return " ".join([self._under_overload() or admitted, *self._list(), *caveats])

    def _whatever_the_limits(self) -> str:
        """The answer, if it does not depend on the counters."""
        runtime = self.imagined.runtime
        match = self.imagined.request.resolver_match
        if not runtime.config.enabled:
            return _("Admitted: rate limits are switched off in the settings.")
        if not match and routing.resolve_in(socket_urls.of_site().unlimited, self.imagined.path):
            return _("Admitted without limit. %s") % unlimited_sockets()
        is_limited = not (self.imagined.ticket.is_exempt or isinstance(self.decision, Rejection))
        if is_limited and self.standings and runtime.engine.store.fault:
            return _(
                "Not known: Redis is down, and each process follows the rules’ outage settings."
            )
        return ""

    def _exemption(self) -> str:
        match = self.imagined.request.resolver_match
        if self.imagined.is_staff_in_admin and routing.is_own_admin(match):
            return _("Admitted without limit: staff are never limited on the rate limiter’s pages.")
        if any(rule.protects_account and rule.is_enforced for rule in self.standings):
            said = _("Admitted: the caller is on the allow list, but failed logins still count.")
        else:
            said = _("Admitted without limit: the caller is on the allow list.")
        return " ".join([said, *self._list()])

    def _challenge(self) -> Iterator[str]:
        if passes.would_help(self.decision, self.imagined.ticket.caller):
            yield _("A pass would lift this. A browser that opens a page is offered the challenge.")

    def _list(self, matters: bool = True) -> Iterator[str]:
        listing = self.imagined.runtime.feature(Lists).deciding(self.caller.origin.address)
        if matters and listing and listing.name:
            yield _("Its address is on the list “%s”.") % listing.name

    def _refusals_otherwise(
        self, skipped: Sequence[Rule], email: str, foresee: Foresee
    ) -> Iterator[str]:
        """Say which conditions or account, that were not given, would get the request refused."""
        lacking = (tuple(c for c in rule.conditions if c in self.caller.lacks) for rule in skipped)
        unknown = [
            own for own in dict.fromkeys(lacking) if own and not any(map(self._is_given, own))
        ]
        for conditions in unknown[:_MOST_TRIED]:
            if not (decision := foresee(assumed=conditions)).allowed:
                has = _(" and ").join(map(condition_in_words, conditions))
                words = {"has": has, "refusal": _refusal(decision)}
                yield _("If it has %(has)s: %(refusal)s") % words
        fields = (part for rule in self.standings for part in rule.parts if part.names_account)
        may_use_email = email and not all(map(self.imagined.is_given, fields))
        if may_use_email and not (decision := foresee(account=email)).allowed:
            words = {"name": email, "refusal": _refusal(decision)}
            yield _("If it signs in as %(name)s: %(refusal)s") % words

    def _is_given(self, condition: str) -> bool:
        return self.imagined.is_given(key_part(condition))

    def _refused_costs(self) -> Iterator[str]:
        for rule, each in self.standings.items():
            applies = rule.is_enforced and not self.imagined.ticket.is_exempt
            if applies and each.asked and not each.decision.allowed:
                words = {"cost": f"{each.asked:,} {rule.unit}", "refusal": _refusal(each.decision)}
                yield _("If the view charges %(cost)s, as it last did: %(refusal)s") % words

    def _costs(self) -> Iterator[str]:
        for rule, each in self.standings.items():
            rates = [r for r in each.decision.readings if not r.meter.admits_overage]
            if rule.is_enforced and rule.unit not in (REQUESTS, MESSAGES) and rates:
                left = f"{min(reading.remaining for reading in rates):,} {rule.unit}"
                yield _("It is refused if the view charges more than %s.") % left

    def _guessed_address(self, rules: Sequence[Rule], matters: bool) -> Iterator[str]:
        keys = BY_ADDRESS | ({USER} if self.caller.user is None else set())
        if not self.has_address and (matters or any(not keys.isdisjoint(r.key) for r in rules)):
            yield _("No address was given, so this is for %s.") % self.caller.origin.address

    def _guessed_values(self, rules: Sequence[Rule]) -> Iterator[str]:
        for rule in rules:
            for part in rule.parts:
                has_value = self.caller.values.get(part.text)
                if part.kind.read and not (has_value or self.imagined.is_given(part)):
                    words = {"rule": rule.name, "part": part.text}
                    yield _("Rule %(rule)s counts per %(part)s, which was not given.") % words

    def _under_overload(self) -> str:
        """A warning, if the site is shedding requests of this caller's tier now."""
        runtime = self.imagined.runtime
        route = runtime.engine.routes.of(tuple(rule for rule in self.standings if rule.shed_load))
        if not route.rules or self.imagined.is_staff_in_admin:
            return ""
        for shedding in overloads.current():
            if shedding.rule in [rule.name for rule in route.rules] and not shedding.is_shadow:
                highest = max(map(runtime.rulebook.level_of, shedding.tiers))
                if runtime.feature(Shedding).level(route.rules, route, self.caller) <= highest:
                    return _("Within its limits, but it may be refused. %s") % shedding.translated
        return ""


def _refusal(decision: Decision) -> str:
    if isinstance(decision, Denial):
        return _("Refused with 403: the caller is on the deny list.")
    if isinstance(decision, Rejection):
        return _("Refused with %(status)d: %(detail)s") % decision.problem()
    words = {"rules": ", ".join(decision.blocked_by), "wait": duration(decision.retry_after)}
    if decision.true_wait is None:
        return _("Refused by %(rules)s, and no wait will help.") % words + f" {decision.detail}"
    starts_lock = any(lock.starts_lock and not lock.meter.shadow for lock in decision.locks)
    lockout = _(" The request itself starts that lockout.") if starts_lock else ""
    return _("Refused by %(rules)s, for another %(wait)s.") % words + lockout
