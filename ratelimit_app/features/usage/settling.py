"""`Limiter.settle`: paying for work that is done, away from any request."""

from dataclasses import replace
from datetime import UTC, date
from functools import partial

from ratelimit_app.features.usage import stored_ledger
from ratelimit_app.features.usage.costs import as_served, change, pay_difference
from ratelimit_app.features.usage.ledger import Account, Customer, Id, LedgerEntry, once_key
from ratelimit_app.features.usage.receipts import Receipt
from ratelimit_app.features.usage.record import UsageRecorder
from ratelimit_app.features.usage.steps import Metering
from ratelimit_app.frameworks.code.check import Check
from ratelimit_app.process.runtime import current
from ratelimit_app.request.decision import NO_LIMITS, Decision
from ratelimit_app.rules.meters import Meter, MeterKind
from ratelimit_app.rules.rates import Period
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.values import valid_cost
from ratelimit_app.stores.base import Call, Op, Reply
from ratelimit_app.stores.steps import Steps

_ONCE = Meter(Rule(""), "", "", MeterKind.SLIDING_LOG, 1, 1, Period(1, "day"), UTC)


def settle_later(check: Check, cost: int, reserved: int | str, its_id: Id) -> Steps[Decision]:
    """Spend or refund the difference from what an earlier call has paid, even past the limit."""
    ticket = check.ticket
    receipt = Receipt.of(reserved)
    cost = valid_cost(cost)
    paid = valid_cost(receipt.units)
    looked = yield from check.look(Op.LOOK, None, with_slots=False, may_lock=False)
    if not ticket.rules:
        return looked
    (rule,) = ticket.rules
    naming = ticket.engine.routes.rulebook.naming
    client = ticket.caller.client(rule.key)
    unchanged = Decision(as_served(looked.everything), looked.now)
    once = once_key("settle", f"{rule.source} {naming.of_rule(rule)}", client, its_id)
    if once and (yield partial(stored_ledger.has_seen, once)):
        return unchanged

    # A repeat that gets this far goes to the keeper, in case the first was lost with its process.
    if (record := ticket.states.get(UsageRecorder)) and record.payments:
        record.correct(cost - paid, looked.readings, ticket.now, receipt, once)
    elif once:  # Nobody is billed, so the entry only saves the id.
        ledger = current().feature(Metering).ledger
        ledger.add_apart(LedgerEntry(Account("", "", ""), date.min, Customer(""), once=once))
    ticket.decision = NO_LIMITS
    ticket.readings = ()
    try:
        if once and (yield from _is_repeat(once, client)):
            return unchanged
        ticket.correct_asked(rule, cost - paid)
        rates = [r for r in looked.everything if r.meter.kind is not MeterKind.LOCK]
        changes = [change(reading, cost, paid) for reading in rates]
        less = [(m.but(cost=-units), c) for (m, c), units in changes if units < 0]
        ticket.engine.refusal_cache.bypass_for(less)
        spend = Reply(receipt.at, []) if receipt.at else None
        refunds = [Call(Op.REFUND, less, spend)] if less else []
        return (yield from pay_difference(ticket, changes, refunds)) if rates else looked
    finally:
        ticket.close_soon()


def _is_repeat(once: str, client: str) -> Steps[bool]:
    """Whether the store has seen this id. It knows before the keeper has saved the id."""
    reply: Reply = yield Call(Op.SPEND, [(replace(_ONCE, counter=once), client)])
    return bool(reply.readings[0].short)
