"""What clients have used, until it goes into a batch for the ledger in the database."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from itertools import islice
from typing import Any, NamedTuple

from ratelimit_app.process.feature import Batch
from ratelimit_app.stores.base import Key, Store
from ratelimit_app.stores.cache import Cache

MAX_ENTRIES = 100_000  # While no batch can be made.
ENTRIES_A_BATCH = 5000
_MAX_REMEMBERED = 50_000


class Account(NamedTuple):
    """One client's use of one rule."""

    client: str  # As in counters' keys.
    rule: str  # The rule's name in the ledger.
    unit: str


class Customer(NamedTuple):
    """Who the client is, and on what plan."""

    owner: str  # The client's id.
    tier: str
    billing_day: int | None
    # The amount and the days of the longest limit; 0 days is a month.
    quota: tuple[int, int] | None
    counters: frozenset[str]  # Those that the ledger can restore.


@dataclass(slots=True)
class Entry:
    """A change to one account on one day."""

    account: Account
    day: date
    customer: Customer
    used: int = 0  # What is billed. It includes estimates that may yet be refunded.
    # A restored counter includes only settled costs. An estimate may already have been refunded.
    counted: int = 0
    counted_since: float = field(default_factory=time.time)

    def as_data(self) -> list[Any]:
        *about, counters = self.customer
        amounts = (self.used, self.counted, self.counted_since)
        return [self.account, self.day.toordinal(), about, sorted(counters), *amounts]

    @classmethod
    def from_data(cls, data: list[Any]) -> "Entry":
        account, day, (owner, tier, billing_day, quota), counters, *amounts = data
        customer = Customer(owner, tier, billing_day, quota, frozenset(counters))
        return cls(Account(*account), date.fromordinal(day), customer, *amounts)


class Milestone(NamedTuple):
    """A client has used a share of a quota."""

    key: str  # The same for all workers, throughout the quota's period.
    owner: str
    rule: str
    unit: str
    share: float
    limit: int
    renews_at: float | None
    expires_at: float


class Ledger:
    """This process's part of the ledger, since its last batch."""

    def __init__(self, store: Store, on_first_entry: Callable[[], None]) -> None:
        self.entries: dict[tuple[Account, date], Entry] = {}
        self.resets: dict[Account, float] = {}
        self.needs_restore: set[Key] = set()  # Counters in Redis that lack some of the usage.
        self.has_more = False  # The last batch could not take all.
        self.flushes = 0  # How often Redis has been seen to lose all of its data.
        self._milestones: list[Milestone] = []
        self._store = store
        self._on_first_entry = on_first_entry  # Of each batch.
        self._passed: Cache[str, bool] = Cache(_MAX_REMEMBERED)
        # Reentrant, because the garbage collector may close a stream, which then settles.
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self.entries or self.resets or self.needs_restore or self._milestones)

    @property
    def redis_generation(self) -> int | None:
        """Changes whenever Redis may have lost or missed spends. None during an outage."""
        return None if self._store.fault else self._store.outages + self.flushes

    def add(self, account: Account, day: date, customer: Customer, used: int, counted: int) -> None:
        with self._lock:
            is_first = not self.entries
            if (entry := self.entries.get((account, day))) is None:
                entry = self.entries[account, day] = Entry(account, day, customer)
            entry.customer = customer
            entry.used += used
            entry.counted += counted
        if is_first:
            self._on_first_entry()

    def mark_for_restore(self, client: str, counters: frozenset[str]) -> None:
        with self._lock:
            self.needs_restore.update((client, counter) for counter in counters)

    def reset(self, account: Account) -> None:
        """What the client has used so far stays billed, and is never restored to a counter."""
        with self._lock:
            self.resets[account] = now = time.time()
            for entry in list(self.entries.values()):
                if entry.account == account:
                    entry.counted, entry.counted_since = 0, now

    def has_passed(self, key: str) -> bool:
        return key in self._passed

    def note(self, milestone: Milestone) -> None:
        with self._lock:
            self._passed[milestone.key] = True
            self._milestones.append(milestone)

    def take(self) -> Batch:
        with self._lock:
            entries, resets, self.resets = self._take_entries(ENTRIES_A_BATCH), self.resets, {}
            batch: Batch = {"resets": list(resets.items())}
            self.has_more = bool(self.entries)
            if not self.has_more:  # Whoever restores a marked counter must find its usage saved.
                batch["marks"], self.needs_restore = list(self.needs_restore), set()
                batch["milestones"], self._milestones = self._milestones, []
        return batch | {"usage": [entry.as_data() for entry in entries]}

    def take_excess(self) -> list[Entry]:
        """The oldest entries, where there are too many."""
        with self._lock:
            excess = self._take_entries(max(0, len(self.entries) - MAX_ENTRIES))
            for entry in excess:
                self.needs_restore -= {(entry.account.client, c) for c in entry.customer.counters}
            del self._milestones[:-MAX_ENTRIES]
        return excess

    def forget(self) -> None:
        self.entries, self.resets, self.needs_restore, self._milestones = {}, {}, set(), []
        self._passed.clear()

    def _take_entries(self, most: int) -> list[Entry]:
        return [self.entries.pop(key) for key in list(islice(self.entries, most))]
