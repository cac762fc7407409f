"""Rules with `distinct`. Each counted outcome leaves a marker, by which its repeats are known."""

from collections.abc import Sequence
from functools import lru_cache

from ratelimit_app.process.base import Process
from ratelimit_app.process.feature import Feature, SiteFeature
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.state import RequestState
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import Need, key_part
from ratelimit_app.rules.meters import Meter, MeterKind
from ratelimit_app.rules.rule import FAILED_LOGINS, Rule
from ratelimit_app.stores.base import Call, Charge, Op
from ratelimit_app.stores.steps import Steps


class Distinct(Feature):
    """`distinct`: an outcome that repeats an earlier one is not counted again."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        process.engine.find_repeats = _find_repeats

    def attach(self, route: Route) -> None:
        rules = [rule for rule in route.rules if rule.distinct and route.is_request]
        if any(rule.count == FAILED_LOGINS for rule in rules):
            # States count in the order in which they were made. A repeat must be refunded before
            # the login's own state starts a lockout.
            route.add_step(_watch_login)
        if any(key_part(text).kind.reads_body for rule in rules for text in rule.distinct):
            route.after_spending.append(_read_fields)


class SiteDistinct(SiteFeature, Distinct):
    """`Distinct` in a Django process."""


class Repeats(RequestState):
    """Finds the rules under which one request's outcome is a repeat."""

    def __init__(self) -> None:
        self.fields: dict[Rule, Caller] = {}  # What was read before the view took the body.
        self.may_be_login = False
        self._asked: set[Rule] = set()

    def count(self, ticket: Ticket, request: Incoming, status: int | None) -> Steps[None] | None:
        if not self.may_be_login:
            return None
        # `LoginAttempt` counts them. If several logins have failed, the values fit only one.
        failed_logins = sum(getattr(state, "failures", 0) for state in ticket.states.values())
        if failed_logins == 1 and ticket.decision.allowed:
            return self._refund_repeated_login(ticket, request)
        return None

    def repeats(self, ticket: Ticket, request: Incoming, rules: Sequence[Rule]) -> Steps[set[Rule]]:
        calls = []
        for rule in rules:
            # A shadow rule that has run out counts nothing, so it must leave no marker either.
            is_counted = rule not in self._asked and rule.name not in ticket.decision.shadowed_by
            if rule.distinct and is_counted:
                self._asked.add(rule)
                if marker := (yield from self._marker(ticket, request, rule)):
                    calls.append(Call(Op.SPEND, [marker]))
        replies = (yield calls) if calls else []
        readings = (reply.readings[0] for reply in replies)
        return {reading.meter.rule for reading in readings if reading.short and not reading.outage}

    def _refund_repeated_login(self, ticket: Ticket, request: Incoming) -> Steps[None]:
        rules = [rule for rule in ticket.rules if rule.count == FAILED_LOGINS]
        yield from ticket.refund((yield from self.repeats(ticket, request, rules)))

    def _marker(self, ticket: Ticket, request: Incoming, rule: Rule) -> Steps[Charge | None]:
        """A counter of this client and these values. None if the outcome counts in any case."""
        own = [
            r
            for r in ticket.readings
            if r.meter.rule is rule and r.meter.kind is not MeterKind.LOCK
        ]
        if len({reading.client for reading in own}) != 1:
            return None
        found = self.fields.get(rule) or (yield from _read(ticket, request, rule))
        parts = list(map(key_part, rule.distinct))
        if any(part.kind.need is Need.USER for part in parts):
            yield from request.identify(rule.distinct, found) or ()
        is_unread = any(part.is_value and not found.values.get(part.text) for part in parts)
        if is_unread or found.other_readings or found.calls or found.lacks & set(rule.distinct):
            return None
        longest = max(own, key=lambda reading: reading.meter.period.seconds)
        text = f"{longest.meter.counter} {longest.client} {found.client(rule.distinct)}"
        return _once_per_period(longest.meter), "#" + request.fingerprint(text)


@lru_cache(maxsize=1024)  # The stores' caches need the same meter object each time.
def _once_per_period(limit: Meter) -> Meter:
    kind = MeterKind.FIXED_WINDOW if limit.kind is MeterKind.FIXED_WINDOW else MeterKind.SLIDING_LOG
    return Meter(limit.rule, limit.name, "seen", kind, 1, 1, limit.period, limit.zone)


def _read(ticket: Ticket, request: Incoming, rule: Rule) -> Steps[Caller]:
    """Read the rule's `distinct` values into a new caller, so that they change no other rule."""
    found = Caller(ticket.caller.origin, tenant=ticket.caller.tenant)
    yield from request.read([p for p in map(key_part, rule.distinct) if p.kind.read], found)
    return found


def _find_repeats(ticket: Ticket, request: Incoming, rules: Sequence[Rule]) -> Steps[set[Rule]]:
    return ticket.state(Repeats).repeats(ticket, request, rules)


def _watch_login(ticket: Ticket, route: Route, request: Incoming) -> None:
    ticket.state(Repeats).may_be_login = True


def _read_fields(ticket: Ticket, route: Route, request: Incoming) -> Steps[None]:
    for rule in route.rules:
        if rule.distinct and ticket.decision.allowed:
            ticket.state(Repeats).fields[rule] = yield from _read(ticket, request, rule)
