"""Usage in a Django process: the steps that feed the ledger, and its upkeep."""

import time
from collections.abc import Mapping
from functools import partial

from ratelimit_app.features.usage import milestones, stored_ledger
from ratelimit_app.features.usage.bookkeeper import PAUSE_SECONDS, Bookkeeper
from ratelimit_app.features.usage.carry_over import CarryOver
from ratelimit_app.features.usage.record import InLedger, UsageRecord
from ratelimit_app.models.database import uncounted
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.incoming import Incoming
from ratelimit_app.request.route import Route
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.calendar import day_of
from ratelimit_app.rules.keys import Need
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.base import Charge, Op


class SavedUsage(SiteFeature):
    """Adds its steps to the routes that have a quota, or a unit of their own, for each client."""

    def __init__(self, process: Runtime) -> None:
        super().__init__(process)
        job = partial(process.database_job, "ledger", pause=PAUSE_SECONDS)
        self.bookkeeper = Bookkeeper(process.engine, job, process.in_tests)
        process.engine.ask_with_ledger = self.bookkeeper.restorer.ask
        self._carry_over = CarryOver(process)

    def follow(self, rulebook: Rulebook) -> None:
        self._carry_over.follow(rulebook)

    def attach(self, route: Route) -> None:
        self._carry_over.attach(route)
        rules_with_ledger = {
            rule: InLedger(name, frozenset(_calendar_counters(route, rule)))
            for rule in route.rules
            if (name := route.rulebook.naming.in_ledger(rule))
        }
        if any(_calendar_counters(route, r) for r in route.rules if r.need is Need.USER):
            route.changes.append(partial(_for_clients, rules_with_ledger))
        if rules_with_ledger:
            route.after_spending.append(partial(self._open_record, rules_with_ledger))

    @property
    def has_unsaved(self) -> bool:
        return self.bookkeeper.has_unsaved

    def flush(self, timeout: float) -> bool:
        tests = self.process.tests
        if tests and tests.forbids_database:
            self.forget()
        if not self.has_unsaved:
            return True
        has_saved = self.bookkeeper.save_now(timeout)
        if has_saved and tests:
            with uncounted():
                self.watch()
        return has_saved

    def watch(self) -> None:
        if self.bookkeeper.has_milestones:
            self._announce_milestones()

    def tidy(self) -> None:
        self._announce_milestones()  # Also those that a process has saved and then ended.
        today = day_of(time.time(), self.process.rulebook.zone)
        stored_ledger.prune(self.process.config.usage_days, today)

    def forget(self) -> None:
        self.bookkeeper.forget()

    def close(self) -> None:
        if not self.process.in_tests:
            self.bookkeeper.log_unsaved()

    def _announce_milestones(self) -> None:
        self.bookkeeper.has_milestones = False
        if milestones.announce(self.process.kinds):
            self.bookkeeper.has_milestones = True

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
                ticket.states[UsageRecord] = UsageRecord(
                    self.bookkeeper.ledger, route.rulebook.zone
                )
            ticket.states[UsageRecord].open(rules_with_ledger, ticket)


def _calendar_counters(route: Route, rule: Rule) -> list[str]:
    meters = (m for tier in {row.tier for row in rule.limits} for m in route.meters(rule, tier))
    return [meter.counter for meter in meters if meter.follows_calendar]


def _for_clients(
    rules_with_ledger: Mapping[Rule, InLedger], caller: Caller, charges: list[Charge]
) -> list[Charge]:
    """Give each calendar quota its client's billing day, and its name in the ledger."""
    changed = []
    for meter, client in charges:
        if meter.follows_calendar:
            key, kept = meter.rule.key, rules_with_ledger.get(meter.rule)
            name = kept.name if kept and caller.billed_as(key) else ""
            owner = caller.owner(key)
            meter = meter.for_client(name, owner.billing_day if owner else None)
        changed.append((meter, client))
    return changed
