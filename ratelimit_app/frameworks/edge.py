"""Applies the `edge` rules to the requests that Envoy describes. It knows nothing of gRPC."""

from collections.abc import Container, Iterable
from functools import partial
from typing import NamedTuple

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.frameworks.code.check import adjusted
from ratelimit_app.frameworks.gateway import Gateway, ServiceRequest
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decide import Terms, decide
from ratelimit_app.request.decision import Decision
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.meters import Meter, MeterKind, Phase
from ratelimit_app.rules.rates import MAX_AMOUNT
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.values import shown
from ratelimit_app.stores.base import Call, Charge, Op
from ratelimit_app.stores.steps import Steps

_NEEDED = frozenset(["path", "method", "remote_address"])
_KNOWN = _NEEDED | {"host", "user", "tier", "settle"}
_HEADER = "header:"
_ONE_HIT = Terms(max_wait=0)


class Descriptor(NamedTuple):
    """What Envoy says of one request."""

    entries: dict[str, str]  # Their keys are in lower case.
    hits: int  # Below 0 for a refund.

    @property
    def is_request(self) -> bool:
        return self.hits >= 0 and "settle" not in self.entries


class _Described(ServiceRequest):
    """A request that is known only by its descriptor."""

    def __init__(self, edge: "Edge", entries: dict[str, str]) -> None:
        path, _, query = entries["path"].partition("?")
        method = entries.get("method", "")
        peer = entries.get("remote_address", "")
        super().__init__(edge, entries, method=method, path=path, query=query, peer=peer)

    def header(self, name: str) -> str:
        value: str = self.raw.get(_HEADER + name.lower(), "")
        return value or (self.raw.get("host", "") if name.lower() == "host" else "")

    def has_credentials(self) -> bool:
        return bool(self.raw.get("user"))

    def unidentified(self) -> Caller:
        return Caller(origin_of(self.peer[:80]))

    def match(self, rulebook: Rulebook, host: str) -> tuple[Rule, ...]:
        return rulebook.match_at_edge(self.method, self.path, host)

    def identify(self, parts: Container[str], caller: Caller) -> Steps[None]:
        yield from ()
        self.fill_in(caller, self.raw.get("user") or None, self.raw.get("tier"))


class Edge(Gateway):
    """The gateway of the Envoy service. It wraps no application."""

    at_edge = True

    def decide(self, descriptors: Iterable[Descriptor]) -> Steps[Decision]:
        """Decide all of a call's descriptors together: if one is refused, none spends."""
        if not self.process.ready:
            yield self.process.get_ready
        engine = self.process.engine
        tickets: list[tuple[Ticket, str]] = []
        usable = self._usable(_merged(descriptors))
        for each in usable:
            if not each.is_request:
                yield from self._settle(*each)
        for entries, hits in [each for each in usable if each.is_request]:
            request = _Described(self, entries)
            ticket = Ticket(engine, request.unidentified())
            terms = _ONE_HIT if hits == 1 else Terms(max_wait=0, adjust=partial(_multiplied, hits))
            yield from decide(ticket, request.route_in(engine.routes), request, terms)
            if hits != 1:
                for rule in ticket.rules:
                    ticket.note_asked(rule, min(hits * rule.cost, MAX_AMOUNT))
            if not ticket.decision.allowed:
                for earlier, _ in tickets:
                    yield from earlier.cancel()
                ticket.record(request.method, self.route)
                return ticket.decision
            tickets.append((ticket, request.method))
        for ticket, method in tickets:
            ticket.record(method, self.route)
        if len(tickets) == 1:
            return tickets[0][0].decision
        latest = {r.meter.name: r for ticket, _ in tickets for r in ticket.decision.readings}
        now = max((ticket.decision.now for ticket, _ in tickets), default=0)
        return Decision(list(latest.values()), now)

    def _settle(self, entries: dict[str, str], hits: int) -> Steps[None]:
        """Pay for work that is done, even past the limit, or refund it."""
        engine = self.process.engine
        request = _Described(self, entries)
        ticket = Ticket(engine, request.unidentified(), Op.LOOK)
        owed: list[Charge] = []

        def note_owed(charges: list[Charge]) -> list[Charge]:
            for meter, client in charges:
                units = meter.countable(min(abs(hits) * meter.cost, MAX_AMOUNT))
                if units and meter.kind is not MeterKind.LOCK:
                    owed.append((meter.but(cost=units, phase=Phase.SPEND), client))
            return []

        yield from decide(ticket, request.route_in(engine.routes), request, Terms(0, note_owed))
        if not owed:
            return
        if hits < 0:
            engine.refusal_cache.bypass_for(owed)
        yield Call(Op.REFUND if hits < 0 else Op.SPEND, owed)
        for rule in ticket.rules:
            ticket.correct_asked(rule, max(-MAX_AMOUNT, min(hits * rule.cost, MAX_AMOUNT)))

    def _usable(self, descriptors: list[Descriptor]) -> list[Descriptor]:
        warn = self.process.warn_once
        for entries, _ in descriptors:
            for key in entries.keys() - _KNOWN:
                if not key.startswith(_HEADER):
                    warn(f"A descriptor has the entry {shown(key)}, which is unknown and ignored.")
            if lacking := _NEEDED - entries.keys():
                outcome = "is admitted" if "path" in lacking else "may be limited wrongly"
                warn(f"A descriptor without {', '.join(sorted(lacking))} {outcome}.")
        return [each for each in descriptors if "path" in each.entries]


def _merged(descriptors: Iterable[Descriptor]) -> list[Descriptor]:
    """Join the descriptors that do not contradict each other. They are one request."""
    requests: list[Descriptor] = []
    for descriptor in descriptors:
        for place, earlier in enumerate(requests):
            if _agree(earlier, descriptor):
                hits = max(earlier.hits, descriptor.hits, key=abs)
                requests[place] = Descriptor(earlier.entries | descriptor.entries, hits)
                break
        else:
            requests.append(descriptor)
    return requests


def _agree(one: Descriptor, other: Descriptor) -> bool:
    if (one.is_request, one.hits < 0) != (other.is_request, other.hits < 0):
        return False
    return all(one.entries.get(key, value) == value for key, value in other.entries.items())


def _multiplied(hits: int, charges: list[Charge]) -> list[Charge]:
    """Multiply the costs by `hits`. With no hits, the limits are only tested."""

    def changed(meter: Meter) -> Meter:
        cost = min(hits * meter.cost, MAX_AMOUNT + 1)
        return meter.but(cost=cost) if hits else meter.but(phase=Phase.TEST)

    charges = [(m if m.kind is MeterKind.LOCK else changed(m), client) for m, client in charges]
    return adjusted(charges, None, with_slots=False, may_lock=True) if hits else charges
