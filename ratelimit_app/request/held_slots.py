"""Renews the concurrency slots of long requests, which would otherwise expire."""

import secrets
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ratelimit_app.rules.meters import LEASE, MeterKind, Phase
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.base import Call, Charge, Op, Reply, Store

if TYPE_CHECKING:
    from ratelimit_app.request.ticket import Ticket

RENEW_SECONDS = LEASE.seconds / 4


class HeldSlots:
    """The slots that this process's requests hold."""

    def __init__(self, store: Store, background: Background) -> None:
        self._store = store
        self._held: dict[str, list[Call]] = {}  # By slot_id: the calls that release its slots.
        self._to_release: deque[str] = deque()
        self._renewed_at = time.monotonic()
        self.job = background.add("slots", self._release_and_renew, RENEW_SECONDS / 2)

    def hold(self, ticket: "Ticket", charges: Sequence[Charge]) -> Call | None:
        """Note the call that releases the slots among these charges, and return it.

        This comes before the store is asked for them, in case the request is cancelled meanwhile.
        """
        slots = [charge for charge in charges if charge[0].kind is MeterKind.SLOTS]
        if not slots:
            return None
        if not ticket.slot_id:
            ticket.slot_id = secrets.token_urlsafe(9)
            # However the request ends, its slots must not be renewed for longer than it exists.
            weakref.finalize(ticket, self.release_soon, ticket.slot_id)
        release = Call(Op.REFUND, slots, slot_id=ticket.slot_id)
        self._held.setdefault(ticket.slot_id, []).append(release)
        self.job.start()
        return release

    def stop_renewing(self, slot_id: str) -> list[Call]:
        """Forget a request's slots. Returns the calls that release them, for the caller to make."""
        return [call for call in self._held.pop(slot_id, ()) if call.charges]

    def release_soon(self, slot_id: str) -> None:
        """Have the job release the slots. This is safe on an event loop and in a finalizer."""
        if slot_id in self._held:
            self._to_release.append(slot_id)
            self.job.wake()

    def _release_and_renew(self) -> None:
        while self._to_release:
            self._store.run(self.stop_renewing(self._to_release.popleft()))
        if time.monotonic() - self._renewed_at >= RENEW_SECONDS:
            self._renew()
            self._renewed_at = time.monotonic()

    def _renew(self) -> None:
        """Renew all slots. That also puts back those that Redis has lost, or never heard of."""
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
