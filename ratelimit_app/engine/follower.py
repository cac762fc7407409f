"""The limiter of a service without Django: it follows the rules that a Django site publishes."""

import atexit
import logging
import secrets
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any
from zoneinfo import ZoneInfo

from redis import RedisError

from ratelimit_app.core.access import AccessList
from ratelimit_app.core.overrides import Override, Overrides
from ratelimit_app.core.policy import Policy
from ratelimit_app.core.rules import FAILED_LOGINS, Mode, Rule, Tier
from ratelimit_app.core.validation import Site, read_rule
from ratelimit_app.engine.engine import Engine
from ratelimit_app.engine.exchange import Batch, Exchange, Publication
from ratelimit_app.engine.ticker import Ticker
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.shared import SharedStore

logger = logging.getLogger("ratelimit_app")

_POLL_SECONDS = 0.3
_FIRST_READ_SECONDS = 5
_KEYS = ("ip", "user", "global", "header", "query")


class Follower:
    """Requests read `policy` and `access`, which keep their last good state whatever fails."""

    def __init__(self, redis: RedisStore) -> None:
        self.engine = Engine(SharedStore(redis))
        self.policy = Policy()
        self.access = AccessList()
        self.has_tried = threading.Event()
        self._exchange = Exchange(redis)
        self._stamp: str | None = None
        self._said: set[str] = set()
        self._unsent: tuple[str, Batch] | None = None
        self._sending = threading.Lock()
        self._ticker = Ticker("follower", _POLL_SECONDS, self._tick, self.send_counts)
        self._sampler = Ticker("load", 1, self.engine.load.sample)
        self._ticker.start()
        atexit.register(self.close)

    def wait_for_rules(self) -> None:
        self.has_tried.wait(_FIRST_READ_SECONDS)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._ticker.stop()
        self._sampler.stop()
        self.engine.close()

    def send_counts(self) -> None:
        with self._sending, suppress(RedisError, OSError):
            if self.engine.store.fault or (
                self._unsent and not self._exchange.leave(*self._unsent)
            ):
                return
            batch = self.engine.tally.take(), self.engine.journal.take()
            self._unsent = (secrets.token_hex(8), batch) if any(batch) else None
            if self._unsent and self._exchange.leave(*self._unsent):
                self._unsent = None

    def _tick(self) -> None:
        try:
            stamp, _ = self._exchange.status()
            if stamp not in (None, self._stamp) and (publication := self._exchange.read()):
                self._follow(publication)
                self._stamp = stamp
            elif self._stamp is None:
                self.say_once("No Django site has published rules here, so nothing is limited yet.")
        except (RedisError, OSError) as error:
            self.say_once(f"Rules cannot be read from Redis: {type(error).__name__}.")
        finally:
            self.has_tried.set()
        self.send_counts()

    def _follow(self, publication: Publication) -> None:
        rules, access = filter(None, map(self._read, publication.rules)), AccessList()
        for entry in publication.access:
            access.add(*entry)
        tiers, zone = map(Tier, publication.tiers), ZoneInfo(publication.zone)
        self.policy, self.access = Policy(rules, tiers, zone, publication.languages), access
        self.engine.overrides = Overrides(Override(**each) for each in publication.overrides)
        self.engine.journal.near_share = publication.near_share
        if self.policy.adaptive:
            self._sampler.start()

    def _read(self, data: dict[str, Any]) -> Rule | None:
        name, key = data["name"], data.get("key", ())
        if data.get("mode") == Mode.OFF:
            return None
        try:
            if lacking := [part for part in key if part.partition(":")[0] not in _KEYS]:
                raise ValueError(f"its key {lacking[0]} needs Django")
            if data.get("count") == FAILED_LOGINS:
                raise ValueError("only Django reports failed logins")
            tiers = [row["tier"] for row in data["limits"] if "tier" in row]
            rule = read_rule(data, Site(tiers))
        except ValueError as error:
            self.say_once(f"Rule {name!r} cannot be applied here: {error}")
            return None
        if rule.views or rule.scopes:
            self.say_once(f"Rule {name!r} cannot be applied here by its views or scopes.")
        return replace(rule, views=(), scopes=())

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning("%s", message)
