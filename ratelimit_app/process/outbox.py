"""A process's batches, from when they are made until they are in the database."""

import json
import secrets
import threading
from collections import deque

from ratelimit_app.process.exchange import FULL, LOST, Exchange, Parcel
from ratelimit_app.process.feature import Batch

MAX_BYTES = 8 * 2**20


class Outbox:
    """Keeps each batch until it is saved, and sends it again if Redis loses it."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(16)
        self._number = 0
        self._bytes = 0
        self._sent: deque[Parcel] = deque()
        self._unsent: deque[Parcel] = deque()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return self._bytes > 0

    @property
    def has_room(self) -> bool:
        return self._bytes < MAX_BYTES

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def last_sent(self) -> Parcel | None:
        with self._lock:
            return self._sent[-1] if self._sent else None

    def add(self, batch: Batch) -> None:
        body = json.dumps(batch, separators=(",", ":")).encode()
        with self._lock:
            self._number += 1
            self._bytes += len(body)
            self._unsent.append(Parcel(self.name, self._number, body))

    def send(self, exchange: Exchange) -> None:
        """Leave the unsent batches in Redis, in order, for as long as it has room."""
        with self._lock:
            while self._unsent:
                result = exchange.leave(self._unsent[0], self._sent[-1] if self._sent else None)
                if result == FULL:
                    return
                if result == LOST:
                    self._take_back()
                else:
                    self._sent.append(self._unsent.popleft()._replace(id=result))

    def send_again(self) -> None:
        """Have the next `send` start with the oldest unsaved batch, because Redis has lost one."""
        with self._lock:
            self._take_back()

    def confirm(self, number: int) -> bool:
        """Drop the batches up to this number, which are saved. Returns whether there were any."""
        with self._lock:
            before = self._bytes
            for parcels in (self._sent, self._unsent):
                while parcels and parcels[0].number <= number:
                    self._bytes -= len(parcels.popleft().body)
            return self._bytes != before

    def unsaved(self) -> list[Parcel]:
        with self._lock:
            return [*self._sent, *self._unsent]

    def drop_sent(self) -> list[Batch]:
        return self._drop(self._sent)

    def drop_unsent(self) -> list[Batch]:
        return self._drop(self._unsent)

    def _drop(self, parcels: deque[Parcel]) -> list[Batch]:
        with self._lock:
            dropped = [parcels.popleft() for _ in range(len(parcels))]
            self._bytes -= sum(len(parcel.body) for parcel in dropped)
        return [json.loads(parcel.body) for parcel in dropped]

    def _take_back(self) -> None:
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
