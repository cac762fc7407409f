"""Fields of a rule that are each valid, but cannot work together."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ratelimit_app.rules.keys import key_part
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.rates import MAX_LOG_AMOUNT, MAX_WHOLE
from ratelimit_app.rules.rule import MAX_LIMITS, MAX_QUEUE_SECONDS, REQUESTS, Algorithm, Limit, Rule


class Problem(NamedTuple):
    """What is wrong with one field of a rule, or of one of its limit rows."""

    field: str
    message: str
    row: int | None = None

    def __str__(self) -> str:
        where = self.field if self.row is None else f"limit {self.row + 1}, {self.field}"
        return f"{where}: {self.message}"


def limit_conflicts(limit: Limit) -> Iterator[Problem]:
    rate, burst = limit.rate, limit.burst
    if rate is None and limit.chosen_algorithm:
        yield Problem("algorithm", "Only a rate has an algorithm.")
    if rate and limit.algorithm is Algorithm.SLIDING_LOG and rate.amount > MAX_LOG_AMOUNT:
        advice = f"so its amount is at most {MAX_LOG_AMOUNT:,}. Choose sliding_window for more"
        yield Problem("rate", f"A sliding log remembers every request, {advice}.")
    if rate and rate.amount > MAX_WHOLE and limit.algorithm is not Algorithm.FIXED_WINDOW:
        yield Problem("rate", f"Only a fixed_window can have an amount over {MAX_WHOLE:,}.")
    if limit.overage and not limit.is_calendar_quota:
        quota = "a fixed window of a day or longer, with an amount above zero"
        yield Problem("overage", f"Only a quota has overage: {quota}.")
    if burst is None:
        return
    if rate is None or rate.amount == 0:
        yield Problem("burst", "Only a rate above zero has a burst.")
    elif limit.algorithm is Algorithm.LEAKY_BUCKET:
        if burst > (longest := MAX_QUEUE_SECONDS * rate.amount // rate.period.seconds):
            too_long = f"could hold a request for over {MAX_QUEUE_SECONDS} seconds"
            yield Problem("burst", f"A queue of {burst} {too_long}. The most is {longest}.")
    elif limit.algorithm is not Algorithm.TOKEN_BUCKET:
        yield Problem("burst", f"{limit.algorithm} has no burst. Choose token_bucket, or drop it.")
    elif burst == 0:
        yield Problem("burst", "A burst of 0 admits nobody. Leave it out, or give 1 or more.")


def _unit_conflicts(rule: Rule) -> Iterator[Problem]:
    if rule.is_guard:
        yield Problem(
            "count", f"A rule in {rule.unit} spends what the view charges, whatever the status."
        )
    if rule.cost != 1:
        yield Problem("cost", f"A rule in {rule.unit} has no fixed cost: the view charges it.")
    for row, limit in enumerate(rule.limits):
        if limit.concurrent:
            yield Problem(
                "concurrent", f"Slots hold requests, not {rule.unit}. Add another rule.", row
            )


def _shedding_conflicts(rule: Rule) -> Iterator[Problem]:
    if rule.is_guard:
        reason = "A rule that counts outcomes acts before the caller's tier is known"
        yield Problem("shed_load", f"{reason}. Shed load with a rule of its own.")
    if rule.lockout and not rule.limits:
        yield Problem("limits", "Being shed locks nobody out. Add a limit, or drop the lockout.")


def prefetch_conflicts(rule: Rule) -> Iterator[Problem]:
    def problem(field: str, reason: str, row: int | None = None) -> Problem:
        return Problem(field, f"{reason}. Change this, or switch off “prefetch”.", row)

    if rule.is_guard:
        yield problem("count", "Only requests can be taken in advance, not outcomes")
    if rule.unit != REQUESTS:
        yield problem("unit", f"Only requests can be taken in advance, not {rule.unit}")
    if rule.lockout:
        yield problem("lockout", "A lockout is looked up in Redis for every request")
    if not rule.limits:
        yield problem("limits", "Without a limit there is nothing to take in advance")
    for row, limit in enumerate(rule.limits):
        if limit.concurrent:
            yield problem("concurrent", "Slots cannot be taken in advance", row)
        elif limit.rate and limit.algorithm not in (Algorithm.TOKEN_BUCKET, Algorithm.FIXED_WINDOW):
            yield problem("algorithm", "Only token_bucket and fixed_window can prefetch", row)


def _edge_conflicts(rule: Rule) -> Iterator[Problem]:
    """Envoy asks before it forwards a request, and tells nothing of what follows."""

    def problem(field: str, reason: str, row: int | None = None) -> Problem:
        return Problem(field, f"The edge {reason}. Change this, or switch off “edge”.", row)

    for field, parts in (("key", rule.key), ("only_with", rule.conditions)):
        if lacking := [p.plain for p in map(key_part, parts) if not p.kind.works_without_django]:
            yield problem(field, f"cannot know {lacking[0]}, which needs Django")
    for field, is_set, reason in (
        ("views", rule.views, "knows paths, but no views"),
        ("scopes", rule.scopes, "knows paths, but no scopes"),
        (
            "paths",
            not rule.covers_requests,
            "needs a path to match",
        ),
        ("count", rule.is_guard, "never sees a status or a failed login"),
        ("unit", rule.unit != REQUESTS, f"never learns how many {rule.unit} a request has used"),
        ("adaptive", rule.adaptive, "cannot see the site's load"),
        ("shed_load", rule.shed_load, "cannot see the site's load"),
    ):
        if is_set:
            yield problem(field, reason)
    for row, limit in enumerate(rule.limits):
        if limit.concurrent:
            yield problem("concurrent", "never learns when a request ends", row)
        if limit.queues:
            yield problem("burst", "must answer at once, so it holds no queue", row)


def _overage_conflicts(rule: Rule, kinds: Collection[str]) -> Iterator[Problem]:
    reason = {
        "key": "its key is not exactly one client: user, or a kind",
        "count": "it counts only failures",
        "edge": "it is for the edge",
    }.get(Naming(kinds).left_out_of_ledger(rule) or "")
    for row, limit in enumerate(rule.limits):
        if limit.overage and reason:
            yield Problem(
                "overage",
                f"Nobody could be billed. The ledger leaves this rule out: {reason}.",
                row,
            )
        elif limit.overage and any(r.overage and r.tier == limit.tier for r in rule.limits[:row]):
            yield Problem("overage", "This tier already has a quota with overage.", row)


def rule_conflicts(rule: Rule, has_middleware: bool, kinds: Collection[str]) -> Iterator[Problem]:
    yield from _overage_conflicts(rule, kinds)
    if rule.edge:
        yield from _edge_conflicts(rule)
    if rule.prefetch:
        yield from prefetch_conflicts(rule)
    if rule.shed_load:
        yield from _shedding_conflicts(rule)
    elif not rule.limits:
        yield Problem("limits", f"A rule needs from 1 to {MAX_LIMITS} limits, or to shed load.")
    if rule.unit != REQUESTS:
        yield from _unit_conflicts(rule)
    for row, limit in enumerate(rule.limits):
        earlier = [other for other in rule.limits[:row] if other.tier == limit.tier]
        if any(other.counter == limit.counter for other in earlier):
            yield Problem("rate", "This tier already has a limit of this kind and period.", row)
        elif any(other.unlimited or limit.unlimited for other in earlier):
            yield Problem("rate", "This tier cannot be both limited and unlimited.", row)
        if rule.is_guard and (limit.concurrent or limit.queues):
            yield Problem(
                "rate", "Slots and queues are for requests; this rule counts outcomes.", row
            )
        if limit.rate and limit.rate.amount:
            is_bucket = limit.algorithm is Algorithm.TOKEN_BUCKET
            most = (is_bucket and limit.burst) or limit.rate.amount
            if rule.cost > most:
                yield Problem("rate", f"A cost of {rule.cost} never fits: the most is {most}.", row)
    holds_slots = rule.needs_response and rule.covers_requests
    if (rule.is_guard or holds_slots) and not has_middleware:
        reason = "A throttle never sees the response, so this rule needs RateLimitMiddleware"
        yield Problem("limits", f"{reason} in MIDDLEWARE.")
