"""A Django process: it can read the rules from the database, and can be the keeper."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.db import Error, connections

from ratelimit_app.callers.directory import Directory
from ratelimit_app.conf import MEMORY_WARNING, read_config
from ratelimit_app.models import database
from ratelimit_app.models.database import address_of_database
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import exits, timing
from ratelimit_app.process.backend import build_store
from ratelimit_app.process.base import Process
from ratelimit_app.process.exchange import FAULTS, News
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.process.isolation import TestIsolation
from ratelimit_app.process.keeper import Keeper
from ratelimit_app.process.publication import CALLERS, Digests, Publication, PublishedSettings
from ratelimit_app.process.snapshot import Snapshot, settings_of
from ratelimit_app.request.engine import Clock, Engine
from ratelimit_app.request.log import LineBudget
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.cache import Cache
from ratelimit_app.stores.steps import Steps

_MAX_MISSING_RULES = 100


class Runtime(Process, Directory):
    """A Django process. In a site's tests it has no threads, and works when a result is needed."""

    has_django = True
    features: list[SiteFeature]
    # A feature sets it. It gets the questions, and whether all that was waiting has been saved.
    answer_questions: Callable[[list[Any], bool], list[Any]]

    def __init__(self, clock: Clock, in_tests: bool) -> None:
        config = read_config()
        Directory.__init__(self, config)
        self.in_tests = in_tests
        self.warnings = LineBudget()
        # The names that code has given and no rule has, each with whether it has a fallback.
        self.missing_rules: Cache[str, bool] = Cache(_MAX_MISSING_RULES)
        self.gives_notice = exits.gives_notice()
        # A site's hook or signal receiver may open one of the site's connections on our thread.
        background = Background(after_turn=connections.close_all)
        engine = Engine(build_store(config, clock, background), clock, background)
        uses_threads = config.threads and self.gives_notice and config.enabled and not in_tests
        Process.__init__(self, engine, config.proxies, uses_threads, config.enabled)
        engine.near_share = config.alerts.quota_share
        if in_tests:
            engine.events_at_once = 1
        self.saves_at_once = False  # Whether each caller's counts leave before it goes on.
        self.snapshot = Snapshot(config)
        self.keeper = Keeper(self)
        self.tests = TestIsolation(self) if in_tests else None
        self._load_by: float | None = None  # None until the first request.
        self._published: Digests = {}
        self._likely_site = ""  # Until the database itself has told us.
        self._read_at = float("-inf")
        self._has_edited = False

    @property
    def is_last_chance(self) -> bool:
        """Whether the process may end without making another batch."""
        return self.in_tests or self.is_ending or not self.gives_notice

    def get_ready(self) -> None:
        if self.tests:
            self.tests.prepare()
        elif not self.config.enabled:
            self.checked_at = 0
            self.fresh_seconds = float("inf")
        else:
            self._get_ready_to_limit()

    def _get_ready_to_limit(self) -> None:
        if time.time() - self.checked_at > timing.IDLE_SECONDS:
            self.expire_callers()
            self.snapshot.expire()
        self._load_first_rules()
        was_keeper = self.keeper.lease.is_held
        super().get_ready()
        self.saves_at_once = self.is_ending or not self.has_threads
        if not self.has_threads:
            self.keeper.stand_in()
        elif self.news and self.keeper.database.is_doubted == self.database_answers:
            # The keeper disagrees about the database. Find out before a look-up is due.
            self.keeper.publish(timing.PATIENCE_SECONDS)
            self.exchange_job.run_and_wait(timing.PATIENCE_SECONDS)
        elif self.keeper.lease.is_on_duty and not was_keeper and not self._has_just_read:
            self.keeper.publish(timing.PATIENCE_SECONDS)  # Nobody has looked for edits meanwhile.
            self.database_answers = not self.keeper.database.is_down

    # The rules.

    def refresh(self) -> None:
        """Take up any edits from the database, on the calling thread."""
        self.take_up(self.snapshot.read())
        self._read_at = time.monotonic()

    def read_database(self, published: Digests | None = None) -> Publication:
        """Read the publication, and put it in force if this process has had a request."""
        try:
            publication = self.snapshot.read(published)
        except Exception as error:
            if not isinstance(error, Error):  # That is an outage, which the job reports.
                self.log_broken_rules(error)
            raise
        if self._load_by is not None:
            self._read_at = time.monotonic()
            self.try_to_take_up(publication)
        return publication

    def note_edit(self) -> None:
        """Have an edit published that this process has committed."""
        if self.config.enabled and self.exchange and not self.in_tests:
            self._has_edited = True
            self.keeper.publish(0 if self.has_threads else timing.LAST_SAVE_SECONDS)

    def is_newer(self, published: Digests) -> bool:
        has_changed = published != self._published
        self._published = published
        return super().is_newer(published) and (has_changed or not self._has_just_read)

    def settings_for(self, publication: Publication) -> PublishedSettings:
        return settings_of(self.config)  # In a rolling restart, the published ones may be older.

    def take_up(self, publication: Publication) -> None:
        tiers = self.rulebook.tiers
        before = part.data if (part := self.publication.get(CALLERS)) else {}
        super().take_up(publication)
        now = publication[CALLERS].data
        if tiers != self.rulebook.tiers or before.get(Marker.MEMBERS) != now[Marker.MEMBERS]:
            self.members.expire()
        if before.get(Marker.CREDENTIALS) != now[Marker.CREDENTIALS]:
            self.verified.expire()

    @property
    def _has_just_read(self) -> bool:
        return time.monotonic() - self._read_at < timing.OWN_READING_SECONDS

    def _load_first_rules(self) -> None:
        """Try the database, then Redis, and then the database again with more patience."""
        if self._load_by is None:
            self._load_by = time.monotonic() + timing.FIRST_LOAD_SECONDS
            if not self.exchange and not settings.DEBUG:
                self.warn_once(MEMORY_WARNING)
        if not self.fresh_seconds:
            self.keeper.publish(timing.PATIENCE_SECONDS)
            if not self.publication:
                self.exchange_job.run_and_wait(timing.PATIENCE_SECONDS)
            if not self.publication:
                self.keeper.publish(self._load_by - time.monotonic())

    # Check-ins.

    @property
    def _has_keeper(self) -> bool:
        return bool(self.news and self.news.keeper)

    def fetch_news(self) -> News | None:
        if not self.exchange:
            return None
        if self.keeper.site:
            self.exchange.site = self.keeper.site
            return self.keeper.lease.check_in(self.exchange)
        self._likely_site = self._likely_site or self.exchange.site_at(address_of_database())
        if not self._likely_site:
            return super().fetch_news()
        self.exchange.site = self._likely_site
        return self.news_without_lease()

    def check_in(self) -> None:
        super().check_in()
        self.keeper.note_news(self.news)
        self.database_answers = not self.keeper.database.is_down
        if not self.news:
            self._read_at = time.monotonic()  # What Redis has when it is back may be older.

    # Batches and questions.

    def send(self, is_last: bool = False) -> bool:
        """Send the batches to this site's stream, once its id is known."""
        # Until then the exchange has the id of the services' leader, which may be another site.
        return bool(self.keeper.site or self._likely_site) and super().send(is_last)

    def ask(self, question: Any, sends_first: bool = True) -> Any:
        if self.in_tests:
            return self.keeper.make_trip(0, question)
        if not self.ready:  # A page or a command asks.
            self.get_ready()
        if not self.database_answers:
            return None
        if self.keeper.is_reachable and not self.engine.store.fault:
            answer = super().ask(question, sends_first)
            if self.keeper.is_reachable:
                return answer
        if self.exchange and not self.keeper.trips.allows_question():
            return None
        return self.keeper.make_trip(timing.PATIENCE_SECONDS, question)

    def wait_for_answer(self, question_id: str) -> Any:
        assert self.exchange
        if self.has_threads:
            return super().wait_for_answer(question_id)
        answer = None
        deadline = time.monotonic() + timing.PATIENCE_SECONDS
        while answer is None and time.monotonic() < deadline:
            self.keeper.stand_in()
            answer = self.exchange.answer_to(question_id, timing.ANSWER_POLL_SECONDS)
        return answer

    def save_if_need_be(self) -> Steps[None]:
        if self.saves_at_once or (self.tests and any(f.has_unsaved for f in self.features)):
            yield self.save_now

    def save_now(self) -> None:
        """Send all that the process holds to Redis. If that fails, save it in the database."""
        self.collector.read_events()
        if self.tests:
            self.tests.save()
        elif not self.send(self.is_last_chance):
            self.keeper.make_trip(
                timing.LAST_SAVE_SECONDS if self.is_last_chance else timing.PATIENCE_SECONDS
            )
            if self.is_ending:
                self.collector.log_lost()

    def catch_up(self) -> None:
        """Have what waits saved, before figures are read."""
        connection = connections[database.primary()]
        # On SQLite, no job can write until the caller's own transaction has ended.
        blocks_jobs = connection.vendor == "sqlite" and connection.in_atomic_block
        if self.tests:
            self.tests.prepare()
            self.save_now()
        elif self.config.enabled and not blocks_jobs:
            if self.exchange and not self.keeper.site:
                self.keeper.learn_site()
            self._save_all(
                timing.PATIENCE_SECONDS if exits.is_serving() else timing.COMMAND_SECONDS
            )

    def leave(self) -> None:
        """Save the last counts and give up the lease. Later callers' counts are saved at once."""
        if self.tests or not self.config.enabled:
            return
        self.is_ending = True
        self.saves_at_once = True
        self.engine.prefetcher.give_back(everything=True)
        self.keeper.prepare_to_end()
        if self._has_edited and self.database_answers:
            self.keeper.finish_publishing(timing.LAST_PUBLISH_SECONDS)
        if self.used_at > 0:
            self.save_now()
            if self.outbox:
                self._see_last_batches_saved()
            if self.keeper.lease.is_held:
                self.check_in()

    def close(self) -> None:
        self.leave()
        for feature in self.features:
            feature.close()
        self.keeper.abandon_silent_jobs()
        self.engine.close()
        self.keeper.close()

    def _see_last_batches_saved(self) -> None:
        """Have the last batches saved. They are safe in Redis, so it tries only briefly."""
        self.check_in()
        if not self.send(is_last=True):  # Redis has failed since they were sent.
            self.save_now()
        elif self.outbox and self.database_answers:
            if self._has_keeper:
                super().ask(None)
                self.check_in()  # That keeper may have been ending too.
            if self.outbox and not self._has_keeper:
                self.keeper.make_last_trip()

    def _save_all(self, timeout: float) -> None:
        """Have the keeper save what waits. Make a trip if there is none, or it is too slow."""
        self.collector.read_events()
        self.check_in()
        if self.exchange and self.send():
            with suppress(*FAULTS):
                has_waiting = self.exchange.has_waiting()
                if not has_waiting and not self.keeper.site_ids.abandoned(self.exchange):
                    return
            is_hurried = timeout <= timing.PATIENCE_SECONDS
            if self._has_keeper and (super().ask(None) or is_hurried):
                return
        self.keeper.make_trip(timeout)
