"""Fields of a rule that are each valid, but cannot work together."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ratelimit_app.rules.keys import key_part
from ratelimit_app.rules.limits import Algorithm, Limit
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.rates import MAX_LOG_AMOUNT, MAX_WHOLE
from ratelimit_app.rules.rule import (
    FAILED_LOGINS,
    MAX_LIMITS,
    MAX_QUEUE_SECONDS,
    REQUESTS,
    VERIFIED_BROWSER,
    Rule,
)
from ratelimit_app.rules.words import gettext as _


class Problem(NamedTuple):
    """What is wrong with one field of a rule, or of one of its limit rows."""

    field: str
    message: str
    row: int | None = None

    def __str__(self) -> str:
        where = self.field
        if self.row is not None:
            where = _("limit %(row)d, %(field)s") % {"row": self.row + 1, "field": self.field}
        return f"{where}: {self.message}"


def limit_conflicts(limit: Limit) -> Iterator[Problem]:
    rate = limit.rate
    if rate is None and limit.chosen_algorithm:
        yield Problem("algorithm", _("Only a rate has an algorithm."))
    if rate and limit.algorithm is Algorithm.SLIDING_LOG and rate.amount > MAX_LOG_AMOUNT:
        message = _(
            "A sliding log remembers every request, so its amount is at most %s. "
            "Choose sliding_window for more."
        )
        yield Problem("rate", message % f"{MAX_LOG_AMOUNT:,}")
    if rate and rate.amount > MAX_WHOLE and limit.algorithm is not Algorithm.FIXED_WINDOW:
        message = _("Only a fixed_window can have an amount over %s.")
        yield Problem("rate", message % f"{MAX_WHOLE:,}")
    if limit.overage and not limit.is_calendar_quota:
        message = _(
            "Only a quota has overage: a fixed window of a day or longer, "
            "with an amount above zero."
        )
        yield Problem("overage", message)
    if limit.burst is not None and (message := _wrong_burst(limit, limit.burst)):
        yield Problem("burst", message)


def _wrong_burst(limit: Limit, burst: int) -> str:
    if (rate := limit.rate) is None or rate.amount == 0:
        return _("Only a rate above zero has a burst.")
    if limit.algorithm is Algorithm.LEAKY_BUCKET:
        most = MAX_QUEUE_SECONDS * rate.amount // rate.period.seconds
        message = _(
            "A queue of %(burst)d could hold a request for over %(seconds)d seconds. "
            "The most is %(most)d."
        )
        words = {"burst": burst, "seconds": MAX_QUEUE_SECONDS, "most": most}
        return message % words if burst > most else ""
    if limit.algorithm is not Algorithm.TOKEN_BUCKET:
        return _("%s has no burst. Choose token_bucket, or drop it.") % limit.algorithm
    return "" if burst else _("A burst of 0 admits nobody. Leave it out, or give 1 or more.")


def _unit_conflicts(rule: Rule) -> Iterator[Problem]:
    if rule.is_guard:
        message = _("A rule in %s spends what the view charges, whatever the status.")
        yield Problem("count", message % rule.unit)
    if rule.cost != 1:
        yield Problem("cost", _("A rule in %s has no fixed cost: the view charges it.") % rule.unit)
    for row, limit in enumerate(rule.limits):
        if limit.concurrent:
            message = _("Slots hold requests, not %s. Add another rule.")
            yield Problem("concurrent", message % rule.unit, row)


def _shedding_conflicts(rule: Rule) -> Iterator[Problem]:
    if rule.is_guard:
        message = _(
            "A rule that counts outcomes acts before the caller's tier is known. "
            "Shed load with a rule of its own."
        )
        yield Problem("shed_load", message)
    if rule.lockout and not rule.limits:
        yield Problem("limits", _("Being shed locks nobody out. Add a limit, or drop the lockout."))


def prefetch_conflicts(rule: Rule) -> Iterator[Problem]:
    def problem(field: str, reason: str, row: int | None = None) -> Problem:
        return Problem(field, _("%s Change this, or switch off “prefetch”.") % reason, row)

    if rule.statuses and rule.counts_only_failures:
        return
    if rule.is_guard:
        yield problem("count", _("Of outcomes, only statuses from 400 up can be prefetched."))
    if rule.unit != REQUESTS:
        yield problem("unit", _("Only requests can be taken in advance, not %s.") % rule.unit)
    if rule.lockout:
        yield problem("lockout", _("A lockout is looked up in Redis for every request."))
    if not rule.limits:
        yield problem("limits", _("Without a limit there is nothing to take in advance."))
    for row, limit in enumerate(rule.limits):
        if limit.concurrent:
            yield problem("concurrent", _("Slots cannot be taken in advance."), row)
        elif limit.rate and limit.algorithm not in (Algorithm.TOKEN_BUCKET, Algorithm.FIXED_WINDOW):
            yield problem("algorithm", _("Only token_bucket and fixed_window can prefetch."), row)


def _abuse_conflicts(rule: Rule, has_middleware: bool) -> Iterator[Problem]:
    if rule.distinct and not rule.is_guard:
        message = _("Only outcomes can be repeats. Name failed_logins or a status in “count”.")
        yield Problem("distinct", message)
    if rule.known_browsers and not (rule.count == FAILED_LOGINS and rule.body_parts):
        message = _("This needs a rule that counts failed_logins by a field, as field:username.")
        yield Problem("known_browsers", message)
    has_rows_for_passes = any(row.tier == VERIFIED_BROWSER for row in rule.limits)
    if rule.challenge and not has_rows_for_passes:
        message = _("Add a limit for the tier verified-browser. It says what each pass may use.")
        yield Problem("limits", message)
    if has_rows_for_passes and not rule.challenge:
        yield Problem("challenge", _("Only a rule with a challenge has verified browsers."))
    if rule.challenge and (rule.is_guard or rule.unit != REQUESTS):
        yield Problem("challenge", _("Only a rule that counts requests can set a challenge."))
    if rule.challenge and (rule.edge or not has_middleware):
        yield Problem("challenge", _("Only Django's middleware can show a challenge."))


def _edge_conflicts(rule: Rule) -> Iterator[Problem]:
    """What the edge cannot do. Envoy asks before it forwards a request, and tells no more."""

    def problem(field: str, reason: str, row: int | None = None) -> Problem:
        return Problem(field, _("%s Change this, or switch off “edge”.") % reason, row)

    for field, parts in (("key", rule.key), ("only_with", rule.conditions)):
        if lacking := [p.plain for p in map(key_part, parts) if not p.kind.works_without_django]:
            yield problem(field, _("The edge cannot know %s, which needs Django.") % lacking[0])
    no_units = _("The edge never learns how many %s a request has used.") % rule.unit
    for field, is_set, reason in (
        ("views", rule.views, _("The edge knows paths, but no views.")),
        ("scopes", rule.scopes, _("The edge knows paths, but no scopes.")),
        ("paths", not rule.covers_requests, _("The edge needs a path to match.")),
        ("count", rule.is_guard, _("The edge never sees a status or a failed login.")),
        ("unit", rule.unit != REQUESTS, no_units),
        ("adaptive", rule.adaptive, _("The edge cannot see the site's load.")),
        ("shed_load", rule.shed_load, _("The edge cannot see the site's load.")),
    ):
        if is_set:
            yield problem(field, reason)
    for row, limit in enumerate(rule.limits):
        if limit.concurrent:
            yield problem("concurrent", _("The edge never learns when a request ends."), row)
        if limit.queues:
            yield problem("burst", _("The edge must answer at once, so it holds no queue."), row)


def _overage_conflicts(rule: Rule, kinds: Collection[str]) -> Iterator[Problem]:
    for row, limit in enumerate(rule.limits):
        if not limit.overage:
            continue
        reason = {
            "key": _("its key is not exactly one client: user, or a kind"),
            "count": _("it counts only failures"),
            "edge": _("it is for the edge"),
        }.get(Naming(kinds).left_out_of_ledger(rule) or "")
        if reason:
            message = _("Nobody could be billed. The ledger leaves this rule out: %s.")
            yield Problem("overage", message % reason, row)
        elif any(other.overage and other.tier == limit.tier for other in rule.limits[:row]):
            yield Problem("overage", _("This tier already has a quota with overage."), row)


def rule_conflicts(rule: Rule, has_middleware: bool, kinds: Collection[str]) -> Iterator[Problem]:
    yield from _overage_conflicts(rule, kinds)
    yield from _abuse_conflicts(rule, has_middleware)
    if rule.edge:
        yield from _edge_conflicts(rule)
    if rule.prefetch:
        yield from prefetch_conflicts(rule)
    if rule.shed_load:
        yield from _shedding_conflicts(rule)
    elif not rule.limits:
        message = _("A rule needs from 1 to %d limits, or to shed load.")
        yield Problem("limits", message % MAX_LIMITS)
    if rule.unit != REQUESTS:
        yield from _unit_conflicts(rule)
    for row in range(len(rule.limits)):
        yield from (Problem("rate", message, row) for message in _row_conflicts(rule, row))
    holds_slots = rule.needs_response and rule.covers_requests
    if (rule.is_guard or holds_slots) and not has_middleware:
        message = _(
            "A throttle never sees the response, so this rule needs RateLimitMiddleware in "
            "MIDDLEWARE."
        )
        yield Problem("limits", message)


def _row_conflicts(rule: Rule, row: int) -> Iterator[str]:
    limit = rule.limits[row]
    earlier = [other for other in rule.limits[:row] if other.tier == limit.tier]
    if any(other.counter == limit.counter for other in earlier):
        yield _("This tier already has a limit of this kind and period.")
    elif any(other.unlimited or limit.unlimited for other in earlier):
        yield _("This tier cannot be both limited and unlimited.")
    if rule.is_guard and (limit.concurrent or limit.queues):
        yield _("Slots and queues are for requests; this rule counts outcomes.")
    if limit.rate and limit.rate.amount:
        is_bucket = limit.algorithm is Algorithm.TOKEN_BUCKET
        most = (is_bucket and limit.burst) or limit.rate.amount
        if rule.cost > most:
            words = {"cost": rule.cost, "most": most}
            yield _("A cost of %(cost)d never fits: the most is %(most)d.") % words
