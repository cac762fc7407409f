"""Finds a client's counters, and reads how much of each is used right now."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from django.db.models import QuerySet
from django.utils.translation import gettext as _

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.history import records
from ratelimit_app.features.history.journal import near
from ratelimit_app.features.history.models import Record
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.features.usage.statements import Statement
from ratelimit_app.models.database import primary
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.blocks import BLOCKED, LOCKED_OUT
from ratelimit_app.request.caller import EVERYONE, Caller
from ratelimit_app.request.clients import Client, ClientId
from ratelimit_app.request.decision import Decision
from ratelimit_app.rules.keys import BY_ADDRESS, GLOBAL, ROUTE, USER, Owner
from ratelimit_app.rules.meters import Meter, MeterKind
from ratelimit_app.rules.rule import Mode, Rule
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
    is_anothers: bool = False  # It belongs to another client, who was seen at this address.
    is_waived: bool = False  # The client is on the allow list, so the counter does not hold it.
    record: Record | None = None
    owner: Client | None = None
    asked: int = 0  # If a call of this cost is still being refused, the meters test for it.
    never_fits: bool = False  # A refused call has cost more than the limit admits at once.
    decision: Decision = field(default_factory=lambda: Decision([]))

    @property
    def counted_as(self) -> str:
        """The client's part of the counters' keys."""
        return (self.record and self.record.counted_as) or self.client

    @property
    def is_locked(self) -> bool:
        """Whether a lockout is in force. `decision` also has one that a request would start."""
        return any(not lock.starts_lock for lock in self.decision.locks)

    @property
    def statements(self) -> list[Statement]:
        return [Statement(reading, self.decision.now) for reading in self.decision.readings]

    @property
    def is_shadow(self) -> bool:
        return any(meter.shadow for meter in self.meters)

    @property
    def refuses(self) -> bool:
        return not (self.decision or self.is_shadow or self.is_waived)

    @property
    def is_used(self) -> bool:
        return any(r.remaining < r.meter.capacity for r in self.decision.readings)


def of_caller(rule: Rule, caller: Caller, runtime: Runtime) -> Standing:
    charges = runtime.engine.routes.of((rule,), is_request=False).charges(caller)
    meters = [meter for meter, _ in charges]
    who = caller.describe(rule.key)
    return Standing(rule.name, caller.client(rule.key), who, meters, owner=caller.owner(rule.key))


def of_record(record: Record, runtime: Runtime) -> Standing:
    rule = runtime.rulebook.rules.get(record.rule)
    meters = records.meters_of(record)
    if meters and not meters[0].rule.source:  # A stored rule may have changed since, or gone.
        meters = []
        if rule and rule.mode is not Mode.OFF:
            tier = record.rule_tier or record.tier
            caller = Caller(origin_of(record.address), record.user or None, tier=tier)
            caller.known_clients = {rule.key: record.client}
            if record.owner and len(rule.key) == 1:  # So that a reset reaches the ledger.
                caller.clients[rule.key[0]] = Client(ClientId.parse(record.owner), "", tier)
            meters = of_caller(rule, caller, runtime).meters
    is_browser = rule and rule.known_browsers and record.counted_as
    who = _("%s, in a known browser") % record.who if is_browser else record.who
    return Standing(record.rule, record.client, who, meters, record=record)


def of_subject(subject: Subject, runtime: Runtime) -> list[Standing]:
    """The subject's counters: those that follow from the rules, and those that records name."""
    caller = subject.caller(runtime)
    known = {part for part, value in caller.values.items() if value}
    if subject.id:
        known.add(USER)
    elif subject.origin.address:
        known |= {*BY_ADDRESS, USER}
    found = {}
    for rule in runtime.rulebook.rules.values():
        if rule.mode is not Mode.OFF and known.issuperset(rule.key):
            standing = of_caller(rule, caller, runtime)
            found[rule.name, standing.client] = standing
        elif rule.mode is not Mode.OFF and len(rule.key) == 1:
            for client in subject.clients_under(rule.parts[0]):
                keyed = replace(caller, known_clients={rule.key: client})
                found[rule.name, client] = of_caller(rule, keyed, runtime)
                found[rule.name, client].who = subject.label
    own_id = caller.user if subject.id else None
    # A record in which the subject was verified says more than one that only has its name.
    for record in sorted(records.about(subject)[:_MAX_RECORDS], key=lambda r: r.user != own_id):
        # A known browser has its account's name, and another counter.
        earlier = found.get(key := (record.rule, record.client + record.counted_as))
        if record.meters and (earlier is None or (not subject.id and earlier.record is None)):
            found[key] = of_record(record, runtime)
    is_allowed = verdict_on(caller, runtime) is ListAction.ALLOW
    for standing in found.values():
        stored = runtime.rulebook.rules.get(standing.rule)
        standing.is_shared = not _is_own(standing, stored, subject)
        standing.is_anothers = standing.is_shared and _is_anothers(stored, subject)
        acts_first = stored and subject.id and stored.acts_before_authentication
        still_applies = acts_first or (stored and stored.protects_account)
        standing.is_waived = is_allowed and not still_applies and not standing.is_anothers
    return with_last_costs([standing for standing in found.values() if standing.meters])


