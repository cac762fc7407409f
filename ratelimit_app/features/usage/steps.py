"""The steps that feed the ledger, and restore quotas from it. They need no Django."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from ratelimit_app.features.usage.ledger import Entry, Ledger
from ratelimit_app.features.usage.record import InLedger, UsageRecord, is_quota
from ratelimit_app.features.usage.restore import Answer, Question, Restorer
from ratelimit_app.process.base import Process
from ratelimit_app.process.feature import Batch, Feature
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.clients import UNKNOWN_DAY
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.meters import Meter, Phase
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import Charge, Op

logger = logging.getLogger("ratelimit_app")


class Metering(Feature):
    """Adds its steps to the routes that have a quota, or a unit of their own, for each client."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.ledger = Ledger(process.engine.store, on_first_entry=process.wake)
        self.restorer = Restorer(self.ledger, self._look_up, process.engine.clock.time)
        process.engine.ask_with_ledger = self.restorer.ask

    @property
    def has_more(self) -> bool:
        return self.ledger.has_more

    def attach(self, route: Route) -> None:
        rules_with_ledger = {
            rule: InLedger(name, frozenset(_calendar_counters(route, rule)))
            for rule in route.rules
            if (name := route.rulebook.naming.in_ledger(rule))
        }
        if any(_calendar_counters(route, r) for r in route.rules if r.need is Need.USER):
            route.changes.append(partial(self._for_clients, rules_with_ledger))
        if any(is_quota(m) for rule in route.rules if rule.has_tiers for m in _meters(route, rule)):
            route.changes.append(spare_quotas)
        if rules_with_ledger:
            route.after_spending.append(partial(self._open_record, rules_with_ledger))

    def take(self, is_last: bool) -> Batch:
        return self.ledger.take()

    def trim(self) -> None:
        _log_lost(self.ledger.take_excess())

    def note_flush(self, recent: Sequence[Batch]) -> None:
        """Another process may have restored a counter without our latest usage."""
        self.ledger.flushes += 1
        sent = (Entry.from_data(item) for batch in recent for item in batch.get("usage", ()))
        for entry in [*list(self.ledger.entries.values()), *sent]:
            self.ledger.mark_for_restore(entry.account.client, entry.customer.counters)

    def note_lost(self, batch: Batch) -> None:
        with suppress(ValueError, TypeError):  # What is not even an entry has no amounts to log.
            _log_lost(map(Entry.from_data, batch.get("usage", ())))

    def _look_up(self, question: Question) -> Answer | None:
        clients = {*question.months_of, *(account.client for account in question.accounts)}
        held = (account.client for account, _ in list(self.ledger.entries))
        sends_first = (
            self.ledger.resets or self.process.outbox.has_unsent or not clients.isdisjoint(held)
        )
        answer = self.process.ask(question, bool(sends_first))
        return answer and Answer(*answer)

    def _for_clients(
        self, rules_with_ledger: Mapping[Rule, InLedger], caller: Caller, charges: list[Charge]
    ) -> list[Charge]:
        """Give each calendar quota its client's billing day, and its name in the ledger."""
        changed = []
        for meter, client in charges:
            if meter.follows_calendar:
                key, kept = meter.rule.key, rules_with_ledger.get(meter.rule)
                name = kept.name if kept and caller.billed_as(key) else ""
                day = owner.billing_day if (owner := caller.owner(key)) else None
                if owner and day == UNKNOWN_DAY:  # The keeper's answer will give the month.
                    self.restorer.owners[client], day = str(owner.id), 1
                meter = meter.for_client(name, day)
            changed.append((meter, client))
        return changed

    def _open_record(
        self,
        rules_with_ledger: Mapping[Rule, InLedger],
        ticket: Ticket,
        route: Route,
        request: Incoming,
    ) -> None:
        """A caller on the allow list is not limited, but is billed."""
        if ticket.decision.allowed or ticket.op is Op.LOOK:
            if UsageRecord not in ticket.states:
                ticket.states[UsageRecord] = UsageRecord(self.ledger, route.rulebook.zone)
            ticket.states[UsageRecord].open(rules_with_ledger, ticket)


def spare_quotas(caller: Caller, charges: list[Charge]) -> list[Charge]:
    """A caller of unknown tier may have a larger plan, so its quotas count and do not refuse."""
    if not caller.is_tier_unknown:
        return charges
    return [(_spared(m) if m.rule.has_tiers and is_quota(m) else m, c) for m, c in charges]


def _spared(meter: Meter) -> Meter:
    if meter.rule.counts_only_failures:
        return meter
    # A rule in another unit than requests only tests at first. The view then charges.
    return meter.but(phase=Phase.SPEND, cost=meter.cost if meter.spends else 0)


def _meters(route: Route, rule: Rule) -> list[Meter]:
    return [m for tier in {row.tier for row in rule.limits} for m in route.meters(rule, tier)]


def _calendar_counters(route: Route, rule: Rule) -> list[str]:
    return [meter.counter for meter in _meters(route, rule) if meter.follows_calendar]


def _log_lost(entries: Iterable[Entry]) -> None:
    """The log is then the only record of this usage."""
    for entry in entries:
        if entry.used:
            account = entry.account
            words = (entry.customer.owner, entry.used, account.unit, account.rule, entry.day)
            logger.error("Not saved to the ledger: %r used %d %s of %s on %s.", *words)
