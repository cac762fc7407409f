"""Usage in a Django process: saving it, answering questions from the ledger, and its upkeep."""

from collections.abc import Callable, Collection, Mapping
from datetime import date
from typing import Any

from django.utils import timezone

from ratelimit_app.callers import hooks
from ratelimit_app.features.usage import billing_months, milestones, stored_ledger
from ratelimit_app.features.usage.carry_over import CarryOver
from ratelimit_app.features.usage.ledger import Account, Entry
from ratelimit_app.features.usage.restore import Answer, Question
from ratelimit_app.features.usage.steps import Metering
from ratelimit_app.models.database import as_the_sites
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.clients import ClientId
from ratelimit_app.request.route import Route
from ratelimit_app.rules.calendar import THE_FIRST, UNKNOWN_ANCHOR, day_of
from ratelimit_app.rules.meters import Meter
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.base import Call, Op
from ratelimit_app.stores.failover import PROBE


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
            "marks": stored_ledger.keep_marks,
            "milestones": self._save_milestones,
        }

    def after_saving(self) -> None:
        store = self.process.engine.store
        self.restorer.follow_ledger(lambda question: self._answer([question], is_whole=False)[0])
        # Only now, so that whoever restores a marked counter finds its usage in the ledger.
        while not store.fault and (marked := stored_ledger.marks()):
            store.run([Call(Op.MARK, [(_meter(m.counter), m.client)]) for m in marked])
            if not store.fault:
                stored_ledger.drop_marks([each.pk for each in marked])

    def watch(self) -> None:
        if self._has_milestones:
            self.check()

    def check(self) -> None:
        """It also announces the milestones that a process has saved just before it ended."""
        self._has_milestones = False
        if milestones.announce(self.process.kinds):
            self._has_milestones = True

    def tidy(self) -> None:
        stored_ledger.prune(self.process.config.usage_days, self._today())

    def forget(self) -> None:
        self.ledger.forget()
        self.restorer.forget()

    def _save_usage(self, items: list[Any]) -> None:
        entries = [Entry.from_data(item) for item in items]
        unknown = [
            entry for entry in entries if entry.customer.anchor == UNKNOWN_ANCHOR.toordinal()
        ]
        anchors = self._anchors({entry.customer.owner for entry in unknown})
        for entry in unknown:
            entry.customer = entry.customer._replace(anchor=anchors[entry.customer.owner])
        stored_ledger.add(entries)

    def _save_milestones(self, items: list[Any]) -> None:
        stored_ledger.keep_milestones(items)
        self._has_milestones = True

    def _answer(self, items: list[Any], is_whole: bool) -> list[Answer]:
        questions = [Question([Account(*a) for a in accounts], *rest) for accounts, *rest in items]
        counted = stored_ledger.counted(questions)
        last = billing_months.last_months({client for q in questions for client in q.months_of})
        months = {c: (start.toordinal(), end.toordinal()) for c, (start, end) in last.items()}
        anchors = self._anchors(
            {owner for q in questions for owner in q.months_of.values() if owner}
        )
        return [
            Answer(
                [counted.get(account, []) for account in question.accounts],
                {client: months[client] for client in question.months_of if client in months},
                {client: anchors[owner] for client, owner in question.months_of.items() if owner},
                is_whole,
            )
            for question in questions
        ]

    def _anchors(self, owners: Collection[str]) -> dict[str, int]:
        """For the clients of services, by id. They are ordinals."""
        kinds, anchors = self.process.kinds, dict.fromkeys(owners, THE_FIRST)
        for client, row in kinds.fetch_all(map(ClientId.parse, owners)).items():
            anchor = hooks.anchor_from(kinds.by_name[client.kind], as_the_sites(row))
            anchors[str(client)] = anchor or THE_FIRST
        return {owner: anchor.toordinal() for owner, anchor in anchors.items()}

    def _today(self) -> date:
        return day_of(self.process.engine.clock.time(), timezone.get_default_timezone())


def _meter(counter: str) -> Meter:
    """To mark a counter for a restore, only its name matters."""
    return PROBE.but(counter=counter)
