"""What clients have used, until a background job saves it to the ledger in the database."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from ratelimit_app.stores.base import Key, Store
from ratelimit_app.stores.cache import Cache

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

    customer: Customer
    used: int = 0  # What is billed. It includes estimates that may yet be refunded.
    # A restored counter includes only settled costs. An estimate may already have been refunded.
    counted: int = 0
    counted_since: float = field(default_factory=time.time)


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


@dataclass
class UsageBatch:
    """All that is to be saved in one transaction."""

    entries: dict[tuple[Account, date], Entry] = field(default_factory=dict)
    resets: dict[Account, float] = field(default_factory=dict)
    needs_restore: set[Key] = field(default_factory=set)  # Counters in Redis that lack some of it.
    milestones: list[Milestone] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.entries or self.resets or self.needs_restore or self.milestones)


class Ledger:
    """This process's unsaved part of the ledger."""

    def __init__(self, store: Store, on_first_entry: Callable[[], None]) -> None:
        self.unsaved = UsageBatch()
        self.flushes = 0  # How often Redis has been seen to lose all of its data.
        self._store = store
        self._on_first_entry = on_first_entry  # Of each batch.
        self._passed: Cache[str, bool] = Cache(_MAX_REMEMBERED)
        # Reentrant, because the garbage collector may close a stream, which then settles.
        self._lock = threading.RLock()

    @property
    def redis_generation(self) -> int | None:
        """Changes whenever Redis may have lost or missed spends. None during an outage."""
        return None if self._store.fault else self._store.outages + self.flushes

    def add(self, account: Account, day: date, customer: Customer, used: int, counted: int) -> None:
        with self._lock:
            if (entry := self.unsaved.entries.get((account, day))) is None:
                if not self.unsaved.entries:
                    self._on_first_entry()
                entry = self.unsaved.entries[account, day] = Entry(customer)
            entry.customer = customer
            entry.used += used
            entry.counted += counted

    def mark_for_restore(self, client: str, counters: frozenset[str]) -> None:
        with self._lock:
            self.unsaved.needs_restore.update((client, counter) for counter in counters)

    def reset(self, account: Account) -> None:
        """What the client has used so far stays billed, and is never restored to a counter."""
        with self._lock:
            self.unsaved.resets[account] = now = time.time()
            for (its_account, _), entry in self.unsaved.entries.items():
                if its_account == account:
                    entry.counted, entry.counted_since = 0, now

    def has_passed(self, key: str) -> bool:
        return key in self._passed

    def note(self, milestone: Milestone) -> None:
        with self._lock:
            self._passed[milestone.key] = True
            self.unsaved.milestones.append(milestone)

    def take(self) -> UsageBatch:
        with self._lock:
            batch, self.unsaved = self.unsaved, UsageBatch()
        return batch

    def forget(self) -> None:
        self.unsaved = UsageBatch()
        self._passed.clear()
