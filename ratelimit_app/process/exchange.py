"""What a site's processes pass each other through Redis: rules, batches, questions and the lease.

Every method raises one of `FAULTS` if Redis fails.
"""

import json
import math
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import chain
from typing import Any, Literal, NamedTuple

from ratelimit_app.process import timing
from ratelimit_app.process.publication import Digests, Part, Publication, digests_of
from ratelimit_app.process.site_node import FAULTS as FAULTS
from ratelimit_app.process.site_node import SiteNode, key_prefix
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.scripts import Script

# Raise it only for a change that older readers would misread: services then keep their last rules.
VERSION = 2
MAX_WAITING_BYTES = 64 * 2**20
FULL = "full"
LOST = "lost"
_SCRIPT = Script.load(__package__, "exchange.lua")
_MAX_QUESTIONS = 2000
_BATCHES_AT_ONCE = 500
_BYTES_AT_ONCE = 2 * 2**20
DatabaseState = Literal["up", "down", ""]  # Empty if the process cannot tell.


class Rank(IntEnum):
    """How fit a process is to be the keeper. It takes the lease from one of a lower rank."""

    FAILING = 0  # It cannot read its database, or has lately failed to save.
    SCRIPT = 1  # It may be too busy to answer questions.
    WEB_WORKER = 2


class Parcel(NamedTuple):
    """A batch on its way to the database."""

    sender: str
    number: int  # Counted by its sender, from 1.
    body: bytes
    id: str = ""  # In Redis's stream, once it is there.

    @property
    def next_id(self) -> str:
        """The first id that a later parcel can have."""
        milliseconds, sequence = position_of(self.id)
        return f"{milliseconds}-{sequence + 1}"


class News(NamedTuple):
    """What a process learns when it checks in."""

    digests: Digests  # Of what is published.
    keeper: str  # The name of the process that holds the lease, if any does.
    doubts_database: bool  # A keeper has had no answer from it.
    saved: int  # The number of this process's last saved batch.
    is_lost: bool  # Redis has lost a batch of this process's.


