"""Who was refused and why, in the form that the history, the log and the signals use."""

from collections.abc import Sequence
from typing import NamedTuple

from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import DENY_LIST, Decision, Denial
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.text import printable
from ratelimit_app.stores.base import Reading

BLOCKED = "blocked"
WOULD_BLOCK = "would_block"
LOCKED_OUT = "locked_out"
NEAR = "near"


class Block(NamedTuple):
    """One rule's refusal of one request. Nothing in it is secret."""

    event: str
    rule: str
    client: str  # The client's part of the counters' keys, or a digest of an opaque key's.
    who: str  # The same in words.
    user: str  # The primary key, if the caller is known.
    username: str
    address: str
    tier: str
    method: str
    route: str
    retry_after: int
    owner: str = ""  # The id of the client that the counter belongs to, such as `organisation:7`.
    overload: str = ""  # If the request was shed: "queue" or "slowdown".


Refusal = tuple[str, Reading | None, Decision]  # The kind, and its cause. The deny list has none.


def refusals_in(decision: Decision, lockouts: Sequence[Decision] = ()) -> list[Refusal]:
    """One refusal for each rule, with its longest wait, and one for each lockout that began."""
    if isinstance(decision, Denial):
        return [(BLOCKED, None, decision)]
    found: list[Refusal] = []
    for reading in decision.longest_waits:
        found.append((WOULD_BLOCK if reading.meter.shadow else BLOCKED, reading, decision))
    for each in (decision, *lockouts):
        for lock in each.locks:
            if lock.starts_lock and not lock.meter.shadow:
                found.append((LOCKED_OUT, lock, each))
    return found


def block_of(event: str, reading: Reading | None, caller: Caller, method: str, route: str) -> Block:
    key = reading.meter.rule.key if reading else (USER,)
    if reading and (caller.calls or caller.other_readings):
        each = (read for call in caller.each_call() for read in call.as_read(key))
        caller = next((read for read in each if read.client(key) == reading.client), caller)
    tier = caller.tier_under(key)
    if reading and not reading.overload:
        tier = caller.rows_under(reading.meter.rule)
    return Block(
        **name_of(caller, key),
        event=event,
        rule=reading.meter.rule.name if reading else DENY_LIST,
        tier=tier,
        method=printable(method)[:16],
        route=route,
        retry_after=reading.seconds if reading else 0,
        overload=reading.overload if reading else "",
    )


def name_of(caller: Caller, key: tuple[str, ...]) -> dict[str, str]:
    """The fields of a `Block` that name the client which this key makes of the caller."""
    owner = caller.owner(key)
    return {
        "client": caller.public_name(key),
        "who": caller.describe(key),
        "user": "" if caller.is_opaque else caller.user or "",
        "username": caller.account(),
        "address": str(caller.origin.address or ""),
        "owner": str(owner.id) if owner else "",
    }
