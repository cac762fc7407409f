"""The named lists in a process.

What the lists do is published with the rules. Their networks have a key of their own in Redis,
which a process reads only when their version changes.
"""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ratelimit_app.features.address_lists.table import matches
from ratelimit_app.process.base import Process
from ratelimit_app.process.exchange import FAULTS, Exchange
from ratelimit_app.process.feature import Feature
from ratelimit_app.process.site_node import key_prefix
from ratelimit_app.request.caller import Address
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.shared import SharedStore

_REMEMBERED_ADDRESSES = 4096


class AddressMatch(NamedTuple):
    """A single entry or a named list that holds an address."""

    action: str  # "allow", "deny" or "tier".
    prefix_length: int
    name: str = ""  # The list's. A single entry has none.
    tier: str = ""
    ends: float | None = None  # When the list ends, as a Unix time.


class LoadedLists:
    """One version of the lists, with their networks."""

    def __init__(self, version: str = "", lists: Sequence[Any] = (), table: bytes = b"") -> None:
        self.version = version
        self.table = table
        self.matches = lru_cache(_REMEMBERED_ADDRESSES)(partial(_matches, lists, table))


def _matches(lists: Sequence[Any], table: bytes, address: Address) -> tuple[AddressMatch, ...]:
    found = []
    for prefix_length, number in matches(table, address):
        name, action, tier, ends = lists[number]
        found.append(AddressMatch(action, prefix_length, name, tier, ends))
    return tuple(found)


class AddressLists(Feature):
    """Keeps `loaded` up to date. The old lists stay in force until the new ones are fetched."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.loaded = LoadedLists()
        self.published: Mapping[str, Any] = {}  # The `version` and the `lists`, if there are any.
        store = process.engine.store
        # A site's tests change the store's prefix. Our key keeps the first, as the exchange's do.
        self._prefix = key_prefix(store.redis) if isinstance(store, SharedStore) else ""

    def holding(self, address: Address, now: float) -> list[AddressMatch]:
        """The lists in force that hold this address."""
        tiers = self.process.rulebook.tiers
        return [
            each
            for each in self.loaded.matches(address)
            if each.ends is None or each.ends > now
            # A tier may have been deleted, and code or SQL can store any action.
            if each.action in ("allow", "deny") or (each.action == "tier" and each.tier in tiers)
        ]

    def follow(self, rulebook: Rulebook) -> None:
        self.published = rulebook.address_lists
        self.catch_up()

    def checked_in(self, exchange: Exchange, is_back: bool) -> None:
        if not self.catch_up():
            exchange.call_keeper()

    def catch_up(self) -> bool:
        """Fetch the published lists if they are new. Returns whether they are now in force."""
        published = self.published
        if published.get("version", "") == self.loaded.version:
            return True
        found = self.fetch(**published) if published else LoadedLists()
        if found and published is self.published:  # Another thread may have followed an edit.
            self.loaded = found
        return bool(found)

    def fetch(self, version: str, lists: Sequence[Any]) -> LoadedLists | None:
        if self.is_in_redis(version):
            stored = self.ask_redis("GET")
            if isinstance(stored, bytes) and stored.startswith(version.encode()):
                return LoadedLists(version, lists, zlib.decompress(stored[len(version) :]))
        return None

    def is_in_redis(self, version: str) -> bool:
        return self.ask_redis("GETRANGE", 0, len(version) - 1) == version.encode()

    def ask_redis(self, command: str, *arguments: str | bytes | int) -> object:
        """Run a command on the networks' key. None if Redis cannot be asked."""
        exchange = self.process.exchange
        store = self.process.engine.store
        if exchange and exchange.site and isinstance(store, SharedStore) and not store.fault:
            key = f"{self._prefix}{exchange.site}:address-lists"
            with suppress(*FAULTS):
                return store.redis.connections.send_for("site", [(command, key, *arguments)])[0]
        return None
