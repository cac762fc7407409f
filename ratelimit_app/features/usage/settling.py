"""`Limiter.settle`: paying for work that is done, away from any request."""

from dataclasses import replace
from datetime import UTC, date
from functools import partial

from ratelimit_app.features.usage import stored_ledger
from ratelimit_app.features.usage.costs import as_served, pay_difference
from ratelimit_app.features.usage.ledger import Account, Customer, Ledger, LedgerEntry, once_key
from ratelimit_app.features.usage.receipts import Receipt
from ratelimit_app.features.usage.record import UsageRecorder
from ratelimit_app.frameworks.code.check import Check
from ratelimit_app.request.decision import NO_LIMITS, Decision
from ratelimit_app.rules.meters import Meter, MeterKind
from ratelimit_app.rules.rates import Period
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.values import valid_cost
from ratelimit_app.stores.base import Call, Op, Reply
from ratelimit_app.stores.steps import Steps

_ONCE = Meter(Rule(""), "", "", MeterKind.SLIDING_LOG, 1, 1, Period(1, "day"), UTC)


def settle_later(
    check: Check, cost: int, reserved: int | str, its_id: object, ledger: Ledger
) -> Steps[Decision]:
    """Spend the difference to an earlier call, limit or not, or refund it."""
    receipt, ticket = Receipt.of(reserved), check.ticket
    cost, paid = valid_cost(cost), valid_cost(receipt.units)
    looked = yield from check.look(Op.LOOK, None, with_slots=False, may_lock=False)
    if not ticket.rules:
        return looked
    (rule,), naming = ticket.rules, ticket.engine.routes.rulebook.naming
    client, as_it_is = (
        ticket.caller.client(rule.key),
        Decision(as_served(looked.everything), looked.now),
    )
    once = once_key("settle", f"{rule.source} {naming.of_rule(rule)}", client, its_id)
    if once and (yield partial(stored_ledger.has_seen, once)):
        return as_it_is

    # A repeat that gets this far goes to the keeper, in case the first was lost with its process.
    if (record := ticket.states.get(UsageRecorder)) and record.lines:
        record.correct(cost - paid, looked.readings, ticket.now, receipt, once)
    elif once:
        ledger.add_apart(LedgerEntry(Account("", "", ""), date.min, Customer(""), once=once))
    ticket.decision, ticket.readings = NO_LIMITS, ()
    try:
        if once and (yield from _is_repeat(once, client)):
            return as_it_is
        ticket.correct_asked(rule, cost - paid)
        charges = [
            (r.meter, r.client) for r in looked.everything if r.meter.kind is not MeterKind.LOCK
        ]
        changes = [((m, c), m.countable(cost) - m.countable(paid)) for m, c in charges]
        less = [(m.but(cost=-units), c) for (m, c), units in changes if units < 0]
        ticket.engine.refusal_cache.bypass_for(less)
        spend = Reply(receipt.at, []) if receipt.at else None
        refunds = [Call(Op.REFUND, less, spend)] if less else []
        return (yield from pay_difference(ticket, changes, refunds)) if charges else looked
    finally:
        ticket.close_soon()


def _is_repeat(once: str, client: str) -> Steps[bool]:
    """Until the keeper has saved a settlement, a counter of its own says that it has been made."""
    reply: Reply = yield Call(Op.SPEND, [(replace(_ONCE, counter=once), client)])
    return bool(reply.readings[0].short)
