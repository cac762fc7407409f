"""What clients have used, until it goes into a batch for the ledger in the database."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID

from ratelimit_app.process.feature import Batch
from ratelimit_app.request.clients import MAX_CLIENT_ID
from ratelimit_app.rules.calendar import THE_FIRST, UNKNOWN_ANCHOR
from ratelimit_app.rules.rule import AUTHENTICATED
from ratelimit_app.rules.text import digest, printable
from ratelimit_app.stores.base import Key, Store
from ratelimit_app.stores.cache import Cache

MAX_ENTRIES = 100_000  # While no batch can be made.
ENTRIES_A_BATCH = 5000
SHORTEST_MONTH = 28  # Days.
_MAX_REMEMBERED = 50_000

Id = str | int | UUID | None  # What a site calls a grant or a settlement, so that it counts once.
Quota = tuple[int, int]  # A limit's amount, and its length in days. 0 days stands for a month.
Window = tuple[int, int, int]  # A quota's amount, its window's first day, and the next window's.


class Account(NamedTuple):
    """One client's use of one rule."""

    client: str  # As in counters' keys.
    rule: str  # The rule's name in the ledger.
    unit: str

    @property
    def name(self) -> str:
        return " ".join(self)


class Customer(NamedTuple):
    """Who the client is, and on what plan. Days are ordinals, since it travels as JSON."""

    owner: str  # The client's id.
    tier: str = ""
    anchor: int = THE_FIRST.toordinal()
    quota: Quota | None = None  # The longest limit.
    overage: Window | None = None  # Of the quota that admits overage.
    window: Window | None = None  # Of the quota that takes grants.
    # If the tier could not be looked up: each tier, with its `quota`, `overage` and `window`.
    plans: tuple[tuple[str, Any, Any, Any], ...] = ()
    key: str = ""  # With `plans`: the rule's key, which decides whose code names the tier.

    @property
    def has_anchor(self) -> bool:
        return self.anchor != UNKNOWN_ANCHOR.toordinal()

    @property
    def stored_owner(self) -> str:
        return printable(self.owner, MAX_CLIENT_ID)

    def on_tier(self, tier: str) -> "Customer":
        """For a customer of unknown tier: the same customer, on this tier's plan."""
        plans = {name: terms for name, *terms in self.plans}
        return Customer(self.owner, tier, self.anchor, *(plans.get(tier) or plans[AUTHENTICATED]))

    @classmethod
    def from_data(cls, data: Sequence[Any], day: int) -> "Customer":
        customer = cls(*data)
        if len(data) == len(cls._fields) or not customer.quota:
            return customer
        # A batch from release 0.3 has no `window`, so it is taken to be the longest limit's.
        amount, days = customer.quota
        first = day - (day - 1) % days if days else day
        # The keeper puts the exact days into a month's window.
        return customer._replace(window=(amount, first, first + (days or SHORTEST_MONTH)))


@dataclass(slots=True)
class LedgerEntry:
    """A change to one account on one day. An estimate counts at once, and may be refunded."""

    account: Account
    day: date
    customer: Customer
    used: int = 0  # What is billed.
    counted: int = 0  # What a counter is restored to.
    counted_since: float = field(default_factory=time.time)  # A later reset cancels `counted`.
    once: str = ""  # Of all the entries with this key, only the first is saved.
    # The keeper works these out: the parts that were past the quota, and that grants have paid.
    overage: int = 0
    granted: int = 0
    needs_recheck: bool = False  # It has changed the client's limit, and the counter cannot tell.

    def as_data(self) -> list[Any]:
        amounts = (self.used, self.counted, self.counted_since, self.once)
        return [self.account, self.day.toordinal(), self.customer, *amounts]

    @classmethod
    def from_data(cls, data: list[Any]) -> "LedgerEntry":
        account, day, customer, *amounts = data
        customer = Customer.from_data(customer, day)
        return cls(Account(*account), date.fromordinal(day), customer, *amounts)


