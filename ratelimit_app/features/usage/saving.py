"""Usage in a Django process: saving it, answering questions from the ledger, and its upkeep."""

from collections.abc import Callable, Mapping
from typing import Any

from ratelimit_app.features.usage import (
    balances,
    billing_months,
    milestones,
    reading,
    stored_ledger,
    unknowns,
)
from ratelimit_app.features.usage.billing_months import anchor_after
from ratelimit_app.features.usage.carry_over import CarryOver
from ratelimit_app.features.usage.ledger import Account, LedgerEntry
from ratelimit_app.features.usage.restore import LedgerAnswer, LedgerQuestion, counters_of
from ratelimit_app.features.usage.sources import Unsettled
from ratelimit_app.features.usage.steps import Metering
from ratelimit_app.process import saving
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.route import Route
from ratelimit_app.rules.rulebook import Rulebook


class SavedUsage(SiteFeature, Metering):
    """What the keeper does for the ledger."""

    def __init__(self, process: Runtime) -> None:
        super().__init__(process)
        process.answer_questions = self._answer
        self._carry_over = CarryOver(process)
        self._has_milestones = False  # Some have been saved, and wait to be announced.

    @property
    def has_unsaved(self) -> bool:
        return bool(self.ledger)

    def follow(self, rulebook: Rulebook) -> None:
        self._carry_over.follow(rulebook)
        super().follow(rulebook)

    def attach(self, route: Route) -> None:
        self._carry_over.attach(route)
        super().attach(route)

    def savers(self) -> Mapping[str, Callable[[list[Any]], None]]:
        return {
            "resets": stored_ledger.forgive,
            "usage": self._save_usage,
            "unsettled": self._settle,
            "marks": stored_ledger.keep_marks,
            "milestones": self._save_milestones,
        }

    def after_saving(self) -> None:
        self.restorer.follow_ledger(lambda question: self._answer([question], is_whole=False)[0])
        # Only now, so that whoever restores a marked counter finds its usage in the ledger.
        stored_ledger.send_marks(self.process.engine.store)

    def watch(self) -> None:
        if self._has_milestones:
            self.check()

    def check(self) -> None:
        """Announce milestones, including any that another process saved just before it ended."""
        self._has_milestones = False
        if milestones.announce(self.process.kinds):
            self._has_milestones = True

    def tidy(self) -> None:
        stored_ledger.prune(self.process.config.usage_days, reading.today(self.process))

    def forget(self) -> None:
        self.ledger.forget()
        self.restorer.forget()

    def _save_usage(self, items: list[Any]) -> None:
        entries = [LedgerEntry.from_data(item) for item in items]
        unknowns.fill_in(entries, self.process)
        saving.put_aside("unsettled", stored_ledger.add(entries))
        self._recheck_counters(entries)

    def _settle(self, items: list[Any]) -> None:
        unsettled = [Unsettled.from_data(item) for item in items]
        self._recheck_counters(unknowns.settle(unsettled, self.process))

    def _recheck_counters(self, saved: list[LedgerEntry]) -> None:
        """A counter cannot tell when an earlier day's usage, or a refund, changes a balance."""
        today = reading.today(self.process)
        rulebook = self.process.rulebook
        moved = {e.account for e in saved if e.needs_recheck or (e.granted and e.day < today)}
        for client, name, _ in moved:
            for rule in rulebook.rules.values():
                if rulebook.naming.in_ledger(rule) == name:
                    stored_ledger.keep_marks(counters_of(client, rule, rulebook.naming))

    def _save_milestones(self, items: list[Any]) -> None:
        milestones.save(items)
        self._has_milestones = True

    def _answer(self, items: list[Any], is_whole: bool) -> list[LedgerAnswer]:
        questions = [
            LedgerQuestion([Account(*a) for a in accounts], *rest) for accounts, *rest in items
        ]
        together = LedgerQuestion.joined(questions)
        today = reading.today(self.process)
        counted = stored_ledger.counted(together)
        found = balances.of_question(together, today)
        last = billing_months.last_months(set(together.months_of))
        anchors = unknowns.anchors(
            {owner for q in questions for owner in q.months_of.values() if owner}, self.process
        )
        for row in billing_months.assumed(last, today):
            last.pop(row.client, None)
        months = {c: (start.toordinal(), end.toordinal()) for c, (start, end) in last.items()}
        return [
            LedgerAnswer(
                [counted.get(account, []) for account in question.accounts],
                {client: months[client] for client in question.months_of if client in months},
                {
                    client: (anchors.get(owner) or anchor_after(last.get(client))).toordinal()
                    for client, owner in question.months_of.items()
                    if owner
                }
                | {account.name: found.get(account) for account in question.accounts},
                is_whole,
            )
            for question in questions
        ]
