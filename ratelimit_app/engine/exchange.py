"""What a Django site and the services that it governs pass each other through Redis.

The site publishes its rules, and the services leave it their counts. Nothing here is on the
path of a request, and every method raises if Redis fails.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

from redis import RedisError

from ratelimit_app.core.rates import DAY
from ratelimit_app.engine.journal import Block, Entry
from ratelimit_app.engine.tally import Outcome
from ratelimit_app.stores.connections import Command
from ratelimit_app.stores.redis import RedisStore

_LIFETIME = 7 * DAY
_MAX_WAITING = 10_000  # Batches. Past that, services hold their counts, which add up in place.
Batch = tuple[dict[Outcome, int], list[Entry]]


@dataclass
class Publication:
    zone: str
    languages: list[str]
    tiers: list[str]
    rules: list[dict[str, Any]]
    access: list[Any]  # The arguments of `AccessList.add`.
    overrides: list[dict[str, Any]]
    near_share: float


class Exchange:
    def __init__(self, redis: RedisStore) -> None:
        self._connections = redis.connections
        self._rules, self._counts = (
            f"{redis.prefix}{{site}}{name}" for name in ("rules", "counts")
        )

    def status(self) -> tuple[str | None, int]:
        """The stamp of what is published, and the number of batches that are waiting."""
        stamp, waiting = self._send(("HGET", self._rules, "stamp"), ("HLEN", self._counts))
        return stamp and stamp.decode(), waiting

    def publish(self, stamp: str, publication: Publication) -> None:
        body = json.dumps(vars(publication))
        self._atomically(
            ("HSET", self._rules, "stamp", stamp, "body", body), ("EXPIRE", self._rules, _LIFETIME)
        )

    def read(self) -> Publication | None:
        (body,) = self._send(("HGET", self._rules, "body"))
        return Publication(**json.loads(body)) if body else None

    def leave(self, name: str, batch: Batch) -> bool:
        """Under the same `name`, a batch that is sent again after a timeout replaces itself."""
        if self.status()[1] >= _MAX_WAITING:
            return False
        body = json.dumps([list(batch[0].items()), [asdict(entry) for entry in batch[1]]])
        self._atomically(("HSET", self._counts, name, body), ("EXPIRE", self._counts, _LIFETIME))
        return True

    def collect(self) -> list[Batch]:
        bodies, _ = self._atomically(("HVALS", self._counts), ("DEL", self._counts))
        return [
            (
                {_outcome(*outcome): requests for outcome, requests in counts},
                [Entry(**{**entry, "block": Block(*entry["block"])}) for entry in entries],
            )
            for counts, entries in map(json.loads, bodies)
        ]

    def _atomically(self, *commands: Command) -> Any:
        return self._send(("MULTI",), *commands, ("EXEC",))[-1]

    def _send(self, *commands: Command) -> list[Any]:
        try:
            answers = self._connections.send_for("site", commands)
            for answer in answers:
                if isinstance(answer, Exception):
                    raise answer
        except (RedisError, OSError):
            self._connections.start_over()  # The primary, or the slot, may have moved.
            raise
        return answers


def _outcome(minute: int, tier: str, route: str, *rules: list[str]) -> Outcome:
    allowed, blocked, would_block = map(tuple, rules)
    return minute, tier, route, allowed, blocked, would_block
