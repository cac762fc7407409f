"""Renews the concurrency slots of long requests, which would otherwise expire."""

import time
from collections import deque
from dataclasses import replace

from ratelimit_app.rules.meters import LEASE, Phase
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Op, Reply, Store

RENEW_SECONDS = LEASE.seconds / 4


class HeldSlots:
    """The slots that this process's requests hold."""

    def __init__(self, store: Store, background: Background) -> None:
        self._store = store
        self._held: dict[str, list[Call]] = {}  # By slot_id: the calls that release its slots.
        self._to_release: deque[str] = deque()
        self._renewed_at = time.monotonic()
        self.job = background.add("slots", self._release_and_renew, RENEW_SECONDS / 2)

    def hold(self, release: Call) -> None:
        self._held.setdefault(release.slot_id, []).append(release)
        self.job.start()

    def stop_renewing(self, slot_id: str) -> list[Call]:
        """Returns the calls that release the slots, for the caller to make."""
        return self._held.pop(slot_id, [])

    def release_soon(self, slot_id: str) -> None:
        """Have the job release the slots. This is safe on an event loop and in a finalizer."""
        if slot_id in self._held:
            self._to_release.append(slot_id)
            self.job.wake()

    def _release_and_renew(self) -> None:
        while self._to_release:
            releases = self.stop_renewing(self._to_release.popleft())
            self._store.run([call for call in releases if call.charges])
        if time.monotonic() - self._renewed_at >= RENEW_SECONDS:
            self._renew()
            self._renewed_at = time.monotonic()

    def _renew(self) -> None:
        """A renewal also puts back a slot that Redis has lost, or has missed in an outage."""
        held = []
        for own in list(self._held.values()):
            granted = [(call, call.receipt) for call in own if call.charges and call.receipt]
            if not self._store.fault and all(receipt.local for _, receipt in granted):
                own += [replace(call, receipt=Reply(0, [])) for call, _ in granted]
            held += [call for call in own if call.charges and call.receipt]
        self._store.run(list(map(_renewal, held)))
        # One that was released meanwhile has just been put back too.
        self._store.run([call for call in held if call.slot_id not in self._held])


def _renewal(release: Call) -> Call:
    charges = [(meter.but(phase=Phase.SPEND), client) for meter, client in release.charges]
    return replace(release, op=Op.SPEND, charges=charges)