def with_last_costs(standings: list[Standing]) -> list[Standing]:
    """Make the meters test for the cost of the last refused call, which may exceed what is left."""
    refusals = Record.objects.using(primary()).filter(
        event=BLOCKED, asked__gt=1, until__gt=time.time(), client__in={s.client for s in standings}
    )
    rows = refusals.order_by("-at").values_list("rule", "client", "asked")[:_MAX_RECORDS]
    costs = {(rule, client): asked for rule, client, asked in reversed(rows)}
    for each in standings:
        rates = [m for m in each.meters if m.kind not in (MeterKind.LOCK, MeterKind.SLOTS)]
        asked = costs.get((each.rule, each.client), 0)
        # Only the store knows how much a quota with grants admits.
        fixed = (meter for meter in rates if not (meter.admits_overage or meter.takes_grants))
        each.never_fits = any(asked > meter.largest_cost for meter in fixed)
        if not each.never_fits and any(meter.cost < asked for meter in rates):
            each.asked = asked
            each.meters = [m.but(cost=asked) if m in rates else m for m in each.meters]
    return standings


def verdict_on(caller: Caller, runtime: Runtime) -> ListAction | None:
    """What the allow and deny lists say of the caller. A denial wins."""
    listed = runtime.feature(Lists).access
    now = runtime.engine.clock.time()
    verdicts = {
        listed.of_clients(caller.listed_as(), now),
        listed.of_address(caller.origin.address, now),
    }
    return ListAction.DENY if ListAction.DENY in verdicts else next(filter(None, verdicts), None)


def _is_own(standing: Standing, rule: Rule | None, subject: Subject) -> bool:
    """Whether the counter is the subject's alone, so that a reset frees nobody else."""
    record = standing.record
    owner = record.owner if record else standing.owner and str(standing.owner.id)
    if standing.client in subject.clients or (subject.id and owner == str(subject.id)):
        return True
    if subject.origin.address:  # Not the counter of a user who happened to be at this address.
        if rule is None:
            return standing.client != EVERYONE
        is_by_address = not BY_ADDRESS.isdisjoint(rule.key)
        return Owner.CALLER in rule.owners and (is_by_address or not (record and record.user))
    # A counter of an address alone is never a customer's, though they have been refused under it.
    if rule is None:
        return bool(record and record.username and record.username in record.who)
    if any(part.names_account for part in rule.parts):
        return Owner.CALLER in rule.owners
    return USER in rule.key and record is None


def _is_anothers(rule: Rule | None, subject: Subject) -> bool:
    """Whether a counter on an address's page is that of a user, account or key seen there."""
    is_common = rule is None or set(rule.key) <= {GLOBAL, ROUTE}
    return bool(subject.origin.address) and not is_common


def read(standings: Iterable[Standing], runtime: Runtime, op: Op = Op.FORESEE) -> list[Standing]:
    """Fill in every `decision`, in one round trip. Shadow rules are shown as if enforced."""
    listed = [standing for standing in standings if standing.meters]
    looks = [
        runtime.engine.look([(_shown(meter), each.counted_as) for meter in each.meters], op)
        for each in listed
    ]
    for standing, decision in zip(listed, runtime.engine.drive(together(looks)), strict=True):
        standing.decision = decision
    return listed


def _shown(meter: Meter) -> Meter:
    return meter.but(rule=meter.rule.as_enforced) if meter.shadow else meter


def locked_out(**only: str) -> QuerySet[Record]:
    """The records of lockouts that may still last."""
    return Record.objects.filter(event=LOCKED_OUT, until__gt=time.time(), **only)


def still_refusing(standings: Iterable[Standing], runtime: Runtime) -> list[Standing]:
    """The enforced counters that a reset has left alone, and that go on refusing the subject."""
    shared = [s for s in standings if s.is_shared and not s.is_anothers]
    return [each for each in read(shared, runtime) if each.refuses]


def lockouts(scope: Iterable[Record], runtime: Runtime) -> list[Standing]:
    """The standings of these records' clients that are still refused, by a lock or a limit."""
    return [each for each in read(_distinct(scope, runtime), runtime) if each.refuses]


def near_limits(scope: Iterable[Record], runtime: Runtime) -> list[Standing]:
    """The standings of these records' clients, with only the limits that are nearly used up."""
    found = read(_distinct(scope, runtime), runtime)
    for each in found:
        each.decision.readings = near(each.decision.readings, runtime.config.alerts.quota_share)
    return [each for each in found if each.decision.readings and not each.is_locked]


def _distinct(scope: Iterable[Record], runtime: Runtime) -> list[Standing]:
    latest = {(record.rule, record.client): record for record in reversed(list(scope))}
    return [of_record(record, runtime) for record in reversed(latest.values())]
