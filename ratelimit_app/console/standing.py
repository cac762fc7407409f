"""Where a client stands with each limit right now, and freeing it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ratelimit_app.console.subjects import Subject
from ratelimit_app.core.addresses import origin_of
from ratelimit_app.core.callers import EVERYONE, Caller
from ratelimit_app.core.clients import Client, ClientId
from ratelimit_app.core.decision import Decision
from ratelimit_app.core.keys import IP, USER, Owner
from ratelimit_app.core.meters import Kind, Meter
from ratelimit_app.core.rules import Mode, Rule
from ratelimit_app.engine.journal import LOCKED_OUT, near
from ratelimit_app.history import records
from ratelimit_app.models import Record
from ratelimit_app.runtime.process import Runtime
from ratelimit_app.stores.base import Op
from ratelimit_app.stores.steps import together

_MAX_RECORDS = 2000


@dataclass
class Standing:
    """One client's counters under one rule."""

    rule: str
    client: str
    who: str
    meters: list[Meter]
    is_shared: bool = False  # Other clients use it too, so a reset leaves it alone.
    record: Record | None = None
    owner: Client | None = None
    tier: str = ""
    decision: Decision = field(default_factory=lambda: Decision([]))

    @property
    def counted_as(self) -> str:
        """The client's part of the counters' keys."""
        return (self.record and self.record.counted_as) or self.client

    @property
    def is_used(self) -> bool:
        return any(r.remaining < r.meter.capacity for r in self.decision.readings)


def of_caller(rule: Rule, caller: Caller, runtime: Runtime) -> Standing:
    charges = runtime.engine.charges(runtime.snapshot.policy.plan((rule,)), caller)
    meters = [meter for meter, _ in charges]
    client, who = caller.client(rule.key), caller.describe(rule.key)
    owner, tier = caller.owner(rule.key), caller.tier_under(rule.key)
    return Standing(rule.name, client, who, meters, owner=owner, tier=tier)


def of_record(record: Record, runtime: Runtime) -> Standing:
    rule, meters = runtime.snapshot.policy.rules.get(record.rule), records.meters_of(record)
    if meters and not meters[0].rule.source:  # The admin's rule may have changed since, or gone.
        caller = Caller(origin_of(record.address), record.user or None, tier=record.tier)
        if rule and record.owner and len(rule.key) == 1:  # So that a reset reaches the ledger.
            caller.clients[rule.key[0]] = Client(ClientId.parse(record.owner), "", record.tier)
        caller.known_clients = {rule.key: record.client} if rule else None
        meters = of_caller(rule, caller, runtime).meters if rule else []
    return Standing(record.rule, record.client, record.who, meters, record=record)


def of_subject(subject: Subject, runtime: Runtime) -> list[Standing]:
    """The counters that can be worked out from the rules, and those that records name."""
    caller, found = subject.caller(runtime), {}
    known = {part for part, value in caller.values.items() if value}
    known |= {USER} if subject.id else {IP, USER} if subject.origin.address else set()
    for rule in runtime.snapshot.policy.rules.values():
        if rule.mode is not Mode.OFF and known.issuperset(rule.key):
            standing = of_caller(rule, caller, runtime)
            found[rule.name, standing.client] = standing
        elif rule.mode is not Mode.OFF and len(rule.key) == 1:
            for client in subject.clients_under(rule.parts[0]):
                keyed = replace(caller, known_clients={rule.key: client})
                found[rule.name, client] = replace(
                    of_caller(rule, keyed, runtime), who=subject.label
                )
    for record in subject.records()[:_MAX_RECORDS]:
        earlier = found.get((record.rule, record.client))
        if record.meters and (earlier is None or (not subject.id and earlier.record is None)):
            found[record.rule, record.client] = of_record(record, runtime)
    for standing in found.values():
        standing.is_shared = _is_shared(standing, subject, runtime)
    return [standing for standing in found.values() if standing.meters]


def _is_shared(standing: Standing, subject: Subject, runtime: Runtime) -> bool:
    owner = standing.record.owner if standing.record else standing.owner and str(standing.owner.id)
    if standing.client in subject.clients or (subject.id and owner == str(subject.id)):
        return False
    rule, record = runtime.snapshot.policy.rules.get(standing.rule), standing.record
    if rule is None:
        return standing.client == EVERYONE
    if subject.origin.address and record and record.user and IP not in rule.key:
        return True  # It belongs to a user who happened to be at this address.
    return Owner.CALLER not in rule.owners


def read(standings: Iterable[Standing], runtime: Runtime) -> list[Standing]:
    """Fill in every `decision`, in one round trip. Shadow rules are shown as if enforced."""
    listed = [standing for standing in standings if standing.meters]
    looks = [
        runtime.engine.look([(_shown(meter), each.counted_as) for meter in each.meters])
        for each in listed
    ]
    for standing, decision in zip(listed, runtime.engine.drive(together(looks)), strict=True):
        standing.decision = decision
    return listed


def _shown(meter: Meter) -> Meter:
    return meter.but(rule=meter.rule.as_enforced) if meter.shadow else meter


def reset(standings: Iterable[Standing], runtime: Runtime, only_locks: bool = False) -> int:
    """Empty the counters, and return how many held anything."""
    used = [each for each in read(standings, runtime) if each.is_used]
    used = [each for each in used if each.decision.locks or not only_locks]
    # Slots stand for requests that really are in flight, so they stay.
    charges = [
        [(m, each.counted_as) for m in each.meters if m.kind is not Kind.SLOTS] for each in used
    ]
    runtime.engine.drive(together([runtime.engine.look(own, Op.RESET) for own in charges]))
    if runtime.engine.store.fault:
        raise ValueError(f"Redis is not answering: {runtime.engine.store.fault}")
    for each in used:
        lifted = Record.objects.filter(event=LOCKED_OUT, rule=each.rule, client=each.client)
        lifted.update(until=0)
    return len(used)


def still_refusing(standings: Iterable[Standing], runtime: Runtime) -> list[str]:
    """The enforced rules that go on refusing, by counters that a reset has left alone."""
    shared = read([each for each in standings if each.is_shared], runtime)
    return [each.rule for each in shared if not each.decision and not each.meters[0].shadow]


def lockouts(scope: Iterable[Record], runtime: Runtime) -> list[Standing]:
    """Of these records, those whose lock Redis still holds."""
    return [each for each in read(_distinct(scope, runtime), runtime) if each.decision.locks]


def near_limits(scope: Iterable[Record], runtime: Runtime) -> list[Standing]:
    share, found = runtime.config.alerts.quota_share, read(_distinct(scope, runtime), runtime)
    for each in found:
        each.decision.readings = near(each.decision.readings, share)
    return [each for each in found if each.decision.readings and not each.decision.locks]


def _distinct(scope: Iterable[Record], runtime: Runtime) -> list[Standing]:
    latest = {(record.rule, record.client): record for record in reversed(list(scope))}
    return [of_record(record, runtime) for record in reversed(latest.values())]
