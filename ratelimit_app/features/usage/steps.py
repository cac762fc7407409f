"""The steps that feed the ledger, and restore quotas from it. They need no Django."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

from ratelimit_app.features.usage.ledger import Ledger, LedgerEntry
from ratelimit_app.features.usage.record import InLedger, UsageRecorder, is_quota, quota_of
from ratelimit_app.features.usage.restore import LedgerAnswer, LedgerQuestion, Restorer
from ratelimit_app.process.base import Process
from ratelimit_app.process.exchange import Exchange
from ratelimit_app.process.feature import Batch, Feature
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.calendar import UNKNOWN_ANCHOR
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.meters import Meter, Phase
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.text import digest
from ratelimit_app.stores.base import Charge, Op

logger = logging.getLogger("ratelimit_app")


class Metering(Feature):
    """Adds its steps to the routes that have a quota, or a unit of their own, for each client."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.ledger = Ledger(process.engine.store, on_first_entry=process.wake)
        self.restorer = Restorer(
            self.ledger, process.engine.store, self._look_up, process.engine.clock.time
        )
        self._quotas = ""  # A digest of the ledger's counters.
        self._has_asked_redis = False
        self._has_told_redis = False  # Of the present `_quotas`.
        process.engine.ask_with_ledger = self.restorer.ask

    @property
    def has_more(self) -> bool:
        return self.ledger.has_more

    def follow(self, rulebook: Rulebook) -> None:
        naming = rulebook.naming
        kept = (rule for rule in rulebook.rules.values() if naming.in_ledger(rule))
        quotas = digest(str(sorted({naming.counter(r, row) for r in kept for row in r.limits})))
        if quotas != self._quotas:  # A counter that comes back has missed what was used meanwhile.
            self._quotas = quotas
            self._has_told_redis = False
            self.restorer.trusted_since = time.monotonic()

    def checked_in(self, exchange: Exchange, is_back: bool) -> None:
        """Ask Redis since when checks hold. It also knows of changes before this process began."""
        if self.process.publication and (is_back or not self._has_told_redis):
            # A service sees only some of the rules.
            quotas = self._quotas if self.process.has_django else ""
            unchanged, intact = exchange.seconds_unchanged(quotas)
            since = time.monotonic() - unchanged
            self.restorer.restarted_at = time.monotonic() - intact
            if since > self.restorer.trusted_since or not self._has_asked_redis:
                self.restorer.trusted_since = since
            self._has_asked_redis = True
            self._has_told_redis = True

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

    def log_lost(self, batch: Batch) -> None:
        with suppress(ValueError, TypeError):  # What is not even an entry has no amounts to log.
            _log_lost(map(LedgerEntry.from_data, batch.get("usage", ())))

    def _look_up(self, question: LedgerQuestion) -> LedgerAnswer | None:
        clients = {*question.months_of, *(account.client for account in question.accounts)}
        held = (entry.account.client for entry in list(self.ledger.entries.values()))
        sends_first = (
            self.ledger.resets or self.process.outbox.has_unsent or not clients.isdisjoint(held)
        )
        answer = self.process.ask(question, bool(sends_first))
        return answer and LedgerAnswer(*answer)

    def _for_clients(
        self, rules_with_ledger: Mapping[Rule, InLedger], caller: Caller, charges: list[Charge]
    ) -> list[Charge]:
        """Give each calendar quota its client's anchor, and its name in the ledger."""
        changed = []
        for meter, client in charges:
            if meter.follows_calendar:
                key = meter.rule.key
                kept = rules_with_ledger.get(meter.rule)
                name = kept.name if kept and caller.billed_as(key) else ""
                anchor = owner.anchor if (owner := caller.owner(key)) else None
                if owner and anchor == UNKNOWN_ANCHOR:
                    self.restorer.owners[client] = str(owner.id)
                takes_grants = bool(name) and meter is quota_of(
                    m for m, _ in charges if m.rule is meter.rule
                )
                meter = meter.for_client(name, anchor, takes_grants)
            changed.append((meter, client))
        return changed

    def _open_record(
        self,
        rules_with_ledger: Mapping[Rule, InLedger],
        ticket: Ticket,
        route: Route,
        request: Incoming,
    ) -> None:
        """Start billing the request. A caller on the allow list is billed too."""
        is_known = ticket.caller.user is not None or ticket.caller.clients
        if is_known and (ticket.decision.allowed or ticket.op is Op.LOOK):
            if UsageRecorder not in ticket.states:
                ticket.states[UsageRecorder] = UsageRecorder(self.ledger, route.rulebook.zone)
            ticket.states[UsageRecorder].open(rules_with_ledger, ticket, route)


def spare_quotas(caller: Caller, charges: list[Charge]) -> list[Charge]:
    """Let quotas count but not refuse if the tier is unknown, since its plan may be larger."""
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


def _log_lost(entries: Iterable[LedgerEntry]) -> None:
    """Log usage that will never be saved. The log is then its only record."""
    for entry in entries:
        if entry.used:
            account = entry.account
            words = (entry.customer.owner, entry.used, account.unit, account.rule, entry.day)
            logger.error("Not saved to the ledger: %r used %d %s of %s on %s.", *words)
