"""A call whose keys lie in several Cluster slots, as a series of calls that each lie in one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ratelimit_app.rules.keys import Owner
from ratelimit_app.stores.base import Call, Charge, Op, Reply
from ratelimit_app.stores.steps import Steps, drive, together


def run_split(calls: Sequence[Call], run: Callable[[Sequence[Call]], list[Reply]]) -> list[Reply]:
    return drive(run, together([_in_parts(call) for call in calls]))


def _in_parts(call: Call) -> Steps[Reply]:
    waiting = _split(call)
    refused = False
    done: list[Reply] = []
    while waiting:
        part = waiting.pop(0)
        if refused:  # The rest is only looked at, for the longest wait.
            part.op = Op.LOOK
        reply: Reply = yield part
        if reply.must_split and len(part.charges) > 1:
            # While a slot moves, its keys are on two nodes and can be reached only one by one.
            waiting[:0] = [replace(part, charges=[charge]) for charge in part.charges]
            continue
        if part.op is Op.SPEND and reply.is_refused:
            refused = True
            for earlier in done:
                yield from _refund(earlier, call.slot_id)
        done.append(reply)
    return Reply(
        now=done[-1].now,
        readings=[reading for reply in done for reading in reply.readings],
        delay=max(reply.delay for reply in done),
        local=all(reply.local for reply in done),
        parts=done,
    )


def _refund(reply: Reply, slot_id: str) -> Steps[None]:
    if spent := reply.spent():
        charges = [(reading.meter, reading.client) for reading in spent]
        yield from _in_parts(Call(Op.REFUND, charges, reply, slot_id=slot_id))
        for reading in spent:
            reading.remaining += reading.meter.cost


def _split(call: Call) -> list[Call]:
    """One call for each client, which is the hash tag. A refund is also split by receipt."""
    parts = call.receipt.parts if call.receipt else ()
    spent_in = {(r.meter.counter, r.client): part for part in parts for r in part.readings}
    groups: dict[tuple[str, int], tuple[Reply | None, list[Charge]]] = {}
    for meter, client in sorted(call.charges, key=_sharing):
        receipt = spent_in.get((meter.counter, client), call.receipt)
        groups.setdefault((client, id(receipt)), (receipt, []))[1].append((meter, client))
    return [replace(call, charges=charges, receipt=receipt) for receipt, charges in groups.values()]


def _sharing(charge: Charge) -> tuple[bool, ...]:
    """Sort the caller's own limits first, so that a blocked caller touches no shared counter."""
    meter = charge[0]
    return meter.shadow, Owner.EVERYONE in meter.rule.owners, Owner.CALLER not in meter.rule.owners
