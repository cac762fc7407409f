"""The limiter of a service without Django: it follows the rules that a Django site publishes."""

import logging
import secrets
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any
from zoneinfo import ZoneInfo

from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.process import exits
from ratelimit_app.process.base import Process
from ratelimit_app.process.exchange import FAULTS, Exchange, Publication
from ratelimit_app.process.feature import Batch
from ratelimit_app.request.engine import Engine
from ratelimit_app.rules.keys import key_part
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.rule import FAILED_LOGINS, Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.validation import Site, read_rule
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.shared import SharedStore

logger = logging.getLogger("ratelimit_app")

_POLL_SECONDS = 0.3
_FIRST_READ_SECONDS = 5
_REPORT_SECONDS = 1
_MAX_WARNINGS = 1000


class Follower(Process):
    """A service's process, with the jobs that fetch its rules and send its counts.

    The rulebook keeps its last good state, whatever fails.
    """

    def __init__(self, redis: RedisStore, proxies: Proxies, at_edge: bool = False) -> None:
        self._at_edge = at_edge
        background = Background()
        engine = Engine(SharedStore(redis, background), background=background)
        super().__init__(engine, proxies, has_django=False)
        self._has_waited = False
        self._exchange = Exchange(redis)
        self._stamp: str | None = None
        self._said: set[str] = set()
        self._unsent: tuple[str, Batch] | None = None
        self._sending = threading.Lock()
        self._rules_job = background.add("rules", self._read_rules, _POLL_SECONDS)
        self._counts_job = background.add("history", self.send_counts, _POLL_SECONDS)
        self._report_job = background.add("edge", self._report_edge, _REPORT_SECONDS)
        exits.call_at_exit(self.close)

    @property
    def ready(self) -> bool:
        return self._has_waited and not self.engine.background.lacks_threads

    def get_ready(self) -> None:
        """Call it whenever `ready` is false. It may block."""
        if not self._has_waited:
            self.events_job.start()
            self._counts_job.start()
            self._rules_job.run_and_wait(_FIRST_READ_SECONDS)
            if self._at_edge:
                self._report_job.start()
            self._has_waited = True
        self.engine.background.run_jobs_without_threads()

    def close(self) -> None:
        self.send_counts(is_last=True)
        self.engine.close()

    def send_counts(self, is_last: bool = False) -> None:
        with self._sending, suppress(*FAULTS):
            if self.engine.store.fault or (
                self._unsent and not self._exchange.leave(*self._unsent)
            ):
                return
            self.read_events()
            batch: Batch = {}
            for feature in self.features:
                batch |= feature.take(at_once=is_last)
            self._unsent = (secrets.token_hex(8), batch) if any(batch.values()) else None
            if self._unsent and self._exchange.leave(*self._unsent):
                self._unsent = None

    def _report_edge(self) -> None:
        with suppress(*FAULTS):
            self._exchange.report_edge()

    def _read_rules(self) -> None:
        try:
            stamp = self._exchange.stamp()
            if stamp not in (None, self._stamp) and (publication := self._exchange.read()):
                self._follow(publication)
                self._stamp = stamp
            elif self._stamp is None:
                self.warn_once(
                    "No Django site has published rules here, so nothing is limited yet."
                )
        except FAULTS as error:
            self.warn_once(f"Rules cannot be read from Redis: {type(error).__name__}.")

    def _follow(self, publication: Publication) -> None:
        rules = filter(None, map(self._read, publication.rules))
        tiers, zone = publication.tier_list(), ZoneInfo(publication.zone)
        rulebook = Rulebook(
            rules, tiers, zone, publication.languages, Naming((), **publication.counted_as)
        )
        self.engine.near_share = publication.near_share
        self.follow(rulebook.with_lists(publication.lists))

    def _read(self, data: dict[str, Any]) -> Rule | None:
        name, key = data["name"], [*data.get("key", ()), *data.get("only_with", ())]
        if data.get("mode") == Mode.OFF or data.get("edge", False) != self._at_edge:
            return None
        try:
            if lacking := [part for part in key if not key_part(part).kind.works_without_django]:
                raise ValueError(f"its key {lacking[0]} needs Django")
            if data.get("count") == FAILED_LOGINS:
                raise ValueError("only Django reports failed logins")
            tiers = [row["tier"] for row in data["limits"] if "tier" in row]
            rule = read_rule(data, Site(tiers))
        except ValueError as error:
            self.warn_once(f"Rule {name!r} cannot be applied here: {error}")
            return None
        if rule.views or rule.scopes:
            self.warn_once(f"Rule {name!r} cannot be applied here by its views or scopes.")
        return replace(rule, views=(), scopes=())

    def warn_once(self, message: str) -> None:
        if message not in self._said and len(self._said) < _MAX_WARNINGS:
            self._said.add(message)
            logger.warning("%s", message)