class Exchange:
    """The keys in Redis that processes share. Most have the `site` id, which keeps sites apart."""

    def __init__(self, store: RedisStore) -> None:
        self.site = ""  # Empty until it is known.
        self._connections = store.connections
        self._node = SiteNode(store)
        self._prefix = key_prefix(store)

    def check_in(
        self, name: str, last_sent: Parcel | None, rank: Rank | None, database: DatabaseState
    ) -> News:
        """Fetch the news, and take or renew the lease. Without a rank, give the lease up."""
        keys = self._own("rules", "lease", "database-down", "batches", f"saved:{name}")
        bid = "" if rank is None else rank.value
        lifetimes = (timing.LEASE_SECONDS, timing.DOUBT_KEPT_SECONDS)
        arguments = (name, bid, database, *lifetimes, *_place(last_sent))
        digests, keeper, doubts, saved, is_lost = self._run(list, "check_in", keys, *arguments)
        return News(json.loads(digests), keeper.decode(), doubts > 0, saved, is_lost > 0)

    def has_keeper(self, site: str) -> bool:
        return bool(self._node.send(int, "EXISTS", self._key(site, "lease")))

    def seconds_unchanged(self, quotas: str) -> tuple[float, float]:
        """The seconds since the Redis process or the given quotas changed, and since a restart.

        In a restart or a failover, Redis takes over data that may be out of date.
        """
        keys = self._own("server", "quotas", "restart")
        unchanged, intact = self._run(list, "note", keys, self._node.run_id() or "?", quotas)
        return unchanged / 1000, intact / 1000 if intact >= 0 else math.inf

    # Rules.

    def note_database(self, address: str) -> None:
        """Record this site's id for processes that start while this database is down."""
        key = f"{self._prefix}place:{address}"
        self._node.send(object, "SET", key, self.site, "EX", timing.KEYS_KEPT_SECONDS)

    def site_at(self, address: str) -> str:
        """The site that was last found at this address, if any was."""
        site = self._node.send(bytes | None, "GET", f"{self._prefix}place:{address}")
        return str((site or b"").decode())

    def lead_services(self, ids: Iterable[str]) -> None:
        """Have services follow this site, whose database records these ids."""
        self._run(int, "lead", [f"{self._prefix}rules"], VERSION, self.site, " ".join(ids))

    def leader_of_services(self) -> tuple[str, set[str]]:
        """The site that services follow, if any, and the ids that its database records."""
        site, ids = self._node.send(list, "HMGET", f"{self._prefix}rules", "site", "ids")
        return (site or b"").decode(), set((ids or b"").decode().split())

    def site_to_follow(self) -> str:
        """The site that leads the services. Raises ValueError if it runs a newer release."""
        version, site = self._node.send(list, "HMGET", f"{self._prefix}rules", "version", "site")
        if int(version or VERSION) > VERSION:
            raise ValueError("The published rules are from a newer release. Upgrade this process.")
        return str((site or b"").decode())

    def published(self) -> Digests:
        text = self._node.send(bytes | None, "HGET", *self._own("rules"), "digests")
        return dict(json.loads(text or "{}"))

    def publish(self, publication: Publication, before: Digests) -> bool:
        """Replace what was published `before`. False if another process has been quicker."""
        changed = (
            (name, json.dumps(part.data))
            for name, part in publication.items()
            if before.get(name) != part.digest
        )
        digests = (json.dumps(before), json.dumps(digests_of(publication)))
        return bool(self._run(int, "publish", self._own("rules"), *digests, *chain(*changed)))

    def read(self, digests: Digests, known: Publication) -> Publication | None:
        """Fetch the parts that are not `known`. None if these digests are out of date."""
        before = digests_of(known)
        names = [name for name in digests if digests[name] != before.get(name)]
        now, *texts = self._node.send(list, "HMGET", *self._own("rules"), "digests", *names)
        if json.loads(now or "{}") != digests:
            return None
        new = {n: Part(json.loads(text), digests[n]) for n, text in zip(names, texts, strict=True)}
        return {name: new.get(name) or known[name] for name in digests}

    # Batches.

    def leave(self, parcel: Parcel, previous: Parcel | None) -> str:
        """Add a parcel to the stream. Returns its id, FULL, or LOST if `previous` is lost."""
        keys = self._own("batches", "size", f"saved:{parcel.sender}")
        arguments = (parcel.sender, parcel.number, parcel.body, MAX_WAITING_BYTES)
        return str(self._run(bytes, "leave", keys, *arguments, *_place(previous)).decode())

    def waiting(self) -> Iterator[list[Parcel]]:
        """The batches that wait now, oldest first, in portions."""
        newest = self._node.send(list, "XREVRANGE", *self._own("batches"), "+", "-", "COUNT", 1)
        for last, _ in newest:
            yield from self.batches_of(self.site, "-", last.decode())

    def batches_of(self, site: str, first: str, last: str) -> Iterator[list[Parcel]]:
        """The batches between two ids in a site's stream, in portions."""
        key = self._key(site, "batches")
        while page := self._node.send(list, "XRANGE", key, first, last, "COUNT", _BATCHES_AT_ONCE):
            parcels = [
                Parcel(sender.decode(), int(number), body, its_id.decode())
                for its_id, (_, sender, _, number, _, body) in page
            ]
            yield from in_portions(parcels)
            first = parcels[-1].next_id

    def without_keeper(self, firsts: Mapping[str, str], last: str) -> list[str]:
        """The sites that have no keeper, and have a batch between their first id and `last`."""
        if not firsts:
            return []
        keys = [self._key(site, name) for site in firsts for name in ("lease", "batches")]
        found = self._run(list, "without_keeper", keys, last, *firsts.values())
        return [site for site, has_batch in zip(firsts, found, strict=True) if has_batch]

    def has_waiting(self) -> bool:
        return bool(self._node.send(int, "XLEN", *self._own("batches")))

    def confirm(self, parcels: Sequence[Parcel]) -> None:
        """Remove saved parcels from the stream, and tell their senders."""
        keys = self._own("batches", "size", *(f"saved:{parcel.sender}" for parcel in parcels))
        each = ((parcel.id, parcel.number, len(parcel.body)) for parcel in parcels)
        self._run(int, "confirm", keys, timing.SAVED_KEPT_SECONDS, *chain.from_iterable(each))

    # Questions for the keeper.

    def ask(self, question: Any) -> str:
        """Post a question for the keeper. Returns its id."""
        its_id = secrets.token_hex(8)
        self._post(
            self._key(self.site, "questions"), json.dumps([its_id, question]), most=_MAX_QUESTIONS
        )
        return its_id

    def answer_to(self, its_id: str, seconds: float) -> Any:
        """Wait for the answer to a question. None if it does not come in time."""
        (key,) = self._own(f"answer:{its_id}")
        return next(iter(self._read(key, seconds).values()), None)

    def take_questions(self, seconds: float) -> dict[str, Any]:
        """Remove and return the questions, by id. If there are none, wait this long for one."""
        (key,) = self._own("questions")
        if found := self._read(key, seconds):
            self._node.send(int, "XDEL", key, *found)
        return dict(found.values())

    def answer(self, answers: Mapping[str, Any]) -> None:
        for its_id, answer in answers.items():
            self._post(self._key(self.site, f"answer:{its_id}"), json.dumps(answer))

    def call_keeper(self) -> None:
        """For a service: wake an idle Django process."""
        self._post(f"{self._prefix}calls", "")

    def wait_for_call(self, goes_on: Callable[[], bool]) -> bool:
        """Wait for `call_keeper` while `goes_on` is true. It sends only one command."""
        command = ("XREAD", "BLOCK", 0, "STREAMS", f"{self._prefix}calls", "$")
        return bool(self._node.wait_for(command, goes_on))

    # For the admin's notices.

    def report_edge(self) -> None:
        self._node.send(object, "SET", f"{self._prefix}edge", 1, "EX", timing.EDGE_KEPT_SECONDS)

    def has_edge(self) -> bool:
        """Whether an Envoy service has reported in the last minute."""
        return bool(self._node.send(int, "EXISTS", f"{self._prefix}edge"))

    def evicted_keys(self) -> int:
        """How many keys Redis has evicted since it started. On a Cluster, all of its nodes."""
        keys = self._connections.key_for_each_node()
        answers = (self._connections.send_for(key, [("INFO", "stats")])[0] for key in keys)
        found = (re.search(rb"^evicted_keys:(\d+)", a, re.M) for a in answers if type(a) is bytes)
        return sum(int(each[1]) for each in found if each)

    def _own(self, *names: str) -> list[str]:
        return [self._key(self.site, name) for name in names]

    def _key(self, site: str, name: str) -> str:
        return f"{self._prefix}{site}:{name}"

    def _post(self, key: str, text: str, most: int = 1) -> None:
        self._run(bytes, "post", [key], most, timing.MESSAGE_KEPT_SECONDS, text)

    def _read(self, key: str, seconds: float) -> dict[bytes, Any]:
        """A stream's messages by id. If there are none, it waits this long for one."""
        block = ("BLOCK", int(seconds * 1000)) if seconds >= 0.001 else ()
        # A frozen Redis never ends the wait.
        deadline = time.monotonic() + seconds + timing.LATE_REPLY_SECONDS
        command = ("XREAD", *block, "STREAMS", key, 0)
        streams = self._node.wait_for(command, lambda: time.monotonic() < deadline)
        return {
            its_id: json.loads(text) for _, found in streams or () for its_id, (_, text) in found
        }

    def _run(self, expected: Any, step: str, keys: list[str], *arguments: Any) -> Any:
        return self._node.run(expected, _SCRIPT, keys, step, timing.KEYS_KEPT_SECONDS, *arguments)


def in_portions(parcels: Iterable[Parcel]) -> Iterator[list[Parcel]]:
    """Divide parcels into portions that are small enough for one short transaction each."""
    portion: list[Parcel] = []
    size = 0
    for parcel in parcels:
        portion.append(parcel)
        size += len(parcel.body)
        if size >= _BYTES_AT_ONCE or len(portion) >= _BATCHES_AT_ONCE:
            yield portion
            portion = []
            size = 0
    if portion:
        yield portion


def position_of(stream_id: str) -> tuple[int, int]:
    """An id in a stream, as a value that can be compared."""
    milliseconds, sequence = stream_id.split("-")
    return int(milliseconds), int(sequence)


def _place(parcel: Parcel | None) -> tuple[int, str]:
    return (parcel.number, parcel.id) if parcel else (0, "")
