"""The named lists in a process.

What the lists do is published with the rules. Their networks have a key of their own in Redis,
which a process reads only when their version changes.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ratelimit_app.features.address_lists.table import matches
from ratelimit_app.process.base import Process
from ratelimit_app.process.exchange import FAULTS, Exchange
from ratelimit_app.process.feature import Feature
from ratelimit_app.request.caller import Address
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.shared import SharedStore

_REMEMBERED_ADDRESSES = 4096


class AddressMatch(NamedTuple):
    """A single entry or a named list that has an address."""

    action: str  # "allow", "deny" or "tier".
    prefix_length: int
    name: str = ""  # The list's. A single entry has none.
    tier: str = ""


class LoadedLists:
    """One version of the lists, with their networks."""

    def __init__(self, version: str = "", lists: Sequence[Any] = (), table: bytes = b"") -> None:
        self.version, self.lists, self.table = version, lists, table
        self._matches = lru_cache(_REMEMBERED_ADDRESSES)(lambda each: tuple(matches(table, each)))

    def listings(self, address: Address, now: float) -> Iterator[AddressMatch]:
        for prefix_length, number in self._matches(address):
            name, action, tier, ends = self.lists[number]
            if ends is None or ends > now:
                yield AddressMatch(action, prefix_length, name, tier)


class AddressLists(Feature):
    """Keeps `loaded` up to date. The last lists stay in force until the next can be had."""

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.loaded = LoadedLists()
        self.published: Mapping[str, Any] = {}  # The `version` and the `lists`, if there are any.
        store = process.engine.store
        # As the exchange's keys do, ours keeps this prefix while a site's tests change the store's.
        self._prefix = store.redis.prefix if isinstance(store, SharedStore) else ""

    def follow(self, rulebook: Rulebook) -> None:
        self.published = rulebook.address_lists
        self.catch_up()

    def checked_in(self, exchange: Exchange, is_back: bool) -> None:
        if not self.catch_up():
            exchange.call_keeper()

    def catch_up(self) -> bool:
        """Returns whether the published lists are in force."""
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
        exchange, store = self.process.exchange, self.process.engine.store
        if exchange and exchange.site and isinstance(store, SharedStore) and not store.fault:
            key = f"{self._prefix}{{site}}{exchange.site}:address-lists"
            with suppress(*FAULTS):
                return store.redis.connections.send_for("site", [(command, key, *arguments)])[0]
        return None
