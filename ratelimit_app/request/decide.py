"""The one way in which rules are applied. Every entry point calls `decide`."""

from collections.abc import Callable
from dataclasses import dataclass

from ratelimit_app.features.lists.entries import Verdict
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision, Denial, Rejection
from ratelimit_app.request.engine import Engine
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import RequestData
from ratelimit_app.rules.policy import Plan, Policy
from ratelimit_app.stores.base import Charge, Op
from ratelimit_app.stores.steps import Steps


@dataclass(frozen=True)
class Terms:
    """How an entry point wants the rules applied."""

    op: Op = Op.SPEND  # Any other only reads the counters, after a RESET has emptied them.
    max_wait: float | None = None  # In a leaky bucket's queue; see `Ticket.spend`.
    uses_lists: bool = True  # The allow and deny list is for requests, not for tasks.
    may_identify: bool = True  # False for guards, which must act before authentication.
    sheds: bool = True  # False where refusing would spare the site no work.
    adjust: Callable[[list[Charge]], list[Charge]] | None = None  # Changes costs, or drops meters.
    now: int | None = None  # In place of the store's clock.


def decide(ticket: Ticket, plan: Plan, source: "Source", terms: Terms) -> Steps[Decision]:
    """Apply those of the plan's rules that the request has not paid yet."""
    engine, caller = ticket.engine, ticket.caller
    rulebook, plan = engine.rulebook, ticket.unpaid(plan)
    access = rulebook.access

    # 1. The lists, by address. A denied address is refused even if no rule covers the request.
    if terms.uses_lists and access.networks:
        yield from _obey(ticket, access.of_address(caller.origin.address, engine.clock.time()))
    # A client's entry matters also where guards have acted already, or where no rule applies.
    may_be_listed = (
        bool(access.users)
        and terms.uses_lists
        and terms.may_identify
        and (bool(ticket.rules) or may_be_denied(engine, source))
    )
    if ticket.is_rejected or not (plan.rules or may_be_listed):
        return ticket.decision

    # 2. Identify: read the key's values, and find the user if anything depends on who that is.
    # A rule is skipped if the request lacks a part of its `only_with`.
    rejection = source.rejection(plan)
    if plan.request_parts and rejection is None:
        yield from source.read_values(plan, caller)
        plan = _without_skipped(plan, caller, rulebook.policy)
    if (
        may_be_listed
        or source.always_identifies()
        or (terms.sheds and may_be_shed(plan, source))
        or (terms.may_identify and rulebook.needs_user(plan))
    ):
        verdict = yield from source.identify(plan, caller)
        plan = _without_skipped(plan, caller, rulebook.policy)
        # 3. The lists, by client.
        if terms.uses_lists and access.users:
            verdict = access.of_clients(caller.listed_as(), engine.clock.time()) or verdict
        if terms.uses_lists and verdict:
            yield from _obey(ticket, verdict)
    if ticket.is_exempt and plan.books and terms.op is Op.SPEND and not source.always_identifies():
        ticket.open_bill(plan, ())  # A caller on the allow list is not limited, but is billed.
    if ticket.is_rejected or ticket.is_exempt:
        return ticket.decision
    if rejection is not None:
        yield from ticket.reject(rejection)
        return ticket.decision

    # 4. While the process is overloaded, refuse the lowest tiers.
    if plan.shedding and terms.sheds and terms.op is Op.SPEND:
        yield from ticket.shed_or_enter(plan, source.waited, may_be_shed(plan, source))
        if not ticket.decision.allowed:
            return ticket.decision

    # 5. Charges: the meters of the caller's tier, changed by overrides and by load.
    charges = engine.charges(plan, caller)
    if terms.adjust:
        charges = terms.adjust(charges)

    # 6. Spend from all or none, in one call to the store.
    if terms.op is not Op.SPEND:
        return (yield from engine.look(charges, terms.op, terms.max_wait))
    yield from ticket.spend(plan, charges, terms.max_wait, terms.now)
    if plan.books and ticket.decision.allowed:
        ticket.open_bill(plan, charges)
    return ticket.decision


def may_be_denied(engine: Engine, source: "Source") -> bool:
    """Whether the caller must be identified even if no rule covers the request."""
    until = engine.rulebook.access.denies_clients_until
    return until > 0 and until > engine.clock.time() and source.has_credentials()


def may_be_shed(plan: Plan, source: "Source") -> bool:
    """If so, the caller's tier must be known. At other times, shedding asks for nobody's."""
    return source.met_overload and bool(plan.shedding)


def _without_skipped(plan: Plan, caller: Caller, policy: Policy) -> Plan:
    if not plan.is_conditional:
        return plan
    return policy.plan(
        tuple(rule for rule in plan.rules if caller.lacks.isdisjoint(rule.only_with))
    )


def _obey(ticket: Ticket, verdict: Verdict | None) -> Steps[None]:
    if verdict is Verdict.DENY:
        yield from ticket.reject(Denial())
    elif verdict is Verdict.ALLOW and not ticket.is_rejected:
        yield from ticket.exempt()


class Source(RequestData):
    """What an entry point can tell `decide` about a request. Entry points subclass it."""

    # Whether the process was overloaded when the request came. It is False for staff in the admin.
    met_overload = False
    waited = 0.0  # How many seconds the request has spent in the server's queue.

    def read_values(self, plan: Plan, caller: Caller) -> Steps[None]:
        """Give the caller the values of the key parts that are read from the request."""
        if plan.body_fields:
            yield lambda: self.read_body(plan.body_fields)
        for part in plan.request_parts:
            if caller.values.get(part.text):  # An earlier point of the request has read it.
                continue
            values = part.values_in(self)
            caller.values[part.text] = values[0] if values else None
            if values is None:
                caller.lacks |= {part.text}
            else:
                caller.lacks -= {part.text}
                caller.other_readings += tuple((part.text, other) for other in values[1:])

    def read_body(self, names: tuple[str, ...]) -> None:
        """Prepare `field` to answer for these names. It may block."""

    def identify(self, plan: Plan, caller: Caller) -> Steps[Verdict | None]:
        """Fill in the caller's user and tier. A returned verdict stands unless it is listed."""
        yield from ()
        return None

    def has_credentials(self) -> bool:
        """Whether the request carries a session or credentials, going by its headers."""
        return False

    def always_identifies(self) -> bool:
        """Whether `identify` must run even if no rule depends on the user."""
        return False

    def rejection(self, plan: Plan) -> Rejection | None:
        """A refusal that needs no counter, such as for a body that is too large to read."""
        return None