class PassedShare(NamedTuple):
    """A share of a quota that a client has used. It is saved as a `Milestone`."""

    key: str  # The same for all workers, throughout the quota's period.
    owner: str
    rule: str
    unit: str
    share: float
    limit: int
    renews_at: float | None
    expires_at: float


class Ledger:
    """What this process has to add to the ledger, since its last batch."""

    def __init__(self, store: Store, on_first_entry: Callable[[], None]) -> None:
        self.entries: dict[Hashable, LedgerEntry] = {}
        self.resets: dict[Account, tuple[float, int]] = {}  # When, and since which day.
        self.marks: Cache[Key, bool] = Cache(MAX_ENTRIES)  # Counters that disagree with the usage.
        self.has_more = False  # The last batch could not take all.
        self._milestones: list[PassedShare] = []
        self._store = store
        self._on_first_entry = on_first_entry  # Of each batch.
        self._passed: Cache[str, bool] = Cache(_MAX_REMEMBERED)
        # Reentrant, because the garbage collector may close a stream, which then settles.
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self.entries or self.resets or self.marks or self._milestones)

    def add(self, account: Account, day: date, customer: Customer, units: int) -> None:
        with self._lock:
            is_first = not self.entries
            if (entry := self.entries.get(key := (account, day, customer))) is None:
                entry = self.entries[key] = LedgerEntry(account, day, customer)
            entry.used += units
            entry.counted += units
        if is_first:
            self._on_first_entry()

    def add_apart(self, entry: LedgerEntry) -> None:
        """Add an entry that must not be merged with others."""
        with self._lock:
            self.entries[object()] = entry
        self._on_first_entry()

    def mark_for_restore(self, key: Key) -> None:
        with self._lock:
            self.marks[key] = True

    def reset(self, account: Account, since: int) -> None:
        """Note a reset. Usage since that day stays billed, but is not restored to a counter."""
        with self._lock:
            now = time.time()
            self.resets[account] = now, min(since, self.resets.get(account, (now, since))[1])
            for entry in list(self.entries.values()):
                if entry.account == account:
                    entry.counted = 0
                    entry.counted_since = now

    def has_passed(self, key: str) -> bool:
        return key in self._passed

    def note(self, milestone: PassedShare) -> None:
        with self._lock:
            self._passed[milestone.key] = True
            self._milestones.append(milestone)

    def take(self) -> Batch:
        for key in self._store.take_missed():
            self.mark_for_restore(key)
        with self._lock:
            entries = self._take_entries(ENTRIES_A_BATCH)
            resets, self.resets = self.resets, {}
            batch: Batch = {"resets": [(account, *reset) for account, reset in resets.items()]}
            self.has_more = bool(self.entries)
            if not self.has_more:  # Whoever restores a marked counter must find its usage saved.
                batch["marks"], self.marks = list(self.marks), Cache(MAX_ENTRIES)
                batch["milestones"], self._milestones = self._milestones, []
        return batch | {"usage": [entry.as_data() for entry in entries]}

    def take_excess(self) -> list[LedgerEntry]:
        """Remove and return the oldest entries, if there are too many."""
        with self._lock:
            excess = self._take_entries(max(0, len(self.entries) - MAX_ENTRIES))
            del self._milestones[:-MAX_ENTRIES]
        return excess

    def forget(self) -> None:
        self.entries = {}
        self.resets = {}
        self._milestones = []
        self.marks.clear()
        self._passed.clear()

    def _take_entries(self, most: int) -> list[LedgerEntry]:
        return [self.entries.pop(key) for key in list(islice(self.entries, most))]


def once_key(action: str, rule: str, client: str, its_id: Id) -> str:
    """The key that is saved for the `id` of a grant or a settlement. Empty if there is no id."""
    if its_id is None:
        return ""
    if not isinstance(its_id, str | int | UUID) or its_id == "":
        raise ValueError(f"An id is text, a number or a UUID, not {its_id!r:.40}.")
    return digest(f"{action} {rule} {client} {its_id}", size=15)
