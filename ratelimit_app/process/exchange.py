"""What a Django site and the services that it governs pass each other through Redis.

The site publishes its rules, and the services leave it their counts. Nothing here is on the
path of a request, and every method raises one of `FAULTS` if Redis fails.
"""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from redis import RedisError
from redis.exceptions import InvalidResponse

from ratelimit_app.process.feature import Batch
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.rule import Tier
from ratelimit_app.rules.text import digest
from ratelimit_app.stores.redis import RedisStore

FAULTS = (RedisError, OSError)
# Raise it only for a change that older readers would misread: they then keep their last rules.
VERSION = 1
_BODY = ("zone", "languages", "tiers", "rules", "access", "overrides", "near_share")
_BESIDE = ("counted_as", "ranks")
_LIFETIME = 7 * DAY
_EDGE_SECONDS = 60
_MAX_WAITING = 10_000  # Batches. Past that, services hold their counts, which add up in place.
CountedAs = dict[str, dict[str, str]]  # The `rules` and `tiers` of a `Naming`.

# Scripts, not MULTI: an ACL that refused MULTI would still run the commands after it.
_PUT = "redis.call('HSET', KEYS[1], unpack(ARGV, 2)) return redis.call('EXPIRE', KEYS[1], ARGV[1])"
_TAKE = """
if redis.call('EXISTS', KEYS[2]) == 0 and redis.call('EXISTS', KEYS[1]) == 1 then
  redis.call('RENAME', KEYS[1], KEYS[2])
end
return redis.call('HVALS', KEYS[2])
"""


@dataclass
class Publication:
    """A site's rules, lists and overrides, as plain data."""

    zone: str
    languages: list[str]
    tiers: list[str]
    rules: list[dict[str, Any]]
    access: list[Any]  # The arguments of `AccessList.add`.
    overrides: list[dict[str, Any]]
    near_share: float
    counted_as: CountedAs
    ranks: dict[str, int]  # By tier.

    @cached_property
    def content(self) -> dict[str, str]:
        """What is stored. Release 0.1 refuses a body with more keys, so the rest is beside it."""
        body = {name: getattr(self, name) for name in _BODY}
        beside = {name: json.dumps(getattr(self, name)) for name in _BESIDE}
        return {"body": json.dumps(body), **beside}

    @cached_property
    def stamp(self) -> str:
        """Made from the content, so it changes however the edit was made."""
        return digest(" ".join(self.content.values()))

    @property
    def lists(self) -> dict[str, list[Any]]:
        return {"access": self.access, "overrides": self.overrides}

    def tier_list(self) -> list[Tier]:
        return [Tier(name, rank=self.ranks.get(name, 0)) for name in self.tiers]


class Exchange:
    """The site's own keys in Redis: above all its rules, and the counts that wait for Django."""

    def __init__(self, redis: RedisStore) -> None:
        self._connections = redis.connections
        self._rules, self._counts, self._generation, self._edge = (
            f"{redis.prefix}{{site}}{name}" for name in ("rules", "counts", "generation", "edge")
        )
        self._taken: str | None = None  # Where counts are until we know that we have them.

    def stamp(self) -> str | None:
        """The stamp of what is published."""
        stamp = self._send(bytes | None, "HGET", self._rules, "stamp")
        return stamp and stamp.decode(errors="replace")  # type: ignore[no-any-return]

    def redis_generation(self) -> str:
        """Some text that stays the same until Redis loses its data, or for a week."""
        if (text := self._send(bytes | None, "GET", self._generation)) is None:
            new = secrets.token_hex(8)
            self._send(object, "SET", self._generation, new, "NX", "EX", _LIFETIME)
            text = self._send(bytes | None, "GET", self._generation) or b""
        return str(text.decode(errors="replace"))

    def report_edge(self) -> None:
        self._send(object, "SET", self._edge, 1, "EX", _EDGE_SECONDS)

    def has_edge(self) -> bool:
        """Whether an Envoy service has reported in the last minute."""
        return bool(self._send(int, "EXISTS", self._edge))

    def evicted_keys(self) -> int:
        """How many keys Redis has evicted since it started. On a Cluster, all of its nodes."""
        keys = self._connections.key_for_each_node()
        answers = (self._connections.send_for(key, [("INFO", "stats")])[0] for key in keys)
        found = (re.search(rb"^evicted_keys:(\d+)", a, re.M) for a in answers if type(a) is bytes)
        return sum(int(each[1]) for each in found if each)

    def publish(self, publication: Publication) -> None:
        content = {"version": str(VERSION), "stamp": publication.stamp, **publication.content}
        self._send(int, "EVAL", _PUT, 1, self._rules, _LIFETIME, *chain(*content.items()))

    def read(self) -> Publication | None:
        """Raises ValueError for a publication that this release cannot understand."""
        version, body, *beside = self._send(list, "HMGET", self._rules, "version", "body", *_BESIDE)
        if not body:
            return None
        if int(version or 1) > VERSION:
            raise ValueError("The published rules are from a newer release. Upgrade this process.")
        data = json.loads(body)
        own = {name: data[name] for name in _BODY}
        own |= {name: json.loads(text or "{}") for name, text in zip(_BESIDE, beside, strict=True)}
        return Publication(**own)

    def leave(self, name: str, batch: Batch) -> bool:
        """Under the same `name`, a batch that is sent again after a timeout replaces itself."""
        if self._send(int, "HLEN", self._counts) >= _MAX_WAITING:
            return False
        body = json.dumps([batch["counts"], batch["blocks"], *batch["samples"]])
        self._send(int, "EVAL", _PUT, 1, self._counts, _LIFETIME, name, body)
        return True

    def collect(self) -> list[Batch]:
        """Take the waiting counts. If the reply is lost, the next call gets the same ones."""
        if not self._taken and not self._send(int, "HLEN", self._counts):
            return []
        self._taken = self._taken or f"{self._counts}:{secrets.token_hex(8)}"
        bodies = self._send(list, "EVAL", _TAKE, 2, self._counts, self._taken)
        taken, self._taken = self._taken, None
        with suppress(*FAULTS):  # The key expires by itself.
            self._send(int, "DEL", taken)
        return list(_readable(bodies))

    def _send(self, expected: Any, *command: str | int) -> Any:
        try:
            (answer,) = self._connections.send_for("site", [command])
            if isinstance(answer, Exception):
                raise answer
            if not isinstance(answer, expected):
                raise InvalidResponse(f"{command[0]} was answered with {answer!r:.80}")
        except FAULTS:
            self._connections.start_over()  # The primary, or the slot, may have moved.
            raise
        return answer


def _readable(bodies: list[bytes]) -> Iterator[Batch]:
    for body in bodies:
        with suppress(ValueError, TypeError):  # One bad batch must not cost the others.
            counts, blocks, *samples = json.loads(body)
            yield {"counts": counts, "blocks": blocks, "samples": samples}
