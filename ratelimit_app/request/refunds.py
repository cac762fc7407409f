"""Works out the calls that give back what a request has spent."""

from collections.abc import Mapping, Sequence

from ratelimit_app.rules.meters import MeterKind
from ratelimit_app.stores.base import Call, Key, Op, Reply


def calls_for(receipts: Sequence[Reply], units: Mapping[Key, float]) -> list[Call]:
    """One call for each receipt that owes units, the last first. Its readings note the refund."""
    calls = []
    owed = dict(units)
    for receipt in reversed(receipts):
        charges = []
        for reading in receipt.spent():
            meter = reading.meter
            key = (reading.client, meter.counter)
            part = int(min(owed.get(key, 0), meter.cost - reading.refunded))
            if part and meter.kind is not MeterKind.SLOTS:
                refunded = meter if part == meter.cost else meter.but(cost=part)
                charges.append((refunded, reading.client))
                owed[key] -= part
                reading.remaining += part
                reading.refunded += part
        if charges:
            now = receipt.now if receipt.has_own_clock else None
            calls.append(Call(Op.REFUND, charges, receipt, now=now))
    return calls
