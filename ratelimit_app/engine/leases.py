"""Keeps the concurrency slots of long requests, which would otherwise lapse."""

import contextlib
import threading
import time
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from ratelimit_app.core.meters import LEASE, Phase
from ratelimit_app.stores.base import Call, Op, Store

RENEW_SECONDS = LEASE.seconds / 4


class Leases:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: dict[str, list[Call]] = {}  # By holder: the calls that give the slots back.
        self._abandoned: SimpleQueue[str | None] = SimpleQueue()
        self._unstarted = threading.Lock()

    def hold(self, give_back: Call) -> None:
        self._held.setdefault(give_back.holder, []).append(give_back)
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._keep, name="ratelimit-leases", daemon=True).start()

    def drop(self, holder: str) -> list[Call]:
        """Stop renewing. The caller makes the calls."""
        return self._held.pop(holder, [])

    def abandon(self, holder: str) -> None:
        """Release soon. This never blocks, so it is safe on an event loop and in a finalizer."""
        if holder in self._held:
            self._abandoned.put(holder)

    def close(self) -> None:
        self._abandoned.put(None)

    def _keep(self) -> None:
        renew_at = time.monotonic() + RENEW_SECONDS
        while True:
            with contextlib.suppress(Empty):
                holder = self._abandoned.get(timeout=max(0, renew_at - time.monotonic()))
                if holder is None:
                    return
                self._run(self.drop(holder))
            if time.monotonic() >= renew_at:
                renew_at = time.monotonic() + RENEW_SECONDS
                self._run([_renewal(call) for own in list(self._held.values()) for call in own])

    def _run(self, calls: list[Call]) -> None:
        if calls:
            self._store.run(calls)


def _renewal(give_back: Call) -> Call:
    charges = [(meter.but(phase=Phase.SPEND), client) for meter, client in give_back.charges]
    return replace(give_back, op=Op.SPEND, charges=charges)
